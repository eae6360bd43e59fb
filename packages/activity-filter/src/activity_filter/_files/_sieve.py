"""The one pass that every cut makes: keep the chosen events in order, and prune the flows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from .._activities import MIXED, STEP_PREFIX, TYPES, step_number
from .._selection import UNKNOWN, Selection
from ._events import ACTIVITY_OF, FLOW_PHASES, METADATA, Chunk, Event, activity_of
from ._flows import FlowJoin
from ._spool import Spool
from ._writer import SEPARATOR

#: A further condition on an event, given its type. Metadata and flows are not asked.
Condition = Callable[[Event, str], bool]


class Sieve(contextlib.ExitStack):
    """`add` every chunk, then take the `batches`. Step markers pass any selection."""

    def __init__(self, folder: Path, selection: Selection, condition: Condition | None) -> None:
        super().__init__()
        self.events_in = self.events_out = 0
        self._selection, self._condition = selection, condition
        self._whole = selection.ordinary & selection.communication
        self._unwanted = (TYPES | {UNKNOWN}) - selection.types
        self._kept = self.enter_context(Spool(folder))
        self._join = FlowJoin(self.enter_context(Spool(folder)), self.enter_context(Spool(folder)))
        self._dropped_any = False

    def add(self, chunk: Chunk) -> None:
        events = chunk.events
        kept: list[int] = []
        slices, flows = [], []
        for index in self._candidates(events):
            event = events[index]
            if event.ph in FLOW_PHASES:
                flows.append(len(kept))
            elif (activity := activity_of(event)) != METADATA:
                if activity not in self._whole and not self._chosen_by_name(activity, event.name):
                    continue
                if self._condition is not None and not self._condition(event, activity):
                    continue
                if event.ph != "i":
                    slices.append(event)
            kept.append(index)
        self.events_in += len(events)
        self.events_out += len(kept)
        self._dropped_any |= len(kept) < len(events)
        if not kept:
            return
        self._join.add(slices, [events[kept[position]] for position in flows])
        if not flows and len(kept) == len(events):
            self._kept.append(([chunk.array[1:-1]], flows))
            return
        raw = chunk.raw
        parts = [raw[index] for index in kept]
        self._kept.append((parts if flows else [SEPARATOR.join(parts)], flows))

    def batches(self) -> Iterator[bytes]:
        verdicts = iter(self._join.verdicts()) if self._dropped_any else None
        for parts, flows in self._kept:
            if verdicts is not None:
                for position in flows:
                    if not next(verdicts):
                        parts[position] = None
                        self.events_out -= 1
            yield SEPARATOR.join(filter(None, parts))

    def _candidates(self, events: list[Event]) -> list[int]:
        """Most events of a large trace are of an unwanted type; this rules them out cheaply."""
        unwanted = {cat for cat in {e.cat for e in events} if ACTIVITY_OF[cat] in self._unwanted}
        return [
            index
            for index, event in enumerate(events)
            if event.cat not in unwanted or event.ph != "X" or STEP_PREFIX in event.name
        ]

    def _chosen_by_name(self, activity: str, name: str) -> bool:
        return activity in MIXED and (
            self._selection.holds(activity, name) or step_number(activity, name) is not None
        )
