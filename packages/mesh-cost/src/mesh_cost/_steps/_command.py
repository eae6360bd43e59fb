"""`mesh-cost compare`."""

from __future__ import annotations

import argparse
import os
from typing import Any

from .._shared.cli import print_json, print_text
from ._compare import USABLE_MEMORY, compare
from ._estimates import weakest_basis
from ._ranking import Comparison

MAX_DEFAULT_JOBS = 8  # each holds about 0.5 GiB


def add_compare_command(subparsers: Any) -> None:
    summary = "rank the mesh layouts of a training step by time and memory"
    parser = subparsers.add_parser("compare", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument(
        "build",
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
    comparison = compare(
        arguments.build,
        arguments.cluster,
        world=arguments.world,
        dims=arguments.dims,
        global_batch=arguments.global_batch,
        memory=arguments.memory,
        jobs=arguments.jobs,
    )
    if arguments.json:
        print_json(_document(comparison))
    else:
        print_text(str(comparison))
    return 0


def _document(comparison: Comparison) -> dict[str, object]:
    return {
        "best": comparison.best,
        "tied": comparison.tied,
        "usable_memory_bytes": comparison.usable_memory_bytes,
        "layouts": [
            {
                "mesh": layout.mesh,
                "fits": layout.fits,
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
            for layout in comparison.layouts
        ],
        "skipped": comparison.skipped,
        "failed": [{"mesh": mesh, "error": reason} for mesh, reason in comparison.failed],
    }
