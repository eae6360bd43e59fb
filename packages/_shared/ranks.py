"""Rank lists: `all`, `none`, `0,3,8-11`, `last` and `local:0`."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass

from .errors import InputError

_ITEM = re.compile(r"(local:)?([0-9]{1,12})(?:-([0-9]{1,12}))?")
_GRAMMAR = "all, none, last, a rank, a range such as 8-11, or local:0"


@dataclass(frozen=True)
class RankList:
    """A parsed rank list. Ranges stay ranges, so `0-999999999` costs nothing."""

    everyone: bool = False
    last: bool = False
    ranges: tuple[range, ...] = ()
    local_ranges: tuple[range, ...] = ()

    def selects(
        self, rank: int, *, world_size: int | None = None, local_rank: int | None = None
    ) -> bool:
        """Whether this rank is in the list. `last` and `local:` need the other two numbers."""
        return (
            self.everyone
            or any(rank in span for span in self.ranges)
            or (self.last and world_size is not None and rank == world_size - 1)
            or (local_rank is not None and any(local_rank in span for span in self.local_ranges))
        )

    def beyond(self, world_size: int) -> str:
        """The listed ranks that such a world lacks, as a rank list; empty if there are none."""
        spans = (range(max(span.start, world_size), span.stop) for span in self.ranges)
        return _format_spans(span for span in spans if span)

    def __str__(self) -> str:
        if self.everyone:
            return "all"
        items = [_format_spans(self.ranges), "last" if self.last else ""]
        items += [f"local:{_format_spans([span])}" for span in self.local_ranges]
        return ",".join(item for item in items if item) or "none"


def parse_ranks(
    value: str | int | Iterable[int] | RankList | None,
    *,
    name: str = "ranks",
    default: str = "0",
) -> RankList:
    """Parse a rank list, or `default` if it is empty.

    Raises a ValueError that gives `name` (the variable or argument) and the bad item.
    """
    if isinstance(value, RankList):
        return value
    text = _as_text(value, name)
    items = [re.sub(r"\s*([-:])\s*", r"\1", item.strip()) for item in text.split(",")]
    items = [item for item in items if item] or default.split(",")
    words = {item.lower() for item in items}
    if "none" in words and len(words) > 1:
        raise InputError(f"{name}: 'none' cannot be combined with other items, as in {text!r}")
    ranges: list[range] = []
    local_ranges: list[range] = []
    for item in items:
        if item.lower() in ("all", "none", "last"):
            continue
        match = _ITEM.fullmatch(item.lower())
        if match is None:
            raise InputError(f"{name}: cannot read {item!r}; expected {_GRAMMAR}")
        first, last = int(match[2]), int(match[3] or match[2])
        if last < first:
            raise InputError(f"{name}: the range {item!r} runs backwards")
        (local_ranges if match[1] else ranges).append(range(first, last + 1))
    return RankList("all" in words, "last" in words, join_spans(ranges), join_spans(local_ranges))


def format_ranks(ranks: Iterable[int]) -> str:
    """Fold ranks into a rank list: [0, 1, 2, 5] gives `0-2,5`."""
    return _format_spans(range(rank, rank + 1) for rank in ranks)


def _as_text(value: str | int | Iterable[int] | None, name: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        numbers = list(value) if isinstance(value, Iterable) else [value]
        if any(isinstance(number, bool) for number in numbers):
            raise TypeError
        return ",".join(str(operator.index(number)) for number in numbers) or "none"
    except TypeError:
        raise InputError(f"{name}: cannot read {value!r}; expected {_GRAMMAR}") from None


def join_spans(spans: Iterable[range]) -> tuple[range, ...]:
    """Sorted ranges, with those that overlap or touch joined."""
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if joined and span.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
    return tuple(joined)


def _format_spans(spans: Iterable[range]) -> str:
    return ",".join(
        str(span.start) if len(span) == 1 else f"{span.start}-{span[-1]}"
        for span in join_spans(spans)
    )
