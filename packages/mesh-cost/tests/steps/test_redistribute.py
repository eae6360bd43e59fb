import itertools

import pytest
import torch
import torch.distributed as dist
from step_jobs import Witness
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from mesh_cost import redistribute_cost

MIB = 1 << 20
DP, TP = range(0, 128, 8), range(8)
R, P = Replicate(), Partial()


def spec(mesh, *placements, shape=(8192, 8192)):  # 128 MiB
    meta = TensorMeta(torch.Size(shape), (shape[1], 1), torch.bfloat16)
    return DTensorSpec(mesh, placements, meta)


@pytest.fixture
def mesh(fake_group):
    with fake_group(128):
        yield init_device_mesh("cpu", (16, 8), mesh_dim_names=("dp", "tp"))


@pytest.mark.parametrize(
    ("source", "target", "collectives"),
    [
        ((R, Shard(0)), (R, Shard(0)), []),
        ((R, R), (Shard(0), Shard(1)), []),
        ((R, Shard(0)), (R, R), [("all_gather", 128, TP)]),
        ((P, Shard(1)), (Shard(0), Shard(1)), [("reduce_scatter", 16, DP)]),
        ((R, Shard(0)), (R, Shard(1)), [("all_to_all", 16, TP)]),
        ((Shard(0), Shard(0)), (R, R), [("all_gather", 8, TP), ("all_gather", 128, DP)]),
        ((P, P), (R, R), [("all_reduce", 128, DP), ("all_reduce", 128, TP)]),
    ],
)
def test_cost_is_the_sum_of_the_collectives(source, target, collectives, mesh, h100):
    groups = len(dist.distributed_c10d._world.pg_map)
    expected = sum(h100.price(op, n * MIB, ranks=ranks).time_us for op, n, ranks in collectives)
    cost = redistribute_cost(h100, spec(mesh, *source), spec(mesh, *target))
    assert cost == pytest.approx(expected)
    assert len(dist.distributed_c10d._world.pg_map) == groups


@pytest.mark.parametrize("flattened", [False, True])
def test_cost_is_that_of_what_dtensor_runs_on_real_tensors(flattened, mesh, h100):
    """Shards are uneven, and a flattened mesh, where torch uses one, merges collectives."""
    if flattened:
        mesh._flatten()
    shape = (130, 70)
    targets = list(itertools.product([R, Shard(0), Shard(1)], repeat=2))
    for source, target in itertools.product([(P, P), (Shard(0), Shard(0)), (P, Shard(1))], targets):
        local = torch.zeros(shape)
        for size, placement in zip(mesh.shape, source, strict=True):
            local = local.chunk(size, placement.dim)[0] if placement.is_shard() else local
        tensor = DTensor.from_local(local.bfloat16(), mesh, source, shape=shape, stride=(70, 1))
        with Witness() as witness:
            tensor.redistribute(mesh, target)
        expected = sum(h100.price(op, n, ranks=ranks).time_us for op, ranks, n in witness.seen)
        specs = spec(mesh, *source, shape=shape), spec(mesh, *target, shape=shape)
        assert redistribute_cost(h100, *specs, kernels="cpu") == pytest.approx(expected)


def test_what_dtensor_cannot_do_is_an_error(mesh, h100):
    with pytest.raises(ValueError, match="between two meshes"):
        redistribute_cost(h100, spec(mesh["dp"], R), spec(mesh["tp"], R))
    with pytest.raises(ValueError, match="no tensor_meta"):
        redistribute_cost(h100, DTensorSpec(mesh, (R, R)), spec(mesh, R, R))
    with pytest.raises(ValueError, match="DTensor cannot go from"):
        redistribute_cost(h100, spec(mesh["tp"], Shard(0)), spec(mesh["tp"], Partial("max")))
