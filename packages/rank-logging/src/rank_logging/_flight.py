"""The entries of torch's flight recorder, whether from a live process or from a dump."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ._format import op_name

#: How many finished collectives are kept for each group.
RECENT_PER_GROUP = 8
#: How many unfinished ones are: the oldest, because the rest only queue behind them.
PENDING_PER_GROUP = 8


@dataclass(frozen=True)
class Collective:
    """One call in a process group. `seq` counts the group's collectives from 1."""

    group: str
    seq: int
    op: str | None = None
    pending: bool = False
    #: Elements in the input, where every rank must give the same number.
    numel: int | None = None
    #: For a send or a receive, the other rank: global once it has left the process.
    peer: int | None = None

    @property
    def is_p2p(self) -> bool:
        return self.op in ("send", "recv")


def numel_matters(op: str | None) -> bool:
    """Whether ranks that give this collective different sizes are at fault."""
    return op in ("all_reduce", "broadcast", "reduce")


def last_collectives(entries: Iterable[Any]) -> list[Collective]:
    """Each group's oldest unfinished and newest finished entries, oldest first."""
    kept: list[Collective] = []
    counts: dict[tuple[str, bool], int] = {}
    calls = [call for call in map(_collective, entries) if call.op != "coalesced"]
    for pending, limit, order in (False, RECENT_PER_GROUP, -1), (True, PENDING_PER_GROUP, 1):
        chosen = []
        for call in calls[::order]:
            if call.pending == pending:
                key = call.group, pending
                counts[key] = counts.get(key, 0) + 1
                if counts[key] <= limit:
                    chosen.append(call)
        kept += chosen[::order]
    return kept


def with_global_peer(call: Collective, members: list[int] | None) -> Collective:
    """Turn a peer's rank in its group into its global rank, or drop it."""
    if call.peer is None:
        return call
    known = members is not None and 0 <= call.peer < len(members)
    return replace(call, peer=members[call.peer] if members and known else None)


def _collective(entry: Any) -> Collective:
    name = str(entry["profiling_name"])
    op = op_name(name)
    # gloo only retires its entries. NCCL also retires those that timed out, uncompleted.
    if name.startswith("gloo:"):
        pending = not entry.get("retired", True)
    else:
        pending = entry.get("state") != "completed"
        pending = pending and not (entry.get("retired") and op in ("send", "recv"))
    call = Collective(
        group=str(entry["process_group"][0]),
        seq=int(entry.get("collective_seq_id", entry.get("seq_id", 0))),
        op=op,
        pending=pending,
    )
    if call.is_p2p:  # named as in `nccl:send 0->1` and `nccl:recv 1<-0`
        peer = name.replace("<-", "->").rpartition("->")[2]
        seq = int(entry.get("p2p_seq_id", 0))
        return replace(call, seq=seq, peer=int(peer) if peer.isdecimal() else None)
    if numel_matters(op):
        sizes = entry.get("input_sizes") or []
        return replace(call, numel=sum(math.prod(map(int, size)) for size in sizes))
    return call
