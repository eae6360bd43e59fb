"""Listing the layouts of a world, and ranking them once they are traced."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ._estimates import PricedTape, StepEstimate
from ._roofline import LEVELS

#: The rest is for the CUDA context, NCCL's buffers and the allocator, which in torchtitan's
#: published Llama runs held 15% to 20% more than the tensors that we count.
USABLE_MEMORY = 0.8
#: No gap this small is believed, however narrow the bands of the prices are.
LEAST_GAP = 0.02

Shape = dict[str, int]


@dataclass(frozen=True)
class Layout:
    shape: Shape
    estimate: StepEstimate
    #: For slow, likely and fast kernels: the step's time with low and with high prices.
    spans_us: tuple[tuple[float, float], ...]

    @classmethod
    def priced(cls, shape: Shape, tape: PricedTape) -> Layout:
        spans = tuple(
            (
                tape.play(compute=level, communication="low_us").total_us,
                tape.play(compute=level, communication="high_us").total_us,
            )
            for level in LEVELS
        )
        return cls(shape, tape.estimate(), spans)

    def clearly_beats(self, other: Layout) -> bool:
        """Kernels are as fast in one layout as in another, but prices may be off either way."""
        return all(
            ours_high * (1 + LEAST_GAP) < theirs_low
            for (_, ours_high), (theirs_low, _) in zip(self.spans_us, other.spans_us, strict=True)
        )


@dataclass(frozen=True)
class Ranking:
    fitting: list[Layout]  # fastest first
    too_large: list[Layout]  # smallest first
    tied: list[Layout]  # those that the fastest does not clearly beat

    @classmethod
    def of(cls, layouts: Sequence[Layout], usable_bytes: int) -> Ranking:
        fitting = [each for each in layouts if each.estimate.peak_memory_bytes <= usable_bytes]
        fitting.sort(key=lambda each: (each.estimate.time_us, each.estimate.peak_memory_bytes))
        too_large = [each for each in layouts if each.estimate.peak_memory_bytes > usable_bytes]
        too_large.sort(key=lambda each: each.estimate.peak_memory_bytes)
        return cls(fitting, too_large, [e for e in fitting[1:] if not fitting[0].clearly_beats(e)])


def shapes(world_size: int, dims: Mapping[str, int | None]) -> Iterator[Shape]:
    """Every way to divide the world among these dimensions. A size of None is free."""
    if not dims:
        if world_size == 1:
            yield {}
        return
    (name, fixed), *rest = dims.items()
    small = [size for size in range(1, math.isqrt(world_size) + 1) if world_size % size == 0]
    for size in sorted({*small, *(world_size // size for size in small)}):
        if fixed in (None, size):
            for inner in shapes(world_size // size, dict(rest)):
                yield {name: size, **inner}


def shape_text(shape: Shape) -> str:
    return ",".join(f"{name}={size}" for name, size in shape.items())
