"""The recorded run as the model sees it, which every what-if starts from and is checked against."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from .._model.history import History, histories
from .._model.simulation import Run, Scenario, simulate
from .._model.workload import Guesses, Workload, read_workload
from .._settings import UNLIMITED, Settings
from .._shared.errors import InputError
from .._shared.sizes import parse_size
from .._snapshot import DEFAULT_POOL, Snapshot


@dataclass(frozen=True, kw_only=True)
class SelfCheck:
    """A what-if's method, tried on the recorded settings, where the answer is known."""

    recorded_bytes: int
    modelled_bytes: int
    #: Their difference, plus any error of the model in replaying the recording itself.
    error_bytes: int


@dataclass(frozen=True)
class Baseline:
    workload: Workload
    scenario: Scenario
    run: Run
    #: The index of the first event at which the model departs from the recording.
    first_difference: int | None

    @property
    def history(self) -> History:
        return self.workload.history

    def what_if(self, settings: Settings, capacity: int | None) -> Scenario:
        """The recorded layout is kept if these conditions would have led to it too."""
        history = self.history
        had_room = capacity is None or capacity >= history.peak_reserved
        return Scenario(
            settings,
            self.workload.capacity if capacity is None else capacity,
            keep_layout=settings == history.settings and (had_room or self.workload.starts_empty),
            recorded_capacity=capacity is None,
            oldest_first=self.scenario.oldest_first,
        )

    def doubts(self) -> Iterator[str]:
        """What the self-check's one figure may not show."""
        if self.first_difference is not None:
            yield (
                f"The model departs from the recording itself at event {self.first_difference},"
                " so it may be further off than the self-check says."
            )

    def unconfirmed_rules(self, scenario: Scenario, run: Run) -> tuple[str, ...]:
        """The rules that this run used, and that no real allocator's trace has checked."""
        settings, lanes, default = scenario.settings, self.workload.lanes, Settings()
        released = any("free" in e.action or "unmap" in e.action for e in run.allocator.driver.log)
        used = {
            "expandable segments": settings.expandable,
            "max_split_size_mb": settings.max_split_bytes != UNLIMITED,
            "roundup_power2_divisions": max(settings.divisions) > 1,
            "large_segment_size_mb": settings.large_segment_bytes != default.large_segment_bytes,
            "garbage collection": run.allocator.collects,
            "release and retry": released or run.allocator.retries > 0,
            "several streams": len({lane.stream for lane in lanes}) > 1,
            "private pools": any(lane.pool != DEFAULT_POOL for lane in lanes),
            "ties to the oldest segment": scenario.oldest_first,
        }
        return tuple(rule for rule, is_used in used.items() if is_used)


def baselines(snapshot: Snapshot) -> list[Baseline]:
    """One for each device that recorded a request. Raises InputError if none did."""
    recorded = [
        history
        for history in histories(snapshot)
        if any(event.action in ("alloc", "oom") for event in history.events)
    ]
    if not recorded:
        raise InputError(
            f"{snapshot.source}: it has no allocation history to replay; take the snapshot inside"
            " record_history(). `explain` can still show its layout."
        )
    return [_best_reading(history) for history in recorded]


def parse_capacity(capacity: int | str | None) -> int | None:
    if capacity is None:
        return None
    size = parse_size(capacity, name="capacity")
    if size < 1 << 20:
        raise InputError(f"capacity: {capacity!r} is under 1 MiB; give a unit, as in 24GiB")
    return size


def _best_reading(history: History) -> Baseline:
    """A file says neither which torch broke its ties nor why it released, so both are tried."""
    tried = []
    for workload, scenario in _readings(history):
        run = simulate(workload, scenario)
        baseline = Baseline(workload, scenario, run, run.first_difference(workload))
        if baseline.first_difference is None:
            return baseline
        tried.append(baseline)
    return max(tried, key=lambda baseline: baseline.first_difference or 0)


def _readings(history: History) -> Iterator[tuple[Workload, Scenario]]:
    origin = history.snapshot.origin
    release = [int(n) for n in (origin.torch_version or "").split(".")[:2] if n.isdecimal()]
    is_new = release >= [2, 13] and not origin.estimated
    workload = read_workload(history, Guesses())
    may_be_capture = [False, True] if history.ooms else [False]
    may_be_pressure = [False, True] if workload.dead_pools else [False]
    for in_capture, pressure in itertools.product(may_be_capture, may_be_pressure):
        if in_capture or pressure:
            workload = read_workload(history, Guesses(pressure, in_capture))
        for oldest_first in (is_new, not is_new):
            yield workload, Scenario(history.settings, workload.capacity, True, True, oldest_first)
