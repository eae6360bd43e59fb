"""One caching-allocator API on every torch; explain an OOM and find the setting that fixes it."""

from ._analysis.diff import Difference, diff
from ._analysis.explain import Explanation, explain
from ._analysis.replay import Replay, replay
from ._analysis.tune import Tuning, tune
from ._files.read import load
from ._header import get_include
from ._job.configure import configure
from ._job.doctor import Diagnosis, doctor
from ._job.dumps import OomDumps, dump_on_oom
from ._job.estimate import estimate
from ._job.live import Recording, Stats, record_history, snapshot, stats
from ._job.private import NoAcceleratorError, UnsupportedError
from ._snapshot import Block, Estimate, Event, Frame, Origin, Segment, Snapshot

__all__ = [
    "Block",
    "Diagnosis",
    "Difference",
    "Estimate",
    "Event",
    "Explanation",
    "Frame",
    "NoAcceleratorError",
    "OomDumps",
    "Origin",
    "Recording",
    "Replay",
    "Segment",
    "Snapshot",
    "Stats",
    "Tuning",
    "UnsupportedError",
    "configure",
    "diff",
    "doctor",
    "dump_on_oom",
    "estimate",
    "explain",
    "get_include",
    "load",
    "record_history",
    "replay",
    "snapshot",
    "stats",
    "tune",
]
