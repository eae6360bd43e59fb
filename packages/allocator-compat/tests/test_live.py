import sys
from types import SimpleNamespace

import pytest
import torch
from reference_allocator import MIB

import allocator_compat
from allocator_compat import (
    NoAcceleratorError,
    UnsupportedError,
    load,
    record_history,
    replay,
    snapshot,
    stats,
)


def test_a_recorded_history_replays_exactly_and_saves(gpu, tmp_path):
    with record_history() as recording:
        gpu.free(gpu.malloc(60 * MIB))
        kept = [gpu.malloc(size) for size in (100, 3 * MIB, 70 * MIB)]
    assert not gpu.is_recording()
    recording.snapshot.save(tmp_path / "step.pickle")
    saved = load(tmp_path / "step.pickle")
    sizes = [event.size_bytes for event in saved.traces[gpu.index] if event.action == "alloc"]
    assert sizes == [60 * MIB, 100, 3 * MIB, 70 * MIB] and kept
    assert saved.origin.torch_version == torch.__version__
    assert replay(saved).devices[0].exact


def test_stats_agree_with_the_snapshot(gpu):
    kept = gpu.malloc(30 * MIB)
    counters, taken = stats(), snapshot(gpu.index)
    assert counters.reserved_bytes == taken.reserved_bytes >= 30 * MIB and kept
    assert counters.allocated_bytes == taken.live_bytes


def test_skipped_actions_are_absent_on_every_torch(gpu):
    with record_history(skip_actions=["free_requested"]) as recording:
        gpu.free(gpu.malloc(MIB))
    actions = {event.action for event in recording.snapshot.traces[gpu.index]}
    assert "free_completed" in actions and "free_requested" not in actions


def test_maps_are_skipped_although_torch_records_them(fake):
    fake.allocators[0].expandable = True
    with record_history(skip_actions=["segment_map"]) as recording:
        fake.skipped = []
        fake.malloc(MIB)
    assert [event.action for event in recording.snapshot.traces[0]] == ["alloc"]


def test_the_history_outlives_an_error(gpu):
    with pytest.raises(torch.OutOfMemoryError), record_history() as recording:
        gpu.malloc(1 << 42)
    assert allocator_compat.explain(recording.snapshot).verdict == "shortage"


def test_an_inner_block_joins_the_history_and_can_clear_it(gpu):
    with record_history() as outer:
        gpu.free(gpu.malloc(111))
        with record_history(clear_history=True):
            gpu.free(gpu.malloc(222))
        with (
            pytest.warns(UserWarning, match="keeps its own options"),
            record_history(max_entries=1),
        ):
            gpu.free(gpu.malloc(333))
    events = outer.snapshot.traces[gpu.index]
    assert [event.size_bytes for event in events if event.action == "alloc"] == [222, 333]


def test_a_history_that_the_program_started_is_left_running(fake):
    torch.cuda.memory._record_memory_history(max_entries=77)
    with pytest.warns(UserWarning, match="already being recorded"), record_history():
        pass
    assert (len(fake.calls), fake.limit) == (1, 77)


@pytest.mark.parametrize("which", [1, "cuda:1", torch.device("cuda", 1)])
def test_a_device_is_a_device_and_never_a_pool(fake, which):
    with record_history():
        fake.malloc(30 * MIB, device=0, pool=(1, 0))
        fake.malloc(40 * MIB, device=1)
        assert snapshot().devices == (0, 1)
        taken = snapshot(which)
    assert (taken.devices, taken.reserved_bytes) == ((1,), 40 * MIB)
    assert (taken.origin.device, taken.origin.external_bytes) == (1, 400 * MIB)


@pytest.mark.parametrize(
    ("pool", "size"), [((0, 0), 30), ((0, 5), 40), (SimpleNamespace(id=(0, 5)), 40)]
)
def test_a_pool_selects_its_segments_and_its_events(fake, pool, size):
    with record_history():
        fake.malloc(30 * MIB)
        fake.malloc(40 * MIB, pool=(0, 5))
        taken = snapshot(pool=pool)
    assert taken.reserved_bytes == size * MIB
    assert [event.size_bytes for event in taken.traces[0]] == [size * MIB] * 2


@pytest.mark.parametrize(
    ("option", "since"),
    [
        ({"compile_context": True}, "2.8"),
        ({"global_record_annotations": True}, "2.8"),
        ({"skip_actions": ["alloc"], "max_entries": 10}, "2.11"),
        ({"record_pinned_host_memory": True}, "2.14"),
    ],
)
def test_an_option_reaches_torch_or_names_the_first_torch_with_it(fake, option, since):
    if torch.__version__ >= since:
        with record_history(**option):
            assert next(iter(option.values())) in fake.calls[0][4:]
    else:
        with pytest.raises(UnsupportedError, match=f"first torch that has it is {since}$"):
            record_history(**option).__enter__()
        assert fake.calls == []


def test_xpu_is_used_where_there_is_no_cuda(fake, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    for name in ("current_device", "init", "is_initialized", "mem_get_info", "memory_stats"):
        monkeypatch.setattr(torch.xpu, name, getattr(torch.cuda, name))
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    monkeypatch.setattr(torch.xpu.memory, "get_per_process_memory_fraction", lambda n: 1.0, False)
    monkeypatch.setattr(torch._C, "_xpu_memorySnapshot", fake._snapshot, raising=False)
    monkeypatch.setattr(torch._C, "_xpu_recordMemoryHistory", fake._record, raising=False)
    fake.malloc(30 * MIB)
    assert stats("xpu:0").reserved_bytes == 30 * MIB
    if torch.__version__ >= "2.11":
        with record_history() as recording:
            fake.malloc(40 * MIB)
        assert replay(recording.snapshot).devices[0].peak_reserved_bytes == 70 * MIB
    else:
        with pytest.raises(
            UnsupportedError, match=r"for xpu; the first torch that has it is 2\.11"
        ):
            snapshot()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: snapshot(2), "not among the 2 here"),
        (lambda: snapshot("cpu"), "not a cuda device"),
        (lambda: stats("gpu0"), "cannot read 'gpu0'"),
        (lambda: snapshot(pool=1), "a MemPool or a pair"),
        (lambda: record_history(max_entries=0).__enter__(), "max_entries"),
        (lambda: record_history(skip_actions=["free"]).__enter__(), "skip_actions"),
    ],
)
def test_a_bad_argument_is_named(fake, call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("call", [snapshot, stats, lambda: record_history().__enter__()])
def test_with_no_accelerator_the_error_says_so(call, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(NoAcceleratorError, match="there is no accelerator"):
        call()


def test_with_no_torch_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="pip install torch"):
        snapshot()
