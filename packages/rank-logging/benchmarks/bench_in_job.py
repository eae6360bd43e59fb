"""What logging costs a job: a muted call, a recorded step, and `run`."""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import rank_logging
import targets

ROUNDS = 15
STEPS = 20_000

JOB = """
import sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
layers = [torch.nn.Linear(256, 256) for _ in range(8)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
batch = torch.ones(32, 256)
for line in sys.stdin:
    started, started_cpu = time.perf_counter(), time.process_time()
    for _ in range(int(line)):
        loss = model(batch).sum()
        loss.backward()
        for _ in range(10):
            dist.all_reduce(loss.detach())
        time.sleep(0.045)
        optimizer.step()
    print(time.perf_counter() - started, time.process_time() - started_cpu, flush=True)
"""


def muted_peers():
    """Each library's own cheapest way to be silent on a rank."""
    import structlog
    from accelerate import PartialState
    from accelerate.logging import get_logger
    from lightning_utilities.core import rank_zero
    from loguru import logger as loguru_logger

    by_level, disabled = logging.getLogger("by_level"), logging.getLogger("disabled")
    by_level.setLevel(logging.WARNING)
    disabled.disabled = True
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    loguru_logger.remove()
    loguru_logger.add(sys.stderr, level="WARNING")
    rank_zero.rank_zero_only.rank = 1
    PartialState(cpu=True)
    return {
        "stdlib level": (by_level, "info"),
        "stdlib disabled": (disabled, "info"),
        "structlog": (structlog.get_logger().bind(), "info"),
        "loguru": (loguru_logger, "info"),
        "lightning": (rank_zero, "rank_zero_info"),
        "accelerate": (get_logger("accelerated", log_level="WARNING"), "info"),
    }


def muted_call():
    loggers = muted_peers()
    rank_logging.configure(ranks="none", logger="ours")
    loggers["ours"] = rank_logging.get_logger("ours"), "info"
    best_ns = dict.fromkeys(loggers, float("inf"))
    for _ in range(ROUNDS):
        for name, (log, method) in loggers.items():
            call = f"log.{method}('step %d loss %f', 7, 0.5)"
            timer = timeit.Timer(call, globals={"log": log}, timer=time.thread_time)
            best_ns[name] = min(best_ns[name], timer.timeit(200_000) / 200_000 * 1e9)
    rank_logging.shutdown()
    ours_ns = best_ns.pop("ours")
    peers = ", ".join(
        f"{name} {ns:.0f}" for name, ns in sorted(best_ns.items(), key=lambda x: x[1])
    )
    targets.report(
        "a muted log.info",
        measured=f"{ours_ns:.0f} ns, against {peers}",
        target="no slower than the fastest peer",
        met=ours_ns <= min(best_ns.values()),
    )


def step_us(ranks, **notes):
    """CPU time of all threads, so that writing the record counts."""
    best = float("inf")
    for _ in range(5):
        with tempfile.TemporaryDirectory() as folder:
            rank_logging.configure(ranks=ranks, dir=folder)
            started = time.process_time()
            for _ in rank_logging.steps(range(STEPS)):
                if notes:
                    rank_logging.note(**notes)
            rank_logging.shutdown()
            best = min(best, time.process_time() - started)
            written = sum(
                file.read_text().count('"kind":"step"') for file in Path(folder).iterdir()
            )
            assert written == STEPS, written
    return best / STEPS * 1e6


def recorded_step():
    plain_us, noted_us = step_us("none"), step_us("none", loss=0.5)
    with open(os.devnull, "w") as nowhere:
        console, sys.stderr = sys.stderr, nowhere
        heard_us = step_us("all")
        sys.stderr = console
    targets.report(
        "a step with its record written",
        measured=f"{plain_us:.1f} us; {noted_us:.1f} with a note; {heard_us:.1f} if also printed",
        target="under 20 us",
        met=plain_us < 20,
    )


def run_overhead():
    """Two live jobs take turns at ten steps, so that the machine's drift falls on both."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "job.py")
        script.write_text(JOB)
        observer = ["-m", "rank_logging", "run", "--dir", folder]
        jobs = [
            subprocess.Popen(
                [sys.executable, *before, str(script)],
                env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
            for before in ([], observer)
        ]

        def turn(job):
            print(10, file=job.stdin, flush=True)
            return [float(seconds) * 100 for seconds in job.stdout.readline().split()]

        turns = [[turn(job) for job in jobs] for _ in range(32)][2:]
        for job in jobs:
            job.communicate(timeout=60)
    step_ms = statistics.median(bare[0] for bare, _ in turns)
    wall, cpu = (statistics.median(b[i] - a[i] for a, b in turns) / step_ms for i in (0, 1))
    targets.report(
        f"run on a DDP job with {step_ms:.0f} ms steps",
        measured=f"{wall:+.2%} of step time; all threads' extra CPU is {cpu:+.2%} of it",
        target="under 1%",
        met=wall < 0.01,
    )


if __name__ == "__main__":
    muted_call()
    recorded_step()
    run_overhead()
