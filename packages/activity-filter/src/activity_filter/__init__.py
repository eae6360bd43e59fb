"""Profile exactly the activities, ranks and steps asked for; cut and merge huge PyTorch traces."""

from ._files._cut import CutResult, cut
from ._files._merge import MergeResult, merge
from ._files._stats import Stats, stats
from ._recording._plan import Capabilities, Plan, resolve
from ._recording._profile import profile

__all__ = [
    "Capabilities",
    "CutResult",
    "MergeResult",
    "Plan",
    "Stats",
    "cut",
    "merge",
    "profile",
    "resolve",
    "stats",
]
