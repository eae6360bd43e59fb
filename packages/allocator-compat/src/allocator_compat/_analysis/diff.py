"""`diff`: what grew between two snapshots."""

from __future__ import annotations

from dataclasses import dataclass

from .._files.read import Source, as_snapshot
from .._snapshot import Snapshot
from .lines import Holder, holders


@dataclass(frozen=True)
class LineChange:
    line: str
    growth_bytes: int
    before_bytes: int
    after_bytes: int
    before_blocks: int
    after_blocks: int


@dataclass(frozen=True)
class Difference:
    """Totals are over all devices, so that ranks on different devices compare."""

    live_growth_bytes: int
    reserved_growth_bytes: int
    #: Every line whose live memory changed, from the one that grew most.
    lines: tuple[LineChange, ...]


def diff(before: Source, after: Source) -> Difference:
    """Compare the live blocks of two snapshots, by the source line that allocated them.

    >>> diff("step10.pickle", "step20.pickle").lines[0].line  # doctest: +SKIP
    'train.py:41 (main)'
    """
    old, old_reserved = _summarise(as_snapshot(before))
    new, new_reserved = _summarise(as_snapshot(after))
    changes = []
    for line in old | new:
        was, now = (side.get(line, Holder(line, 0, 0)) for side in (old, new))
        if growth := now.size_bytes - was.size_bytes:
            changes.append(
                LineChange(line, growth, was.size_bytes, now.size_bytes, was.blocks, now.blocks)
            )
    changes.sort(key=lambda change: (-change.growth_bytes, change.line))
    live_growth = sum(change.growth_bytes for change in changes)
    return Difference(live_growth, new_reserved - old_reserved, tuple(changes))


def _summarise(snapshot: Snapshot) -> tuple[dict[str, Holder], int]:
    blocks = (block for segment in snapshot.segments for block in segment.blocks)
    return {holder.line: holder for holder in holders(blocks)}, snapshot.reserved_bytes
