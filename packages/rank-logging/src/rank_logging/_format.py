"""What the writer and the readers of a rank's JSON Lines file agree on."""

from __future__ import annotations

import json
from collections.abc import Mapping

FORMAT = 1
RECORDS_SUFFIX = ".jsonl"
STACKS_SUFFIX = ".stacks"

#: Groups and failures are written again this often, so that a file's tail always holds them.
REPEAT_BYTES = 32 << 10
#: A rank that is idle for this long has stalled, and its progress records say where.
STALL_S = 1.0
#: Half of NCCL's default timeout, so that stacks are taken before its watchdog aborts the job.
DEFAULT_HANG_AFTER_S = 300.0

STEP_TIMES = ("host_ms", "data_ms", "own_ms", "device_ms")

_OP_NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "all_reduce_barrier": "barrier",
    "recv_anysource": "recv",
}


def op_name(name: str) -> str:
    """One spelling for `nccl:_all_gather_base`, `_ALLGATHER_BASE` and `all_gather_single`."""
    name = name.rpartition(":")[2].partition(" ")[0].lower().strip("_")
    for suffix in ("_coalesced", "_base", "_single", "_into_tensor", "_tensor", "_oop"):
        name = name.removesuffix(suffix)
    return _OP_NAMES.get(name, name)


def notes_text(notes: Mapping[str, object]) -> str:
    """The fields of `note` as they end a step's line."""
    return "".join(f" {key}={_value_text(value)}" for key, value in notes.items())


def _value_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = str(value)
    return text if text.split() == [text] else json.dumps(text, ensure_ascii=False)
