"""What a test marked `ranks` sees from the inside."""

import atexit
import multiprocessing
import os
import random
import socket
import threading

import numpy
import pytest
import torch
import torch.distributed as dist

IMPORTED_BY = os.getpid()
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def gloo(n, **options):
    return pytest.mark.ranks(n, backend="gloo", **options)


@pytest.fixture
def unpicklable():
    assert dist.is_initialized()
    return threading.Lock(), lambda: os.getpid()


@pytest.mark.ranks(1)
def test_a_lone_rank_has_a_group_on_the_device(device):
    value = torch.ones(2, device=device)
    dist.all_reduce(value)
    assert value.tolist() == [1, 1]
    assert dist.get_backend() == ("nccl" if device.type == "cuda" else "gloo")


@gloo([2, 4])
def test_ranks_are_separate_processes_in_one_group(rank, world_size, unpicklable):
    assert gather(rank) == list(range(world_size))
    assert len(set(gather(unpicklable[1]()))) == world_size
    assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(rank), str(world_size))


@gloo(2)
class TestInAClass:
    def setup_method(self):
        self.rank = dist.get_rank()

    def test_methods_are_set_up_in_each_rank(self, rank):
        assert self.rank == rank

    @gloo(3)
    def test_the_closest_marker_wins(self, world_size):
        assert world_size == 3


@gloo(2)
def test_monkeypatch_is_for_one_rank(rank, monkeypatch):
    if rank == 1:
        monkeypatch.setenv("ONLY_HERE", "yes")
    assert gather(os.environ.get("ONLY_HERE")) == [None, "yes"]


@gloo(1)
def test_patching_what_the_harness_uses_does_no_harm(monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: 1)
    assert os.getpid() == 1


@gloo(2)
def test_tmp_path_is_shared_and_the_factory_is_not(tmp_path, tmp_path_factory):
    assert not list(tmp_path.iterdir())
    assert len(set(gather(tmp_path))) == 1
    assert len(set(gather(tmp_path_factory.mktemp("data", numbered=False)))) == 2


@gloo(2)
def test_capture_fixtures_see_their_own_rank(rank, capfd):
    print("python", rank)
    os.write(1, b"descriptor\n")
    assert capfd.readouterr().out == f"python {rank}\ndescriptor\n"


@gloo(3)
def test_each_rank_has_its_own_random_state(world_size):
    for draw in (random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.double).item()):
        assert len(set(gather(draw))) == world_size


@gloo(2, init=False)
def test_an_engine_makes_its_own_group(rank, world_size, master_port):
    assert not dist.is_initialized()
    address = f"tcp://127.0.0.1:{master_port}"
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=world_size)
    assert gather(master_port) == [master_port] * world_size


@gloo(2, init=False)
def test_the_environment_is_enough_to_make_a_group(world_size):
    dist.init_process_group("gloo")
    assert gather(dist.get_rank()) == list(range(world_size))


@gloo(1)
def test_the_master_port_is_free_and_reserved(master_port):
    with socket.socket() as server:
        server.bind(("127.0.0.1", master_port))
    with socket.socket(type=socket.SOCK_DGRAM) as rival, pytest.raises(OSError, match="in use"):
        rival.bind(("127.0.0.1", master_port))


@gloo(1)
def test_a_rank_can_have_workers_and_shows_no_thread_of_the_harness():
    assert threading.active_count() == 1
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(os.getppid) == os.getpid()


@gloo(1)
def test_a_fork_that_exits_does_not_speak_for_the_rank():
    if not (pid := os.fork()):
        raise SystemExit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


@gloo(1)
def test_pytests_own_exit_handlers_are_not_inherited():
    if os.getpid() == IMPORTED_BY:
        pytest.skip("a spawned rank inherits nothing")
    assert atexit._ncallbacks() == 0
