"""A module whose import leaves state that a fork would inherit."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

IMPORTED_BY = os.getpid()
torch.set_num_threads(2)
torch.ones(1 << 20, requires_grad=True).exp().sum().backward()
if os.environ["HAZARD"] == "group" and "RANK" not in os.environ:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
POOL = ThreadPoolExecutor(1)
if os.environ["HAZARD"] == "thread":
    POOL.submit(int).result()


@pytest.mark.ranks(1)
def test_parallel_op(record_property):
    assert POOL.submit(int).result() == 0
    record_property("start", "spawn" if os.getpid() == IMPORTED_BY else "fork")
    torch.set_num_threads(2)
    assert torch.ones(1 << 20).exp().log().sum().round() == 1 << 20
    assert dist.is_initialized()
