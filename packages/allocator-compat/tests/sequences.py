"""Seeded random programs for an allocator. ci/cuda_stub sends them to torch's own.

| verb | first | second | third |
|---|---|---|---|
| allocate | handle | bytes | stream |
| free | handle | | |
| use | handle | another stream, which gets work on it | |
| wait | stream | | |
| empty_cache, leave_pool | | | |
| enter_pool | the pool id's | two halves | 1 for a graph capture, 0 for a MemPool |
| drop_pool | the pool id's | two halves | how often it was entered |

A request that ran out of memory makes no block, so its `use` and `free` touch none.
"""

import random
from collections import Counter
from typing import NamedTuple

MIB = 1 << 20
#: "sharing" uses blocks on other streams. "orphans" are blocks that outlive their pool.
FEATURES = ("streams", "sharing", "empty_cache", "graphs", "mempools", "orphans")
#: Where a rule changes: the two pools, a segment of its own, a page, the values of max_split.
EDGES_MIB = (1, 2, 10, 19, 20, 32, 40, 64, 128, 256, 512, 1024)


class Op(NamedTuple):
    verb: str
    first: int = 0
    second: int = 0
    third: int = 0
    #: The line that made the call. As in a loop, a few lines make all of them.
    line: int = 1


def generate(seed, length, features, largest_mib):
    """The operations, and the most bytes that they hold at once."""
    dice = random.Random(seed)
    usual = [_size(dice, largest_mib) for _ in range(dice.randint(2, 12))]
    repeats, crowd = dice.uniform(0.1, 0.9), dice.randint(6, 70)
    streams = [0, 0, 0, 1, 2] if "streams" in features else [0]
    kinds = [kind for kind in ("graphs", "mempools") if kind in features]
    ops, live, homes, entries, captures = [], {}, {}, Counter(), {}
    pool, peak = None, 0
    while len(ops) < length:
        roll = dice.random()
        if roll < 0.06 and "sharing" in features and live and pool is None:
            op = Op("use", dice.choice(list(live)), dice.randint(1, 3))
        elif 0.06 <= roll < 0.08 and "sharing" in features and pool is None:
            op = Op("wait", dice.randint(1, 3))
        elif 0.08 <= roll < 0.09 and "empty_cache" in features and pool is None:
            op = Op("empty_cache", line=2)
        elif 0.10 <= roll < 0.16 and pool is not None:
            op, pool = Op("leave_pool"), None
        elif 0.10 <= roll < 0.115 and kinds:
            if entries and dice.random() < 0.6:
                pool = dice.choice(list(entries))
            else:
                captured, number = dice.choice(kinds) == "graphs", len(captures) + 1
                pool = (number, 0) if captured and dice.random() < 0.5 else (0, number)
                captures[pool] = captured
            entries[pool] += 1
            op = Op("enter_pool", *pool, int(captures[pool]))
        elif 0.115 <= roll < 0.12 and entries and "empty_cache" in features and pool is None:
            dropped = dice.choice(list(entries))
            for handle in [] if "orphans" in features else list(live):
                if homes[handle] == dropped:
                    ops.append(Op("free", handle))
                    del live[handle]
            op = Op("drop_pool", *dropped, entries.pop(dropped))
        elif live and dice.random() < len(live) / (len(live) + crowd):
            handles = list(live)  # half of the frees are last in, first out, as in a model
            op = Op("free", handles[-1] if dice.random() < 0.5 else dice.choice(handles))
            del live[op.first]
        else:
            size = dice.choice(usual) if dice.random() < repeats else _size(dice, largest_mib)
            op = Op("allocate", len(ops), size, dice.choice(streams), 3 + size % 7)
            live[op.first], homes[op.first] = size, pool
            peak = max(peak, sum(live.values()))
        ops.append(op)
    return ops[:length], peak


def _size(dice, largest_mib):
    roll = dice.random()
    if roll < 0.25:
        return int(2 ** dice.uniform(0, 20))
    if roll < 0.45:
        edge = dice.choice([edge for edge in EDGES_MIB if edge <= largest_mib]) * MIB
        return max(1, edge + dice.choice([0, 0, 1, -1, 512, -512, MIB, -MIB, -MIB - 512]))
    if roll < 0.65:
        return dice.randint(1, largest_mib) * MIB
    return int(MIB * largest_mib ** dice.random())
