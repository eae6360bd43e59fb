"""The main job under the `ranks` marker, with the packages called from Python."""

import gzip
import json
from collections import Counter

import pytest
import torch
import torch.distributed as dist

import activity_filter
import mesh_cost
import rank_logging
import training

KINDS = {
    "c10d::_allgather_base_": "all_gather",
    "c10d::_reduce_scatter_base_": "reduce_scatter",
    "c10d::allreduce_": "all_reduce",
}


@pytest.mark.ranks(4, timeout=400)
def test_the_trace_holds_the_collectives_that_mesh_cost_priced(rank, device, tmp_path):
    step = training.build_step(training.make_mesh(device.type))
    with activity_filter.profile("collectives", steps="2", dir=tmp_path) as profiler:
        for _ in range(4):
            step()
            profiler.step()
    dist.barrier()
    dist.destroy_process_group()
    (path,) = profiler.paths
    names = [
        event["name"] for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    ]
    recorded = Counter(KINDS[name] for name in names if name.startswith("c10d::"))

    with mesh_cost.fake_mesh({"dp": 2, "tp": 2}, rank=rank) as mesh:
        cluster = mesh_cost.Cluster.preset("h100")
        priced = mesh_cost.trace_step(training.build_step(mesh), cluster, kernels=device.type)

    assert recorded == Counter(collective.op for collective in priced.collectives)
    assert recorded["reduce_scatter"] == training.LAYERS + 1  # one a block, and the root's
    assert all(collective.time_us > 0 for collective in priced.collectives)


@pytest.mark.ranks([1, 4], timeout=400)
def test_observers_leave_losses_bit_identical_and_add_no_collective(rank, device, tmp_path):
    mesh = training.make_mesh(device.type)

    def train(numbers, after_step):
        step = training.build_step(mesh)
        losses = []
        for _ in numbers:
            losses.append(step())
            after_step(losses[-1])
        return torch.stack(losses)

    assert not any(training.collectives_so_far())
    plain_losses = train(range(4), lambda loss: None)
    plain_collectives = training.collectives_so_far()

    rank_logging.configure(dir=tmp_path / "logs")
    with activity_filter.profile(f"cpu,{device.type}", steps="1-2", dir=tmp_path) as profiler:
        losses = train(
            rank_logging.steps(range(4)),
            lambda loss: (rank_logging.note(loss=loss), profiler.step()),
        )
    rank_logging.shutdown()

    assert torch.equal(losses, plain_losses)
    assert training.collectives_so_far() == [2 * count for count in plain_collectives]
    assert len(profiler.paths) == 1
    dist.barrier()
    assert rank_logging.step_report(tmp_path / "logs").ranks[rank].steps == 4
