"""Costs of FX graphs: node by node for a scheduler, or as a whole."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx

from .._cluster import Cluster, open_cluster
from .._shared.errors import InputError
from .._shared.inputs import StrPath
from . import _torch
from ._estimates import PricedTape, StepEstimate
from ._memory import rounded
from ._nodes import Work, plain_size, value_of, work_of
from ._operators import WAITS, WRAP, bind, name_of, tensors_in
from ._roofline import device_of, kernel_us
from ._siblings import price_transfer
from ._tape import Launch, Start, Tape, Wait

_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0}
_STREAM = "compute"


@dataclass(frozen=True)
class _Estimator:
    cluster: Cluster
    unit: str

    def __call__(self, node: fx.Node, override_size: int | None = None) -> float:
        return _node_us(node, self.cluster, override_size) / _MICROSECONDS[self.unit]


def runtime_estimator(
    cluster: Cluster | StrPath, *, unit: Literal["s", "ms", "us"] = "ms"
) -> _Estimator:
    """A picklable `f(node, override_size=None) -> float` that gives every rank the same answer.

    inductor wants milliseconds, and autoparallel `unit="us"`. `override_size` replaces a
    collective's full buffer, in bytes. `f` raises ValueError for a collective that has no price.

        options = torch._inductor.config.aten_distributed_optimizations
        options.custom_runtime_estimation = runtime_estimator(Cluster.preset("h100"))
    """
    if unit not in _MICROSECONDS:
        raise InputError(f"unit must be one of {', '.join(_MICROSECONDS)}, but is {unit!r}")
    return _Estimator(open_cluster(cluster), unit)


def _node_us(node: fx.Node, cluster: Cluster, override_size: int | None = None) -> float:
    work = work_of(node)
    if work.kernel:
        return kernel_us(work.kernel, device_of(cluster))
    if work.subgraphs:
        return max(_graph_us(graph, cluster) for graph in work.subgraphs)
    queues: defaultdict[Hashable, float] = defaultdict(float)
    for transfer in work.transfers:
        # Each rank has its own peer, so a message takes the price of a shift around the group.
        nbytes = transfer.nbytes if override_size is None else override_size
        alike = transfer._replace(nbytes=nbytes, peers=None)
        queues[transfer.queue] += price_transfer(cluster, alike).time_us
    return max(queues.values(), default=0.0)


def _graph_us(graph: fx.Graph, cluster: Cluster) -> float:
    return sum(_node_us(node, cluster) for node in graph.nodes)


def estimate_graph(graph: fx.Graph | fx.GraphModule, cluster: Cluster | StrPath) -> StepEstimate:
    """What an ATen-level graph costs when its nodes run in their present order.

    A collective overlaps with the nodes between it and its wait. Its process groups must still
    exist. Raises ValueError for a node whose cost cannot be known.

        print(estimate_graph(make_fx(step, tracing_mode="fake")(*inputs), cluster))
    """
    graph = getattr(graph, "graph", graph)
    if not isinstance(graph, fx.Graph):
        raise TypeError(f"expected an FX graph or GraphModule, but got {type(graph).__name__}")
    cluster = open_cluster(cluster)
    tape = Tape(peak_memory_bytes=_peak_bytes(graph))
    _write(graph, cluster, tape)
    return PricedTape(tape, cluster).estimate()


def _write(graph: fx.Graph, cluster: Cluster, tape: Tape) -> None:
    in_flight: dict[fx.Node, list[Hashable]] = {}  # the markers behind a node's value
    for node in graph.nodes:
        work = work_of(node)
        for note in work.notes:
            tape.note(note)
        markers = [marker for each in node.all_input_nodes for marker in in_flight.get(each, ())]
        is_wait = _name(node) in WAITS
        # A graph has no node for `Work.wait()`, so the first use of a result stands for it.
        if is_wait or work.kernel or work.transfers or work.subgraphs:
            tape.entries += [Wait(_STREAM, marker) for marker in markers]
        else:
            in_flight[node] = markers
        if work.kernel:
            tape.entries.append(Launch(_STREAM, work.kernel))
        if work.subgraphs:
            _write(max(work.subgraphs, key=lambda each: _graph_us(each, cluster)), cluster, tape)
        if work.transfers:
            marker = object()
            tape.entries += [Start(_STREAM, transfer, marker) for transfer in work.transfers]
            in_flight[node] = [marker]
            if _name(node).startswith("c10d::"):  # these write to their first argument
                for written in _torch.tree_leaves(node.args[0]):
                    for alias in _bases(written):
                        in_flight[alias] = [*in_flight.get(alias, ()), marker]
            if _blocks(node):
                tape.entries.append(Wait(_STREAM, marker))


def _name(node: fx.Node) -> str:
    return name_of(node.target) if isinstance(node.target, _torch.OpOverload) else ""


def _blocks(node: fx.Node) -> bool:
    if _name(node).startswith("c10d::"):
        return bind(node.target, node.args, node.kwargs).get("async_op") is False
    return _name(node).startswith("_dtensor::")


def _bases(node: fx.Node) -> list[fx.Node]:
    """The node, and those whose memory it shares, ending with the one that allocated it."""
    chain = [node]
    while isinstance(source := _shares_with(chain[-1]), fx.Node):
        chain.append(source)
    return chain


def _shares_with(node: fx.Node) -> Any:
    name = _name(node)
    if node.target is operator.getitem:
        source: Any = node.args[0]
        return source if _shares_with(source) is not None else None
    if not name or not node.args:
        return None
    if name in WAITS or name in (WRAP, "aten::_unsafe_view") or name.startswith("c10d::"):
        return next(iter(_torch.tree_leaves(node.args[0])), None)
    if name == "fsdp::all_gather_copy_in" and isinstance(node.args[1], fx.Node):
        return node.args[1]
    if any(result.alias_info for result in _torch.schema(node.target).returns):
        return next(iter(_torch.tree_leaves(node.kwargs.get("out", node.args[0]))), None)
    return None


def _peak_bytes(graph: fx.Graph) -> int:
    """Inputs stay, and every other value lives from its node to its last use."""
    nodes = list(graph.nodes)
    last_use = {}
    for at, node in enumerate(nodes):
        for used in (node, *node.all_input_nodes):
            last_use[_bases(used)[-1]] = at
    changes: Counter[int] = Counter()
    for at, node in enumerate(nodes):
        if node not in last_use or node.op == "output":
            continue
        size = _bytes(node)
        changes[at] += size
        if node.op not in ("placeholder", "get_attr"):
            changes[last_use[node] + 1] -= size
        if node.target is operator.getitem:  # it takes its part over from the tuple
            changes[at] -= size
            changes[last_use[_bases(node.args[0])[-1]] + 1] += size
    peak = live = 0
    for at in range(len(nodes)):
        live += changes[at]
        peak = max(peak, live)
    return peak


def _bytes(node: fx.Node) -> int:
    tensors: list[torch.Tensor] = list(tensors_in(value_of(node)))
    return sum(rounded(plain_size(each.numel(), Work()) * each.element_size()) for each in tensors)
