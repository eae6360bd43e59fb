"""Every way for one rank to go wrong."""

import atexit
import ctypes
import os
import signal
import sys
import threading
import unittest
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

FAULTS = {
    "fail": lambda: pytest.fail("on purpose"),
    "sys_exit": lambda: sys.exit(0),
    "os_exit": lambda: os._exit(0),
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "sigterm": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "segfault": lambda: ctypes.string_at(0),
    "interrupt": lambda: signal.raise_signal(signal.SIGINT),
    "pytest_exit": lambda: pytest.exit("enough"),
    "exit_handler": lambda: atexit.register(os.abort),
}
forever = threading.Event().wait


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", FAULTS)
def test_fault(rank, fault):
    if rank == 1:
        FAULTS[fault]()


@pytest.mark.ranks(4)
def test_assertion(rank):
    print("words of rank", rank)
    assert {"loss": 1 + (rank == 2), "step": 5} == {"loss": 1, "step": 5}
    dist.barrier()


@pytest.mark.ranks(3)
def test_everyone_fails():
    assert 1 + 1 == 3


@pytest.mark.ranks(3)
def test_killed_with_peers_waiting(rank):
    print("said before dying" if rank == 2 else "")
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


@pytest.mark.ranks(2)
def test_sizes_differ(rank):
    dist.all_reduce(torch.ones(1000 * (rank + 1)))


@pytest.fixture
def leaves_a_mark(rank):
    yield
    Path(f"torn-down-{rank}").touch()


@pytest.mark.ranks(2, timeout=3600)
def test_bystander_is_busy(rank, leaves_a_mark):
    dist.barrier()
    assert rank == 0
    weakref.finalize(set(), forever)  # the first attempt to stop this rank lands in a finalizer
    forever()


@pytest.fixture
def breaks(request, rank):
    assert not (rank == 1 and request.param == "setup")
    yield
    assert not (rank == 1 and request.param == "teardown")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("breaks", ["setup", "teardown"], indirect=True)
def test_fixture(breaks):
    pass


@pytest.mark.ranks(2)
def test_unknown_fixture(nonesuch):
    pass


@pytest.mark.ranks(2)
@pytest.mark.parametrize("then", ["returns", "waits"])
def test_partial_skip(rank, then):
    if rank == 1:
        pytest.skip("not here")
    if then == "waits":
        dist.barrier()


@pytest.mark.xfail
@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", ["sigkill", "os_exit"])
def test_xfail_with_a_death(rank, fault):
    assert rank == 1
    FAULTS[fault]()


@pytest.mark.xfail
@pytest.mark.ranks(2, timeout=1)
def test_xfail_with_a_hang(rank):
    assert rank == 1
    forever()


@pytest.mark.ranks(2)
def test_strict_xfail_on_one_rank(rank, request):
    request.applymarker(pytest.mark.xfail(rank == 1, reason="known", strict=True))


@pytest.mark.ranks(1)
@pytest.mark.ranks(2)
def test_two_markers():
    pass


@pytest.fixture
def marks_too_late(request):
    request.applymarker(pytest.mark.ranks(2))


def test_late_marker(marks_too_late):
    pass


@pytest.mark.ranks(3, timeout=3)
def test_hang_in_different_collectives(rank):
    tensor = torch.ones(3)
    if rank == 1:
        dist.broadcast(tensor, 0)
    dist.all_reduce(tensor)


@pytest.mark.ranks(2, timeout=2)
def test_hang_for_a_rank_that_finished(rank):
    if rank == 0:
        dist.recv(torch.ones(1), 1)


@pytest.mark.ranks(1, timeout=1, init=False)
def test_hang_holding_the_interpreter():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.PyDLL(None).pause()


@pytest.mark.timeout(3)
@pytest.mark.ranks(1, timeout=3600, init=False)
def test_hang_past_pytest_timeout():
    signal.alarm(0)
    forever()


@pytest.mark.ranks(2)
class TestUnittest(unittest.TestCase):
    def test_unittest(self):
        self.assertEqual(dist.get_rank(), 0)


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="needs pytest 9")
@pytest.mark.ranks(2)
def test_subtest(rank, subtests):
    with subtests.test():
        assert rank == 0


@pytest.mark.ranks(2)
def test_the_run_goes_on():
    dist.barrier()
