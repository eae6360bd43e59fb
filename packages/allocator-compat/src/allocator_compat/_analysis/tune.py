"""`tune`: the settings under which a trace survives in the least memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .. import _text
from .._files.read import Source, as_snapshot, collector_paused
from .._model.history import History
from .._model.simulation import Scenario, simulate
from .._model.sizes import SEGMENT_ROUNDING, round_up, segment_size
from .._model.workload import Workload
from .._settings import MIB, UNLIMITED, Settings, join_conf, parse_conf
from .._shared.cli import Progress
from .._shared.sizes import format_size
from .._snapshot import DEFAULT_POOL
from .baseline import Baseline, SelfCheck, baselines, parse_capacity

#: Every segment and page is a multiple of this, so no finer capacity is worth trying.
_GRAIN = SEGMENT_ROUNDING
_SPLITS_MB = (1024, 512, 256, 128, 64, 32)
#: Simplest first, because a tie goes to the earlier one. Garbage collection is not here: it
#: only releases sooner what a retry would release anyway.
_CHOICES: tuple[dict[str, str], ...] = (
    {},
    {"expandable_segments": "True"},
    *({"max_split_size_mb": str(size)} for size in _SPLITS_MB),
    *({"roundup_power2_divisions": str(count)} for count in (16, 8, 4, 2)),
)
_SEARCHED = {key for choice in _CHOICES for key in choice}


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """`min_capacity_bytes` is None if these settings are no better than the recorded ones."""

    conf: str
    min_capacity_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class DeviceTuning:
    """One device's answer. Capacities are what torch may reserve, not the card's size."""

    device: int
    summary: str
    #: The settings to export, or None if none is recommended.
    conf: str | None
    #: With the best settings whose gain exceeds the error, else with the recorded ones.
    min_capacity_bytes: int
    baseline_min_capacity_bytes: int
    #: The capacity to fit in: the one given, or the one at the recorded OOM.
    capacity_bytes: int | None
    #: How much must go for the trace to fit. None without a capacity, or if it can't be told.
    excess_bytes: int | None
    #: Of the smallest capacity.
    self_check: SelfCheck
    unconfirmed_rules: tuple[str, ...]
    candidates: tuple[Candidate, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Tuning:
    devices: tuple[DeviceTuning, ...]

    def __str__(self) -> str:
        return _text.tuning_text(self)


def tune(source: Source, *, capacity: int | str | None = None) -> Tuning:
    """Search the allocator's settings for the smallest capacity that the trace survives in.

    `capacity` is what torch may reserve, in bytes or as "24GiB". Raises a ValueError for a
    snapshot whose history is missing or impossible.

    >>> tune("oom.pickle").devices[0].conf  # doctest: +SKIP
    'expandable_segments:True'
    """
    limit = parse_capacity(capacity)
    with collector_paused():  # but not for the search, each of whose runs leaves cycles behind
        recorded = baselines(as_snapshot(source))
    return Tuning(devices=tuple(_tune(baseline, limit) for baseline in recorded))


def _tune(baseline: Baseline, capacity: int | None) -> DeviceTuning:
    history, workload = baseline.history, baseline.workload
    doubts = list(baseline.doubts())
    if capacity is None and history.fatal_oom is not None:
        capacity = workload.oom_capacities[history.fatal_oom]
        if baseline.run.survived or _had_room(history, history.fatal_oom):
            capacity = min(capacity, history.peak_reserved)
            doubts.append(
                "The free memory at the OOM does not explain it, so the capacity is taken as the"
                " most that was reserved. If there was a memory fraction, give --capacity."
            )
    recorded = replace(baseline.scenario, recorded_capacity=False)
    search = _Search(workload, capacity)
    anchored, afresh = search.least(recorded), search.least(replace(recorded, keep_layout=False))
    model_error = abs(baseline.run.peak_reserved - history.peak_reserved)
    check = SelfCheck(
        recorded_bytes=anchored,
        modelled_bytes=afresh,
        error_bytes=abs(anchored - afresh) + model_error,
    )
    # The figure that `replay --capacity` bears out: it keeps the layout only where that is sound.
    if workload.starts_empty:
        before = anchored
    else:
        before = afresh if afresh < history.peak_reserved else max(anchored, history.peak_reserved)
    candidates, scenarios = [], {}
    with Progress("Trying settings", len(_CHOICES)) as progress:
        for conf in _confs(history.snapshot.conf):
            scenarios[conf] = replace(recorded, settings=Settings.parse(conf), keep_layout=False)
            candidates.append(
                Candidate(conf=conf, min_capacity_bytes=search.below(scenarios[conf], before))
            )
            progress.advance()
    candidates.sort(key=lambda candidate: candidate.min_capacity_bytes or UNLIMITED)
    best = candidates[0]
    gain = before - (best.min_capacity_bytes or before)
    trusted = gain > check.error_bytes
    least = before - gain if trusted else before
    scenario = scenarios[best.conf] if trusted else recorded
    fits = capacity is None or least <= capacity
    if any(lane.pool != DEFAULT_POOL for lane in workload.lanes):
        run = simulate(workload, replace(scenario, capacity=capacity or least))
        doubts += baseline.pool_doubts(run)
    # Whether it fits then depends on a difference that is within the method's error.
    figures = before - gain, before, anchored
    undecided = capacity is not None and not trusted and min(figures) <= capacity < max(figures)
    result = DeviceTuning(
        device=history.device,
        summary="",
        conf=best.conf if trusted and fits else None,
        min_capacity_bytes=least,
        baseline_min_capacity_bytes=before,
        capacity_bytes=capacity,
        excess_bytes=None if capacity is None or undecided else max(0, least - capacity),
        self_check=check,
        unconfirmed_rules=baseline.unconfirmed_rules,
        candidates=tuple(candidates),
        notes=(*doubts, *_notes(baseline, trusted and scenario.settings.expandable)),
    )
    return replace(result, summary=_summary(result, gain, history.fatal_oom is not None))


def _had_room(history: History, oom: int) -> bool:
    """Whether the driver could have served the request, and no dump says what the limit was."""
    event, settings = history.events[oom], history.settings
    enough = segment_size(event.size_bytes, settings) + settings.large_segment_bytes
    return history.origin.capacity_bytes is None and (event.device_free_bytes or 0) >= enough


def _confs(recorded: str) -> Iterator[str]:
    """Each choice that differs from the recorded settings, with those that are not searched."""
    items = parse_conf(recorded)
    kept = {key: value for key, value in items.items() if key not in _SEARCHED}
    settings = Settings.parse(recorded)
    for choice in _CHOICES:
        if int(choice.get("max_split_size_mb", UNLIMITED)) * MIB >= settings.large_segment_bytes:
            conf = join_conf(kept | choice) or "expandable_segments:False"
            if Settings.parse(conf) != settings:
                yield conf


class _Search:
    """Bisection on capacity. Survival is not strictly monotonic, so it may miss a smaller
    capacity that works, but every figure that it returns is one that a run survived in.

    Less room can help, by forcing an early release. The job has the target and no less, so a
    figure within the target is returned only if a run in the target itself survives.
    """

    def __init__(self, workload: Workload, target: int | None) -> None:
        self._workload, self._target = workload, target
        self._floor = workload.peak_requested() // _GRAIN * _GRAIN - _GRAIN

    def least(self, scenario: Scenario) -> int:
        high = self._needs(scenario, None)
        assert high is not None  # nothing fails without a limit
        # That run's peak may not do: it skips the OOMs that the program caught.
        while (
            self._needs(scenario, high) is None or (found := self._bisect(scenario, high)) is None
        ):
            high += round_up(high // 8 + 1, _GRAIN)
        return found

    def below(self, scenario: Scenario, limit: int) -> int | None:
        """The least capacity, if it is below `limit`."""
        peak = self._needs(scenario, limit - _GRAIN)
        if peak is None and self._target is not None and self._target < limit:
            peak = self._needs(scenario, self._target)
        return None if peak is None else self._bisect(scenario, peak)

    def _bisect(self, scenario: Scenario, high: int) -> int | None:
        low, target = self._floor, self._target
        if target is not None and low < target:
            if (peak := self._needs(scenario, target)) is not None:
                high = min(high, peak)
            elif high <= target:
                return None
            else:
                low = target // _GRAIN * _GRAIN
        while high - low > _GRAIN:
            middle = low + max(_GRAIN, (high - low) // (2 * _GRAIN) * _GRAIN)
            if (peak := self._needs(scenario, middle)) is None:
                low = middle
            else:
                high = peak
        return high

    def _needs(self, scenario: Scenario, capacity: int | None) -> int | None:
        """What a run in this capacity reserved at most, or None if it did not survive."""
        run = simulate(self._workload, replace(scenario, capacity=capacity))
        if not run.survived:
            return None
        if capacity is not None and self._feels_capacity(scenario):
            return capacity
        return run.peak_reserved

    def _feels_capacity(self, scenario: Scenario) -> bool:
        """Whether a run may fail in a capacity that it never reached in a larger one.

        Under a memory fraction garbage collection starts at a share of it, and an expandable
        segment grows only if there is room for the whole request, however few pages it lacks.
        """
        settings = scenario.settings
        fraction = settings.memory_fraction or self._workload.history.origin.memory_fraction
        return bool(fraction and (settings.expandable or settings.gc_threshold))


def _summary(result: DeviceTuning, gain: int, ends_in_oom: bool) -> str:
    least = format_size(result.min_capacity_bytes)
    before = format_size(result.baseline_min_capacity_bytes)
    error = format_size(result.self_check.error_bytes)
    goal = "gets past the allocation that failed" if ends_in_oom else "survives"
    if result.conf is not None:
        return f"With {result.conf} the trace {goal} in {least}, against {before} as recorded."
    if result.capacity_bytes is not None and result.excess_bytes is None:
        return (
            f"Cannot tell whether a setting fits the trace in {format_size(result.capacity_bytes)}:"
            f" the method is off by {error} under the recorded settings, which is as much as any"
            " setting gains. Nothing is recommended."
        )
    if result.capacity_bytes is not None and result.excess_bytes:
        return (
            f"No setting helps enough: the trace needs {least} at best and has"
            f" {format_size(result.capacity_bytes)}, so {format_size(result.excess_bytes)} must go."
        )
    if gain:
        return (
            f"Nothing is recommended: the best gain, {format_size(gain)}, is within the method's"
            f" error of {error}. The trace {goal} in {before} as recorded."
        )
    return f"No setting helps: the trace {goal} in {before} as recorded, and in no less otherwise."


def _notes(baseline: Baseline, is_expandable: bool) -> Iterator[str]:
    history = baseline.history
    if not baseline.workload.starts_empty:
        yield (
            "The trace starts in mid-run, so the blocks from before it were placed afresh. A"
            " history from the start of the job avoids that error."
        )
    if history.fatal_oom is not None:
        yield "The trace ends at its OOM. The rest of the step may need more."
    if caught := len(history.ooms) - (history.fatal_oom is not None):
        yield f"The program went on after {caught} OOM(s); those requests need not succeed here."
    if is_expandable:
        yield "Some builds, Windows among them, have no expandable segments."
    if is_expandable and any(lane.pool != DEFAULT_POOL for lane in baseline.workload.lanes):
        yield (
            "With expandable segments, free a private pool's tensors before its graph or MemPool."
            " If one outlives the pool, torch can crash after the next release."
        )
    yield "Near the smallest capacity the allocator releases and retries often, which is slow."
