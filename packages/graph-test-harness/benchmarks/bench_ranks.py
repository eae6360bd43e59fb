"""The `ranks` marker beside torch's own ways to test on four ranks, and what it leaves behind."""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import targets

ALL_REDUCE = """
import pytest, torch, torch.distributed as dist

def all_reduce():
    total = torch.ones(1024)
    dist.all_reduce(total)
    assert total.eq(4).all()

def with_own_group(rank, file):
    dist.init_process_group("gloo", store=dist.FileStore(file, 4), rank=rank, world_size=4)
    all_reduce()
    dist.destroy_process_group()
"""
MARKER = """
@pytest.mark.ranks(4)
@pytest.mark.parametrize("repeat", range(31))
def test(repeat):
    all_reduce()
"""
SPAWN = """
@pytest.mark.parametrize("repeat", range(4))
def test(repeat, tmp_path):
    torch.multiprocessing.spawn(with_own_group, (str(tmp_path / "store"),), nprocs=4)
"""
TEST_CASE = """
from torch.testing._internal import common_distributed

class Test(common_distributed.MultiProcessTestCase):
    world_size = 4

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_0(self): with_own_group(self.rank, self.file_name)
    def test_1(self): with_own_group(self.rank, self.file_name)
    def test_2(self): with_own_group(self.rank, self.file_name)
    def test_3(self): with_own_group(self.rank, self.file_name)
"""
MANY = """
import json, os, signal, tempfile
from pathlib import Path

def census(name):
    mark = f"TMPDIR={os.environ['TMPDIR']}".encode()
    processes = descriptors = 0
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if mark in (folder / "environ").read_bytes().split(b"\\0"):
                descriptors += len(os.listdir(folder / "fd"))
                processes += 1
        except OSError:
            continue
    files = sum(1 for _ in Path(tempfile.gettempdir()).rglob("*"))
    Path(name).write_text(json.dumps([processes, descriptors, files]))

@pytest.mark.ranks(4)
def test_warm_up():
    all_reduce()

def test_census_before():
    census("before.json")

@pytest.mark.ranks(4)
@pytest.mark.parametrize("number", range(200))
def test(number, rank):
    if number % 20 == 0 and rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    assert not (number % 20 == 10 and rank == 2)
    all_reduce()

def test_census_after():
    census("after.json")
"""
PLAIN = "import sys\ndef test(): assert 'torch' not in sys.modules\n"
PLUGIN_RUNS = 25


def run_pytest(folder: Path, *options: str) -> None:
    """With no plugin but ours, so that others add nothing to either side."""
    (folder / "temp").mkdir(exist_ok=True)
    environment = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
        "TMPDIR": str(folder / "temp"),
    }
    command = [sys.executable, "-m", "pytest", "--junitxml=report.xml", *options]
    subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=1200)


def run_suite(folder: Path, source: str, *, failures: int = 0) -> list[float]:
    """Each test's seconds."""
    folder.mkdir()
    (folder / "test_it.py").write_text(ALL_REDUCE + source)
    run_pytest(folder, "-p", "graph_test_harness._plugin")
    report = ElementTree.parse(folder / "report.xml").find("testsuite")
    found = [int(report.get(kind)) for kind in ("failures", "errors", "skipped")]
    if found != [failures, 0, 0]:
        sys.exit(f"{folder.name}: unexpected results\n{(folder / 'report.xml').read_text()}")
    return [float(case.get("time")) for case in report.iter("testcase")]


def speed(root: Path) -> None:
    first_s, *later = run_suite(root / "marker", MARKER)
    ours_s = statistics.median(later)
    for peer, source, target in (("MultiProcessTestCase", TEST_CASE, 50), ("mp.spawn", SPAWN, 25)):
        theirs_s = statistics.median(run_suite(root / peer, source)[1:])
        targets.report(
            f"a four-rank all_reduce test beside {peer}",
            measured=f"{theirs_s / ours_s:.0f}x faster ({ours_s:.3f} s against {theirs_s:.1f} s;"
            f" our first takes {first_s:.1f} s)",
            target=f"{target}x faster",
            met=theirs_s / ours_s >= target,
        )


def plugin_cost(folder: Path) -> None:
    folder.mkdir()
    (folder / "test_it.py").write_text(PLAIN)

    def cpu_ms(*options: str) -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        run_pytest(folder, *options)
        return 1000 * (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)

    pairs = [(cpu_ms(), cpu_ms("-p", "graph_test_harness._plugin")) for _ in range(PLUGIN_RUNS)]
    cost_ms = statistics.median(ours - bare for bare, ours in pairs)
    report = ElementTree.parse(folder / "report.xml").find("testsuite")
    no_torch = [report.get(kind) for kind in ("tests", "failures", "errors")] == ["1", "0", "0"]
    targets.report(
        "the plugin in a run with no ranks test",
        measured=f"{cost_ms:+.1f} ms of CPU, {'no torch import' if no_torch else 'IMPORTS TORCH'}",
        target="under 30 ms, and no torch import",
        met=cost_ms < 30 and no_torch,
    )


def leaks(folder: Path) -> None:
    work = "200 tests in a row, one in ten failing or killed"
    if sys.platform != "linux":
        return targets.not_run(work, reason="needs /proc")
    seconds = sum(run_suite(folder, MANY, failures=20)[2:-1])
    before, after = (json.loads((folder / f"{n}.json").read_text()) for n in ("before", "after"))
    processes, descriptors, files = (now - then for then, now in zip(before, after, strict=True))
    files += len(list(folder.glob("temp/ranks-*")))
    targets.report(
        work,
        measured=f"{processes} processes, {descriptors} descriptors and {files} files leaked,"
        f" in {seconds:.0f} s",
        target="none",
        met=processes == descriptors == files == 0,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        speed(Path(name))
        plugin_cost(Path(name, "plain"))
        leaks(Path(name, "many"))
