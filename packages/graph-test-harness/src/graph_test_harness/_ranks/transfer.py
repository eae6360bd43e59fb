"""Pickling a function for a process that may not be able to import its module by name.

That is so of a script, and of a test file under pytest's `importlib` mode.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import io
import pickle
import sys
import types
from dataclasses import dataclass
from typing import Any

# multiprocessing's name for a script's copy, so that its own children find the script too.
_SCRIPT_COPY = "__mp_main__"


@dataclass(frozen=True)
class Parcel:
    data: bytes
    #: The file and the package of each module that `data` names.
    sources: dict[str, tuple[str, str | None]]

    @classmethod
    def of(cls, value: object) -> Parcel:
        stream = io.BytesIO()
        pickler = _Pickler(stream)
        pickler.dump(value)
        return cls(stream.getvalue(), pickler.sources)

    def open(self) -> Any:
        return _Unpickler(self).load()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.sources: dict[str, tuple[str, str | None]] = {}

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type | types.FunctionType):
            module = sys.modules.get(value.__module__)
            file = getattr(module, "__file__", None)
            if module and file and not file.startswith("<"):
                self.sources[value.__module__] = (file, module.__package__)
            elif value.__module__ == "__main__":
                raise pickle.PicklingError(f"{value.__qualname__} is not defined in a file")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, parcel: Parcel) -> None:
        super().__init__(io.BytesIO(parcel.data))
        self._sources = parcel.sources

    def find_class(self, module: str, name: str) -> Any:
        if module in self._sources:
            module = _load(module, *self._sources[module])
        if module not in sys.modules:
            return super().find_class(module, name)
        found: Any = sys.modules[module]
        for part in name.split("."):
            found = getattr(found, part)
        return found


def _load(name: str, file: str, package: str | None) -> str:
    """Make sure that the module is loaded, and give the name that it has here."""
    if name in ("__main__", _SCRIPT_COPY):
        if getattr(sys.modules["__main__"], "__file__", None) != file:
            sys.modules["__main__"] = _execute(_SCRIPT_COPY, file, package)
        return "__main__"
    if name not in sys.modules:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # the module was found, and one of its own imports was not
            _execute(name, file, package)
    return name


def _execute(name: str, file: str, package: str | None) -> types.ModuleType:
    parents = name.split(".")[:-1]
    for depth in range(1, len(parents) + 1):  # pickle imports these to check a class's name
        parent = ".".join(parents[:depth])
        sys.modules.setdefault(parent, types.ModuleType(parent))
    module = types.ModuleType(name)
    module.__file__, module.__package__ = file, package
    sys.modules[name] = module
    importlib.machinery.SourceFileLoader(name, file).exec_module(module)
    return module
