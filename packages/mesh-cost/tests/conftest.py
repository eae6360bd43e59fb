"""Fixtures for the tests that need no torch."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from mesh_cost._cli import main

SIZES = [1 << power for power in range(10, 31, 2)]


@pytest.fixture
def cli(capsys):
    """Run the command in this process."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        document = json.loads(out) if "--json" in arguments and out else None
        return SimpleNamespace(status=status, out=out, err=err, json=document)

    return run


@pytest.fixture(scope="session")
def nccl_log():
    """Write a run as nccl-tests does, with the bus bandwidths of its PERFORMANCE.md."""

    def write(op="all_reduce", nodes=2, per_node=4, *, times=None, named=True, devices=True):
        ranks = nodes * per_node
        sharded = op in ("all_gather", "reduce_scatter", "alltoall")
        factor = (ranks - 1) / ranks * (2 if op == "all_reduce" else 1)
        factor = factor if sharded or op == "all_reduce" else 1
        lines = [f"# Collective test starting: {op}_perf"] * named
        if devices:
            lines.append("# Using devices")
            lines += [
                f"#  Rank {rank:2} Group  0 Pid {100 + rank:6} on   node{rank // per_node}"
                f" device {rank % per_node:2} [0000:1b:00] NVIDIA H100 80GB HBM3"
                for rank in range(ranks)
            ]
        columns = "     time   algbw   busbw #wrong"
        lines.append(f"#       size         count      type   redop    root{columns * 2}")
        for size, time_us in (times or {size: 20 + size / 5e4 for size in SIZES}).items():
            algbw = size / time_us / 1e3
            body = f"  {time_us:7.2f}  {algbw:6.2f}  {algbw * factor:6.2f}       0"
            count = size // 4 // (ranks if sharded else 1)
            lines.append(f"{size:12}  {count:12}     float     sum      -1{body * 2}")
        return "\n".join([*lines, "# Out of bounds values : 0 OK", ""])

    return write


@pytest.fixture(scope="session")
def torchrun():
    """Run real ranks on this machine, and leave none behind."""

    def run(ranks, *arguments):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *map(str, arguments)]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=environment) as job:
            try:
                out, err = job.communicate(timeout=400)
            except BaseException:
                job.send_signal(signal.SIGTERM)  # which torchrun passes on to its ranks
                raise
        return SimpleNamespace(status=job.returncode, out=out, err=err)

    return run
