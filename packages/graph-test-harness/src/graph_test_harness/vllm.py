"""The batch sizes that vLLM and vllm-ascend capture graphs for, so that a test can expect them.

This module imports neither of them, nor torch.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from ._shared.errors import InputError

__all__ = ["AscendBudget", "capture_sizes", "padded_size"]

_SMALLEST_SIZES = (1, 2, 4)
_FINE_STEP = 8
_COARSE_STEP = 16
_COARSE_FROM = 256
_DEFAULT_LARGEST = 512
_TOKENS_PER_SEQUENCE = 2  # vLLM's headroom over one token for each running sequence


def capture_sizes(
    max_num_seqs: int = 256,
    *,
    speculative_tokens: int = 0,
    max_num_batched_tokens: int | None = None,
    max_size: int | None = None,
    sizes: Iterable[int] | None = None,
    sequence_parallel: int = 1,
) -> list[int]:
    """The batch sizes, in tokens and ascending, that vLLM's `_set_cudagraph_sizes` captures.

    `max_size` and `sizes` are its `max_cudagraph_capture_size` and `cudagraph_capture_sizes`.
    `sequence_parallel` is the tensor-parallel size if sequence parallelism is on.

        >>> capture_sizes(max_num_seqs=12)
        [1, 2, 4, 8, 16, 24]
    """
    _check(1, max_num_seqs=max_num_seqs, sequence_parallel=sequence_parallel)
    _check(0, speculative_tokens=speculative_tokens)
    if max_size is None:
        tokens = _TOKENS_PER_SEQUENCE * max_num_seqs * (1 + speculative_tokens)
        max_size = min(tokens, _DEFAULT_LARGEST)
    _check(1, max_size=max_size)
    if sizes is None:
        fine = range(_FINE_STEP, _COARSE_FROM, _FINE_STEP)
        coarse = range(_COARSE_FROM, max_size + 1, _COARSE_STEP)
        sizes = (size for size in (*_SMALLEST_SIZES, *fine, *coarse) if size <= max_size)
    chosen = _ascending(sizes)
    if max_num_batched_tokens is not None:
        _check(1, max_num_batched_tokens=max_num_batched_tokens)
        chosen = [size for size in chosen if size <= max_num_batched_tokens]
    return [size for size in chosen if size % sequence_parallel == 0]


def padded_size(batch: int, sizes: Iterable[int]) -> int | None:
    """The captured size that a batch is padded to, or None if it is too large and runs eagerly.

    >>> padded_size(5, [1, 2, 4, 8])
    8
    """
    _check(1, batch=batch)
    return next((size for size in _ascending(sizes) if size >= batch), None)


@dataclass(frozen=True)
class AscendBudget:
    """How many batch sizes vllm-ascend captures before an Ascend device runs out of streams.

    This is the last form of its `update_aclgraph_sizes`: see `UPSTREAM`. A subclass may change
    the constants. `aiv` is `HCCL_OP_EXPANSION_MODE=AIV`, and `pcp` and `dcp` are the prefill and
    decode context-parallel sizes.

        >>> AscendBudget(layers=28, dp=2, tp=1).max_sizes
        20
    """

    UPSTREAM: ClassVar[str] = "vllm-ascend from PR 9572 (2026-05-30) to PR 9962 (2026-06-08)"
    DEVICE_STREAMS: ClassVar[int] = 2048
    RESERVED_STREAMS: ClassVar[int] = 248
    #: Upstream found the next two by experiment.
    STREAMS_PER_COMM_GROUP: ClassVar[int] = 40
    STREAMS_PER_GRAPH_AND_COMM_GROUP: ClassVar[int] = 2
    STREAMS_PER_CONTEXT_PARALLELISM: ClassVar[int] = 100

    layers: int
    dp: int = 1
    tp: int = 1
    _: KW_ONLY
    draft_layers: int = 0
    pcp: int = 1
    dcp: int = 1
    aiv: bool = False
    moe: bool = False
    expert_parallel: bool = False
    shared_expert_multistream: bool = False
    full_and_piecewise: bool = False

    def __post_init__(self) -> None:
        _check(1, layers=self.layers, dp=self.dp, tp=self.tp, pcp=self.pcp, dcp=self.dcp)
        _check(0, draft_layers=self.draft_layers)

    @property
    def graphs_per_size(self) -> int:
        """The piecewise graphs of one batch size: attention cuts a model once in each layer."""
        return self.layers + 1 + (self.draft_layers + 1 if self.draft_layers else 0)

    @property
    def max_sizes(self) -> int:
        """How many sizes fit. With `full_and_piecewise`, this is for vLLM's default candidates."""
        return self._fitting(len(capture_sizes()))

    def select(self, sizes: Iterable[int]) -> list[int]:
        """The sizes that are captured, ascending: all that fit, spread evenly over `sizes`."""
        candidates = _ascending(sizes)
        fitting = self._fitting(len(candidates))
        if fitting >= len(candidates):
            return candidates
        if fitting <= 1:
            return candidates[-1:]
        step = (len(candidates) - 1) / (fitting - 1)  # a float, so that ties round as upstream's
        return [candidates[round(index * step)] for index in range(fitting)]

    def _fitting(self, candidates: int) -> int:
        streams = self.DEVICE_STREAMS - self.RESERVED_STREAMS
        if self.full_and_piecewise:
            streams -= candidates  # each also gets one full graph
        groups = (self.dp > 1) + (self.tp > 1)
        if self.aiv:
            per_graph = 1 + groups + self.expert_parallel + self.shared_expert_multistream
            if self.moe:
                per_graph += self.dp > 1
            else:
                streams -= per_graph * self.graphs_per_size  # a dense model's all-reduces
        else:
            per_graph = 1 + groups * self.STREAMS_PER_GRAPH_AND_COMM_GROUP
            streams -= groups * self.STREAMS_PER_COMM_GROUP
            streams -= ((self.pcp > 1) + (self.dcp > 1)) * self.STREAMS_PER_CONTEXT_PARALLELISM
        return max(0, streams) // (self.graphs_per_size * per_graph)


def _ascending(sizes: Iterable[int]) -> list[int]:
    listed = list(sizes)
    for size in listed:
        _check(1, size=size)
    return sorted(set(listed))


def _check(least: int, **values: int) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise InputError(f"{name} must be a whole number from {least}, not {value!r}")
