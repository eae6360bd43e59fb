"""Sizes as people type and read them."""

from __future__ import annotations

import re
from decimal import Decimal

from .errors import InputError

_SIZE = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)(e\+?[0-9]{1,2})?\s*(?:([kmgtp])(i?))?b?")


def parse_size(value: str | float, *, name: str = "size") -> int:
    """Bytes in `80GiB`, `80 GB` or `1e9`. `GB` and `G` are decimal; `GiB` and `Gi` are binary."""
    match = _SIZE.fullmatch(str(value).strip().lower()[:100])
    if match is None:
        raise InputError(f"{name}: cannot read {value!r}; write a size like 80GiB, 80 GB or 1e9")
    digits, exponent, prefix, binary = match.groups()
    power = "kmgtp".index(prefix) + 1 if prefix else 0
    return int(Decimal(digits + (exponent or "")) * (1024 if binary else 1000) ** power)


def format_size(size_bytes: float) -> str:
    """A size in binary units: 1536 gives `1.50 KiB`."""
    if abs(size_bytes) < 1024:
        return f"{size_bytes:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):
        size_bytes /= 1024
        if abs(size_bytes) < 1024 or unit == "PiB":
            break
    return f"{size_bytes:.{2 if abs(size_bytes) < 100 else 1}f} {unit}"
