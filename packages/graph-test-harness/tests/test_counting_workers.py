"""`count_graphs` follows the workers that the code under test starts."""

import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import counted_engine
import pytest

from graph_test_harness import count_graphs, run_ranks

DUMMY = "counted_engine:Runner.dummy_batch"
SUITES = str(Path(counted_engine.__file__).parent)
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
# In a rank, so that what multiprocessing leaves running ends with the test.
in_a_rank = pytest.mark.ranks(1, backend="gloo", init=False, timeout=300)


def finished(method, target, *args, **kwargs):
    worker = multiprocessing.get_context(method).Process(target=target, args=args, kwargs=kwargs)
    worker.start()
    worker.join()
    return worker


@in_a_rank
def test_forked_spawned_and_killed_workers_are_counted_apart():
    with count_graphs([DUMMY]) as graphs:
        forked = finished("fork", counted_engine.serve, [0, 1])
        spawned = finished("spawn", counted_engine.serve, [0, 0, 1], then_die=True)
    assert (forked.exitcode, spawned.exitcode) == (0, -9)
    graphs.expect(captures=4, replays=5, calls={DUMMY: 2})
    assert {pid: vars(counts) for pid, counts in graphs.by_process.items()} == {
        forked.pid: {"captures": 2, "replays": 2, "calls": {DUMMY: 1}},
        spawned.pid: {"captures": 2, "replays": 3, "calls": {DUMMY: 1}},
    }
    with pytest.raises(AssertionError, match=f"number 2:(.|\n)*worker {spawned.pid}: graph 1"):
        graphs.expect_same_replays()


@in_a_rank
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_running_worker_is_counted_and_reset(method):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()

    def ask(count):
        ours.send(count)
        assert ours.recv() == "done"

    with count_graphs([DUMMY]) as graphs:
        worker = context.Process(target=counted_engine.dummies_on_request, args=(theirs,))
        worker.start()
        ask(3)
        graphs.expect(calls={DUMMY: 3})
        graphs.reset()
        ask(2)
    ask(7)  # it outlives the block, unharmed and uncounted
    graphs.expect(calls={DUMMY: 2})

    with count_graphs() as later, pytest.raises(AssertionError, match="started before the block"):
        later.expect(replays=1)


@in_a_rank
def test_a_workers_workers_are_counted():
    with count_graphs([DUMMY]) as graphs:
        finished("spawn", counted_engine.dummies_in_a_grandchild, 4)
    graphs.expect(calls={DUMMY: 4})


@pytest.mark.ranks(2, backend="gloo")
def test_a_ranks_workers_count_for_that_rank_alone(rank):
    with count_graphs([DUMMY]) as graphs:
        finished("fork", counted_engine.dummies, rank + 1)
    graphs.expect(calls={DUMMY: rank + 1})


def test_ranks_started_in_the_block_are_its_workers():
    with count_graphs() as graphs:
        run_ranks(counted_engine.serve, 2, ([1, 0, 1],), timeout=300)
    graphs.expect(captures=4, replays=6)
    graphs.expect_same_replays()


def test_a_subprocess_is_counted_without_torch_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('their own')")
    code = "import sys, counted_engine; counted_engine.dummies(2); print('torch' in sys.modules)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([SUITES, str(tmp_path)])}
    with count_graphs([DUMMY]) as graphs:
        output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output == "their own\nFalse\n"
    graphs.expect(calls={DUMMY: 2})


SCRIPT = """
import multiprocessing
from graph_test_harness import count_graphs

def dummy(): pass
def work(): dummy(), dummy()

if __name__ == "__main__":
    with count_graphs(["__main__:dummy"]) as graphs:
        for target in (work, dummy):
            worker = multiprocessing.get_context("spawn").Process(target=target)
            worker.start()
            worker.join()
    graphs.expect(calls={"__main__:dummy": 3})
"""


