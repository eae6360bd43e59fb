"""What every command does alike: exit statuses, errors as sentences, JSON and progress."""

from __future__ import annotations

import argparse
import io
import json
import os
import re
import signal
import sys
import time
from collections.abc import Iterable, Sequence

from .errors import InputError, MissingExtraError
from .runner import Program

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def run_command(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    """Call the `handler` that the chosen subcommand set as a default, and give the exit status.

    A handler returns 0, 1 for a failed `--check`, or the Program of a `run` command. That
    is started outside the error handling, so its own tracebacks and status are untouched.
    """
    arguments = parser.parse_args(argv)
    try:
        result: int | Program = arguments.handler(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # exit flushes again
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (InputError, MissingExtraError) as error:
        return _fail(parser, str(error))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(parser, f"{place}{error.strerror or error}")
    if isinstance(result, Program):
        result.run()
        return 0
    return result


def printable(text: str) -> str:
    """Show control characters as escapes, so that a file's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_text(text: str) -> None:
    """Print for a person, whatever the text holds and the terminal can encode."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "backslashreplace":
        sys.stdout.reconfigure(errors="backslashreplace")
    print(printable(text))


def print_json(document: object) -> None:
    """Print one strict JSON document."""
    print(json.dumps(document, indent=2, allow_nan=False))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, align: str = "") -> str:
    """Rows as columns. `align` has `<` or `>` for each; the default is `<`, then `>`."""
    cells = [list(header), *([" ".join(str(cell).splitlines()) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    align = (align or "<").ljust(len(widths), ">")
    return "\n".join(
        "  ".join(f"{cell:{align[i]}{widths[i]}}" for i, cell in enumerate(row)).rstrip()
        for row in cells
    )


class Progress:
    """A line on standard error, once work has taken two seconds, and only on a terminal."""

    def __init__(self, label: str, total: float | None = None) -> None:
        self._label, self._total, self._done = printable(label), total, 0.0
        self._due = time.monotonic() + 2 if sys.stderr and sys.stderr.isatty() else float("inf")
        self._shown = False

    def advance(self, amount: float = 1) -> None:
        self._done += amount
        if (now := time.monotonic()) >= self._due:
            self._due, self._shown = now + 0.2, True
            done = f"{self._done / self._total:.0%}" if self._total else f"{self._done:,.0f}"
            print(f"\r{self._label}: {done}\x1b[K", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _fail(parser: argparse.ArgumentParser, message: str) -> int:
    print(f"{parser.prog}: {printable(message)}", file=sys.stderr)
    return 2
