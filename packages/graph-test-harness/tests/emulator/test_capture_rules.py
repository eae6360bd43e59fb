"""What a capture refuses, what it warns about, and what it must leave alone."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from graph_test_harness import CaptureError, GraphWarning, ReplayError


@pytest.fixture
def t(cuda):
    """Tensors from before the capture."""
    return tensors()


def tensors():
    return SimpleNamespace(
        x=torch.tensor([1.0, -2.0, 3.0], device="cuda"),
        mask=torch.tensor([True, False, True], device="cuda"),
        index=torch.tensor([2, 0, 1], device="cuda"),
        n=torch.tensor(2, device="cuda"),
        host=torch.ones(3),
        pinned=torch.ones(3, pin_memory=True),
    )


READ, SHAPE, DATA, WAIT = "may not read", "shape depends", "copying host data", "may not wait"
FORBIDDEN = {
    "item": (READ, lambda t: t.n.item()),
    "bool": (READ, lambda t: bool(t.n)),
    "float": (READ, lambda t: float(t.n)),
    "range": (READ, lambda t: range(t.n)),
    "as a size": (READ, lambda t: torch.zeros(t.n, device="cuda")),
    "as an index": (READ, lambda t: t.x[t.n]),
    "as a slice bound": (READ, lambda t: t.x[: t.n]),
    "as a scalar argument": (READ, lambda t: torch.arange(t.n, device="cuda")),
    "in a list": (READ, lambda t: torch.tensor([t.n, t.n])),
    "tolist": (READ, lambda t: t.x.tolist()),
    "numpy": (READ, lambda t: t.x.numpy(force=True)),
    "cpu": (READ, lambda t: t.x.cpu()),
    "to cpu": (READ, lambda t: t.x.to("cpu", torch.float64)),
    "print": (READ, lambda t: repr(t.x)),
    "format": (READ, lambda t: f"{t.n}"),
    "equal": (READ, lambda t: torch.equal(t.x, t.x)),
    "allclose": (READ, lambda t: torch.allclose(t.x, t.x)),
    "one_hot without a size": (READ, lambda t: nn.functional.one_hot(t.index)),
    "masked_fill with a tensor": (READ, lambda t: t.x.masked_fill(t.mask, t.n)),
    "nonzero": (SHAPE, lambda t: t.x.nonzero()),
    "where with one argument": (SHAPE, lambda t: torch.where(t.mask)),
    "unique": (SHAPE, lambda t: t.x.unique()),
    "bincount": (SHAPE, lambda t: t.index.bincount()),
    "masked_select": (SHAPE, lambda t: t.x.masked_select(t.mask)),
    "mask read": (SHAPE, lambda t: t.x[t.mask]),
    "mask write of a device scalar": (SHAPE, lambda t: t.x.__setitem__(t.mask, t.x.sum())),
    "repeat_interleave": (SHAPE, lambda t: t.x.repeat_interleave(t.index)),
    "tensor": (DATA, lambda t: torch.tensor([1.0], device="cuda")),
    "scalar tensor": (DATA, lambda t: torch.tensor(1.0, device=t.x.device)),
    "as_tensor": (DATA, lambda t: torch.as_tensor([1.0], device="cuda")),
    "new_tensor": (DATA, lambda t: t.x.new_tensor([1.0])),
    "cuda": (DATA, lambda t: t.host.cuda()),
    "copy_": (DATA, lambda t: t.x.copy_(t.host)),
    "copy_ of a scalar": (DATA, lambda t: t.x[0].copy_(torch.tensor(1.0))),
    "blocking copy of pinned memory": (DATA, lambda t: t.x.copy_(t.pinned)),
    "list index": (DATA, lambda t: t.x[[0, 1]]),
    "host index": (DATA, lambda t: t.x[torch.arange(2)]),
    "host operand": (DATA, lambda t: t.x + t.host),
    "synchronize": (WAIT, lambda t: torch.cuda.synchronize()),
    "stream synchronize": (WAIT, lambda t: torch.cuda.current_stream().synchronize()),
    "stream query": (WAIT, lambda t: torch.cuda.current_stream().query()),
    "event query": (WAIT, lambda t: torch.cuda.current_stream().record_event().query()),
    "event synchronize": (WAIT, lambda t: torch.cuda.current_stream().record_event().synchronize()),
    "pin_memory": ("pinned memory", lambda t: t.host.pin_memory()),
    "get_rng_state": ("generator's state", lambda t: torch.cuda.get_rng_state()),
    "manual_seed": ("generator's state", lambda t: torch.manual_seed(1)),
}
# Each of these looks like one of the above, to an operator's tags or to its CPU kernel.
ALLOWED = {
    "integer indexing": (lambda t: t.x[t.index], [3, 1, -2]),
    "index write": (lambda t: t.x.index_put((t.index,), t.x), [-2, 3, 1]),
    "mask write of a number": (lambda t: (t.x.__setitem__(t.mask, 0.0), t.x)[1], [0, -2, 0]),
    "slice write of a number": (lambda t: (t.x.__setitem__(slice(2), 0.0), t.x)[1], [0, 0, 3]),
    "one_hot": (lambda t: nn.functional.one_hot(t.index, num_classes=3)[0], [0, 0, 1]),
    "sized repeat": (lambda t: t.x.repeat_interleave(t.index, output_size=3), [1, 1, 3]),
    "where": (lambda t: torch.where(t.mask, t.x, 0.0), [1, 0, 3]),
    "host scalar": (lambda t: t.x * torch.tensor(2.0), [2, -4, 6]),
    "host arithmetic": (lambda t: t.x * t.host.sum().add_(1).item(), [4, -8, 12]),
    "shape of a host tensor": (lambda t: torch.ones_like(t.host, device="cuda"), [1, 1, 1]),
    "to its own device": (lambda t: t.x.to(t.x.device).cuda() + 0, [1, -2, 3]),
    "pinned upload": (lambda t: t.pinned.to("cuda", non_blocking=True), [1, 1, 1]),
    "out=": (lambda t: torch.neg(t.x, out=t.x.new_empty(0)), [-1, 2, -3]),
    "several results": (lambda t: t.x.sort().indices, [1, 0, 2]),
    "conjugate view": (lambda t: (t.x * 1j).conj().clone().imag, [-1, 2, -3]),
    "meta tensor": (lambda t: t.x * len(torch.empty(2, device="meta") + 1), [2, -4, 6]),
}
DOUBTFUL = {
    "element write of a number": lambda t: t.x.__setitem__(0, 1.0),
    "index write of a number": lambda t: t.x.__setitem__(t.index, 1.0),
    "linalg error check": lambda t: torch.linalg.inv(t.x.diag()),
    "normal with a tensor std": lambda t: torch.normal(t.x, t.x.abs()),
    "histc": lambda t: t.x.histc(2),
    "multinomial": lambda t: t.x.abs().multinomial(1),
    "unpinned upload": lambda t: t.x.copy_(t.host, non_blocking=True),
    "host random numbers": lambda t: t.x * torch.rand(()),
    "query of an earlier event": lambda t: (t.x + 1, t.event.query()),
    "wait for an earlier event": lambda t: (t.x + 1, t.event.wait()),
}
either_mode = pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])


@either_mode
@pytest.mark.parametrize("name", FORBIDDEN)
def test_forbidden(name, mode, emulated, capture):
    rule, action = FORBIDDEN[name]
    with mode():
        t = tensors()
        with pytest.raises(CaptureError, match=f"rule: .*{rule}") as caught:
            capture(lambda: action(t))
    assert f"at {__file__}:{action.__code__.co_firstlineno}\n" in str(caught.value)


@either_mode
@pytest.mark.parametrize("name", ALLOWED)
def test_allowed(name, mode, t, capture):
    action, expected = ALLOWED[name]
    with mode():
        graph, result = capture(lambda: action(t))
        graph.replay()
    assert result.tolist() == expected


@pytest.mark.parametrize("name", DOUBTFUL)
def test_doubtful_warns_and_replays(name, emulated, capture):
    t = tensors()
    t.event = torch.cuda.current_stream().record_event()
    with pytest.warns(GraphWarning, match="fix: ") as caught:
        graph, _ = capture(lambda: DOUBTFUL[name](t))
    graph.replay()
    assert caught[0].filename == __file__


def test_message_has_the_line_the_rule_and_the_fix(emulated):
    x = torch.ones(1, device="cuda")
    with pytest.raises(CaptureError) as caught, torch.cuda.graph(torch.cuda.CUDAGraph()):
        line = sys._getframe().f_lineno + 1
        x.nonzero()
    assert str(caught.value).splitlines()[:3] == [
        "aten.nonzero is not allowed during capture",
        f"  at {__file__}:{line}",
        "      x.nonzero()",
    ]
    assert [text[:7] for text in str(caught.value).splitlines()[3:]] == ["  rule:", "  fix: "]


def test_error_in_a_backward_hook_is_a_capture_error(emulated, capture):
    x = torch.ones(1, device="cuda", requires_grad=True)
    x.register_hook(lambda grad: print(grad.tolist()))
    with pytest.raises(CaptureError, match="tolist"):
        capture(lambda: x.sum().backward())


def test_catching_the_error_does_not_save_the_capture(emulated, capture):
    x, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    with (
        pytest.raises(CaptureError, match="item"),
        torch.cuda.graph(graph),
        contextlib.suppress(RuntimeError),
    ):
        x.item()
    with pytest.raises(ReplayError, match="without a successful capture"):
        graph.replay()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    graph, y = capture(lambda: x + 1)
    graph.replay()
    assert y.item() == 2


def test_the_programs_own_error_is_not_hidden(emulated, capture):
    x = torch.ones(2, 3, device="cuda")
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        capture(lambda: x @ x)
    with pytest.raises(KeyError):
        capture(lambda: {}["missing"])


def test_host_tensors_alone_make_an_empty_graph(emulated, capture):
    with pytest.warns(GraphWarning, match="graph is empty"):
        capture(lambda: torch.ones(1) + 1)


def test_pinning_is_allowed_outside_global_mode(emulated, capture):
    x = torch.ones(1, device="cuda")
    graph, host = capture(
        lambda: torch.empty(1, pin_memory=True).copy_(x, non_blocking=True),
        capture_error_mode="relaxed",
    )
    graph.replay()
    assert host.item() == 1


def test_misuse_of_a_graph(emulated, capture):
    x = torch.ones(1, device="cuda")
    graph, _ = capture(lambda: x + 1)
    with pytest.raises(CaptureError, match="replaying a graph"):
        capture(graph.replay)
    with pytest.raises(CaptureError, match="already holds"), torch.cuda.graph(graph):
        x + 1
    with pytest.raises(CaptureError, match="no capture under way"):
        graph.capture_end()
    with pytest.raises(ValueError, match="'strict'"):
        capture(lambda: x + 1, capture_error_mode="strict")
    graph.reset()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
    with pytest.raises(CaptureError, match="another stream"):
        graph.capture_end()


def fork_and_join(x, late_work):
    """origin -> first -> second -> origin, so `first` is joined only through `second`."""
    origin, first, second = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    first.wait_stream(origin)
    with torch.cuda.stream(first):
        x.add_(1)
        second.wait_event(first.record_event())
        if late_work:
            x.neg()
    with torch.cuda.stream(second):
        x.mul_(3)
    origin.wait_stream(second)


def test_a_stream_may_be_joined_through_another(cuda, capture):
    x = torch.ones(1, device="cuda")
    graph, _ = capture(lambda: fork_and_join(x, late_work=False))
    graph.replay()
    assert x.item() == 6


def test_work_after_the_joining_event_is_not_joined(emulated, capture):
    x = torch.ones(1, device="cuda")
    with pytest.raises(CaptureError, match=r"(?s)not joined.*x\.neg\(\)"):
        capture(lambda: fork_and_join(x, late_work=True))


def test_default_stream_cannot_join_a_capture(emulated, capture):
    with pytest.raises(CaptureError, match="default stream wait"):
        capture(lambda: torch.cuda.default_stream().wait_stream(torch.cuda.current_stream()))
