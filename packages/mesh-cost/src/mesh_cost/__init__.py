"""The cost of a collective on any mesh group, and of a whole training step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _steps
from ._calibration.calibrate import Calibration, calibrate
from ._calibration.validate import Validation, validate
from ._cluster import Cluster
from ._collectives import Price
from ._device import Device
from ._measurements import Measurement, Timings
from ._read.files import read_timings

__all__ = [
    "Calibration",
    "Cluster",
    "Collective",
    "Comparison",
    "Device",
    "Measurement",
    "Price",
    "StepEstimate",
    "Timings",
    "Validation",
    "calibrate",
    "compare",
    "estimate_graph",
    "fake_mesh",
    "group_ranks",
    "read_timings",
    "redistribute_cost",
    "runtime_estimator",
    "trace_step",
    "validate",
]

if TYPE_CHECKING:
    from ._steps import (
        Collective,
        Comparison,
        StepEstimate,
        compare,
        estimate_graph,
        fake_mesh,
        group_ranks,
        redistribute_cost,
        runtime_estimator,
        trace_step,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in _steps.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_steps, name)  # these import torch, so only when they are asked for


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
