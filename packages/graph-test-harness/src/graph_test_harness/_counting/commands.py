"""Putting a ledger's folder on the PYTHONPATH of each command, or saying why that can't work."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from . import ledger

_PYTHON = re.compile(r"python[0-9.]*t?")
_SHELL = re.compile(r"(ba|da|z|k)?sh")
_IGNORES_PYTHONPATH = re.compile(r"-[bBdiOPqsuvx]*[EIS]")
_REPLACES_PYTHONPATH = re.compile(r"PYTHONPATH=(?!.*\$\{?PYTHONPATH)")
_DROPS_PYTHONPATH = {
    ("env", "-i"),
    ("env", "-"),
    ("env", "--ignore-environment"),
    ("-u", "PYTHONPATH"),
    ("unset", "PYTHONPATH"),
}


def wrappers(folder: Path) -> Iterator[tuple[object, str, Callable[..., Any]]]:
    """The owner, name and replacement of each function that runs a command.

    The other `os.exec*` and `os.spawn*` functions go through `execv` and `execve`.
    """
    init, system, execv, execve = subprocess.Popen.__init__, os.system, os.execv, os.execve
    signature = inspect.signature(init)

    def environment_for(command: object, given: Mapping[Any, Any] | None) -> dict[str, str]:
        if obstacle := _obstacle(_words(command), folder):
            ledger.report_loss(folder, f"`{obstacle}` cannot load the counter")
        pairs = (os.environ if given is None else given).items()
        environment = {os.fsdecode(key): os.fsdecode(value) for key, value in pairs}
        paths = environment.get("PYTHONPATH", "")
        if str(folder) not in paths.split(os.pathsep):
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), paths]))
        return environment

    def counted_init(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        given["env"] = environment_for(given.get("args"), given.get("env"))
        init(*bound.args, **bound.kwargs)

    def counted_system(command: Any) -> int:
        environment_for(command, None)
        export = f'export PYTHONPATH={shlex.quote(str(folder))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
        return system(f"{export}; {os.fsdecode(command)}")

    def counted_execv(path: Any, argv: Any) -> None:
        execve(path, argv, environment_for(argv, None))

    def with_environment(start: Callable[..., Any]) -> Callable[..., Any]:
        def counted(path: Any, argv: Any, env: Any, **options: Any) -> Any:
            return start(path, argv, environment_for(argv, env), **options)

        return counted

    def while_open(original: Any, counted: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (counted if ledger.is_open(folder) else original)(*args, **kwargs)

        return wrapper

    yield subprocess.Popen, "__init__", while_open(init, counted_init)
    if os.name == "posix":
        yield os, "system", while_open(system, counted_system)
        yield os, "execv", while_open(execv, counted_execv)
        for name in ("execve", "posix_spawn", "posix_spawnp"):
            if start := getattr(os, name, None):
                yield os, name, while_open(start, with_environment(start))


def _words(command: object) -> list[str]:
    """A command's words, with those of any script that it hands to a shell."""
    if isinstance(command, str | bytes):
        script = os.fsdecode(command)
        lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        with contextlib.suppress(ValueError):  # an open quote, as in a here-document
            return _words(list(lexer))
        return script.split()
    words: list[str] = []
    for word in map(os.fsdecode, command if isinstance(command, list | tuple) else ()):
        is_script = (
            words
            and re.fullmatch("-[a-z]*c", words[-1])
            and any(_SHELL.fullmatch(os.path.basename(earlier)) for earlier in words[-3:])
        )
        words += _words(word) if is_script else [word]
    return words


def _obstacle(words: list[str], folder: Path) -> str:
    """The part of a command that keeps PYTHONPATH or `site` from Python, if there is one."""
    in_options = False
    for previous, word in zip(["", *words], words, strict=False):
        if in_options and _IGNORES_PYTHONPATH.match(word):
            return f"python {word}"
        if (os.path.basename(previous), word) in _DROPS_PYTHONPATH:
            return f"{previous} {word}"
        if _REPLACES_PYTHONPATH.match(word) and str(folder) not in word:
            return "PYTHONPATH=... without $PYTHONPATH"
        if word.startswith(("-c", "-m")) or not (word[:1] == "-" or previous in ("-X", "-W")):
            in_options = bool(_PYTHON.fullmatch(os.path.basename(word)))
    return ""
