"""Results as text for a person."""

from __future__ import annotations

import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ._calibration.calibrate import Calibration
from ._calibration.validate import Validation
from ._cluster import Cluster
from ._collectives import Price
from ._measurements import Measurement
from ._prices.placement import Placement
from ._shared.cli import table
from ._shared.ranks import format_ranks
from ._shared.sizes import format_size

_LISTED = 8


def format_time(time_us: float) -> str:
    """Three digits in a fitting unit: 1234 gives `1.23 ms`."""
    for unit, size in (("us", 1), ("ms", 1e3)):
        if time_us < 999.5 * size:
            return f"{time_us / size:.3g} {unit}"
    return f"{time_us / 1e6:.3g} s" if time_us < 999.5e6 else f"{time_us / 1e6:,.0f} s"


def price_report(
    cluster: Cluster,
    op: str,
    nbytes: int,
    ranks: Sequence[int],
    slowest: Placement,
    prices: Mapping[Placement, Price],
    counts: Mapping[Placement, int],
) -> str:
    price = prices[slowest]
    listed = format_ranks(ranks).split(",")
    shown = ",".join(listed if len(listed) <= 4 else [*listed[:3], "...", listed[-1]])
    where = f"{_count(slowest.ranks, 'rank')} on {_count(slowest.nodes, 'node')}"
    if cluster.gpus_per_domain > cluster.gpus_per_node:
        where += f" in {_count(slowest.domains, 'NVLink domain')}"
    band = f"{format_time(price.low_us)} to {format_time(price.high_us)}"
    lines = [
        f"{format_time(price.time_us)} ({band}, {price.basis})",
        f"{op} of {format_size(nbytes)} on {cluster.name}, over {where}: {shown}",
    ]
    if cluster._table(op, slowest).upper_bound:
        lines.append("That is an upper bound: it rests on traces that lack a rank.")
    if len(prices) > 1:
        lines.append(
            f"That is the slowest group. {counts[slowest]} of the {sum(counts.values())} sit like"
            f" it, and the fastest takes {format_time(min(p.time_us for p in prices.values()))}."
        )
    return "\n".join(lines)


def calibration_report(result: Calibration) -> str:
    cluster = result.cluster
    head = (
        f"Fitted {cluster.name} to {_count(len(result.measurements), 'measurement')},"
        f" {_count(cluster.gpus_per_node, 'GPU')} a node."
    )
    if result.upper_bound:
        head += "\nThe result is an upper bound where marked: a missing rank's wait may be counted."
    bounds = {
        (c.op, c.placement.nodes, c.placement.ranks // c.placement.nodes)
        for c in cluster._curves
        if c.upper_bound
    }
    outliers = [
        f"{m.origin}: {m.op} of {format_size(m.nbytes)} on {m.nodes}x{m.ranks_per_node} took"
        f" {format_time(m.time_us)}, against {format_time(outlier.expected_us)}"
        for outlier in result.outliers
        for m in [outlier.measurement]
    ]
    return _paragraphs(
        head,
        _measured_table(result.measurements, bounds),
        _section(f"Outliers ({len(outliers)})", outliers, _LISTED),
        _section("Not covered", result.not_covered),
        _section("Notes", result.notes, 2 * _LISTED),
    )


def validation_report(result: Validation) -> str:
    cluster, notes, series = result.cluster, list(result.notes), result.series()
    head = (
        f"{cluster.name} against {_count(result.points, 'measurement')}: median error"
        f" {result.median_error_percent:.1f}%, p90 {result.p90_error_percent:.1f}%,"
        f" {result.band_coverage:.0%} within the band."
    )
    if slow := sum(part.slow for part in series.values()):
        head += (
            f"\n{slow} of {len(series)} series ran slower than the band. If the hardware is alike,"
            " check those nodes and NCCL's settings; if not, calibrate."
        )
    rows = [
        (
            op,
            f"{nodes}x{per_node}",
            part.points,
            f"{part.median_error_percent:.1f}%",
            f"{part.p90_error_percent:.1f}%",
            f"{part.band_coverage:.0%}",
            f"{part.median_ratio:.2f}",
            "SLOW" if part.slow else "",
        )
        for (op, nodes, per_node), part in series.items()
    ]
    header = ("op", "nodes x ranks", "points", "median", "p90", "in band", "measured/price", "")
    if result.unpriced:
        notes = [f"left out {result.unpriced:,} on a fabric that has no price here", *notes]
    return _paragraphs(
        head,
        table(header, rows),
        _section("Notes", notes, 2 * _LISTED),
    )


def bench_report(found: Sequence[Measurement], output: str) -> str:
    return _paragraphs(
        f"Wrote {output}: {_count(len(found), 'measurement')}.",
        _measured_table(found, set()),
        f"Next: mesh-cost calibrate {shlex.quote(output)} -o cluster.json",
    )


def _measured_table(items: Iterable[Measurement], bounds: set[tuple[str, int, int]]) -> str:
    series: dict[tuple[str, int, int], dict[int, list[float]]] = {}
    for item in items:
        key = (item.op, item.nodes, item.ranks_per_node)
        series.setdefault(key, defaultdict(list))[item.nbytes].append(item.time_us)
    rows = []
    for key, times in sorted(series.items()):
        ends = [
            text
            for size in (min(times), max(times))
            for text in (format_size(size), format_time(statistics.median(times[size])))
        ]
        mark = "upper bound" if key in bounds else ""
        rows.append((key[0], f"{key[1]}x{key[2]}", sum(map(len, times.values())), *ends, mark))
    return table(("op", "nodes x ranks", "points", "smallest", "took", "largest", "took", ""), rows)


def _section(title: str, lines: Sequence[str], limit: int = 100) -> str:
    shown = [
        *lines[:limit],
        *([f"and {len(lines) - limit:,} more (--json)"] * (len(lines) > limit)),
    ]
    return "\n  ".join([f"{title}:", *shown]) if lines else ""


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
