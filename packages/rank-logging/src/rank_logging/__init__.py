"""Choose which ranks log, and name the rank that broke or slows a PyTorch job."""

from ._job.settings import configure, get_logger, set_ranks, shutdown
from ._job.stepping import note, step, steps
from ._shared.ranks import RankList, parse_ranks

__all__ = [
    "RankList",
    "configure",
    "get_logger",
    "note",
    "parse_ranks",
    "set_ranks",
    "shutdown",
    "step",
    "steps",
]
