"""The limits on a child, and the stand-in's own bookkeeping."""

import signal
from pathlib import Path

import pytest
import stand_in
from stand_in import run_python


def test_a_child_cannot_map_more_than_the_cap():
    done = run_python("-c", f"import mmap; mmap.mmap(-1, {stand_in.MEMORY_BYTES})")
    assert done.returncode == 1 and "Cannot allocate memory" in done.stderr


def test_a_late_child_is_ended_with_its_own_children():
    program = "import os, time; os.fork(); print(os.getpid(), flush=True); time.sleep(60)"
    with pytest.raises(TimeoutError, match="took over 2 s") as caught:
        run_python("-c", program, timeout_s=2)
    pids = str(caught.value).splitlines()[1:]
    assert len(pids) == 2
    for pid in pids:
        assert stand_in.has_ended(int(pid), 10)


def test_only_children_load_it():
    assert "libcuda_stub" in run_python("-c", "print(open('/proc/self/maps').read())").stdout
    assert "libcuda_stub" not in Path("/proc/self/maps").read_text()


def test_an_address_has_no_memory_behind_it():
    program = """
from ctypes import *
cuda, address = CDLL(None), c_void_p()
print(cuda.cudaMalloc(byref(address), c_size_t(1 << 40)), flush=True)  # far above the cap
print(cuda.cudaMalloc(byref(c_void_p()), c_size_t(1)), flush=True)
string_at(address, 1)
"""
    done = run_python("-c", program, capacity_bytes=1 << 40)
    assert done.stdout.split() == ["0", "2"]  # cudaSuccess, cudaErrorMemoryAllocation
    assert done.returncode == -signal.SIGSEGV
