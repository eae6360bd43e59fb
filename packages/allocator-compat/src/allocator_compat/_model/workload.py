"""A recorded history as the model's input: requests and frees, with nothing of the outcome."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .._snapshot import DEFAULT_POOL, Event, PoolId, Segment
from .history import History
from .pools import Lane
from .ranges import GROWTH, RELEASE, ImpossibleError
from .sizes import SMALL_REQUEST, block_size, page_size, round_up, segment_size

# What a step does. DEFER is a free that waits for another stream. FAILED is a request that
# ran out of memory in the recording.
FREE, ALLOCATE, DEFER, EMPTY_CACHE, FAILED = range(5)
#: (what, the event's index, the block's handle, bytes requested, the lane's index). A handle is
#: the index of the block's request, or the complement of an older block's address.
Step = tuple[int, int, int, int, int]
_UNNAMED: PoolId = (-1, -1)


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


@dataclass(frozen=True)
class Guesses:
    """What a history leaves open. The defaults are the likelier answers."""

    #: A release before a request that did not fit was pressure, though no stack says so.
    pressure: bool = False
    #: An OOM that released nothing came during graph capture, in a pool that it does not name.
    oom_in_capture: bool = False


def read_workload(history: History, guesses: Guesses) -> Workload:
    """Raises InputError if the history is impossible."""
    events, changes = history.events, history.segments.changes
    bursts = list(_bursts(history))
    oom_capacities = _oom_capacities(history, bursts)
    known = [*filter(None, [history.origin.capacity_bytes]), *oom_capacities.values()]
    limit = max([history.peak_reserved, *known])
    outcome, dead_pools, bases, oom_pools, pressed = [], {}, {}, {}, set()
    for burst in bursts:
        request = burst.request
        if request is not None and _was_pressed(history, burst, limit, bool(known), guesses):
            pressed.add(request)
        elif burst.releases:
            dead_pools[burst.releases[0]] = [changes[index].pool for index in burst.releases]
        own = burst.growths + (burst.releases if request in pressed else [])
        if request in oom_capacities and own:
            oom_pools[request] = changes[own[0]].pool
        elif request in oom_capacities and guesses.oom_in_capture and events[request].pool is None:
            oom_pools[request] = _UNNAMED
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
    marks = tuple(replace(s, size_bytes=0, blocks=()) for s in changes.values() if s.is_expandable)
    lanes = {Lane(s.stream, s.pool): None for s in (*start, *changes.values())}
    with history.checking():
        _check_addresses(history)
        steps, lane_list = _steps(history, start, list(lanes), dead_pools, oom_pools)
    _move_waits_into_requests(steps, history, pressed)
    return Workload(
        history,
        start + marks,
        lane_list,
        steps,
        dead_pools,
        limit if known or pressed else None,
        oom_capacities,
        sorted(outcome),
        bases,
    )


def _bursts(history: History) -> Iterator[_Burst]:
    events, reserved = history.events, dict(history.segments.reserved())
    releases: list[int] = []
    growths: list[int] = []
    before = total = reserved[-1]
    last_request = None
    for index in history.segments.indices:
        action = events[index].action
        if action == "oom" and index != last_request:
            yield _Burst([], [], index, total)
        if index not in reserved:
            continue
        (growths if action in GROWTH else releases).append(index)
        total = reserved[index]
        # Between its attempts, a request waits for other streams, which completes their frees.
        after = index + 1
        while after < len(events) and events[after].action == "free_completed":
            after += 1
        if after not in reserved:
            following = events[after].action if after < len(events) else None
            is_cause = following == "oom" or (following == "alloc" and bool(growths))
            yield _Burst(releases, growths, after if is_cause else None, before)
            last_request = after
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
                room = max(room, round_up(size, page_size(size <= SMALL_REQUEST, settings)) - 1)
            capacity = reserved + min(event.device_free_bytes or 0, room)
            capacities[burst.request] = min(capacity, history.origin.capacity_bytes or capacity)
            capacities[burst.request] = max(capacities[burst.request], reserved)
    return capacities


def _was_pressed(
    history: History, burst: _Burst, capacity: int, is_known: bool, guesses: Guesses
) -> bool:
    """A release looks the same under pressure as from empty_cache.

    It is pressure if the request did not fit, and has the release's stack. Without stacks, it
    takes a capacity that the file states.
    """
    assert burst.request is not None
    request = history.events[burst.request]
    if not burst.releases:
        return request.action == "oom"
    stacks = [history.events[index].frames for index in burst.releases]
    if request.frames and any(stacks):
        is_likely = all(stack == request.frames for stack in stacks)
    else:
        is_likely = is_known
    if burst.releases[0] == 0:  # the history begins inside it, after the wait that led to it
        is_likely = False
    return (is_likely or guesses.pressure) and _did_not_fit(history, burst, capacity)


def _did_not_fit(history: History, burst: _Burst, capacity: int) -> bool:
    assert burst.request is not None
    changes, settings = history.segments.changes, history.settings
    if len({changes[index].pool for index in burst.releases + burst.growths}) > 1:
        return False  # graph capture begins with an empty_cache, and then releases only its own
    if history.events[burst.request].action == "oom":
        return True
    if settings.gc_threshold and (settings.memory_fraction or history.origin.memory_fraction):
        return burst.reserved_before > settings.gc_threshold * capacity
    return burst.reserved_before + sum(changes[i].size_bytes for i in burst.growths) > capacity


def _check_addresses(history: History) -> None:
    ever = [*history.segments.start, *history.segments.changes.values()]
    spans = iter(sorted((s.address, s.address + s.size_bytes) for s in ever))
    start = end = 0
    for address in sorted(set(history.addresses) - {-1}):
        while end <= address:
            start, end = next(spans, (address + 1, address + 2))
        if address < start:
            raise ImpossibleError(f"the block at {address:#x} is in no segment")


def _steps(
    history: History,
    start: tuple[Segment, ...],
    lanes: list[Lane],
    empties: dict[int, list[PoolId]],
    oom_pools: dict[int, PoolId],
) -> tuple[list[Step], list[Lane]]:
    events = history.events
    named = {*(lane.pool for lane in lanes), *oom_pools.values()}
    named.update(events[index].pool or DEFAULT_POOL for index in history.ooms)
    pools = history.segments.pools() if named - {DEFAULT_POOL} else []
    for index, pool in oom_pools.items() if pools else ():
        pools[index] = pool
    numbers: dict[object, int] = {lane if pools else lane.stream: n for n, lane in enumerate(lanes)}
    live = {b.address: ~b.address for segment in start for b in segment.blocks if b.is_live}
    steps: list[Step] = []
    add, freeing = steps.append, None
    for index, event, address in zip(itertools.count(), events, history.addresses):
        action = event.action
        if freeing is not None:
            # The usual case first, without a call: the two events of one free share a stack.
            is_usual = action == "free_completed" and freeing.frames is event.frames
            if not (is_usual and freeing.address == address) and (
                not _is_immediate(freeing, event) and freeing.address in live
            ):
                add((DEFER, index - 1, live[freeing.address], 0, 0))
            freeing = None
        if action == "free_requested":
            freeing = event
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


def _is_immediate(first: Event, second: Event) -> bool:
    """Whether one call made both events of a free. A later one brings its own stack."""
    return (
        second.action == "free_completed"
        and first.address == second.address
        and (first.frames is second.frames or not (first.frames and second.frames))
        and first.action == "free_requested"
    )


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
            if index and _is_immediate(events[index - 1], events[index]):
                break
            steps[place - 1], steps[place] = steps[place], steps[place - 1]
            place -= 1
