"""`count_graphs` on torch's own CUDAGraph, on a GPU or over the CUDA stand-in."""

import pytest
import torch

from graph_test_harness import count_graphs, emulate_cuda

pytestmark = pytest.mark.cuda


def capture(graph, **options):
    x = torch.zeros(3, device="cuda")
    with torch.cuda.graph(graph, **options):
        graph.result = x + 1
    graph.input = x
    return graph


@pytest.mark.parametrize("keep_graph", [False, True])
def test_captures_and_replays_are_counted(keep_graph):
    with count_graphs() as graphs:
        torch.cuda.CUDAGraph()  # made, and never captured
        first = capture(torch.cuda.CUDAGraph(keep_graph=keep_graph))
        second = capture(torch.cuda.CUDAGraph(), pool=first.pool())
        for graph in (first, second, first):
            graph.replay()
    first.replay()
    assert type(first) is torch.cuda.CUDAGraph
    graphs.expect(captures=2, replays=3)


def test_a_graphed_module_has_a_graph_each_way():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).cuda()
    x = torch.zeros(2, 4, device="cuda", requires_grad=True)
    with count_graphs() as graphs:
        graphed = torch.cuda.make_graphed_callables(model, (x,))
        for _ in range(3):
            graphed(x).sum().backward()
    graphs.expect(captures=2, replays=6)


def test_real_and_emulated_graphs_are_counted_in_one_block():
    with count_graphs() as graphs:
        real = capture(torch.cuda.CUDAGraph())
        with emulate_cuda():
            emulated = capture(torch.cuda.CUDAGraph())
            emulated.replay()
            assert emulated.result.tolist() == [1, 1, 1]
        real.replay()
    graphs.expect(captures=2, replays=2)
