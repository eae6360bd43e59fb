"""The allocator of the running process: `snapshot`, `stats` and `record_history`."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from .._files.schema import from_torch
from .._model.history import History
from .._shared.errors import InputError
from .._shared.launchers import detect
from .._snapshot import Origin, PoolId, Snapshot
from . import private

#: About 200 bytes each in a file, with Python stacks.
DEFAULT_MAX_ENTRIES = 100_000
ACTIONS = (
    *("alloc", "free_requested", "free_completed", "oom", "snapshot"),
    *("segment_alloc", "segment_free", "segment_map", "segment_unmap"),
)
#: The first torch that has each option of the history recorder.
HISTORY_OPTIONS = {
    "clear_history": "2.8",
    "compile_context": "2.8",
    "global_record_annotations": "2.8",
    "skip_actions": "2.11",
    "record_pinned_host_memory": "2.14",
}


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One device's counters. Those that this torch does not keep for it are None."""

    device: int
    allocated_bytes: int
    peak_allocated_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int
    #: What the tensors asked for, before rounding.
    requested_bytes: int | None
    #: Free blocks that cannot be released, because their segment has a live one.
    inactive_split_bytes: int | None
    alloc_retries: int | None
    ooms: int | None


class Recording:
    """What `record_history` yields."""

    def __init__(self) -> None:
        self._final: Snapshot | None = None

    @property
    def snapshot(self) -> Snapshot:
        """A fresh snapshot inside the block, and afterwards the one taken as it ended."""
        return snapshot() if self._final is None else self._final


@dataclass
class _Recorder:
    """The history that this package started: torch has one for the whole process."""

    options: dict[str, object]
    #: Actions that this torch cannot skip, and that `snapshot` drops instead.
    dropped: frozenset[str]
    users: int = 0


_recorder: _Recorder | None = None


def snapshot(device: Any = None, pool: Any = None) -> Snapshot:
    """The allocator's segments and history, of one device and one pool or of all.

    `device` is an index, a string or a torch.device. `pool` is a MemPool or a pool's id, where
    (0, 0) is the default pool. Raises NoAcceleratorError, or UnsupportedError on XPU before 2.11.

    >>> snapshot("cuda:0").save("now.pickle")  # doctest: +SKIP
    """
    backend = private.backend()
    index = None if device is None else _device_index(backend, device)
    pool_id = None if pool is None else _pool_id(pool)
    taken = from_torch(backend.snapshot(), "snapshot")
    segments = [segment for segment in taken.segments if index in (None, segment.device)]
    traces = {number: trace for number, trace in taken.traces.items() if index in (None, number)}
    used = {segment.device for segment in segments}
    origin = identify()
    if len(used) == 1 and pool_id is None:  # asking an unused device would make a context on it
        (only,) = used
        free, total = backend.module.mem_get_info(only)
        reserved = sum(segment.size_bytes for segment in segments)
        origin = with_memory(origin, only, total, free, reserved, backend.memory_fraction(only))
    if pool_id is not None:
        segments = [segment for segment in segments if segment.pool == pool_id]
        for number, trace in traces.items():
            pools = History(taken, number).segments.pools()
            traces[number] = tuple(e for e, at in zip(trace, pools, strict=True) if at == pool_id)
    if _recorder is not None and (dropped := _recorder.dropped):
        traces = {n: tuple(e for e in t if e.action not in dropped) for n, t in traces.items()}
    traces = {number: trace for number, trace in traces.items() if trace}
    return replace(taken, segments=tuple(segments), traces=traces, origin=origin)


def stats(device: Any = None) -> Stats:
    """The counters of a device, by default the current one. Raises NoAcceleratorError."""
    backend = private.backend()
    index = backend.module.current_device() if device is None else _device_index(backend, device)
    backend.module.init()  # until then torch gives no counters at all
    counters = backend.module.memory_stats(index)
    return Stats(
        device=index,
        allocated_bytes=counters["allocated_bytes.all.current"],
        peak_allocated_bytes=counters["allocated_bytes.all.peak"],
        reserved_bytes=counters["reserved_bytes.all.current"],
        peak_reserved_bytes=counters["reserved_bytes.all.peak"],
        requested_bytes=counters.get("requested_bytes.all.current"),
        inactive_split_bytes=counters.get("inactive_split_bytes.all.current"),
        alloc_retries=counters.get("num_alloc_retries"),
        ooms=counters.get("num_ooms"),
    )


