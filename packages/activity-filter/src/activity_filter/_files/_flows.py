"""Deciding which flow events stay, given the slices that stay.

An end of a flow belongs to the slice that starts at its pid, tid and ts, and may be anywhere in
the file. So the kept slices and the flows are spooled, and joined after the last event.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator

from .._activities import LAUNCHES, ON_DEVICE
from ._events import ACTIVITY_OF, AUTOGRAD_FLOWS, LAUNCH_FLOWS, Event, Track
from ._spool import Spool

#: How many flow events are matched in one scan of the kept slices. It sets the memory.
JOIN_SIZE = 250_000

# Several slices can start together, such as a kernel and the annotation around it. A slice's
# role tells them apart: its correlation, or one of these.
_OP, _UNCORRELATED, _ANY = -10, -11, -12
_WORK = (LAUNCHES | ON_DEVICE | {"CUDA_PROFILER_RANGE"}) - {"GPU_USER_ANNOTATION"}


class FlowJoin:
    def __init__(self, slices: Spool, flows: Spool) -> None:
        self._slices, self._flows = slices, flows

    def add(self, kept_slices: Iterable[Event], flows: Iterable[Event]) -> None:
        # Files from 2021 give a tid as a string in a slice and as a number in its flow.
        places, roles = array("q"), array("q")
        for event in kept_slices:
            places.append(hash((event.pid, str(event.tid), event.ts)))
            role = event.args and event.args.correlation
            if type(role) is not int:
                activity = ACTIVITY_OF[event.cat]
                role = _OP if activity == "CPU_OP" else _UNCORRELATED if activity in _WORK else _ANY
            roles.append(hash(role))
        if places:
            self._slices.append((places.tobytes(), roles.tobytes()))
        ends = [
            (hash((flow.pid, str(flow.tid), flow.ts)), flow.cat, flow.id, flow.ph == "s")
            for flow in flows
        ]
        if ends:
            self._flows.append(ends)

    def verdicts(self) -> bytearray:
        """For each flow event in order, whether it stays.

        It does if its slice does, unless the flow had another side and has lost all of it.
        A graph replay is one start with many ends, and keeps those whose kernels stay.
        """
        bound = bytearray()
        batch: list[tuple[int, Track]] = []
        for place, cat, flow_id, _ in self._ends():
            role = flow_id if cat in LAUNCH_FLOWS else _OP if cat in AUTOGRAD_FLOWS else _ANY
            batch.append((place, role))
            if len(batch) == JOIN_SIZE:
                bound += self._bound(batch)
                batch.clear()
        bound += self._bound(batch)
        if not any(bound) or all(bound):
            return bound

        # Four bits a flow: start and end, each lost and kept. Ids are dense, so 16 share a word.
        sides: defaultdict[str, defaultdict[object, int]] = defaultdict(lambda: defaultdict(int))
        for stays, (_, cat, flow_id, is_start) in zip(bound, self._ends(), strict=True):
            word, shift = _slot(flow_id)
            sides[cat][word] |= 1 << (shift + 2 * is_start + stays)
        for index, (_, cat, flow_id, is_start) in enumerate(self._ends()):
            if bound[index]:
                word, shift = _slot(flow_id)
                bound[index] = (sides[cat][word] >> (shift + 2 * (not is_start))) & 3 != 1
        return bound

    def _ends(self) -> Iterator[tuple[int, str, Track, bool]]:
        for ends in self._flows:
            yield from ends

    def _bound(self, batch: list[tuple[int, Track]]) -> bytes:
        wanted = {place for place, _ in batch}
        found: set[int] = set()
        for record in self._slices if wanted else ():
            places, roles = (memoryview(column).cast("q") for column in record)
            if not wanted.isdisjoint(places):
                for place, role in zip(places, roles, strict=True):
                    if place in wanted:
                        found.add(place ^ role)
                        found.add(place ^ _ANY)
        return bytes(
            place ^ hash(role) in found or (role != _OP and place ^ _UNCORRELATED in found)
            for place, role in batch
        )


def _slot(flow_id: Track) -> tuple[object, int]:
    return (flow_id >> 4, (flow_id & 15) * 4) if isinstance(flow_id, int) else (flow_id, 0)
