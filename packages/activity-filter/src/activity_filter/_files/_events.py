"""Events as the other modules see them: the few fields that decide, beside the untouched bytes."""

from __future__ import annotations

from functools import cached_property
from typing import Annotated, Any

import msgspec

from .._activities import SPELLINGS
from .._selection import UNKNOWN

#: The type of what every output keeps: track names, the span of the trace and its end marks.
METADATA = "METADATA"
FLOW_PHASES = frozenset("stf")
#: Flows from a launch to its device work, by era. Their id is the correlation.
LAUNCH_FLOWS = frozenset({"ac2g", "async", "async_cpu_to_gpu", "async_gpu"})
AUTOGRAD_FLOWS = frozenset({"fwdbwd", "forward_backward"})

Track = int | str | None
#: Far beyond any clock, and small enough that sums stay finite.
Time = Annotated[float, msgspec.Meta(ge=-1e24, le=1e24)]


class Args(msgspec.Struct, gc=False):
    # Users put what they like in args, so these are checked where they are used.
    correlation: Any = None
    external_id: Any = msgspec.field(default=None, name="External id")


class Event(msgspec.Struct, gc=False):
    """`ts` is a float, which rounds 19-digit times to 0.25 us. It is never written back."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: Track = None
    tid: Track = None
    ts: Time = 0.0
    dur: Time = 0.0
    id: Track = None
    args: Args | None = None


decode_event = msgspec.json.Decoder(Event).decode
decode_events = msgspec.json.Decoder(list[Event]).decode
_decode_raw = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Chunk:
    """Consecutive events, and the JSON array that they were decoded from."""

    def __init__(self, array: bytes, events: list[Event], gap: int = 1) -> None:
        self.array, self.events = array, events
        self._gap = gap

    @property
    def size_bytes(self) -> int:
        """The events' own bytes, given that a writer puts the same `gap` between all of them."""
        return max(len(self.array) - 2 - self._gap * (len(self.events) - 1), 0)

    @cached_property
    def raw(self) -> list[Any]:
        """Each event's own bytes, as buffers. It takes a second parse, so it is lazy."""
        return _decode_raw(self.array)

    def arguments(self, index: int) -> dict[str, Any]:
        """All of one event's args."""
        try:
            return msgspec.json.decode(self.raw[index]).get("args") or {}
        except msgspec.ValidationError:  # a number beyond any float
            return {}


class _Activities(dict[str, str]):
    def __missing__(self, cat: str) -> str:
        activity = METADATA if cat == "Trace" else SPELLINGS.get(cat.lower(), UNKNOWN)
        if len(self) < 1000:
            self[cat] = activity
        return activity


#: The Kineto type of each category.
ACTIVITY_OF = _Activities()


def activity_of(event: Event) -> str:
    """The Kineto type of an event that is not a flow."""
    if event.ph == "M":
        return METADATA
    if not event.cat and event.ph in ("i", "I"):
        return "CPU_INSTANT_EVENT" if event.name.startswith("[") else METADATA  # `[memory]`
    return ACTIVITY_OF[event.cat]


def correlation_of(event: Event) -> int | None:
    value = event.args and event.args.correlation
    return value if type(value) is int and value > 0 else None


def external_id_of(event: Event) -> int | None:
    value = event.args and event.args.external_id
    return value if type(value) is int and value > 0 else None
