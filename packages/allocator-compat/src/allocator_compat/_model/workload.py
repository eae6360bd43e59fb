"""A recorded history as the model's input: requests and frees, with nothing of the outcome."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .._snapshot import DEFAULT_POOL, PoolId, Segment
from .history import History
from .pools import Lane
from .ranges import GROWTH, RELEASE, ImpossibleError
from .sizes import block_size, page_size, segment_size

# What a step does. DEFER is a free that waits for another stream. FAILED is a request that
# ran out of memory in the recording.
FREE, ALLOCATE, DEFER, EMPTY_CACHE, FAILED = range(5)
#: (what, the event's index, the block's handle, bytes requested, the lane's index). A handle is
#: the index of the block's request, or the complement of an older block's address.
Step = tuple[int, int, int, int, int]


@dataclass(frozen=True)
class Workload:
    history: History
    start: tuple[Segment, ...]
    lanes: list[Lane]
    steps: list[Step]
    #: The private pools that each empty_cache found abandoned, by its index.
    dead_pools: dict[int, list[PoolId]]
    #: The most that could be reserved, if the file shows it, and the same at each OOM.
    capacity: int | None
    oom_capacities: dict[int, int]
    #: The recorded outcome, sorted: (the index of the step that caused it, action, bytes).
    outcome: list[tuple[int, str, int]]
    #: The real address of the segment that each request made.
    bases: dict[int, int]

    @property
    def starts_empty(self) -> bool:
        return not any(segment.size_bytes for segment in self.start)

    def peak_requested(self) -> int:
        """The most that the program held at once, which no allocator can get below."""
        blocks = (block for segment in self.start for block in segment.blocks)
        sizes = {~b.address: b.requested_bytes for b in blocks if b.state == "allocated"}
        peak = total = sum(sizes.values())
        for what, _, handle, size, _ in self.steps:
            if what == ALLOCATE:
                sizes[handle] = size
                total += size
                peak = max(peak, total)
            elif what in (FREE, DEFER):
                total -= sizes.pop(handle, 0)
        return peak


@dataclass(frozen=True)
class _Burst:
    """Segment events with no request or free among them, and the request that follows at once."""

    releases: list[int]
    growths: list[int]
    request: int | None
    reserved_before: int


def read_workload(history: History, *, assume_pressure: bool = False) -> Workload:
    """Raises InputError if the history is impossible.

    A release looks the same under pressure as from empty_cache. It is pressure if the next
    request did not fit in the capacity. Where the file has no capacity, the release must also
    have that request's stack, unless `assume_pressure`.
    """
    events, changes = history.events, history.segments.changes
    bursts = list(_bursts(history))
    oom_capacities = _oom_capacities(history, bursts)
    known = [history.origin.capacity_bytes, *oom_capacities.values()]
    limit = max([history.peak_reserved, *filter(None, known)])
    is_known = capacity_shown = any(known)
    outcome, dead_pools, bases, pressed = [], {}, {}, set()
    for burst in bursts:
        request = burst.request
        if burst.releases and request is not None and _did_not_fit(history, burst, limit):
            stack = events[request].frames
            same_call = bool(stack) and all(events[i].frames == stack for i in burst.releases)
            no_stacks = not stack or not any(events[i].frames for i in burst.releases)
            if same_call or (no_stacks and is_known) or assume_pressure:
                pressed.add(request)
                capacity_shown = True
        if request in oom_capacities and not burst.releases:
            pressed.add(request)
        if burst.releases and request not in pressed:
            dead_pools[burst.releases[0]] = [changes[index].pool for index in burst.releases]
        for index in burst.releases + burst.growths:
            event = events[index]
            cause = index if request is None else request
            if event.action in RELEASE and request not in pressed:
                cause = burst.releases[0]
            elif event.action == "segment_alloc":
                bases[cause] = event.address
            outcome.append((cause, event.action, event.size_bytes))
    start = history.layout(0)
    # Where a segment was mapped later tells how far down its reservation reaches.
    marks = tuple(replace(s, size_bytes=0) for s in changes.values() if s.is_expandable)
    lanes = {Lane(s.stream, s.pool): None for s in (*start, *changes.values())}
    with history.checking():
        _check_addresses(history)
        steps, lane_list = _steps(history, start, list(lanes), dead_pools)
    _move_waits_into_requests(steps, history, pressed)
    return Workload(
        history,
        start + marks,
        lane_list,
        steps,
        dead_pools,
        limit if capacity_shown else None,
        oom_capacities,
        sorted(outcome),
        bases,
    )


def _bursts(history: History) -> Iterator[_Burst]:
    events, reserved = history.events, dict(history.segments.reserved())
    releases: list[int] = []
    growths: list[int] = []
    before = total = reserved[-1]
    for index in history.segments.indices:
        action = events[index].action
        if action == "oom" and index - 1 not in history.segments.changes:
            yield _Burst([], [], index, total)
        if index not in reserved:
            continue
        (growths if action in GROWTH else releases).append(index)
        total = reserved[index]
        if index + 1 not in reserved:
            following = events[index + 1].action if index + 1 < len(events) else None
            is_cause = following == "oom" or (following == "alloc" and bool(growths))
            yield _Burst(releases, growths, index + 1 if is_cause else None, before)
            releases, growths, before = [], [], total


def _oom_capacities(history: History, bursts: list[_Burst]) -> dict[int, int]:
    """Reserved plus the driver's free memory, but short of what would have served the request."""
    capacities, settings = {}, history.settings
    totals = dict(history.segments.reserved())
    for burst in bursts:
        if burst.request is not None and (event := history.events[burst.request]).action == "oom":
            last = max(burst.releases + burst.growths, default=None)
            reserved = burst.reserved_before if last is None else totals[last]
            size = block_size(event.size_bytes, settings)
            room = segment_size(size, settings) - 1
            if settings.expandable:
                room = max(room, size + page_size(False, settings))
            capacity = reserved + min(event.device_free_bytes or 0, room)
            capacities[burst.request] = min(capacity, history.origin.capacity_bytes or capacity)
            capacities[burst.request] = max(capacities[burst.request], reserved)
    return capacities


