"""The half that needs torch: what a graph, a redistribution or a whole step costs.

Operators become a tape of plain values (`_recorder` for a step, `_graphs` for a graph), which is
priced and played without torch (`_roofline`, `_siblings`, `_timeline`, `_estimates`). torch is
imported only when a name that needs it is first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from .._shared.errors import import_extra
from ._compare import compare
from ._estimates import Collective, StepEstimate
from ._ranking import Comparison

__all__ = [
    "Collective",
    "Comparison",
    "StepEstimate",
    "compare",
    "estimate_graph",
    "fake_mesh",
    "group_ranks",
    "redistribute_cost",
    "runtime_estimator",
    "trace_step",
]

_MODULES = {
    "estimate_graph": "._graphs",
    "fake_mesh": "._trace",
    "group_ranks": "._groups",
    "redistribute_cost": "._redistribute",
    "runtime_estimator": "._graphs",
    "trace_step": "._trace",
}

if TYPE_CHECKING:
    from ._graphs import estimate_graph, runtime_estimator
    from ._groups import group_ranks
    from ._redistribute import redistribute_cost
    from ._trace import fake_mesh, trace_step
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_extra("torch", purpose=name)
        return getattr(importlib.import_module(_MODULES[name], __name__), name)
