"""The errors that a command shows as one sentence."""

from __future__ import annotations

import importlib
from types import ModuleType


class InputError(ValueError):
    """A file, a setting or an argument is unusable. The message names it and the cause."""


class MissingExtraError(ImportError):
    """An optional library is not installed. The message gives the install command."""


def import_extra(module: str, *, purpose: str) -> ModuleType:
    """Import an optional library, whose name on PyPI is that of its top module."""
    library = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise MissingExtraError(
            f"{purpose} needs {library}; install it with: pip install {library}"
        ) from None
