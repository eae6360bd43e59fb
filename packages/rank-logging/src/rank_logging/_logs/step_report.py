"""Every step of every rank, from ranks' files or from step lines in a console log."""

from __future__ import annotations

import json
import math
import statistics
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .._format import STEP_TIMES
from .._shared.cli import Progress, table
from .._shared.ranks import format_ranks
from .attribution import Numbering
from .model import MAX_RANKS, StepTime
from .phrases import ranks_text
from .prefixes import Origin
from .records import DAMAGE, STEP_WINDOW, TORN, step_time, whole_lines
from .runs import latest_run
from .sources import Header, Paths, Sources, find_sources
from .step_lines import parse_step_line
from .stragglers import MIN_STEPS, compare
from .texts import Log, find_logs, may_be_one_job

#: The table for a person has this many ranks at most: the slowest.
MAX_ROWS = 32


@dataclass
class Series:
    """One rank's steps, as columns of 32 bytes a step in all. NaN is a time that is unknown."""

    host: str | None = None
    ordinals: array[int] = field(default_factory=lambda: array("q"))
    numbers: array[int] = field(default_factory=lambda: array("q"))
    times: dict[str, array[float]] = field(
        default_factory=lambda: {name: array("f") for name in STEP_TIMES}
    )

    def add(self, step: StepTime) -> None:
        if max(abs(step.ordinal), abs(step.number)) >= 1 << 62:
            raise ValueError("a step's number is out of range")
        self.ordinals.append(step.ordinal)
        self.numbers.append(step.number)
        for column, value in zip(self.times.values(), step[2:], strict=True):
            column.append(math.nan if value is None or value > 1e30 else value)

    def last_steps(self) -> list[StepTime]:
        columns: list[Any] = [self.ordinals, self.numbers, *self.times.values()]
        rows = zip(*(column[-STEP_WINDOW:] for column in columns), strict=True)
        return [StepTime._make(None if v != v else v for v in row) for row in rows]


