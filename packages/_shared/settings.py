"""An argument beats an environment variable, which beats the default."""

from __future__ import annotations

import os
from typing import TypeVar

T = TypeVar("T")


def setting(value: T | None, argument: str, *variables: str) -> tuple[T | str | None, str]:
    """The first value that is given and not blank, and its name for error messages."""
    if value is not None and not (isinstance(value, str) and not value.strip()):
        return value, argument
    for variable in variables:
        if text := os.environ.get(variable, "").strip():
            return text, variable
    return None, argument
