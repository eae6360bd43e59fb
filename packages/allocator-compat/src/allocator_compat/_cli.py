"""The `allocator-compat` command."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ._analysis.diff import diff
from ._analysis.explain import explain
from ._analysis.replay import replay
from ._analysis.tune import tune
from ._header import get_include
from ._job import dumps
from ._job.doctor import doctor
from ._job.live import DEFAULT_MAX_ENTRIES
from ._shared.cli import print_json, print_text, run_command
from ._shared.runner import Program, add_program_arguments

_CAPACITY_HELP = "what torch may reserve, such as 24GiB: the card, less the context and NCCL"


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parser(), argv)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="allocator-compat",
        description="Explain an out-of-memory error, and try allocator settings without a GPU.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, handler: Callable[..., object], purpose: str, *, json: bool = True
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        sub.set_defaults(handler=handler)
        if json:
            sub.add_argument("--json", action="store_true", help="print one JSON document")
        return sub

    sub = command("explain", _explain, "say why memory ran out, and what holds it")
    sub.add_argument("file", help="a snapshot, a log, a folder of them, or - for standard input")
    sub.add_argument("--plot", metavar="FILE", help="draw memory and segments, as PNG or SVG")
    sub.add_argument(
        "--check", action="store_true", help="exit with 1 unless the verdict is healthy"
    )

    sub = command("replay", _replay, "run a snapshot's requests through the allocator's model")
    sub.add_argument("file", help="a snapshot with a history")
    sub.add_argument("--conf", metavar="SETTINGS", help="settings in place of the recorded ones")
    sub.add_argument("--capacity", metavar="SIZE", help=_CAPACITY_HELP)
    sub.add_argument("--plot", metavar="FILE", help="draw memory and segments, as PNG or SVG")
    sub.add_argument("--check", action="store_true", help="exit with 1 if memory runs out")

    sub = command("tune", _tune, "find the settings under which a trace needs the least memory")
    sub.add_argument("file", help="a snapshot with a history")
    sub.add_argument("--capacity", metavar="SIZE", help=_CAPACITY_HELP)
    sub.add_argument("--check", action="store_true", help="exit with 1 unless the trace can fit")

    sub = command("diff", _diff, "show what grew between two snapshots, by source line")
    sub.add_argument("before", help="the earlier snapshot")
    sub.add_argument("after", help="the later snapshot")

    sub = command("run", _run, "run a program, and save a snapshot at an OOM", json=False)
    sub.add_argument("--dir", required=True, help="the folder for the snapshots")
    sub.add_argument(
        "--max-entries",
        type=int,
        default=DEFAULT_MAX_ENTRIES,
        metavar="N",
        help="how many events of history to keep (default: %(default)s)",
    )
    add_program_arguments(sub)

    sub = command("doctor", _doctor, "show what this torch offers, and the settings it ignores")
    sub.add_argument("--check", action="store_true", help="exit with 1 if it ignores a setting")

    command("include", _include, "print the folder of the C++ header", json=False)
    return parser


def _explain(arguments: argparse.Namespace) -> int:
    result = explain(arguments.file, plot=arguments.plot)
    return _show(arguments, result, failed=result.verdict != "healthy")


def _replay(arguments: argparse.Namespace) -> int:
    result = replay(
        arguments.file, conf=arguments.conf, capacity=arguments.capacity, plot=arguments.plot
    )
    return _show(arguments, result, failed=any(device.oom for device in result.devices))


def _tune(arguments: argparse.Namespace) -> int:
    result = tune(arguments.file, capacity=arguments.capacity)
    limited = (device for device in result.devices if device.capacity_bytes is not None)
    return _show(arguments, result, failed=any(device.excess_bytes != 0 for device in limited))


def _diff(arguments: argparse.Namespace) -> int:
    return _show(arguments, diff(arguments.before, arguments.after))


def _doctor(arguments: argparse.Namespace) -> int:
    result = doctor()
    return _show(arguments, result, failed=bool(result.problems))


def _run(arguments: argparse.Namespace) -> Program:
    program = Program.from_arguments(arguments, lambda: dumps.observe(prepared))
    prepared = dumps.prepare(arguments.dir, arguments.max_entries, None)
    return program


def _include(arguments: argparse.Namespace) -> int:
    print(get_include())
    return 0


def _show(arguments: argparse.Namespace, result: Any, *, failed: bool = False) -> int:
    if arguments.json:
        print_json(dataclasses.asdict(result))
    else:
        print_text(str(result))
    return int(failed and arguments.check)
