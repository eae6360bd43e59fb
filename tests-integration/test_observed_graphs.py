"""A graph-captured training step gives the same counts and results when it is observed."""

import pytest
import torch
import torch.distributed as dist

import activity_filter
import rank_logging
from decoder import cuda_or_emulator
from graph_test_harness import count_graphs

WARMUP_STEPS, STEPS = 3, 5


def train(rank, numbers, after_step):
    """Capture in the first step, as engines that capture on first use do, and replay in all."""
    torch.manual_seed(rank)
    weights = torch.randn(8, 8).cuda().requires_grad_()
    batch = torch.zeros(4, 8, device="cuda")

    def step():
        loss = (batch @ weights - 1).square().mean()
        (gradient,) = torch.autograd.grad(loss, weights)
        dist.all_reduce(gradient)
        with torch.no_grad():
            weights.sub_(gradient, alpha=0.1)
        return loss.detach()

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARMUP_STEPS):
            step()
    torch.cuda.current_stream().wait_stream(side)

    graph, losses = torch.cuda.CUDAGraph(), []
    with count_graphs() as graphs:
        for number in numbers:
            if number == 0:
                with torch.cuda.graph(graph):
                    loss = step()
            batch.copy_(torch.randn(4, 8))
            graph.replay()
            after_step(loss)
            losses.append(loss.clone())
    graphs.expect(captures=1, replays=STEPS)
    return torch.stack(losses).tolist()


@pytest.mark.ranks([1, 2], timeout=400)
def test_logging_and_profiling_change_no_count_and_no_result(rank, device, tmp_path):
    with cuda_or_emulator(device):
        plain = train(rank, range(STEPS), lambda loss: None)

        rank_logging.configure(ranks="all", dir=tmp_path / f"logs{rank}")
        with activity_filter.profile("cpu", dir=tmp_path) as profiler:
            observed = train(
                rank,
                rank_logging.steps(range(STEPS)),
                lambda loss: (rank_logging.note(loss=loss), profiler.step()),
            )
        rank_logging.shutdown()

    assert observed == plain
    assert len(set(plain)) == STEPS
    assert activity_filter.stats(profiler.paths).top_ops
    lines = [str(line) for line in rank_logging.merge(tmp_path / f"logs{rank}")]
    logged = [float(line.partition("loss=")[2].split()[0]) for line in lines if "loss=" in line]
    assert logged == pytest.approx(plain, rel=1e-4)
