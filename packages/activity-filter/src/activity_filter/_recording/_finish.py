"""Turning torch's raw export into the final trace. This runs in a process of its own."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._activities import step_number
from .._files._events import Event
from .._files._header import FORMAT, OWN_KEY
from .._files._reader import Trace
from .._files._repair import Repairs
from .._files._sieve import Sieve
from .._files._writer import write_trace
from .._selection import Selection
from .._shared.outputs import atomic_path
from ._gloo import label_groups


@dataclass(frozen=True)
class Export:
    """A raw trace, and what only the job knew about it."""

    raw: Path
    final: Path
    selection: Selection
    types: list[str]
    distributed_info: dict[str, Any]
    host: str
    gloo_arguments: dict[int, bytes]
    first_step: int
    #: The marker that the last `step()` opened, when the block then ended.
    unstarted_step: int | None
    #: Whether the job's own profiler wrote step markers too.
    has_foreign_markers: bool


def finish(export: Export) -> Repairs:
    """Filter, mend and compress. The raw trace goes only if all of it could be read."""
    expected, previous_end = export.first_step, -math.inf

    def is_real(event: Event, activity: str) -> bool:
        nonlocal expected, previous_end
        if (step := step_number(activity, event.name)) is None:
            return True
        if export.has_foreign_markers:  # Each of ours is the first to begin after the last ended.
            if step != expected or event.ts < previous_end:
                return False
            expected, previous_end = step + 1, event.ts + event.dur
        return step != export.unstarted_step

    trace = Trace(export.raw, repair=True)
    condition = is_real if export.unstarted_step is not None or export.has_foreign_markers else None
    with atomic_path(export.final) as file:
        with Sieve(file.parent, export.selection, condition) as sieve:
            for chunk in trace:
                sieve.add(label_groups(chunk, export.gloo_arguments))
            header = trace.header
            recorded = header.value("distributedInfo")
            recorded = recorded if isinstance(recorded, dict) else {}
            header.put("distributedInfo", recorded | export.distributed_info)
            header.put("host_name", export.host)
            header.put("traceName", export.final.name)
            header.put(OWN_KEY, {"format": FORMAT, "types": export.types})
            write_trace(file, header, sieve.batches(), name=export.final)
        with open(file, "rb") as written:
            os.fsync(written.fileno())
    if not is_lossy(trace.repairs):
        export.raw.unlink()
    return trace.repairs


def is_lossy(repairs: Repairs) -> bool:
    return bool(repairs.truncated or repairs.dropped_bytes or repairs.dropped_metadata)
