"""Ranks whose own work is slow step after step.

Step time can't find them: collectives make it the same on every rank.
"""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .model import StepTime

#: A rank is slow in a step if its own work exceeds the typical rank's by this share of the step,
SLOW_SHARE = 0.10
#: and by this much, so that steps of microseconds do not count their jitter.
SLOW_MS = 1.0
MIN_STEPS = 5
#: A rank that became slow lately is looked for in this many last steps.
RECENT_STEPS = 20


@dataclass(frozen=True)
class Straggler:
    rank: int
    slow_steps: int
    steps: int
    #: Medians over those steps.
    own_ms: float
    typical_own_ms: float
    #: How much of its excess is waiting for data.
    extra_data_ms: float


@dataclass(frozen=True)
class _Typical:
    own_ms: float
    data_ms: float
    limit_ms: float


def find_stragglers(steps: Mapping[int, Sequence[StepTime]]) -> tuple[list[Straggler], int]:
    """The stragglers, and how many steps could be compared."""
    typical = _typical(steps)
    found = []
    for rank, times in steps.items():
        pairs = [
            (step, usual)
            for step in times
            if step.own_ms is not None and (usual := typical.get(step[:2])) is not None
        ]
        for window, share in (pairs, 0.75), (pairs[-RECENT_STEPS:], 0.9):
            slow = sum((step.own_ms or 0) > usual.limit_ms for step, usual in window)
            # In a handful of steps, chance could make most of them slow, but hardly all.
            needed = len(window) if len(window) < 8 else share * len(window)
            if len(window) >= MIN_STEPS and slow >= needed:
                found.append(_straggler(rank, slow, window))
                break
    return found, len(typical)


def _typical(steps: Mapping[int, Sequence[StepTime]]) -> dict[tuple[int, ...], _Typical]:
    same: dict[tuple[int, ...], list[StepTime]] = {}
    for times in steps.values():
        for step in times:
            if step.own_ms is not None:
                same.setdefault(step[:2], []).append(step)
    reporting = sum(bool(times) for times in steps.values())
    typical = {}
    for key, peers in same.items():
        # The first step holds each rank's start-up.
        if key[0] != 0 and len(peers) >= max(2, reporting / 2):
            own_ms = statistics.median_low(step.own_ms or 0 for step in peers)
            data_ms = statistics.median_low(step.data_ms or 0 for step in peers)
            step_ms = statistics.median_low(step.device_ms or step.host_ms for step in peers)
            typical[key] = _Typical(own_ms, data_ms, own_ms + max(SLOW_MS, SLOW_SHARE * step_ms))
    return typical


def _straggler(rank: int, slow: int, window: list[tuple[StepTime, _Typical]]) -> Straggler:
    return Straggler(
        rank=rank,
        slow_steps=slow,
        steps=len(window),
        own_ms=statistics.median(step.own_ms or 0 for step, _ in window),
        typical_own_ms=statistics.median(usual.own_ms for _, usual in window),
        extra_data_ms=statistics.median((s.data_ms or 0) - usual.data_ms for s, usual in window),
    )
