"""Lists each package's public names, signatures and flags. Run it to update tests/api/."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from repository import PACKAGES, ROOT, Package

PINS = ROOT / "tests" / "api"
PROTOCOLS = {"__call__", "__contains__", "__enter__", "__getitem__", "__iter__", "__len__"}


def describe(package: Package) -> list[str]:
    top = importlib.import_module(package.module)
    names = [found.name for found in pkgutil.iter_modules(top.__path__)]
    modules = [importlib.import_module(f"{top.__name__}.{n}") for n in names if n[0] != "_"]
    lines = [
        line
        for module in [top, *modules]
        for name in sorted(module.__all__)
        for line in describe_object(f"{module.__name__}.{name}", getattr(module, name))
    ]
    if package.has_command:
        cli = importlib.import_module(f"{package.module}._cli")
        with mock.patch.object(cli, "run_command") as run_command:
            cli.main([])
        lines += describe_parser(package.name, run_command.call_args.args[0])
    return lines


def describe_object(name: str, value: Any) -> Iterator[str]:
    if not inspect.isclass(value):
        yield f"{name}{signature(value)}" if callable(value) else name
        return
    own = [base for base in value.__mro__ if base.__module__.split(".")[0] == name.split(".")[0]]
    constructs = any({"__init__", "__new__"} & set(vars(base)) for base in own)
    arguments = signature(value) if constructs and not issubclass(value, enum.Enum) else ""
    # A constructor that takes private fields is the package's own, and no promise.
    yield name + ("" if re.search(r"[( ]_", arguments) else arguments)
    members = {member for base in own for member in vars(base)}
    if dataclasses.is_dataclass(value):
        members |= {field.name for field in dataclasses.fields(value)}
    for member in sorted(m for m in members if m[0] != "_" or m in PROTOCOLS):
        attribute = getattr(value, member, None)
        is_method = inspect.isfunction(attribute) or inspect.ismethod(attribute)
        yield f"{name}.{member}{signature(attribute) if is_method else ''}"


class _Opaque:
    def __repr__(self) -> str:
        return "..."


def signature(function: Any) -> str:
    """Names, kinds and plain defaults. Annotations print differently on each Python."""

    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        plain = isinstance(parameter.default, str | float | int | tuple | None)
        keep = plain or parameter.default is parameter.empty
        return parameter.replace(
            annotation=parameter.empty, default=parameter.default if keep else _Opaque()
        )

    return str(inspect.Signature(list(map(bare, inspect.signature(function).parameters.values()))))


def describe_parser(name: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                yield f"{name} {command}"
                yield from describe_parser(f"{name} {command}", subparser)
        elif not isinstance(action, argparse._HelpAction):
            yield from (f"{name} {flag}" for flag in action.option_strings)


if __name__ == "__main__":
    PINS.mkdir(exist_ok=True)
    for package in PACKAGES:
        (PINS / f"{package}.txt").write_text("\n".join(describe(package)) + "\n")
