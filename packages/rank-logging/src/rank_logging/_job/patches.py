"""Replacing an attribute of someone else's module or class, reversibly."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Put `wrap(original)` in place of `owner.name`.

    If another library has wrapped it in turn by the end, it stays, so it must be harmless.
    """
    own = vars(owner).get(name)
    wrapper = wrap(getattr(owner, name))
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if vars(owner).get(name) is wrapper:
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)
