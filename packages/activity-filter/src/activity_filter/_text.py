"""Results for a person: the answer first, then the evidence, then what to do."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from ._activities import category
from ._files._cut import CutResult
from ._files._merge import MergeResult
from ._files._repair import Repairs
from ._files._stats import NamedTime, Stats
from ._files._tally import TraceStats
from ._recording._plan import OPTION_OF, Plan
from ._shared.cli import table
from ._shared.ranks import format_ranks
from ._shared.sizes import format_size
from ._steps import format_steps, runs

MAX_ROWS = 40


def describe_plan(plan: Plan) -> str:
    def fate(activity: str) -> str:
        if activity in plan.partial:
            return "kept in part, by name; the rest is filtered afterwards"
        if activity in OPTION_OF and activity in plan.types - plan._named:
            return f"kept, if {OPTION_OF[activity]}=True is given"
        if activity in plan.types:
            return "kept"
        if activity in plan.helpers:
            purpose = "step markers" if activity == "USER_ANNOTATION" else "correlation"
            return f"on for {purpose}; otherwise filtered afterwards"
        if activity in plan.filtered_afterwards:
            return "filtered afterwards"
        return "filtered at the source"

    others = plan.helpers | plan.filtered_afterwards
    rows = [*sorted(plan.types), *sorted(others - plan.types), *sorted(plan.filtered_at_source)]
    held = ", ".join(map(category, sorted(plan.types))) or "nothing else"
    return _paragraphs(
        f"The trace holds step markers, metadata and {held}.",
        table(["type", "what happens"], ([name, fate(name)] for name in rows), align="<<"),
        "\n".join(plan.notes),
    )


def describe_cut(result: CutResult) -> str:
    count = len(result.outputs)
    where = result.outputs[0] if count == 1 else f"{count} parts"
    lines = [
        f"Kept {result.output_events:,} of {result.input_events:,} events in {where}"
        f" ({format_size(result.output_bytes)}, from {format_size(result.input_bytes)})."
    ]
    lines += [f"  {path}" for path in result.outputs if count > 1]
    if result.unlaunched_events:
        lines.append(
            f"Left out {result.unlaunched_events:,} device events whose launch is not in the"
            " file, so that nothing ties them to a step or an annotation."
        )
    if result.split_flow_events:
        lines.append(f"Dropped {result.split_flow_events:,} flow events that would cross parts.")
    return "\n".join(lines + _repair_lines(result.repairs))


def describe_merge(result: MergeResult) -> str:
    headline = (
        f"Merged {len(result.traces)} traces into {result.output}:"
        f" {result.output_events:,} events, {format_size(result.output_bytes)}."
    )
    rows: list[list[object]] = [[result.traces[0].label, "reference", "", ""]]
    for trace in result.traces[1:]:
        if fit := trace.alignment:
            matched = f"{fit.matched} of {fit.candidates}"
            rows.append([trace.label, f"{fit.offset_us:+,.1f}", f"{fit.residual_us:,.1f}", matched])
        else:
            rows.append([trace.label, "not aligned", "", ""])
    header = ["trace", "clock offset us", "residual us", "collectives matched"]
    clocks = "" if result.aligned is None else table(header, rows)
    return _paragraphs(headline, clocks, "\n".join(result.notes))


def describe_stats(result: Stats) -> str:
    size = sum(trace.size_bytes for trace in result.traces)
    events = sum(trace.events for trace in result.traces)
    count = len(result.traces)
    headline = f"{count} trace{'s' * (count > 1)}: {events:,} events, {format_size(size)} of JSON."
    rows = (
        [it.category, f"{it.events:,}", format_size(it.size_bytes), f"{it.size_bytes / size:.0%}"]
        for it in result.categories
    )
    advice = ""
    if best := result.best_cut:
        source = shlex.quote(result.traces[0].path) if count == 1 else "TRACE"
        advice = (
            f"The cut that saves the most, {best.saved_bytes / size:.0%} or more:\n"
            f"  activity-filter cut {source} -o small.json.gz --keep {best.keep}"
        )
    return _paragraphs(
        "\n".join([*_verdict(result), headline, *result.notes]),
        _steps_table(result.traces),
        _top_table("kernel", result.top_kernels),
        _top_table("op (with the ops it calls)", result.top_ops),
        table(["category", "events", "size", "share"], rows) if result.categories else "",
        advice,
    )


def _verdict(result: Stats) -> list[str]:
    if not result.lateness:
        return []
    lines = []
    for it in result.lateness:
        if it.rank in result.culprits:
            when = "over the whole trace"
            if it.compared_steps:
                when = f"a step, and is late in {len(it.late_steps)} of {it.compared_steps} steps"
            lines.append(
                f"The others wait for rank {it.rank}: it spends {_ms(it.delay_us)} ms less in"
                f" collectives {when}."
            )
    if lines:
        return lines
    ranks = format_ranks(it.rank for it in result.lateness)
    sometimes = sorted(result.lateness, key=lambda it: -len(it.late_steps))[:3]
    return [f"Of ranks {ranks}, none keeps the others waiting step after step."] + [
        f"  Rank {it.rank} is late in step {format_steps(runs(it.late_steps)[:8])}."
        for it in sometimes
        if it.late_steps
    ]


def _steps_table(traces: Sequence[TraceStats]) -> str:
    ranks = [trace.rank for trace in traces]
    rows = [
        (
            (it.step is None, it.step or 0, position),
            [
                Path(trace.path).name[:40] if trace.rank is None else trace.rank,
                "all" if it.step is None else it.step,
                *map(_ms, (it.step_us, it.span_us, it.busy_us, it.idle_us, it.compute_us)),
                *map(_ms, (it.communication_us, it.exposed_communication_us)),
            ],
        )
        for position, trace in enumerate(traces)
        for it in (*trace.steps, trace.total)
        if it.step is not None or it.span_us is not None
    ]
    if not rows:
        return ""
    cells = [row for _, row in sorted(rows, key=lambda row: row[0])]
    totals = [row for row in cells if row[1] == "all"][:MAX_ROWS]
    shown = [row for row in cells if row[1] != "all"][:MAX_ROWS] + totals
    header = ["trace" if None in ranks else "rank", "step", "host", "span", "busy", "idle"]
    sides = " or ".join(sorted({trace.measured_on for trace in traces}))
    lines = [
        f"Time on the {sides}, in ms:",
        table([*header, "compute", "comm", "exposed comm"], shown),
    ]
    if len(shown) < len(cells):
        lines.append(f"{len(cells) - len(shown):,} more rows are in --json.")
    if stray := sum(trace.events_in_no_step for trace in traces):
        lines.append(f"{stray:,} device events have no launch in a step, and count only in `all`.")
    return "\n".join(lines)


def _top_table(title: str, entries: Sequence[NamedTime]) -> str:
    rows = [
        [_ms(it.total_us), f"{it.count:,}", it.name[:77] + "..." * (len(it.name) > 77)]
        for it in entries
    ]
    return table(["total ms", "calls", title], rows, align=">><") if rows else ""


def _repair_lines(repairs: Repairs) -> list[str]:
    if not repairs.notes:
        return []
    lines = [
        f"Repair mended {repairs.mended_events:,} events, and dropped {repairs.dropped_events:,}"
        f" ({repairs.dropped_bytes:,} bytes)."
    ]
    if repairs.truncated:
        lines.append("The file is cut short: whatever followed the break is lost.")
    if repairs.dropped_metadata:
        lines.append(f"Dropped metadata: {', '.join(repairs.dropped_metadata)}.")
    return lines + [f"  {note}" for note in repairs.notes]


def _ms(time_us: float | None) -> str:
    return "-" if time_us is None else f"{time_us / 1000:,.2f}"


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
