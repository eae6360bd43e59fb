"""The `allocator-compat` command."""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from . import _plot, _text
from ._analysis.diff import diff
from ._analysis.explain import explain
from ._analysis.replay import Replay, trials
from ._analysis.tune import tune
from ._files.read import load
from ._header import get_include
from ._job import dumps
from ._job.doctor import diagnose
from ._job.live import DEFAULT_MAX_ENTRIES
from ._model.history import History
from ._shared.cli import print_json, print_text, run_command
from ._shared.errors import InputError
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
    result = explain(arguments.file)
    lead = result.findings[0]
    if arguments.plot:
        if lead.moment == "message" or lead.device is None:
            raise InputError(f"{lead.source}: a message has nothing to plot; that takes a snapshot")
        if not os.path.isfile(lead.source):
            raise InputError(f"{lead.source}: --plot reads the snapshot twice; save it as a file")
        picture = _plot.recorded_picture(History(load(lead.source), lead.device), lead.verdict)
        _plot.draw(picture, arguments.plot, inputs=[found.source for found in result.findings])
    _show(arguments, result, _text.explanation_text)
    return int(arguments.check and result.verdict != "healthy")


def _replay(arguments: argparse.Namespace) -> int:
    tried = trials(arguments.file, conf=arguments.conf, capacity=arguments.capacity)
    if arguments.plot:
        worst = max(tried, key=lambda trial: (trial.result.oom, trial.result.peak_reserved_bytes))
        _plot.draw(_plot.modelled_picture(worst), arguments.plot, inputs=[arguments.file])
    _show(arguments, Replay(tuple(trial.result for trial in tried)), _text.replay_text)
    return int(arguments.check and any(trial.result.oom for trial in tried))


def _tune(arguments: argparse.Namespace) -> int:
    _show(arguments, tune(arguments.file, capacity=arguments.capacity), _text.tuning_text)
    return 0


def _diff(arguments: argparse.Namespace) -> int:
    _show(arguments, diff(arguments.before, arguments.after), _text.difference_text)
    return 0


def _run(arguments: argparse.Namespace) -> Program:
    program = Program.from_arguments(arguments, lambda: dumps.observe(prepared))
    prepared = dumps.prepare(arguments.dir, arguments.max_entries, None)
    return program


def _doctor(arguments: argparse.Namespace) -> int:
    diagnosis = diagnose()
    _show(arguments, diagnosis, _text.diagnosis_text)
    return int(arguments.check and bool(diagnosis.problems))


def _include(arguments: argparse.Namespace) -> int:
    print(get_include())
    return 0


def _show(arguments: argparse.Namespace, result: Any, as_text: Callable[[Any], str]) -> None:
    if arguments.json:
        print_json(dataclasses.asdict(result))
    else:
        print_text(as_text(result))
