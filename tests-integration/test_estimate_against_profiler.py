"""allocator-compat's estimate beside the profiler's own memory events for the same step."""

import gzip
import itertools
import json

import pytest

import activity_filter
import allocator_compat
import training


def profiled_peak_bytes(work, folder):
    with activity_filter.profile("cpu", dir=folder, profile_memory=True) as profiler:
        work()
    events = json.loads(gzip.decompress(profiler.paths[0].read_bytes()))["traceEvents"]
    changes = sorted((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"])
    return max(itertools.accumulate(change["args"]["Bytes"] for change in changes))


@pytest.mark.ranks(1, timeout=400, backend="gloo")
def test_the_peak_of_two_steps_agrees(tmp_path):
    def work():
        step = training.build_step(None)
        step()
        step()

    # One rank only: the profiler misses what gloo's own threads allocate and free.
    estimate = allocator_compat.estimate(work)
    assert estimate.peak_requested_bytes == pytest.approx(
        profiled_peak_bytes(work, tmp_path), rel=0.01
    )
