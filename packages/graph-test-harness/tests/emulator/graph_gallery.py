"""Small CUDA-graph programs, each with one bug that `fixed=True` repairs.

They are ordinary CUDA code, and end by checking their own numbers. Run one with
`python graph_gallery.py NAME [--fixed] [--emulate]`.
"""

import argparse
import contextlib
import functools
import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from graph_test_harness import (
    CaptureError,
    GraphWarning,
    ReplayError,
    check_graph,
    count_graphs,
    emulate_cuda,
)


@dataclass(frozen=True)
class Bug:
    program: object
    verdict: type  # what the emulator raises or warns
    words: str  # a pattern in its message


GALLERY = {}


def bug(verdict, words):
    def register(program):
        GALLERY[program.__name__] = Bug(program, verdict, words)
        return program

    return register


def cuda(*values):
    return torch.tensor(values, device="cuda")


def warm_up(fn):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        fn()
    torch.cuda.current_stream().wait_stream(side)


def capture(fn, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = fn()
    return graph, result


def replayed(fn):
    graph, result = capture(fn)
    graph.replay()
    return result.tolist()


# The host reads the device, or waits for it.


@bug(CaptureError, r"\.item\(\)")
def scalar_read(fixed):
    x = cuda(1.0, 4.0)
    assert replayed(lambda: x / (x.max() if fixed else x.max().item())) == [0.25, 1.0]


@bug(CaptureError, "condition")
def tensor_as_condition(fixed):
    x = cuda(1.0, 4.0)

    def step():
        if fixed:
            return torch.where(x.sum() > 0, x * 2, x)
        return x * 2 if x.sum() > 0 else x

    assert replayed(step) == [2.0, 8.0]


@bug(CaptureError, "from the device to the host")
def copy_to_host(fixed):
    x, host = cuda(1.0, 4.0), torch.zeros(2, pin_memory=True)
    graph, _ = capture(lambda: host.copy_(x + 1, non_blocking=fixed))
    graph.replay()
    torch.cuda.synchronize()
    assert host.tolist() == [2.0, 5.0]


@bug(CaptureError, "Python number")
def device_slice_bound(fixed):
    x, length = cuda(1.0, 2.0, 4.0), cuda(2)[0]

    def step():
        if fixed:
            return (x * (torch.arange(3, device="cuda") < length)).sum()
        return x[:length].sum()

    assert replayed(step) == 3.0


@bug(CaptureError, "boolean mask")
def shape_from_values(fixed):
    x = cuda(1.0, -2.0, 4.0)
    assert replayed(lambda: (torch.where(x > 0, x, 0) if fixed else x[x > 0]).sum()) == 5.0


@bug(CaptureError, "Python number or condition")
def distribution_validation(fixed):
    logits = cuda(0.0, 0.0)
    categorical = torch.distributions.Categorical
    assert replayed(lambda: categorical(logits=logits, validate_args=not fixed).probs) == [0.5, 0.5]


@bug(CaptureError, r"synchronize\(\)")
def synchronize(fixed):
    x = cuda(1.0)

    def step():
        y = x + 1
        if not fixed:
            torch.cuda.synchronize()
        return y

    assert replayed(step) == [2.0]


# Host data goes to the device.


@bug(CaptureError, "from the host to the device")
def tensor_from_python_data(fixed):
    x = cuda(1.0, 4.0)

    def step():
        return x * (torch.full((), 2.0, device="cuda") if fixed else torch.tensor(2.0).to("cuda"))

    assert replayed(step) == [2.0, 8.0]


@bug(CaptureError, "indexing with a list")
def list_index(fixed):
    x = cuda(1.0, 2.0, 4.0)
    index = cuda(2, 0) if fixed else [2, 0]
    assert replayed(lambda: x[index]) == [4.0, 1.0]


@bug(CaptureError, "pinning memory")
def pinned_allocation(fixed):
    x, early = cuda(1.0), torch.empty(1, pin_memory=True)

    def step():
        host = early if fixed else torch.empty(1 << 20, pin_memory=True)[:1]
        host.copy_(x, non_blocking=True)
        return x + 1

    assert replayed(step) == [2.0]


# Streams.


@bug(CaptureError, "default stream")
def default_stream(fixed):
    x, graph = cuda(1.0), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream() if fixed else None):
        graph.capture_begin()
        y = x + 1
        graph.capture_end()
    graph.replay()
    assert y.tolist() == [2.0]


def _side_stream(fork, join):
    x, y, side = cuda(1.0), cuda(0.0), torch.cuda.Stream()

    def step():
        x.add_(1)
        if fork:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y.copy_(x)
        if join:
            torch.cuda.current_stream().wait_stream(side)
        return y

    assert replayed(step) == [2.0]


@bug(CaptureError, "stream outside the capture")
def stream_not_forked(fixed):
    _side_stream(fork=fixed, join=fixed)


@bug(CaptureError, "not joined")
def stream_not_joined(fixed):
    _side_stream(fork=True, join=fixed)


@bug(CaptureError, "a second capture")
def nested_capture(fixed):
    x = cuda(1.0)
    assert replayed(lambda: x + 1 if fixed else capture(lambda: x + 1)[1]) == [2.0]


# Training.


@bug(CaptureError, "capturable=True")
def optimizer_not_capturable(fixed):
    weight = nn.Parameter(cuda(1.0))
    weight.grad = cuda(1.0)
    optimizer = torch.optim.Adam([weight], lr=0.25, capturable=fixed)
    warm_up(optimizer.step)
    graph, _ = capture(optimizer.step)
    graph.replay()
    assert abs(weight.item() - 0.5) < 1e-4  # with a constant gradient, Adam moves by lr a step


@bug(CaptureError, "GradScaler.step")
def grad_scaler_step(fixed):
    weight = nn.Parameter(cuda(1.0))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.25), torch.amp.GradScaler("cuda")
    warm_up(lambda: scaler.scale(weight.sum()).backward())
    optimizer.zero_grad()

    def step():
        scaler.scale(weight.sum()).backward()
        if not fixed:
            scaler.step(optimizer)

    graph, _ = capture(step)
    graph.replay()
    scaler.step(optimizer)
    assert weight.tolist() == [0.75]


@bug(GraphWarning, "nodes from the default stream")
def warm_up_on_default_stream(fixed):
    weight, losses, side = nn.Parameter(cuda(1.0)), [], torch.cuda.Stream()

    def step():
        weight.grad = None
        losses.append((weight * 3).sum())  # a kept loss keeps the weight's autograd node
        losses[-1].backward()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side if fixed else None):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        step()
    graph.replay()
    assert weight.grad.tolist() == [3.0]


@bug(CaptureError, "generator's get_state")
def checkpoint_reads_rng_state(fixed):
    x = cuda(0.0).requires_grad_()

    def step():
        return checkpoint(torch.cos, x, use_reentrant=False, preserve_rng_state=not fixed)

    assert replayed(step) == [1.0]


@bug(GraphWarning, "unregistered generator")
def unregistered_generator(fixed):
    generator, graph = torch.Generator("cuda"), torch.cuda.CUDAGraph()
    if fixed:
        graph.register_generator_state(generator)
    with torch.cuda.graph(graph):
        noise = torch.rand(4, device="cuda", generator=generator)
    graph.replay()
    first = noise.tolist()
    graph.replay()
    assert noise.tolist() != first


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=GALLERY, metavar="NAME")
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--emulate", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("error", GraphWarning)
    with emulate_cuda() if options.emulate else contextlib.nullcontext():
        GALLERY[options.name].program(options.fixed)
