"""Bugs that a device accepts, and that show as wrong numbers from a replay."""

import functools

import torch
import torch.distributed as dist
from torch import nn

from graph_test_harness import (
    GraphWarning,
    ReplayError,
    check_graph,
    count_graphs,
)

from .support import bug, capture, cuda, warm_up

# Memory. After each loss, a new tensor takes the block, as something would in a real program.


@bug(ReplayError, "freed")
def buffer_reallocated(fixed):
    batch = {"x": cuda(1.0)}
    graph, y = capture(lambda: batch["x"] * 2)
    if fixed:
        batch["x"].copy_(cuda(3.0))
    else:
        batch["x"] = cuda(3.0)
    batch["other"] = cuda(-1.0)
    graph.replay()
    assert y.tolist() == [6.0]


@bug(ReplayError, "freed")
def weights_swapped(fixed):
    weight, loaded = nn.Parameter(cuda(1.0)), cuda(3.0)
    graph, y = capture(lambda: weight * 2)
    if fixed:
        weight.data.copy_(loaded)
    else:
        weight.data = loaded
    graph.replay()
    assert y.tolist() == [6.0]


@bug(ReplayError, "moved")
def buffer_resized(fixed):
    workspace = torch.ones(1024 if fixed else 1, device="cuda")
    graph, y = capture(lambda: workspace[:1] * 2)
    workspace.resize_(1024).fill_(3)
    graph.replay()
    assert y.tolist() == [6.0]


@bug(ReplayError, "freed")
def growing_cache(fixed):
    token, position = cuda(1.0), cuda(1)
    cache = {"keys": cuda(5.0, 0.0, 0.0) if fixed else cuda(5.0)}

    def decode():
        if fixed:
            cache["keys"].index_copy_(0, position, token)
            position.add_(1)
        else:
            cache["keys"] = torch.cat([cache["keys"], token])
        return cache["keys"].sum()

    graph, total = capture(decode)
    graph.replay()
    graph.replay()
    assert total.item() == 7.0


@bug(ReplayError, "float16 tensor of shape .* freed")
def autocast_weight_cache(fixed):
    layer, x = nn.Linear(1, 1, bias=False).cuda(), cuda([1.0])
    with torch.autocast("cuda", cache_enabled=not fixed):
        warm_up(lambda: layer(x))
        graph, y = capture(lambda: layer(x))
    nn.init.constant_(layer.weight, 3.0)
    graph.replay()
    assert y.tolist() == [[3.0]]


@bug(GraphWarning, "out of order")
def shared_pool_out_of_order(fixed):
    x = cuda(1.0)
    small, _kept = capture(lambda: (x + 1) * 2)
    large, y = capture(lambda: x * 10, pool=None if fixed else small.pool())
    large.replay()
    small.replay()  # its temporary, x + 1, is where y now lives
    assert y.tolist() == [10.0]


@bug(AssertionError, "overwritten")
def output_not_copied(fixed):
    x, results = cuda(0.0), []
    graph, y = capture(lambda: x * 2)
    for value in (1.0, 2.0):
        x.fill_(value)
        graph.replay()
        results.append(y.clone() if fixed else y)
    assert torch.cat(results).tolist() == [2.0, 4.0], "the first result was overwritten"


# Python runs once.


@bug(GraphWarning, "no replay repeats it")
def host_work_dropped(fixed):
    x, steps = cuda(1.0), torch.zeros((), device="cuda" if fixed else "cpu")
    graph, _ = capture(lambda: (steps.add_(1), x + 1))
    graph.replay()
    graph.replay()
    assert steps.item() == 2


@bug(AssertionError, "frozen Python value")
def frozen_key_length(fixed):
    keys, lengths = cuda(1.0, 2.0, 4.0, 8.0, 16.0), {"host": 0, "device": cuda(0)}

    def attend(query):
        lengths["host"] += 1
        lengths["device"] += 1
        visible = torch.arange(5, device="cuda") < lengths["device" if fixed else "host"]
        return (query * keys * visible).sum()

    check_graph(attend, (cuda(1.0),), (cuda(2.0),))


@bug(AssertionError, "a branch")
def frozen_branch(fixed):
    calls = {"host": 0, "device": cuda(0)}

    def step(x):
        calls["host"] += 1
        calls["device"] += 1
        if fixed:
            return torch.where(calls["device"] % 2 == 0, x.sin(), x.cos())
        return x.sin() if calls["host"] % 2 == 0 else x.cos()

    check_graph(step, (cuda(1.0),), (cuda(2.0),))


@bug(AssertionError, "a branch")
def differs_while_capturing(fixed):
    def step(x):
        if fixed or not torch.cuda.is_current_stream_capturing():
            x = x.clamp(max=1)
        return x * 2

    check_graph(step, (cuda(1.0),), (cuda(2.0),))


@bug(AssertionError, "a branch")
def no_warm_up(fixed):
    weight = nn.Parameter(cuda(1.0))
    optimizer = torch.optim.SGD([weight], lr=0.5, momentum=0.5)  # its first step makes a buffer

    def step(x):
        optimizer.zero_grad()
        (weight * x).sum().backward()
        optimizer.step()

    check_graph(step, (cuda(1.0),), (cuda(2.0),), warmup=1 if fixed else 0)


@bug(AssertionError, "a rebound tensor")
def rebound_state(fixed):
    running = {"mean": cuda(0.0)}

    def step(x):
        if fixed:
            running["mean"].lerp_(x, 0.5)
        else:
            running["mean"] = running["mean"].lerp(x, 0.5)
        return x - running["mean"]

    check_graph(step, (cuda(1.0),), (cuda(2.0),), (cuda(3.0),))


# Several ranks. This one needs a process group of two, so only the tests run it.


def ranks_pick_different_graphs(fixed):
    x, graphs = cuda(1.0), {}

    def step(bucket):
        total = x * bucket
        dist.all_reduce(total)
        return total

    warm_up(lambda: step(1))
    with count_graphs() as counts:
        for bucket in (1, 2):
            graphs[bucket] = capture(functools.partial(step, bucket))
        requests = cuda(dist.get_rank() + 1)
        if fixed:
            dist.all_reduce(requests, dist.ReduceOp.MAX)
        graph, total = graphs[requests.item()]
        graph.replay()  # the messages have one size, so nothing hangs
    counts.expect_same_replays()
    assert total.tolist() == [4.0]
