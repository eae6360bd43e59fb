"""`stats`: where a trace's bytes and time went."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from .._activities import SPELLINGS
from .._shared.errors import InputError
from .._shared.inputs import StrPath
from .._workers import map_files
from ._inputs import open_traces
from ._stragglers import Lateness, find_culprits
from ._tally import Tally, TraceStats, tally
from ._timeline import Breakdown

#: Stands for the step of a trace that has no markers.
_WHOLE_TRACE = -1
_ENOUGH_STEPS = 5


@dataclass(frozen=True, kw_only=True)
class CategorySize:
    #: A trace category under its present name, or "flows", "metadata" or "other".
    category: str
    events: int
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class Saving:
    #: The selection to give to `cut`.
    keep: str
    #: The category's own bytes. The flows that go with it save more.
    saved_bytes: int


@dataclass(frozen=True, kw_only=True)
class NamedTime:
    name: str
    count: int
    #: Summed over calls, threads and traces. An op's time includes the ops that it calls.
    total_us: float


@dataclass(frozen=True, kw_only=True)
class Stats:
    #: The ranks that the others wait for. Empty if there is none, or if `notes` says why not.
    culprits: tuple[int, ...]
    #: Every rank's delay. Empty when the traces cannot be compared.
    lateness: tuple[Lateness, ...]
    traces: tuple[TraceStats, ...]
    categories: tuple[CategorySize, ...]
    best_cut: Saving | None
    top_kernels: tuple[NamedTime, ...]
    top_ops: tuple[NamedTime, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        from .._text import describe_stats

        return describe_stats(self)


def stats(paths: StrPath | Iterable[StrPath], *, top: int = 10) -> Stats:
    """Sizes by category, the `top` kernels and ops, each step's time, and the slow ranks.

    A folder stands for its traces. Raises a ValueError for a file that is no trace or is damaged.

    >>> stats("traces").culprits
    (2,)
    """
    if top < 0:
        raise InputError(f"top must be a whole number from 0, not {top}")
    with open_traces(paths) as (traces, notes):
        results = map_files(tally, [(trace,) for trace in traces], "Reading")
    results = _without_merged(results, notes)
    results.sort(key=lambda result: (result[0].rank is None, result[0].rank))
    summaries, tallies = [it for it, _ in results], [it for _, it in results]
    sizes = _summed(found.categories for found in tallies)
    categories = tuple(
        CategorySize(category=name, events=count, size_bytes=int(size))
        for name, count, size in sizes
    )
    removable = [it for it in categories if it.category in SPELLINGS]
    culprits, lateness = _blame(summaries, tallies, notes)
    silent = [it.path for it, found in results if _lacks_communication(it, found)]
    if silent:
        notes.append(
            f"{silent[0]} is one rank of several, and shows no communication. If the selection"
            " left that out, its time counts as idle here."
        )
    return Stats(
        culprits=tuple(culprits),
        lateness=tuple(lateness),
        traces=tuple(summaries),
        categories=categories,
        best_cut=Saving(keep=f"-{removable[0].category}", saved_bytes=removable[0].size_bytes)
        if len(removable) > 1
        else None,
        top_kernels=_top((found.kernels for found in tallies), top),
        top_ops=_top((found.ops for found in tallies), top),
        notes=tuple(notes),
    )


def _without_merged(
    results: list[tuple[TraceStats, Tally]], notes: list[str]
) -> list[tuple[TraceStats, Tally]]:
    if own := [result for result in results if not result[1].is_merged]:
        notes += [
            f"Skipped {it.path}, which is merged." for it, found in results if found.is_merged
        ]
        return own
    notes.append("A merged trace has no single timeline; for times, give the ranks' own traces.")
    unknown = Breakdown()
    return [(replace(it, total=unknown, steps=(), events_in_no_step=0), t) for it, t in results]


def _lacks_communication(trace: TraceStats, found: Tally) -> bool:
    return (found.world_size or 1) > 1 and trace.total.communication_us == 0


def _top(tables: Iterable[Mapping[str, Sequence[float]]], top: int) -> tuple[NamedTime, ...]:
    rows = _summed(tables)[:top]
    return tuple(NamedTime(name=name, count=count, total_us=total) for name, count, total in rows)


def _summed(tables: Iterable[Mapping[str, Sequence[float]]]) -> list[tuple[str, int, float]]:
    counts: defaultdict[str, float] = defaultdict(float)
    totals: defaultdict[str, float] = defaultdict(float)
    for table in tables:
        for name, (count, total) in table.items():
            counts[name] += count
            totals[name] += total
    names = sorted(totals, key=lambda name: (-totals[name], name))
    return [(name, int(counts[name]), round(totals[name], 3)) for name in names]


def _blame(
    summaries: Sequence[TraceStats], tallies: Sequence[Tally], notes: list[str]
) -> tuple[list[int], list[Lateness]]:
    def cannot(reason: str) -> tuple[list[int], list[Lateness]]:
        notes.append(f"Cannot tell which rank the others wait for: {reason}.")
        return [], []

    if len(summaries) < 2:
        return [], []
    waits: dict[int, dict[int, tuple[float, float]]] = {}
    has_steps = any(it.span_us for trace in summaries for it in trace.steps)
    for trace in summaries:
        if trace.rank is None:
            return cannot(f"{trace.path} does not say which rank it is")
        steps = waits.setdefault(trace.rank, {})
        for it in trace.steps if has_steps else [trace.total]:
            step = _WHOLE_TRACE if it.step is None else it.step
            if step in steps:
                return cannot(f"rank {trace.rank} has the same steps twice, as from two runs")
            if it.communication_us:
                steps[step] = it.communication_us, max(it.step_us or 0, it.span_us or 0)
    worlds = {found.world_size for found in tallies} - {None}
    if len(waits) < 2:
        return [], []
    if len(worlds) > 1 or len({trace.measured_on for trace in summaries}) > 1:
        return cannot("the traces are from different jobs or selections")
    if silent := [rank for rank, steps in waits.items() if not steps]:
        return cannot(f"rank {silent[0]} has no timed collectives; record `collectives` too")
    spans = [steps[_WHOLE_TRACE][1] for steps in waits.values() if _WHOLE_TRACE in steps]
    if spans and max(spans) > 1.1 * min(spans):
        return cannot("the traces have no steps, and cover different lengths of time")
    culprits, lateness = find_culprits(waits)
    if not lateness:
        return cannot("no step with collectives is in every rank's trace")
    if culprits and lateness[0].compared_steps < _ENOUGH_STEPS:
        notes.append(
            f"On a busy machine this can be chance; {_ENOUGH_STEPS} steps or more are surer."
        )
    if not has_steps:
        lateness = [replace(it, late_steps=(), compared_steps=0) for it in lateness]
    if (world := worlds.pop() if worlds else None) and len(waits) < world:
        notes.append(f"Only {len(waits)} of {world} ranks are here; another may be later still.")
    return culprits, lateness
