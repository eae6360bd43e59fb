"""The `mesh-cost` command."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import _text
from ._calibration.calibrate import calibrate, layout
from ._calibration.validate import Validation, validate
from ._cluster import PRESETS, open_cluster
from ._collectives import OPS, parse_op
from ._file import write_cluster
from ._measurements import Timings
from ._mesh import mesh_groups, parse_mesh
from ._prices.placement import check_counts, place
from ._read.files import read_timings
from ._shared.cli import print_json, print_text, run_command
from ._shared.errors import InputError, import_extra
from ._shared.inputs import expand_paths
from ._shared.sizes import parse_size
from ._steps._command import add_compare_command

_CLUSTER_HELP = f"a cluster file, or a preset: {', '.join(PRESETS)}"
_JSON_HELP = "print one JSON document"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mesh-cost", description="What a collective, or a training step, costs on a cluster."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add in (_add_price, _add_calibrate, _add_validate, _add_bench, add_compare_command):
        add(commands)
    return run_command(parser, argv)


def _command(commands: Any, name: str, summary: str, handler: object) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
    )
    parser.set_defaults(handler=handler)
    parser.add_argument("--json", action="store_true", help=_JSON_HELP)
    return parser


def _add_price(commands: Any) -> None:
    parser = _command(commands, "price", "price one collective on one group of a mesh", _price)
    parser.add_argument("cluster", metavar="CLUSTER", help=_CLUSTER_HELP)
    parser.add_argument("op", metavar="OP", help=", ".join(OPS))
    parser.add_argument("size", metavar="SIZE", help="the full buffer, such as 256MiB or 1e9")
    parser.add_argument("--mesh", required=True, help="dimensions, outermost first: dp=16,tp=8")
    parser.add_argument("--over", help="the group's dimension, or several to flatten: dp,tp")


def _add_calibrate(commands: Any) -> None:
    parser = _command(commands, "calibrate", "fit a cluster file to measurements", _calibrate)
    _add_files(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="CLUSTER", help="the file to write"
    )
    parser.add_argument(
        "--base", metavar="PRESET", help=f"gives the device and fills the gaps; {_CLUSTER_HELP}"
    )
    parser.add_argument(
        "--gpus-per-node",
        type=int,
        metavar="N",
        help="default: the base's, or else the most ranks measured on one node",
    )
    parser.add_argument(
        "--gpus-per-domain",
        type=int,
        metavar="N",
        help="if NVLink joins several nodes: 72 for NVL72",
    )


def _add_validate(commands: Any) -> None:
    parser = _command(
        commands, "validate", "compare a cluster's prices with measurements", _validate
    )
    parser.add_argument("cluster", metavar="CLUSTER", help=_CLUSTER_HELP)
    _add_files(parser)
    parser.add_argument(
        "--plot",
        nargs="?",
        const="validate.png",
        metavar="FILE",
        help="draw both, as PNG or SVG (default: validate.png)",
    )
    parser.add_argument("--check", action="store_true", help="exit 1 if a series is slow")


def _add_bench(commands: Any) -> None:
    parser = _command(commands, "bench", "measure the live cluster, under torchrun", _bench)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the CSV to write")
    parser.add_argument(
        "--backend", choices=["nccl", "gloo"], help="default: nccl if there is a GPU"
    )
    parser.add_argument(
        "--ops", default=",".join(OPS), help="collectives, with commas (default: all)"
    )
    parser.add_argument("--min-size", default="1KiB", metavar="SIZE", help="default: 1KiB")
    parser.add_argument("--max-size", metavar="SIZE", help="default: 1GiB on nccl, 16MiB on gloo")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="timings of each (3)")
    parser.add_argument("--gpus-per-node", type=int, metavar="N", help="default: by host name")
    parser.add_argument(
        "--timeout", type=int, default=600, metavar="SECONDS", help="for any one wait (600)"
    )


def _add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="nccl-tests output, CSV, traces, or folders of them",
    )
    gaps = parser.add_argument_group("for files that leave it out")
    gaps.add_argument("--op", help="the collective that ran")
    gaps.add_argument("--nodes", type=int, metavar="N", help="the nodes that it ran on")
    gaps.add_argument("--ranks-per-node", type=int, metavar="N", help="the ranks on each")
    gaps.add_argument("--system", metavar="NAME", help="which system of a CSV that holds several")


def _timings(args: argparse.Namespace, per_node: int | None, per_domain: int | None) -> Timings:
    return read_timings(
        args.files,
        op=args.op,
        nodes=args.nodes,
        ranks_per_node=args.ranks_per_node,
        gpus_per_node=per_node,
        gpus_per_domain=per_domain,
        system=args.system,
    )


def _price(args: argparse.Namespace) -> int:
    cluster, op = open_cluster(args.cluster), parse_op(args.op, name="OP")
    nbytes, mesh = parse_size(args.size, name="SIZE"), parse_mesh(args.mesh)
    if args.over is None and len(mesh) > 1:
        raise InputError(f"say which group with --over: one or more of {', '.join(mesh)}")
    over = list(mesh) if args.over is None else re.findall(r"[^,\s]+", args.over)
    groups = mesh_groups(mesh, over)
    places = [place(group, cluster.gpus_per_node, cluster.gpus_per_domain) for group in groups]
    examples = dict(zip(reversed(places), reversed(groups), strict=True))
    prices = {where: cluster.price(op, nbytes, ranks=group) for where, group in examples.items()}
    # Groups that straddle nodes differently cost differently, and a step waits for the slowest.
    slowest = max(prices, key=lambda where: prices[where].time_us)
    price, ranks = prices[slowest], examples[slowest]
    if args.json:
        asked = {"cluster": cluster.name, "op": op, "size_bytes": nbytes}
        where = {"ranks": ranks, "nodes": slowest.nodes, "domains": slowest.domains}
        bound = {"upper_bound": cluster._table(op, slowest).upper_bound}
        print_json(asked | price._asdict() | where | bound)
    else:
        counts = Counter(places)
        print_text(_text.price_report(cluster, op, nbytes, ranks, slowest, prices, counts))
    return 0


def _calibrate(args: argparse.Namespace) -> int:
    base = None if args.base is None else open_cluster(args.base)
    per_node, per_domain = layout(args.gpus_per_node, args.gpus_per_domain, base)
    timings = _timings(args, per_node, per_domain)
    result = calibrate(
        timings,
        gpus_per_node=per_node,
        gpus_per_domain=per_domain,
        base=base,
        name=Path(args.output).stem,
    )
    write_cluster(result.cluster, args.output, inputs=[*expand_paths(args.files), args.base or ""])
    if not args.json:
        print_text(f"{result}\n\nWrote {args.output}.")
        return 0
    outliers = [
        {
            "origin": o.measurement.origin,
            "op": o.measurement.op,
            "nodes": o.measurement.nodes,
            "ranks_per_node": o.measurement.ranks_per_node,
            "size_bytes": o.measurement.nbytes,
            "time_us": o.measurement.time_us,
            "expected_us": o.expected_us,
        }
        for o in result.outliers
    ]
    print_json(
        {
            "output": args.output,
            "points": len(result.measurements),
            "gpus_per_node": result.cluster.gpus_per_node,
            "upper_bound": result.upper_bound,
            "outliers": outliers,
            "not_covered": result.not_covered,
            "notes": result.notes,
        }
    )
    return 0


def _validate(args: argparse.Namespace) -> int:
    cluster = open_cluster(args.cluster)
    timings = _timings(args, cluster.gpus_per_node, cluster.gpus_per_domain)
    result = validate(cluster, timings, plot=args.plot)
    if args.json:
        series = [
            {"op": op, "nodes": nodes, "ranks_per_node": per_node} | _figures(part)
            for (op, nodes, per_node), part in result.series().items()
        ]
        rest = {"unpriced": result.unpriced, "series": series, "notes": result.notes}
        print_json({"cluster": cluster.name} | _figures(result) | rest)
    else:
        print_text(f"{result}\n\nDrew {args.plot}." if args.plot else str(result))
    return int(args.check and result.slow)


def _figures(result: Validation) -> dict[str, Any]:
    names = ("median_error_percent", "p90_error_percent", "band_coverage", "median_ratio", "slow")
    return {name: getattr(result, name) for name in ("points", *names)}


def _bench(args: argparse.Namespace) -> int:
    check_counts(repeats=args.repeats, gpus_per_node=args.gpus_per_node, timeout=args.timeout)
    ops = [parse_op(op, name="--ops") for op in args.ops.strip(", ").split(",")]
    min_bytes = parse_size(args.min_size, name="--min-size")
    max_bytes = None if args.max_size is None else parse_size(args.max_size, name="--max-size")
    import_extra("torch", purpose="bench")
    from ._bench import bench

    found = bench(
        args.output,
        backend=args.backend,
        ops=list(dict.fromkeys(ops)),
        min_bytes=min_bytes,
        max_bytes=max_bytes,
        repeats=args.repeats,
        gpus_per_node=args.gpus_per_node,
        timeout_s=args.timeout,
    )
    if found and args.json:
        print_json({"output": args.output, "points": len(found)})
    elif found:
        print_text(_text.bench_report(found, args.output))
    return 0
