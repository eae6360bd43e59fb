"""One caching-allocator API on every torch; explain an OOM and find the setting that fixes it."""

from ._analysis.baseline import SelfCheck
from ._analysis.diff import Difference, LineChange, diff
from ._analysis.explain import Explanation, explain
from ._analysis.finding import Finding, Growth, Pin
from ._analysis.lines import Holder
from ._analysis.replay import DeviceReplay, Replay, replay
from ._analysis.tune import Candidate, DeviceTuning, Tuning, tune
from ._files.read import load
from ._header import get_include
from ._job.configure import configure
from ._job.dumps import OomDumps, dump_on_oom
from ._job.estimate import estimate
from ._job.live import Recording, Stats, record_history, snapshot, stats
from ._job.private import NoAcceleratorError, UnsupportedError
from ._snapshot import Block, Estimate, Event, Frame, Origin, Segment, Snapshot

__all__ = [
    "Block",
    "Candidate",
    "DeviceReplay",
    "DeviceTuning",
    "Difference",
    "Estimate",
    "Event",
    "Explanation",
    "Finding",
    "Frame",
    "Growth",
    "Holder",
    "LineChange",
    "NoAcceleratorError",
    "OomDumps",
    "Origin",
    "Pin",
    "Recording",
    "Replay",
    "Segment",
    "SelfCheck",
    "Snapshot",
    "Stats",
    "Tuning",
    "UnsupportedError",
    "configure",
    "diff",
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