def _did_not_fit(history: History, burst: _Burst, capacity: int) -> bool:
    assert burst.request is not None
    changes, settings = history.segments.changes, history.settings
    if any(changes[index].pool != DEFAULT_POOL for index in burst.releases + burst.growths):
        return False  # graph capture begins with an empty_cache, and never releases
    if history.events[burst.request].action == "oom":
        return True
    if settings.gc_threshold and (settings.memory_fraction or history.origin.memory_fraction):
        return burst.reserved_before > settings.gc_threshold * capacity
    return burst.reserved_before + sum(changes[i].size_bytes for i in burst.growths) > capacity


def _check_addresses(history: History) -> None:
    ever = [*history.segments.start, *history.segments.changes.values()]
    spans = iter(sorted((s.address, s.address + s.size_bytes) for s in ever))
    start = end = 0
    for address in sorted({e.address for e in history.events if e.action == "alloc"}):
        while end <= address:
            start, end = next(spans, (address + 1, address + 2))
        if address < start:
            raise ImpossibleError(f"the block at {address:#x} is in no segment")


def _steps(
    history: History,
    start: tuple[Segment, ...],
    lanes: list[Lane],
    empties: dict[int, list[PoolId]],
) -> tuple[list[Step], list[Lane]]:
    events = history.events
    has_private = any(lane.pool != DEFAULT_POOL for lane in lanes)
    pools = history.segments.pools() if has_private else None
    numbers: dict[object, int] = {lane if pools else lane.stream: n for n, lane in enumerate(lanes)}
    live = {b.address: ~b.address for segment in start for b in segment.blocks if b.is_live}
    steps: list[Step] = []
    add, freeing = steps.append, None
    for index, event in enumerate(events):
        action, address = event.action, event.address
        if freeing is not None:
            if (address != freeing or action != "free_completed") and freeing in live:
                add((DEFER, index - 1, live[freeing], 0, 0))
            freeing = None
        if action == "free_requested":
            freeing = address
        elif action == "free_completed":
            if address not in live:
                raise ImpossibleError(f"event {index} frees {address:#x}, which is already free")
            add((FREE, index, live.pop(address), 0, 0))
        elif action == "alloc" or action == "oom":
            key = (event.stream, pools[index]) if pools else event.stream
            if key not in numbers:
                numbers[key] = len(lanes)
                lanes.append(Lane(event.stream, pools[index] if pools else DEFAULT_POOL))
            if action == "oom":
                add((FAILED, index, 0, event.size_bytes, numbers[key]))
                continue
            if address in live:
                raise ImpossibleError(f"event {index} allocates {address:#x}, which is in use")
            live[address] = index
            add((ALLOCATE, index, index, event.size_bytes, numbers[key]))
        elif index in empties:
            add((EMPTY_CACHE, index, 0, 0, 0))
    return steps, lanes


def _move_waits_into_requests(steps: list[Step], history: History, pressed: set[int]) -> None:
    """A request under pressure waits for all streams, so it is what completed these frees.

    They are recorded before it, where they would let the model serve it from the cache.
    """
    if not pressed:
        return
    events = history.events
    for place in [place for place, step in enumerate(steps) if step[1] in pressed]:
        while place and steps[place - 1][0] == FREE:
            index = steps[place - 1][1]
            if events[index - 1][:2] == ("free_requested", events[index].address):
                break
            steps[place - 1], steps[place] = steps[place], steps[place - 1]
            place -= 1
