"""What every reader yields."""

from __future__ import annotations

from dataclasses import dataclass

MAX_MEASUREMENTS = 1_000_000


@dataclass(frozen=True, slots=True)
class Measurement:
    """One timing of one collective. `nbytes` is the full buffer, as nccl-tests prints it."""

    op: str
    nodes: int
    ranks_per_node: int
    nbytes: int
    time_us: float
    #: The file, and the line where there is one.
    origin: str = ""
    #: The time may include waiting for a rank whose trace is missing.
    upper_bound: bool = False
    #: The NVLink domains that the nodes are in. None means as few as can hold them.
    domains: int | None = None