@contextlib.contextmanager
def record_history(
    *,
    max_entries: int | None = None,
    context: Literal["state", "alloc", "all"] | None = "all",
    stacks: Literal["python", "all"] = "python",
    clear_history: bool = False,
    skip_actions: Sequence[str] = (),
    compile_context: bool = False,
    global_record_annotations: bool = False,
    record_pinned_host_memory: bool = False,
) -> Iterator[Recording]:
    """Record every device's allocations inside the block. The options are torch's own.

    A history that is already running is joined and left running. Raises UnsupportedError,
    naming the first torch that has it, for an option that cannot be emulated.

    >>> with record_history() as recording:  # doctest: +SKIP
    ...     train_step()
    >>> recording.snapshot.save("step.pickle")  # doctest: +SKIP
    """
    options = history_options(max_entries, context, stacks)
    if isinstance(skip_actions, str) or not set(skip_actions) <= set(ACTIONS):
        raise InputError(f"skip_actions must be a list from {ACTIONS}, not {skip_actions!r}")
    extras = {
        "skip_actions": list(skip_actions),
        "compile_context": compile_context,
        "global_record_annotations": global_record_annotations,
        "record_pinned_host_memory": record_pinned_host_memory,
    }
    options |= {name: value for name, value in extras.items() if value}
    recording = Recording()
    with history(private.backend(), options, clear=clear_history, warn=True):
        try:
            yield recording
        except BaseException:
            # After a device fault the snapshot fails too, and must not hide the first error.
            with contextlib.suppress(RuntimeError):
                recording._final = snapshot()
            raise
        recording._final = snapshot()  # stopping the history erases it


def history_options(max_entries: int | None, context: str | None, stacks: str) -> dict[str, object]:
    if max_entries is not None and (type(max_entries) is not int or max_entries < 1):
        raise InputError(f"max_entries must be a whole number from 1, not {max_entries!r}")
    if context not in (None, "state", "alloc", "all"):
        raise InputError(f"context must be 'state', 'alloc', 'all' or None, not {context!r}")
    if stacks not in ("python", "all"):
        raise InputError(f"stacks must be 'python' or 'all', not {stacks!r}")
    return {"max_entries": max_entries or sys.maxsize, "context": context, "stacks": stacks}


@contextlib.contextmanager
def history(
    backend: private.Backend, options: dict[str, object], *, clear: bool = False, warn: bool = False
) -> Iterator[None]:
    """Keep the history running until its last user leaves.

    A second user does not change its options: resizing torch's ring buffer scrambles it.
    """
    global _recorder
    wanted = _fit_to(backend, options)
    backend.module.init()
    is_foreign = _recorder is None and backend.is_recording()
    if _recorder is None and not is_foreign:
        backend.record_history("all", **wanted.options)
        _recorder = wanted
    elif clear:  # stopping clears on every torch, so this needs no `clear_history`
        backend.record_history(None)
        backend.record_history("all", **(_recorder or wanted).options)
    if warn and (
        (is_foreign and not clear) or (_recorder and replace(_recorder, users=0) != wanted)
    ):
        message = "a memory history is already being recorded, and keeps its own options"
        warnings.warn(message, stacklevel=5)
    recorder = _recorder or wanted
    recorder.users += 1
    try:
        yield
    finally:
        recorder.users -= 1
        if recorder is _recorder and not recorder.users:
            _recorder = None
            backend.record_history(None)


def identify(rank: int | None = None) -> Origin:
    identity = detect(rank)
    return Origin(
        rank=identity.rank,
        host=identity.host,
        torch_version=str(private.torch_module().__version__),
    )


def with_memory(
    origin: Origin, device: int, total: int, free: int, reserved: int, fraction: float | None
) -> Origin:
    return replace(
        origin,
        device=device,
        total_bytes=total,
        capacity_bytes=min(reserved + free, round(total * (fraction or 1))),
        external_bytes=max(0, total - free - reserved),
        memory_fraction=fraction,
    )


def _fit_to(backend: private.Backend, options: dict[str, Any]) -> _Recorder:
    options, known, dropped = dict(options), backend.history_options(), frozenset[str]()
    # Dropping events afterwards gives the same history, unless they took room in a bounded one.
    if "skip_actions" not in known and options["max_entries"] == sys.maxsize:
        dropped = frozenset(options.pop("skip_actions", ()))
    # torch accepts these two names, and records the events all the same.
    dropped |= {"segment_map", "segment_unmap"}.intersection(options.get("skip_actions", ()))
    for name in options.keys() - known:
        since = HISTORY_OPTIONS.get(name) if backend.name == "cuda" else None
        raise private.lacks(f"history option {name} for {backend.name}", since)
    return _Recorder(options, dropped)


def _device_index(backend: private.Backend, device: Any) -> int:
    index = device
    if type(device) is not int:
        try:
            parsed = private.torch_module().device(device)
        except (RuntimeError, TypeError):
            raise InputError(f"device: cannot read {device!r}") from None
        if parsed.type != backend.name:
            raise InputError(f"device: {device} is not a {backend.name} device")
        index = backend.module.current_device() if parsed.index is None else parsed.index
    if not 0 <= index < backend.module.device_count():
        raise InputError(f"device: {device} is not among the {backend.module.device_count()} here")
    return int(index)


def _pool_id(pool: Any) -> PoolId:
    pair = getattr(pool, "id", pool)
    if not isinstance(pair, tuple | list) or list(map(type, pair)) != [int, int]:
        raise InputError(f"pool must be a MemPool or a pair of whole numbers, not {pool!r}")
    return pair[0], pair[1]