def test_a_scripts_own_functions_are_counted_in_spawned_workers(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    subprocess.run([sys.executable, tmp_path / "job.py"], check=True, timeout=300)


@in_a_rank
def test_a_worker_that_cannot_record_fails_expect_and_keeps_working():
    with count_graphs([DUMMY]) as graphs:
        worker = finished("fork", counted_engine.dummies_with_no_room)
    assert worker.exitcode == 0
    with pytest.raises(AssertionError, match=f"lost: process {worker.pid} could not record"):
        graphs.expect(replays=0)


@pytest.mark.parametrize(
    ("flags", "lost"), [(["-I"], True), (["-X", "utf8", "-uS"], True), (["-u"], False)]
)
def test_a_worker_that_cannot_load_the_counter_fails_expect(flags, lost):
    with count_graphs() as graphs:
        subprocess.run([sys.executable, *flags, "-c", "pass", "-I"], check=True)
    if lost:
        with pytest.raises(AssertionError, match=f"lost: `python {flags[-1]}` cannot load"):
            graphs.expect(replays=0)
    else:
        graphs.expect(replays=0)


def test_a_damaged_record_fails_expect_and_the_folder_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with count_graphs([DUMMY]) as graphs:
        counted_engine.dummies(1)
        with next(tmp_path.glob("*/events-*")).open("a") as record:
            record.write("noise\n")
    with pytest.raises(AssertionError, match="is damaged"):
        graphs.expect(calls={DUMMY: 1})
    assert not list(tmp_path.iterdir())


@in_a_rank
def test_a_worker_that_falls_idle_after_the_warm_up_is_still_compared():
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(3)]
    with count_graphs() as graphs:
        finished("fork", counted_engine.serve, [0])  # gone before the reset, so not compared
        workers = [
            context.Process(target=counted_engine.serve_on_request, args=(theirs,))
            for _, theirs in pipes
        ]
        for worker, (ours, _) in zip(workers, pipes, strict=True):
            worker.start()
            ours.recv()
        graphs.reset()
        for worker, (ours, _), replays in zip(workers, pipes, [1, 1, 0], strict=True):
            ours.send(replays)
            worker.join()
    with pytest.raises(AssertionError, match=f"\n  worker {workers[2].pid}: no more replays"):
        graphs.expect_same_replays()


STARTERS = {
    "system": lambda command: os.system(shlex.join(command)),
    "execv": lambda command: os.spawnv(os.P_WAIT, command[0], command),
    "execve": lambda command: os.spawnvpe(os.P_WAIT, command[0], command, os.environ),
    "posix_spawn": lambda command: os.waitpid(os.posix_spawn(command[0], command, os.environ), 0),
    "posix_spawnp": lambda command: os.waitpid(os.posix_spawnp(command[0], command, os.environ), 0),
    "shell": lambda command: subprocess.run(shlex.join(command), shell=True, check=True),
    "sh": lambda command: subprocess.run(["sh", "-c", shlex.join(command)], check=True),
    "env": lambda command: subprocess.run(["env", *command], check=True),
}


@pytest.mark.parametrize("starter", STARTERS)
def test_every_way_to_start_python_is_counted_or_fails_expect(starter, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", SUITES)
    with count_graphs([DUMMY]) as graphs:
        STARTERS[starter]([sys.executable, "-c", "import counted_engine as e; e.dummies(2)"])
        graphs.expect(calls={DUMMY: 2})
        STARTERS[starter]([sys.executable, "-I", "-c", "pass"])
    with pytest.raises(AssertionError, match="lost: `python -I` cannot load"):
        graphs.expect(calls={DUMMY: 2})


@pytest.mark.parametrize(
    ("prefix", "lost"),
    [("PYTHONPATH=src", True), ("env -i", True), ("true;PYTHONPATH=src:$PYTHONPATH", False)],
)
def test_a_command_that_drops_the_counters_path_fails_expect(prefix, lost):
    with count_graphs() as graphs:
        assert os.system(f"{prefix} sh -c 'exit 3'") == 3 << 8
    if lost:
        with pytest.raises(AssertionError, match="counts were lost"):
            graphs.expect(replays=0)
    else:
        graphs.expect(replays=0)
