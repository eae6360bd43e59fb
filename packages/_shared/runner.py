"""Running an unchanged program as `__main__` in this process, so that `run` commands stack."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass

from .errors import InputError

Observer = Callable[[], contextlib.AbstractContextManager[object]]


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `(SCRIPT | -m MODULE) [args]`. Everything from there on is the program's."""
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [args]"
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")


@dataclass(frozen=True)
class Program:
    """A script or module, its arguments, and the observer that it runs inside."""

    target: str
    arguments: tuple[str, ...]
    is_module: bool
    observer: Observer

    @classmethod
    def from_arguments(cls, parsed: argparse.Namespace, observer: Observer) -> Program:
        """Raises InputError if no program is named, or if there is no such program."""
        is_module = parsed.module is not None
        # argparse ends `-m`'s remainder at a `--`, and gives the rest to the positional.
        words = [*parsed.module, *parsed.script] if is_module else parsed.script
        if words[:1] == ["--"]:
            words = words[1:]
        if not words:
            raise InputError("name the program to run: SCRIPT or -m MODULE")
        if is_module:
            if os.getcwd() not in sys.path and "" not in sys.path:
                sys.path.insert(0, os.getcwd())
            top = words[0].partition(".")[0]
            if not top or (top not in sys.modules and importlib.util.find_spec(top) is None):
                raise InputError(f"no module is named {words[0]!r}")
        elif not os.path.exists(words[0]):
            raise InputError(f"{words[0]}: no such script")
        return cls(words[0], tuple(words[1:]), is_module, observer)

    def run(self) -> None:
        """Run as `python` would. Exceptions and SystemExit pass through the observer."""
        sys.argv[:] = [self.target, *self.arguments]
        with self.observer():
            if self.is_module:
                _run_module(self.target)
            elif pkgutil.get_importer(self.target) is not None:  # a folder or a zip file
                sys.path[0] = os.path.abspath(self.target)
                runpy.run_path(self.target, run_name="__main__")
            else:
                _run_script(self.target)


def _new_main() -> types.ModuleType:
    """A `__main__` that stays, unlike runpy's, for threads and exit handlers that pickle."""
    main = types.ModuleType("__main__")
    # The module that it replaces is still running, further up this stack.
    vars(main)["__outer_main__"] = sys.modules["__main__"]
    sys.modules["__main__"] = main
    return main


def _run_script(path: str) -> None:
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    path = os.path.abspath(path)
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec", dont_inherit=True)
    main = _new_main()
    main.__file__ = path
    exec(code, vars(main))


def _run_module(name: str) -> None:
    _new_main()
    # This is the function behind `python -m`. runpy's public one restores `__main__` afterwards.
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]