@dataclass(frozen=True, kw_only=True)
class RankSteps:
    """One rank's medians, in milliseconds. None is a time that its lines do not have."""

    rank: int
    host: str | None
    steps: int
    host_ms: float | None
    data_ms: float | None
    own_ms: float | None
    device_ms: float | None
    #: The longest step.
    max_host_ms: float | None


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """Step times by rank. `str()` gives the text that the command prints."""

    summary: str
    #: The stragglers, by the rule of `diagnose`.
    culprits: tuple[int, ...]
    ranks: tuple[RankSteps, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        shown = sorted(self.ranks, key=lambda row: -(row.own_ms or row.host_ms or 0))[:MAX_ROWS]
        shown.sort(key=lambda row: row.rank)
        names = [
            n for n in (*STEP_TIMES, "max_host_ms") if any(getattr(r, n) is not None for r in shown)
        ]
        rows = [
            [row.rank, row.host or "-", row.steps]
            + ["-" if (ms := getattr(row, name)) is None else f"{ms:.2f}" for name in names]
            + ["slow" if row.rank in self.culprits else ""]
            for row in shown
        ]
        header = ["rank", "host", "steps", *names, ""]
        lines = [self.summary, "", table(header, rows, align="><"), "", "Times are medians."]
        if len(shown) < len(self.ranks):
            lines[-1] += (
                f" These are the {len(shown)} slowest of {len(self.ranks)} ranks; --json has all."
            )
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def read_series(paths: Paths) -> tuple[dict[int, Series], Sources]:
    sources = find_sources(paths)
    series = _from_records(sources) if sources.records else _from_texts(sources)
    if not any(one.numbers for one in series.values()):
        raise sources.nothing_found("steps, of rank-logging or of TensorRT-LLM")
    return dict(sorted(series.items())), sources


def summarise(series: dict[int, Series], sources: Sources) -> StepReport:
    rows = tuple(_row(rank, one) for rank, one in series.items())
    speeds = compare({rank: one.last_steps() for rank, one in series.items()})
    stragglers = speeds.stragglers
    sources.notes += speeds.notes
    culprits = tuple(one.rank for one in stragglers)
    step_ms = statistics.median([row.host_ms for row in rows if row.host_ms is not None] or [0])
    summary = f"a step takes {step_ms:.1f} ms; "
    if stragglers:
        worst = max(stragglers, key=lambda one: one.own_ms)
        verb = "slows" if len(culprits) == 1 else "slow"
        summary += (
            f"{ranks_text(culprits)} {verb} it, with {worst.own_ms:.1f} ms of own work"
            f" against {worst.typical_own_ms:.1f} ms"
        )
    elif speeds.steps >= MIN_STEPS:
        summary += "no rank is slow step after step"
    else:
        summary += "there is too little own work on record to compare ranks"
    return StepReport(summary=summary, culprits=culprits, ranks=rows, notes=sources.all_notes())


def _row(rank: int, series: Series) -> RankSteps:
    known = [[ms for ms in column if ms == ms] for column in series.times.values()]
    host, data, own, device = (round(statistics.median(v), 3) if v else None for v in known)
    longest = round(max(known[0]), 3) if known[0] else None
    return RankSteps(
        rank=rank,
        host=series.host,
        steps=len(series.numbers),
        host_ms=host,
        data_ms=data,
        own_ms=own,
        device_ms=device,
        max_host_ms=longest,
    )


def _from_records(sources: Sources) -> dict[int, Series]:
    run, found = latest_run(sources), {}
    with Progress("reading ranks", len(run)) as progress:
        for rank, parts in run.items():
            found[rank] = series = Series(parts[-1].host)
            for header in parts:
                _add_records(series, header, sources)
            progress.advance()
    note_gaps(run, sources)
    return found


def note_gaps(run: dict[int, list[Header]], sources: Sources) -> None:
    """Mention the ranks that have no file, and the files that are no rank's."""
    size = max(parts[-1].world_size or 0 for parts in run.values())
    if missing := [rank for rank in range(size) if rank not in run]:
        sources.notes.append(f"no file was found for {ranks_text(missing)}")
    for path in [*sources.texts, *sources.dumps]:
        sources.remark(path, "passed over, as it is not a rank's file")


def _add_records(series: Series, header: Header, sources: Sources) -> None:
    for line in whole_lines(header.path, sources):
        if not line.strip() or (header.plain and line[-1] == "}" and '"host_ms"' not in line):
            continue
        try:
            if (record := json.loads(line))["kind"] == "step":
                series.add(step_time(record))
        except DAMAGE:
            sources.remark(header.path, TORN)


def _from_texts(sources: Sources) -> dict[int, Series]:
    found: dict[int, Series] = {}
    newest = None
    for log in find_logs(sources):
        ours = {} if newest and not may_be_one_job(log, newest) else dict(_from_log(log, sources))
        if ours and not ours.keys() & found.keys():
            found, newest = found | ours, newest or log
        else:
            sources.remark(log.name, "passed over, as it holds no steps of the latest job")
    return found


def _from_log(log: Log, sources: Sources) -> Iterator[tuple[int, Series]]:
    streams: dict[Origin, Series] = {}
    origins: set[Origin] = set()
    for origin, text, *_ in log.lines(sources):
        origins.add(origin)
        if (line := parse_step_line(text)) is None or (line.rank or 0) >= MAX_RANKS:
            continue
        origin = origin if line.rank is None else Origin(rank=line.rank)
        if (series := streams.get(origin)) is None:
            series = streams[origin] = Series()
        if series.numbers and line.step.number <= series.numbers[-1]:
            sources.remark(log.name, "its steps begin again, and were read from the last beginning")
            series = streams[origin] = Series()
        if line.previous_device_ms is not None and series.numbers[-1:] == array(
            "q", [line.step.number - 1]
        ):
            series.times["device_ms"][-1] = line.previous_device_ms
        series.add(line.step)
    numbering = Numbering(origins, saw_torchrun=False, one_agent=log.one_agent)
    unplaced = [o.local_rank or 0 for o in streams if numbering.rank(o) is None]
    if unplaced:
        sources.remark(
            log.name,
            f"steps without a global rank were passed over (local {format_ranks(unplaced)})",
        )
    for origin, series in streams.items():
        if (rank := numbering.rank(origin)) is not None:
            yield rank, series
