"""Our model of the caching allocator against torch's own, on the same random sequences."""

from collections import Counter

import pytest
from oracle import CHOICES, CONFS, RELEASE, Op, Trial, draw, record
from recordings import assert_model_agrees
from stand_in import GIB, MIB

from allocator_compat import replay, tune


def seeds(conf):
    """Over 1,000 sequences under the settings that `tune` can recommend."""
    return range(84 if conf in CHOICES else 40)


@pytest.mark.parametrize("conf", CONFS)
def test_the_model_does_what_the_allocator_does(conf, subtests):
    ran_out, retried = [], []
    for seed in seeds(conf):
        real = record(draw(seed, conf))
        ran_out.append(bool(real.failures))
        retried.append(real.retries > len(real.failures))
        with subtests.test(seed=seed):
            assert_model_agrees(real)
            # Before torch 2.12 an event does not name its pool.
            if RELEASE >= (2, 12) or all(op.verb != "enter_pool" for op in real.ops):
                (replayed,) = replay(real.snapshot(is_dump=True)).devices
                assert replayed.exact
                assert replayed.peak_reserved_bytes == real.peak_reserved_bytes
    assert any(retried) and any(ran_out) and not all(ran_out)


#: What a history shows in full. docs/model.md in allocator-compat says why it is not everything.
VISIBLE = ("streams", "graphs")


@pytest.mark.parametrize("conf", CHOICES)
def test_a_what_if_predicts_the_peaks_and_the_failing_request(conf, subtests):
    if RELEASE < (2, 13):
        pytest.skip("ties go by address, and a what-if does not know the driver's")
    for seed in range(12):
        trial = draw(seed, conf, features=VISIBLE)
        real = record(trial)
        if real.failures:  # a job would end there
            real = record(trial._replace(ops=trial.ops[: real.failures[0] + 1]))
        roomy = record(trial._replace(conf="", capacity_bytes=1 << 40))
        # As if the recording had been made on the same device, or the least that would hold it.
        roomy.total_bytes = max(real.total_bytes, roomy.peak_reserved_bytes)
        roomy.capacity_bytes = roomy.peak_reserved_bytes
        snapshot = roomy.snapshot(is_dump=True)
        (predicted,) = replay(snapshot, conf=conf, capacity=trial.capacity_bytes).devices
        with subtests.test(seed=seed):
            assert predicted.peak_reserved_bytes == real.peak_reserved_bytes
            assert predicted.peak_allocated_bytes == real.peak_allocated_bytes
            failures = [roomy.events[predicted.oom_event][0]] if predicted.oom else []
            assert failures == real.failures


def test_tune_is_right_about_which_settings_get_past_an_oom(subtests):
    if RELEASE < (2, 13):
        pytest.skip("ties go by address, and a what-if does not know the driver's")
    advice = []
    for seed in range(100):
        trial = draw(seed, "", features=VISIBLE)
        if not (failures := record(trial).failures):
            continue
        trial = trial._replace(ops=trial.ops[: failures[0] + 1])
        (tuned,) = tune(record(trial).snapshot(is_dump=True)).devices
        advice.append(tuned.conf)
        helpful = [conf for conf in CHOICES if not record(trial._replace(conf=conf)).failures]
        with subtests.test(seed=seed):
            assert tuned.conf in (helpful or [None])
    print(Counter(advice))
    assert len(set(advice)) >= 3 and None in advice


def test_torch_forgets_a_dropped_expandable_pool_that_still_has_a_block():
    """Why no sequence does this, and why `tune` warns of it. The pool's id is then read from
    freed memory."""
    ops = [Op("enter_pool", 1, 0, 1), Op("allocate", 1, 60 * MIB), Op("free", 1)]
    ops += [Op("allocate", 2, 20 * MIB), Op("leave_pool"), Op("drop_pool", 1, 0, 1)]
    for conf, is_forgotten in [("", False), ("expandable_segments:True", True)]:
        real = record(Trial([*ops, Op("empty_cache")], conf, GIB, 0, 0))
        assert (real.blocks[0][2:4] != [1, 0]) == is_forgotten
