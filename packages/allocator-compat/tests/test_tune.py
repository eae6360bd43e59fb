import pytest
import scenarios
from reference_allocator import GIB, MIB, ReferenceAllocator

from allocator_compat import tune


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
    assert "expandable segments" in device.unconfirmed_rules
    assert scenarios.pinned(expandable=True).events[-1]["action"] == "alloc"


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
