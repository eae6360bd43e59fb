"""Step lines and records, on a clock that the test moves."""

import json
import logging

import pytest

from rank_logging import configure, note, shutdown, step, steps
from rank_logging._job import stepping, timer, waits
from rank_logging._job.process import process


@pytest.fixture
def advance_ms(monkeypatch):
    now_ns = [0]
    for module in (stepping, timer, waits):
        monkeypatch.setattr(module, "perf_counter_ns", lambda: now_ns[0])
    return lambda ms: now_ns.append(now_ns.pop() + ms * 10**6)


def texts(lines):
    return [line[line.index(" step ") + 1 :] for line in lines]


def test_line_splits_a_step_into_data_own_work_and_waiting(advance_ms, heard):
    def loader():
        for batch in "ab":
            advance_ms(3)
            yield batch

    configure()
    for batch in steps(loader(), start_step=7):
        advance_ms(20)
        process.waits.enter()
        advance_ms(30)
        process.waits.leave()
        note(loss=0.123456789, batch=batch)
    lines = heard()
    assert texts(lines) == [
        "step 7 host_ms=53.000 data_ms=3.000 own_ms=23.000 loss=0.123457 batch=a",
        "step 8 host_ms=53.000 data_ms=3.000 own_ms=23.000 loss=0.123457 batch=b",
    ]
    assert "INFO test_steps.py:" in lines[0]


@pytest.mark.parametrize(("rank", "count"), [(0, 3), (1, 0)])
def test_steps_work_without_configure_and_leave_other_loggers_alone(be_rank, heard, rank, count):
    be_rank(rank)
    level = logging.getLogger().level
    assert list(steps("abc")) == ["a", "b", "c"]
    assert len(heard()) == count
    assert logging.getLogger().level == level


def test_steps_follow_a_librarys_selection(be_rank, heard):
    be_rank(1)
    configure(ranks=1, logger="mylib")
    list(steps("a"))
    assert len(heard()) == 1


def test_blocks_count_on_from_the_last_number(heard):
    for number in (None, None, 10, None):
        with step(number):
            pass
    assert [text.split()[1] for text in texts(heard())] == ["0", "1", "10", "11"]


def test_break_ends_the_step_and_a_failed_block_is_no_step(heard):
    for _ in steps(range(5)):
        break
    with pytest.raises(KeyError), step():
        raise KeyError
    assert len(heard()) == 1


def test_note_goes_to_the_innermost_step_or_else_the_next(heard):
    note(early=1)
    with step(1):
        with step(2):
            note(inner=1)
        note(outer=1)
    inner, outer = texts(heard())
    assert inner.endswith("inner=1") and outer.endswith("early=1 outer=1")


def test_step_lines_can_be_silenced_while_records_go_on(tmp_path, heard, records):
    configure(dir=tmp_path / "logs", level="warning")
    list(steps("ab"))
    shutdown()
    assert heard() == [] and len(records("step")) == 2


def test_any_note_makes_strict_json(tmp_path, records):
    import numpy

    configure(dir=tmp_path / "logs", level="warning")  # xdist cannot send a logged surrogate
    changing = [1]
    with step():
        note(
            nan=float("nan"), f=numpy.float32(0.5), i=numpy.int64(3), text='a"\n\udc80', l=changing
        )
        changing.append(2)
    shutdown()
    (file,) = (tmp_path / "logs").glob("*.jsonl")
    for line in file.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    expected = {"nan": "nan", "f": 0.5, "i": 3, "text": 'a"\n\udc80', "l": "[1]"}
    assert records("step")[0]["notes"] == expected


def test_configure_after_the_first_steps_takes_them_over(be_rank, heard):
    be_rank(1)
    list(steps("a"))
    configure(ranks="all")
    list(steps("a"))
    assert len(heard()) == 1
