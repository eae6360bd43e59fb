"""What is known of a job and its ranks, whichever kind of file it came from."""

from __future__ import annotations

import enum
import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .._flight import Collective
from .._format import DEFAULT_HANG_AFTER_S

#: A higher rank than this is taken for a damaged number.
MAX_RANKS = 1 << 20


class Cause(enum.Enum):
    """Whose doing an error is, as far as its text tells."""

    OWN = enum.auto()
    TIMEOUT = enum.auto()
    CONNECTION = enum.auto()
    MISMATCH = enum.auto()
    SIGNAL = enum.auto()


_COMMS = re.compile(
    r"gloo|nccl|c10d|TCPStore|monitoredBarrier|Dist(Backend|Network|Store)Error|Rendezvous\w*Error"
    r"|^RuntimeError: (Connection (reset|closed) by peer|Socket Timeout|Broken pipe)",
    re.IGNORECASE,
)
_TIMEOUT = re.compile(r"timed out|timeout|failed to pass monitoredBarrier", re.IGNORECASE)
_CONNECTION = re.compile(
    r"connection (closed|reset|refused|was likely closed)|RendezvousConnection|broken pipe"
    r"|(read|write|writev|socket) error|socket (unexpectedly )?closed|pair closure|connectFullMesh"
    r"|remote process exited|ncclRemoteError|ncclSystemError|unhandled system error|was aborted"
    r"|failed to (recv|send)|DistNetworkError|DistStoreError|NCCL error",
    re.IGNORECASE,
)
_LOCAL = re.compile(
    r"out of memory|Duplicate GPU|invalid (usage|argument)|address already in use|CUDA error"
    r"|unhandled cuda error",
    re.IGNORECASE,
)
# No transport raises these, though they may quote a setting such as `nccl_timeout`.
_PROGRAMS_OWN = re.compile(
    r"(Attribute|Key|Index|Type|Name|Import|ModuleNotFound|FileNotFound)Error\b"
)
_MISMATCH = re.compile(r"mismatch between collectives|op\.preamble\.length <= op\.nbytes")
_SIGNAL = re.compile(
    r"^(KeyboardInterrupt|SystemExit: (143|130)$|[\w.]*(SignalException|SIGTERMException))"
    r"|killed by signal: (Terminated|Interrupt)"
)
# A device raises this when the peer at the other end of its link has gone.
_PEER_DEVICE = re.compile(r"peer GPU memory over nvlink", re.IGNORECASE)
#: A frame of the hook that stands around a rank's waits for its peers.
OUR_WAIT = re.compile(r'_job[/\\]_torch\.py", line \w+,? in (?!__next__|_engine|_update)')
#: Exceptions that steer a program.
HARMLESS = ("StopIteration", "StopAsyncIteration", "GeneratorExit", "_queue.Empty")


def cause_of(error: str) -> Cause:
    """Classify `RuntimeError: its message`."""
    line = error.partition("\n")[0]
    if _PROGRAMS_OWN.match(line):
        return Cause.OWN
    if _MISMATCH.search(line):
        return Cause.MISMATCH
    if _SIGNAL.search(line):
        return Cause.SIGNAL
    if _PEER_DEVICE.search(line):
        return Cause.CONNECTION
    if _COMMS.search(line) and not _LOCAL.search(error):
        # gloo closes every pair of a rank whose wait timed out, which fails its other calls.
        if _TIMEOUT.search(line):
            return Cause.TIMEOUT
        if _CONNECTION.search(line):
            return Cause.CONNECTION
    return Cause.OWN


@dataclass(frozen=True)
class Failure:
    """An exception, after those that it was raised from or during."""

    chain: tuple[str, ...]
    traceback: str = ""
    step: int | None = None

    @functools.cached_property
    def cause(self) -> Cause:
        """An error that follows a peer's failure is a consequence, whatever its own text."""
        found = next((c for c in map(cause_of, self.chain) if c is not Cause.OWN), Cause.OWN)
        innermost = self.traceback.rpartition('  File "')[2].partition("\n")[0]
        in_wait = OUR_WAIT.search(innermost) and "wait" in innermost.rpartition(" ")[2]
        if found is Cause.OWN and in_wait and not _LOCAL.search(self.chain[-1]):
            # A backend that we don't know has failed a wait.
            return Cause.TIMEOUT if _TIMEOUT.search(self.chain[-1]) else Cause.CONNECTION
        return found

    @functools.cached_property
    def summary(self) -> str:
        alike = (error for error in reversed(self.chain) if cause_of(error) is self.cause)
        return next(alike, self.chain[-1]).partition("\n")[0]

    @property
    def earlier_own(self) -> Failure | None:
        """The error that the rank was dealing with when a collective then failed."""
        first = self.chain[0]
        if self.cause is Cause.OWN or len(self.chain) == 1 or cause_of(first) is not Cause.OWN:
            return None
        return None if first.startswith(HARMLESS) else Failure((first,), self.traceback, self.step)


