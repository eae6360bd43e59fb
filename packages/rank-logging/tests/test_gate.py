"""Who is heard."""

import inspect
import io
import logging
import pickle
import re
import sys

import pytest

from rank_logging import configure, get_logger, parse_ranks, set_ranks, shutdown


def ranks_heard(be_rank, heard, **settings):
    found = []
    for rank in range(4):
        be_rank(rank)
        configure(**settings)
        get_logger("train").info("hello")
        found += [rank] * sum("hello" in line for line in heard())
        shutdown()
    return found


@pytest.mark.parametrize("variable", ["RANK_LOGGING_RANKS", "TLLM_PROFILE_LOG_RANKS"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("0,1,3", [0, 1, 3]),
        ("ALL", [0, 1, 2, 3]),
        ("", [0]),
        ("0,", [0]),
        ("0,,2", [0, 2]),
        ("none", []),
        ("last", [3]),
        ("local:1", [1, 3]),
    ],
)
def test_variables_select_ranks(be_rank, heard, monkeypatch, variable, value, expected):
    monkeypatch.setenv(variable, value)
    assert ranks_heard(be_rank, heard) == expected


def test_argument_beats_our_variable_which_beats_tensorrts(be_rank, heard, monkeypatch):
    monkeypatch.setenv("TLLM_PROFILE_LOG_RANKS", "1")
    monkeypatch.setenv("RANK_LOGGING_RANKS", "2")
    assert ranks_heard(be_rank, heard) == [2]
    assert ranks_heard(be_rank, heard, ranks=[3]) == [3]


@pytest.mark.parametrize(
    ("variable", "value", "item"),
    [
        ("RANK_LOGGING_RANKS", "0,zz", "zz"),
        ("TLLM_PROFILE_LOG_RANKS", "0,zz", "zz"),
        ("RANK_LOGGING_LEVEL", "loud", "loud"),
    ],
)
def test_bad_setting_names_itself_and_changes_nothing(monkeypatch, variable, value, item):
    before = logging.Logger.callHandlers
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable}.*{item}"):
        configure()
    assert logging.Logger.callHandlers is before


@pytest.mark.parametrize(
    "settings", [{"hang_after": 5}, {"hang_after": 0, "dir": "d"}, {"rank": -1}, {"level": 1.5}]
)
def test_bad_arguments_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        configure(**settings)


@pytest.mark.parametrize(
    "environment",
    [
        {"RANK": "2", "SLURM_PROCID": "0"},
        {"SLURM_PROCID": "2"},
        {"OMPI_COMM_WORLD_RANK": "2", "SLURM_PROCID": "0"},
        {"PMI_RANK": "2", "MPI_LOCALRANKID": "0"},
        {"MV2_COMM_WORLD_RANK": "2"},
        {"PALS_RANKID": "2"},
        {"FLUX_TASK_RANK": "2"},
        {"JSM_NAMESPACE_RANK": "2"},
    ],
    ids=" ".join,
)
def test_innermost_launcher_gives_the_rank(monkeypatch, heard, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    configure(ranks=2)
    get_logger("train").info("hello")
    assert heard()[0].startswith("[rank 2] ")


def test_given_rank_beats_detection(be_rank, heard):
    be_rank(0)
    configure(rank=5)
    get_logger("train").info("muted")
    get_logger("train").error("loud")
    assert [line[:9] for line in heard()] == ["[rank 5] "]


def test_logger_is_real_and_names_the_callers_line(be_rank, heard):
    configure()
    log = get_logger("train")
    assert type(log) is logging.Logger and log is logging.getLogger("train")
    line = inspect.currentframe().f_lineno + 1
    log.info("loss %.1f", 2)
    (text,) = heard()
    assert re.fullmatch(rf"\[rank 0\] [-\d]+ [:.\d]+ INFO test_gate.py:{line} loss 2.0", text)


def test_warnings_come_from_every_rank_with_the_rank_on_each_line(be_rank, heard):
    be_rank(3)
    configure()
    try:
        raise KeyError("k")
    except KeyError:
        get_logger("train").exception("one\ntwo")
    lines = heard()
    assert len(lines) > 4 and all(line.startswith("[rank 3] ") for line in lines)


def test_muted_logger_leaks_by_no_other_door(be_rank, heard):
    be_rank(1)
    log = get_logger("train.early")  # before `configure`
    configure()
    log.info("a %s", 1, extra={}, stacklevel=2)
    log.log(logging.INFO, "b")
    logging.LoggerAdapter(log, {}).info("c")
    assert not log.isEnabledFor(logging.INFO)
    assert heard() == []
    assert pickle.loads(pickle.dumps(log)) is log


@pytest.mark.parametrize(("rank", "expected"), [(0, ["info", "warning"]), (1, ["warning"])])
def test_library_with_its_own_level_and_handler_is_gated(be_rank, heard, rank, expected):
    be_rank(rank)
    configure()
    library = logging.getLogger(f"chatty{rank}")  # set up later, as transformers is
    library.setLevel(logging.INFO)
    library.propagate = False
    library.addHandler(logging.StreamHandler(sys.stderr))
    library.getChild("trainer").info("info")
    library.getChild("trainer").warning("warning")
    assert heard() == [f"[rank {rank}] {text}" for text in expected]


def test_existing_handlers_stay_and_nothing_doubles(heard):
    kept = logging.StreamHandler(io.StringIO())
    kept.setFormatter(logging.Formatter("%(rank)d %(message)s"))
    logging.getLogger().addHandler(kept)
    before = list(logging.getLogger().handlers)
    configure()
    configure()
    get_logger("train").info("once")
    assert logging.getLogger().handlers == before
    assert kept.stream.getvalue() == "0 once\n"
    assert len(heard()) == 1


def test_programs_later_basic_config_still_works(python):
    done = python("""
        import logging, rank_logging
        rank_logging.configure()
        logging.basicConfig(format="<%(message)s>", level="DEBUG")
        logging.getLogger("x").debug("mine")
    """)
    assert done.stderr == "[rank 0] <mine>\n"


def test_json_lines_on_the_console_stay_json(heard):
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter('{"rank": %(rank)d}'))
    logging.getLogger().addHandler(handler)
    configure()
    get_logger("train").info("x")
    assert heard() == ['{"rank": 0}']


