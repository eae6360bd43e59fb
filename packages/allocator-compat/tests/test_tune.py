import pytest
import scenarios
from reference_allocator import GIB, MIB, ReferenceAllocator

from allocator_compat import replay, tune


def test_the_line_to_export_really_avoids_the_oom(as_snapshot):
    result = tune(as_snapshot(scenarios.pinned().snapshot()))
    (device,) = result.devices
    # 100 + 600 + 600 as recorded; 704 live is 720 in pages of 20.
    assert (device.baseline_min_capacity_bytes, device.min_capacity_bytes) == (
        1300 * MIB,
        720 * MIB,
    )
    assert "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True" in str(result)
    assert "gets past the allocation that failed" in device.summary
    assert scenarios.pinned(expandable=True).events[-1]["action"] == "alloc"


@pytest.mark.parametrize("pool", [(0, 0), (1, 0)])
def test_advising_expandable_segments_warns_of_torchs_fault_with_private_pools(as_snapshot, pool):
    real = ReferenceAllocator(GIB)
    real.malloc(100 * MIB, pool=pool)
    real.free(real.malloc(600 * MIB))
    real.malloc(4 * MIB)
    real.malloc(600 * MIB)
    (device,) = tune(as_snapshot(real.snapshot())).devices
    assert device.conf == "expandable_segments:True"
    assert any("outlives the pool" in note for note in device.notes) == (pool != (0, 0))


def test_in_a_shortage_it_says_how_much_must_go(cli, cli_json, write):
    path = write(scenarios.too_large().snapshot())
    (device,) = cli_json("tune", path)["devices"]
    # Eleven layers of 100 and one scratch segment of 20, in 1034.
    assert (device["conf"], device["excess_bytes"]) == (None, (1120 - 1034) * MIB)
    assert "86.00 MiB must go" in device["summary"]
    assert cli("tune", path, "--check")[0] == 1
    assert cli("tune", path, "--check", "--capacity", "2GiB")[0] == 0


def test_a_setting_that_helps_too_little_is_not_recommended(as_snapshot):
    (device,) = tune(as_snapshot(scenarios.pinned().snapshot()), capacity="700MiB").devices
    assert (device.conf, device.excess_bytes) == (None, 20 * MIB)


def test_nothing_is_recommended_when_the_error_exceeds_the_gain(as_snapshot):
    (device,) = tune(as_snapshot(scenarios.pinned().snapshot(last=1))).devices
    assert device.self_check.error_bytes == (1300 - 720) * MIB
    assert (device.conf, device.excess_bytes) == (None, None)
    assert device.summary.startswith("Cannot tell")


def test_a_trace_with_no_waste_needs_no_setting(as_snapshot):
    real = ReferenceAllocator()
    real.malloc(GIB)
    (device,) = tune(as_snapshot(real.snapshot())).devices
    assert (device.conf, device.min_capacity_bytes) == (None, GIB)
    assert device.summary.startswith("No setting helps")


def test_other_recorded_settings_are_kept_in_the_line(as_snapshot):
    raw = scenarios.pinned().snapshot()
    raw["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"] = "pinned_num_register_threads:8"
    conf = tune(as_snapshot(raw)).devices[0].conf
    assert conf == "pinned_num_register_threads:8,expandable_segments:True"


def test_a_harmful_recorded_setting_is_dropped(as_snapshot):
    real = ReferenceAllocator(divisions=2)
    real.malloc(130 * MIB)  # rounded to 192
    (device,) = tune(as_snapshot(real.snapshot())).devices
    assert (device.conf, device.min_capacity_bytes) == ("expandable_segments:False", 130 * MIB)


@pytest.mark.parametrize(
    ("name", "before", "after"), [("decomfl-full", 1782, 1704), ("cs336-small-full", 3606, 3114)]
)
def test_real_traces_give_the_figures_of_an_independent_simulation(real, name, before, after):
    (device,) = tune(real(name)).devices
    assert (device.baseline_min_capacity_bytes, device.min_capacity_bytes) == (
        before * MIB,
        after * MIB,
    )


def test_a_smaller_capacity_that_happens_to_work_does_not_hide_the_oom(as_snapshot):
    real = ReferenceAllocator(912 * MIB)
    real.free(real.malloc(450 * MIB))
    second = real.malloc(460 * MIB)  # under 910 this releases the first, which then is not pinned
    real.malloc(4 * MIB)
    real.free(second)
    assert real.malloc(470 * MIB) is None
    (device,) = tune(as_snapshot(real.snapshot())).devices
    assert device.baseline_min_capacity_bytes == (450 + 470) * MIB


def test_under_a_fraction_expandable_segments_need_room_for_the_whole_request(as_snapshot):
    real = ReferenceAllocator(GIB, expandable=True)
    real.malloc(10 * MIB)
    real.malloc(30 * MIB)  # lacks one page of 20, but torch checks 20 + 30 against the limit
    snapshot = as_snapshot(scenarios.stamped(real, total_bytes=2 * GIB, memory_fraction=0.5))
    assert tune(snapshot).devices[0].baseline_min_capacity_bytes == 50 * MIB
    assert replay(snapshot, capacity=48 * MIB).devices[0].oom


@pytest.mark.parametrize("expandable", [False, True])
def test_a_limit_that_the_file_does_not_show_is_not_guessed_high(as_snapshot, expandable):
    real = ReferenceAllocator(500 * MIB, expandable=expandable)
    real.malloc(400 * MIB)
    real.malloc(400 * MIB)
    real.events[-1]["device_free"] = 10 * GIB  # as under a memory fraction
    snapshot = as_snapshot(real.snapshot())
    (device,) = tune(snapshot).devices
    assert (device.capacity_bytes, device.excess_bytes) == (400 * MIB, 400 * MIB)
    assert "give --capacity" in device.notes[0]
    assert replay(snapshot).devices[0].oom


def test_a_what_if_says_that_the_recording_itself_is_not_exact(as_snapshot):
    real = ReferenceAllocator(max_split_mb=64)
    real.free(real.malloc(100 * MIB))
    real.malloc(4 * MIB)
    snapshot = as_snapshot(real.snapshot() | {"allocator_settings": {}})
    for result in (tune(snapshot), replay(snapshot, capacity="1GiB")):
        assert "departs from the recording itself at event 5" in result.devices[0].notes[0]


def test_a_what_if_says_that_its_capacity_is_inferred(as_snapshot):
    real = ReferenceAllocator(100 * MIB)
    real.free(real.malloc(60 * MIB, "a.py:1:f"))
    real.malloc(80 * MIB, "a.py:2:f")
    (device,) = replay(as_snapshot(real.snapshot()), conf="max_split_size_mb:32").devices
    assert device.capacity_bytes == 80 * MIB and "shows pressure but no limit" in device.notes[0]