@dataclass(frozen=True)
class Group:
    """A process group. Groups with no rank in common can share a name."""

    name: str
    description: str = ""
    members: frozenset[int] | None = None


@dataclass
class Position:
    """Where a rank was at one moment."""

    step: int | None = None
    idle_s: float = 0.0
    #: Whether it was blocked on its peers. None where that can't be seen, as on a device.
    waiting: bool | None = None
    entered: dict[str, int] = field(default_factory=dict)
    collectives: list[Collective] = field(default_factory=list)
    #: Frames, innermost first.
    stack: list[str] = field(default_factory=list)

    @property
    def is_joining(self) -> bool:
        """Whether it was making a process group, which waits for the other members."""
        return any(
            frame.endswith((" in init_process_group", " in new_group")) for frame in self.stack
        )


class StepTime(NamedTuple):
    #: How many steps came before it in the process. Numbers may repeat from epoch to epoch.
    ordinal: int
    number: int
    host_ms: float
    data_ms: float | None = None
    own_ms: float | None = None
    device_ms: float | None = None


@dataclass(eq=False)
class Rank:
    """One rank's story. Whatever its files do not tell keeps the default."""

    rank: int
    host: str | None = None
    pid: int | None = None
    failure: Failure | None = None
    #: An exception that it was still handling at the end, as in a `finally` block.
    handling: Failure | None = None
    #: The fatal signal that ended it, other than a launcher's.
    crash: str | None = None
    #: SIGTERM or SIGINT, if one reached it.
    signal: str | None = None
    signal_came_first: bool = False
    exit_code: int | None = None
    #: It ran to its end without a failure.
    finished: bool = False
    #: Its records stop without an ending.
    silent: bool = False
    held_gil: bool = False
    hang_after_s: float | None = None
    #: The stack that faulthandler wrote last, innermost first.
    last_stack: list[str] = field(default_factory=list)
    position: Position = field(default_factory=Position)
    #: Its last stall in the step in which it failed.
    stall: Position | None = None
    groups: dict[str, Group] = field(default_factory=dict)
    steps: list[StepTime] = field(default_factory=list)

    @property
    def cause(self) -> Cause | None:
        if self.failure is None:
            return None
        return Cause.SIGNAL if self.signal_came_first else self.failure.cause

    @property
    def lost_peer(self) -> bool:
        return self.cause in (Cause.TIMEOUT, Cause.CONNECTION)

    @property
    def hang_threshold_s(self) -> float:
        return self.hang_after_s or DEFAULT_HANG_AFTER_S


@dataclass(frozen=True)
class Stray:
    """A failure whose global rank the logs do not give."""

    where: str
    failure: Failure | None = None
    crash: str | None = None


@dataclass
class Job:
    """One attempt of one job."""

    ranks: dict[int, Rank] = field(default_factory=dict)
    world_size: int | None = None
    #: Whether every rank kept a file of ours. Only then does a rank's silence mean anything.
    recorded: bool = False
    #: Whether flight recorder dumps gave the positions.
    dumped: bool = False
    #: Whether lines are known to have been hidden, as Ray hides repeats.
    abridged: bool = False
    #: The launcher's or scheduler's word that it was told to end the job.
    cancelled: str | None = None
    #: When its console logs were last written.
    written_s: float | None = None
    strays: list[Stray] = field(default_factory=list)

    def rank(self, number: int) -> Rank:
        if number not in self.ranks:
            self.ranks[number] = Rank(number)
        return self.ranks[number]

    @property
    def size(self) -> int:
        return max(self.world_size or 0, max(self.ranks, default=-1) + 1)

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.ranks]
