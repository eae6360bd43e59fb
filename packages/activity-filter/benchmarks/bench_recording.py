"""What recording costs a tiny MLP, which is the worst case, and what an idle `step()` costs."""

import statistics
import tempfile
import time
import timeit

import torch
from torch.profiler import ProfilerAction, ProfilerActivity, record_function

import targets
from activity_filter import profile

STEPS, ROUNDS = 200, 21
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_training_step():
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(64, 64), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(16, 64, device=DEVICE)

    def train():
        with record_function("forward"):
            loss = model(batch).square().mean()
        with record_function("backward"):
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return train


def run(train, prof):
    """This process's CPU seconds for the steps, and for starting and stopping."""
    began = time.process_time()
    with prof:
        started = time.process_time()
        for _ in range(STEPS):
            train()
            prof.step()
        stepped = time.process_time()
    return stepped - started, time.process_time() - began - (stepped - started)


def torch_profile():
    annotations = [{ProfilerActivity.CPU: ["USER_ANNOTATION"]}]
    if torch.__version__ < "2.12":  # which has no filter
        annotations = [ProfilerActivity.CPU]
    return torch.profiler.profile(activities=annotations, schedule=lambda _: ProfilerAction.RECORD)


def bench_overhead(folder):
    train = make_training_step()
    modes = {
        "off": lambda: profile("none"),
        "ours": lambda: profile("annotations", dir=folder),
        "torch": torch_profile,
    }
    rounds = [{name: run(train, make()) for name, make in modes.items()} for _ in range(ROUNDS + 1)]
    del rounds[0]

    def ratio(name, part=lambda times: times[0]):
        return statistics.median(part(it[name]) / part(it["off"]) for it in rounds)

    targets.report(
        f"recording annotations on a tiny MLP ({DEVICE})",
        measured=f"{ratio('ours'):.2f}x, torch's filter {ratio('torch'):.2f}x;"
        f" with start and stop {ratio('ours', sum):.2f}x and {ratio('torch', sum):.2f}x",
        target="at most 1.10x the unprofiled run",
        met=ratio("ours") <= 1.10,
    )


def bench_idle_step(folder):
    def cost_us(prof, calls):
        with prof:
            timer = timeit.Timer("prof.step()", timer=time.process_time, globals={"prof": prof})
            return min(timer.repeat(5, calls)) / calls * 1e6

    own = cost_us(profile("cpu", steps="none", dir=folder), 200_000)
    peer = cost_us(torch.profiler.profile(schedule=lambda _: ProfilerAction.NONE), 2000)
    targets.report(
        "step() outside a window",
        measured=f"{own:.3f} us, torch {peer:.1f} us",
        target="under 1 us",
        met=own < 1,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        bench_overhead(scratch)
        bench_idle_step(scratch)
