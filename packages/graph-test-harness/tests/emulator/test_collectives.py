"""Collectives inside graphs, on two real gloo ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from graph_test_harness import CaptureError, GraphWarning, emulate_cuda

two_ranks = pytest.mark.ranks(2, backend="gloo", timeout=120)


@two_ranks
def test_each_collective_replays_with_new_values(rank, capture, emulated):
    x = torch.zeros(2, device="cuda")

    def step():
        out = {name: x.clone() for name in ("sum", "max", "broadcast", "received", "exchanged")}
        dist.all_reduce(out["sum"])
        dist.all_reduce(out["max"], dist.ReduceOp.MAX, async_op=True).wait()
        dist.broadcast(out["broadcast"], src=1)
        dist.all_to_all_single(out["exchanged"], x)
        # Both ranks send first, so the replay must not wait for a send before it receives.
        for work in [dist.isend(x, 1 - rank), dist.irecv(out["received"], 1 - rank)]:
            work.wait()
        parts, out["gathered"], out["scattered"] = [x.clone(), x.clone()], x.repeat(2), x[:1] * 0
        dist.all_gather(parts, x)
        dist.all_gather_into_tensor(out["gathered"], x)
        dist.reduce_scatter_tensor(out["scattered"], x)
        out["parts"] = torch.cat(parts)
        out["functional"] = functional.all_reduce(x, "sum", dist.group.WORLD) + 0
        return out

    graph, out = capture(step)
    for k in (1, 5):
        rows = [[k, 2 * k], [10 * k, 20 * k]]
        x.copy_(torch.tensor(rows[rank]))
        graph.replay()
        assert {name: tensor.tolist() for name, tensor in out.items()} == {
            "sum": [11 * k, 22 * k],
            "functional": [11 * k, 22 * k],
            "max": rows[1],
            "broadcast": rows[1],
            "received": rows[1 - rank],
            "exchanged": [rows[0][rank], rows[1][rank]],
            "gathered": rows[0] + rows[1],
            "parts": rows[0] + rows[1],
            "scattered": [[11 * k, 22 * k][rank]],
        }


@two_ranks
def test_capture_sends_nothing_so_one_rank_can_capture_alone(rank, capture, emulated):
    x = torch.full((1,), rank + 1.0, device="cuda")
    if rank == 0:
        graph, _ = capture(lambda: dist.all_reduce(x))
        assert x.item() == 1
        graph.replay()
    else:
        dist.all_reduce(x)
    assert x.item() == 3


@two_ranks
def test_collectives_that_cannot_be_captured(capture, emulated):
    x = torch.ones(1, device="cuda")
    with pytest.raises(CaptureError, match=r"(?s)not waited for.*async_op=True"):
        capture(lambda: dist.all_reduce(x, async_op=True))
    with pytest.raises(CaptureError, match="a barrier"):
        capture(dist.barrier)
    with pytest.raises(GraphWarning, match="allreduce_ on a host tensor"):
        capture(lambda: dist.all_reduce(torch.ones(1)))


@pytest.mark.ranks(2, backend="gloo", init=False, timeout=120)
def test_asking_for_nccl_gives_gloo(rank, tmp_path, capture):
    with emulate_cuda():
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
        store = dist.FileStore(str(tmp_path / "store"), 2)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=2, device_id=device)
        group = dist.new_group([0, 1], backend="nccl")
        x = torch.ones(1, device="cuda")
        graph, _ = capture(lambda: dist.all_reduce(x, group=group))
        graph.replay()
        dist.barrier()
        assert (x.item(), x.device, torch.cuda.device_count()) == (2, device, 2)
        dist.destroy_process_group()


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def sharded(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


@two_ranks
@pytest.mark.parametrize("parallelize", [tensor_parallel, sharded])
def test_dtensor_training_equals_plain_cpu_training(parallelize, capture):
    if parallelize is sharded and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on the CPU, which is the reference")

    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)).to(device)
        model = parallelize(model, init_device_mesh(device, (2,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        x = torch.randn(3, 4).to(device)

        def step():
            optimizer.zero_grad()
            loss = model(x).square().sum()
            loss.backward()
            optimizer.step()
            return loss.detach()

        if device == "cpu":
            return [step().item() for _ in range(5)][2:]
        graph, loss = capture(step, warmup=2)
        return [(graph.replay(), loss.item())[1] for _ in range(3)]

    expected = train("cpu")
    with emulate_cuda():
        assert train("cuda") == expected
