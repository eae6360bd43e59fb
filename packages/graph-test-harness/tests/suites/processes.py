"""Ranks that leave workers behind, and say which."""

import ctypes
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from graph_test_harness import count_graphs


@pytest.fixture
def workers(request, rank):
    plain = subprocess.Popen(["sleep", "3600"])
    daemon = subprocess.check_output(
        ["sh", "-c", "sleep 3600 >/dev/null & echo $!"], start_new_session=True
    )
    with open(os.environ["PIDS"], "a") as pids:
        print(os.getpid(), plain.pid, int(daemon), file=pids)
    return plain


@pytest.fixture
def all_started(workers):
    import torch.distributed as dist

    dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("end", ["passes", "fails", "dies"])
def test_leaves_workers(all_started, rank, end):
    if rank == 1 and end == "dies":
        with count_graphs():
            os.kill(os.getpid(), signal.SIGKILL)
    assert end != "fails"


def test_none_outlived_its_test():
    pids = Path(os.environ["PIDS"]).read_text().split()
    assert len(pids) == 3 * 2 * 3
    assert not [pid for pid in pids if Path("/proc", pid).exists()]


@pytest.mark.ranks(1)
def test_kills_the_server():
    with open(os.environ["PIDS"], "a") as pids:
        print(os.getpid(), file=pids)
    libc = ctypes.PyDLL(None)  # keeps the interpreter's lock, so the rank can't notice by itself
    libc.kill(os.getppid(), signal.SIGKILL), libc.pause()


@pytest.mark.ranks(1)
def test_after_the_server():
    pass


@pytest.mark.ranks(2, timeout=3600)
def test_waits(all_started, rank):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if rank == 0:
        print("server", os.getppid(), flush=True)
    threading.Event().wait()
