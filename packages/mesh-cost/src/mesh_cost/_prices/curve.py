"""One collective on one shape, measured at several sizes, and its value at any other size."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

from . import model as physics
from .placement import Placement

#: Bands are half-widths in natural logarithms: 0.1 is about 10% either way.
REPEAT_BAND = 0.03
GAP_BAND = 0.04  # for each doubling between a size and the nearest one measured
BEND_BAND = 0.25  # for the same, where latency gives way to bandwidth
EDGE_BAND = 0.3
FOLLOW = 0.5


@dataclass(frozen=True)
class Curve:
    """Times that never fall, at rising sizes."""

    op: str
    placement: Placement
    sizes_bytes: tuple[int, ...]
    times_us: tuple[float, ...]
    #: How far repeats stray from the curve, as a half-width in natural logarithms.
    spread: float = 0.0
    #: From traces that lack a rank, so waiting may be counted.
    upper_bound: bool = False
    #: Measured on another cluster, and scaled to this one.
    borrowed: bool = False


class Extended:
    """A curve at every size: straight between its points, and the model's shape beyond them."""

    def __init__(self, curve: Curve, model: physics.Model) -> None:
        self.curve, self._model = curve, model
        self._route = physics.route(curve.op, curve.placement)
        self.knee_bytes = physics.knee_bytes(model, self._route)

    def modelled_us(self, nbytes: float) -> float:
        return physics.time_us(self._model, self._route, nbytes)

    def at(self, nbytes: float) -> tuple[float, float]:
        """The time in us, and the band."""
        sizes = self.curve.sizes_bytes
        if nbytes <= sizes[0]:
            time_us, band = self._below(nbytes)
        elif nbytes >= sizes[-1]:
            time_us, band = self._above(nbytes)
        else:
            time_us, band = self._between(nbytes, bisect.bisect_right(sizes, nbytes))
        return time_us, math.hypot(band, max(self.curve.spread, REPEAT_BAND))

    def _between(self, nbytes: float, index: int) -> tuple[float, float]:
        left, right = self.curve.sizes_bytes[index - 1 : index + 1]
        first, second = self.curve.times_us[index - 1 : index + 1]
        start, end = self.modelled_us(left), self.modelled_us(right)
        straight = (nbytes - left) / (right - left)
        bent = (self.modelled_us(nbytes) - start) / (end - start) if end > start else straight
        time_us = first + (second - first) * (FOLLOW * bent + (1 - FOLLOW) * straight)
        # Protocols switch where a curve is neither flat nor proportional to the size.
        slope = _slope(left, first, right, second)
        doublings = math.log2(min(nbytes / max(left, 1), right / nbytes, 1024)) if nbytes > 1 else 0
        band = math.sqrt(max(doublings, 0)) * (
            GAP_BAND + BEND_BAND * math.sqrt(slope) * (1 - slope)
        )
        return time_us, band

    def _below(self, nbytes: float) -> tuple[float, float]:
        """What the model got wrong about bandwidth fades as the latency takes over."""
        sizes, times = self.curve.sizes_bytes, self.curve.times_us
        edge, modelled = self.modelled_us(sizes[0]), self.modelled_us(nbytes)
        error = times[0] / edge
        time_us = modelled * error ** (modelled / edge if error > 1 else 1)
        slope = _slope(sizes[0], times[0], sizes[1], times[1]) if len(sizes) > 1 else 1
        doubt = max(math.log(times[0] / time_us), slope * math.log((sizes[0] + 1) / (nbytes + 1)))
        return time_us, min(EDGE_BAND * doubt, 0.7)

    def _above(self, nbytes: float) -> tuple[float, float]:
        """The model's error carries on only as far as it was an error about bandwidth."""
        sizes, times = self.curve.sizes_bytes, self.curve.times_us
        edge = self.modelled_us(sizes[-1])
        share = _slope(1, edge, 2, self.modelled_us(2 * sizes[-1]))
        time_us = times[-1] + (self.modelled_us(nbytes) - edge) * (times[-1] / edge) ** share
        slope = _slope(sizes[-2], times[-2], sizes[-1], times[-1]) if len(sizes) > 1 else 0
        reach = math.log(max(nbytes, 1) / max(sizes[-1], 1))
        # A curve that is already proportional to the size has few surprises left.
        return time_us, (0.03 + 0.5 * (1 - slope)) * min(reach, 2 + 4 * (1 - slope))


def never_falling(values: Sequence[float], weights: Sequence[float]) -> list[float]:
    """The nearest sequence, in logarithms, that never falls: neighbours at odds are pooled."""
    pools: list[tuple[float, float, int]] = []
    for value, weight in zip(values, weights, strict=True):
        level, count = math.log(value), 1
        while pools and pools[-1][0] > level:
            before, before_weight, before_count = pools.pop()
            level = (level * weight + before * before_weight) / (weight + before_weight)
            weight, count = weight + before_weight, count + before_count
        pools.append((level, weight, count))
    return [math.exp(level) for level, _, count in pools for _ in range(count)]


def _slope(left: float, first: float, right: float, second: float) -> float:
    """From 0 where the time is flat to 1 where it is proportional to the size."""
    return min(max(math.log(second / first) / math.log(max(right, 2) / max(left, 1)), 0), 1)
