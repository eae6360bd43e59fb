"""allocator-compat in a Python process with torch's CUDA build."""

import json
import re

import pytest
import stand_in
from stand_in import GIB, run_python

from allocator_compat._cli import main

ROOT = stand_in.HERE.parents[1]
JOB = stand_in.HERE / "programs" / "fragmenting.py"


def test_the_tests_marked_cuda_pass():
    folders = sorted(ROOT.glob("packages/*/tests"))
    marked = ["--device", "cuda", "-m", "cuda and not accelerator"]
    done = run_python("-m", "pytest", "-q", *marked, *folders, cwd=ROOT, timeout_s=550)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and "skipped" not in done.stdout


@pytest.fixture
def answer(capsys):
    def answer(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return answer


def test_a_job_that_ran_out_passes_with_the_setting_that_tune_advises(tmp_path, answer):
    failed = run_python(
        "-m", "allocator_compat", "run", "--dir", tmp_path / "oom", JOB, capacity_bytes=GIB
    )
    assert failed.returncode == 1 and "torch.OutOfMemoryError" in failed.stderr
    (dump,) = re.findall(r"allocator-compat explain (.*)", failed.stderr)
    (tmp_path / "job.log").write_text(failed.stderr)
    for source in (dump, tmp_path / "job.log"):
        assert answer("explain", source)["verdict"] == "fragmentation"

    (advice,) = answer("tune", dump)["devices"]
    assert (advice["capacity_bytes"], advice["unconfirmed_rules"]) == (GIB, [])
    passed = run_python(JOB, conf=advice["conf"], capacity_bytes=GIB)
    assert (passed.returncode, passed.stdout) == (0, "finished\n"), passed.stderr
