"""`mesh-cost compare`."""

from __future__ import annotations

import argparse
import itertools
import os
from typing import Any

from .._cluster import open_cluster
from .._shared.cli import print_json, print_text, table
from .._shared.errors import InputError
from .._shared.sizes import format_size, parse_size
from .._text import format_time
from ._compare import Traced, trace_layouts
from ._estimates import weakest_basis
from ._layouts import USABLE_MEMORY, Layout, Ranking, shape_text, shapes
from ._roofline import device_of

MAX_WORLD = 1 << 20
MAX_DIMS = 6
MAX_LAYOUTS = 2000
MAX_DEFAULT_JOBS = 8  # each holds about 0.5 GiB


def add_compare_command(subparsers: Any) -> None:
    summary = "rank the mesh layouts of a training step by time and memory"
    parser = subparsers.add_parser("compare", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument(
        "target",
        metavar="SCRIPT:FUNCTION",
        help="FUNCTION(mesh, global_batch) returns the step function, or None to skip the layout",
    )
    parser.add_argument("--cluster", required=True, help="a preset's name or a cluster file")
    parser.add_argument("--world", required=True, type=int, metavar="N", help="the number of ranks")
    parser.add_argument(
        "--dims",
        required=True,
        metavar="NAME,...",
        help="the mesh's dimensions, outermost first; NAME=SIZE fixes one",
    )
    parser.add_argument(
        "--global-batch", required=True, type=int, metavar="N", help="passed to FUNCTION"
    )
    parser.add_argument(
        "--memory",
        metavar="SIZE",
        help=f"what tensors may take of each GPU (default: {USABLE_MEMORY:.0%}% of it)",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(os.cpu_count() or 1, MAX_DEFAULT_JOBS),
        metavar="N",
        help=f"layouts to trace at once (default: one a core, up to {MAX_DEFAULT_JOBS})",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(handler=_compare)


def _compare(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.world <= MAX_WORLD:
        raise InputError(f"--world must be from 1 to {MAX_WORLD:,}, but is {arguments.world}")
    for flag, value in (("--global-batch", arguments.global_batch), ("--jobs", arguments.jobs)):
        if value < 1:
            raise InputError(f"{flag} must be at least 1, but is {value}")
    dims = _parse_dims(arguments.dims)
    wanted = list(itertools.islice(shapes(arguments.world, dims), MAX_LAYOUTS + 1))
    if len(wanted) > MAX_LAYOUTS:
        raise InputError(f"--dims gives over {MAX_LAYOUTS:,} layouts; fix some sizes, as in tp=8")
    if not wanted:
        raise InputError(f"--dims {arguments.dims} cannot make a mesh of {arguments.world} ranks")
    cluster = open_cluster(arguments.cluster)
    usable_bytes = int(device_of(cluster).memory_bytes * USABLE_MEMORY)
    if arguments.memory is not None:
        usable_bytes = parse_size(arguments.memory, name="--memory")

    traced = trace_layouts(
        arguments.target, cluster, wanted, arguments.global_batch, jobs=arguments.jobs
    )
    if traced.failed and not traced.layouts:
        shape, reason = traced.failed[0]
        raise InputError(
            f"{arguments.target}: no layout could be traced; {shape_text(shape)}: {reason}"
        )
    if not traced.layouts:
        raise InputError(f"{arguments.target} returned None for all {len(wanted)} layouts")
    ranking = Ranking.of(traced.layouts, usable_bytes)
    if arguments.json:
        print_json(_document(ranking, traced, usable_bytes))
    else:
        print_text(_text(ranking, traced, usable_bytes))
    return 0


def _parse_dims(text: str) -> dict[str, int | None]:
    dims: dict[str, int | None] = {}
    for item in filter(str.strip, text.split(",")):
        name, fixed, size = (part.strip() for part in item.partition("="))
        is_size = size.isascii() and size.isdigit() and len(size) < 10
        if not name.isidentifier() or name in dims or (fixed and not is_size):
            raise InputError(
                f"--dims: cannot use {item.strip()!r}; list different names, as in dp_shard,tp=8"
            )
        dims[name] = int(size) if fixed else None
        if name.lower() in ("pp", "pipeline") and dims[name] != 1:
            raise InputError(f"--dims: pipeline parallelism ({name}) is not supported")
    if not 0 < len(dims) <= MAX_DIMS:
        raise InputError(f"--dims needs 1 to {MAX_DIMS} names, as in dp_replicate,dp_shard,tp")
    return dims


def _document(ranking: Ranking, traced: Traced, usable_bytes: int) -> dict[str, object]:
    return {
        "best": ranking.fitting[0].shape if ranking.fitting else None,
        "tied": [layout.shape for layout in ranking.tied],
        "usable_memory_bytes": usable_bytes,
        "layouts": [
            {
                "mesh": layout.shape,
                "fits": fits,
                "time_us": layout.estimate.time_us,
                "low_us": layout.estimate.low_us,
                "high_us": layout.estimate.high_us,
                "compute_us": layout.estimate.compute_us,
                "communication_us": layout.estimate.communication_us,
                "exposed_us": layout.estimate.exposed_us,
                "peak_memory_bytes": layout.estimate.peak_memory_bytes,
                "basis": weakest_basis(layout.estimate.collectives),
                "notes": layout.estimate.notes,
            }
            for fits, layouts in ((True, ranking.fitting), (False, ranking.too_large))
            for layout in layouts
        ],
        "skipped": traced.skipped,
        "failed": [{"mesh": shape, "error": reason} for shape, reason in traced.failed],
    }


def _text(ranking: Ranking, traced: Traced, usable_bytes: int) -> str:
    rows = [_row(layout, "best") for layout in ranking.fitting[:1]]
    rows += [
        _row(each, "tied" if each in ranking.tied else "slower") for each in ranking.fitting[1:]
    ]
    rows += [_row(layout, "does not fit") for layout in ranking.too_large]
    dims = list(traced.layouts[0].shape)
    header = [*dims, "step", "band", "exposed", "memory", "prices", "verdict"]
    lines = [*_answer(ranking, usable_bytes), ""]
    lines += [table(header, rows, align=">" * (len(dims) + 4) + "<<"), ""]
    lines.append(f"A layout fits if its tensors peak at {format_size(usable_bytes)} or less.")
    if traced.skipped:
        lines.append(f"Skipped by the script: {len(traced.skipped)}.")
    lines += [f"Failed: {shape_text(shape)}: {reason}" for shape, reason in traced.failed]
    notes = dict.fromkeys(note for layout in traced.layouts for note in layout.estimate.notes)
    return "\n".join(lines + [f"Note: {note}." for note in notes])


def _answer(ranking: Ranking, usable_bytes: int) -> list[str]:
    if not ranking.fitting:
        smallest = ranking.too_large[0]
        return [
            f"No layout fits in {format_size(usable_bytes)}."
            f" The smallest, {shape_text(smallest.shape)},"
            f" needs {format_size(smallest.estimate.peak_memory_bytes)}.",
            "Use more ranks, a smaller batch, gradient accumulation or more checkpointing.",
        ]
    best = ranking.fitting[0]
    lines = [
        f"Best: {shape_text(best.shape)}, at {format_time(best.estimate.time_us)} a step"
        f" and {format_size(best.estimate.peak_memory_bytes)}."
    ]
    if ranking.tied:
        lines.append(
            f"It cannot be told apart from the {len(ranking.tied)} marked tied; time them too."
        )
    return lines


def _row(layout: Layout, verdict: str) -> list[object]:
    estimate = layout.estimate
    return [
        *layout.shape.values(),
        format_time(estimate.time_us),
        f"{format_time(estimate.low_us)} to {format_time(estimate.high_us)}",
        format_time(estimate.exposed_us),
        format_size(estimate.peak_memory_bytes),
        weakest_basis(estimate.collectives) if estimate.collectives else "none",
        verdict,
    ]