def test_library_gates_only_its_own_loggers(be_rank, caplog):
    be_rank(1)
    caplog.set_level(logging.INFO)
    configure(logger="mylib")
    for name in ("mylib", "mylib.part", "mylibrary", "app"):
        get_logger(name).info(name)
    assert caplog.messages == ["mylibrary", "app"]
    assert logging.getLogger().level == logging.INFO


def test_librarys_selection_and_the_programs_are_separate(be_rank, heard):
    be_rank(1)
    configure()
    configure(ranks="all", logger="mylib")
    get_logger("mylib").info("library")
    get_logger("app").info("program")
    assert [line.split()[-1] for line in heard()] == ["library"]


def test_import_and_get_logger_change_nothing_global(python):
    done = python("""
        import logging, sys, threading
        def state():
            root = logging.getLogger()
            hooks = dict(vars(logging.Logger)), sys.excepthook, sys.meta_path[:]
            return root.level, root.handlers[:], hooks
        before = state()
        import rank_logging
        rank_logging.get_logger("x").info("unheard")
        assert state() == before and "torch" not in sys.modules and threading.active_count() == 1
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_set_ranks_changes_a_running_job(be_rank, heard):
    be_rank(2)
    configure()
    log = get_logger("train")
    for ranks in ("0", "2-3", "none", parse_ranks("all")):
        set_ranks(ranks)
        log.info("with %s", ranks)
    assert [line.split()[-1] for line in heard()] == ["2-3", "all"]


def test_level_comes_from_argument_variable_or_program(monkeypatch, heard):
    log = get_logger("train")
    monkeypatch.setenv("RANK_LOGGING_LEVEL", "debug")
    configure()
    log.debug("by variable")
    configure(level="ERROR")
    log.warning("hidden")
    shutdown()
    monkeypatch.delenv("RANK_LOGGING_LEVEL")
    logging.getLogger().setLevel(logging.DEBUG)
    configure()
    log.debug("by program")
    assert [line.split()[-1] for line in heard()] == ["variable", "program"]


def test_rank_beyond_the_world_gets_one_warning(be_rank, heard):
    be_rank(0)
    configure(ranks="0,9")
    configure(ranks="0,9")
    (line,) = heard()
    assert "includes 9, but the job has only 4 ranks" in line


def test_shutdown_undoes_everything(be_rank, tmp_path):
    def state():
        patched = logging.Logger.callHandlers, logging.StreamHandler.format, sys.exit
        return *patched, sys.excepthook, logging.getLogger().level, vars(log).get("info")

    log = get_logger("train")
    before = state()
    be_rank(1)
    configure(dir=tmp_path)
    shutdown()
    assert state() == before
