"""Results as text for a person."""

from __future__ import annotations


def format_time(time_us: float) -> str:
    """Three digits in a fitting unit: 1234 gives `1.23 ms`."""
    for unit, size in (("us", 1), ("ms", 1e3)):
        if time_us < 999.5 * size:
            return f"{time_us / size:.3g} {unit}"
    return f"{time_us / 1e6:.3g} s" if time_us < 999.5e6 else f"{time_us / 1e6:,.0f} s"
