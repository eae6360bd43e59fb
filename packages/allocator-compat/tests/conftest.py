import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import allocator_compat
from allocator_compat._cli import main

sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))


@pytest.fixture
def write(tmp_path):
    """Pickle a snapshot dictionary, as torch does, and return the path."""

    def write(raw, name="snapshot.pickle"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(pickle.dumps(raw, 4))
        return path

    return write


@pytest.fixture
def cli(capsys):
    """Run the command, and return its status, output and errors."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def cli_json(cli):
    def run(*arguments):
        status, output, errors = cli(*arguments, "--json")
        assert (status, errors) == (0, "")
        return json.loads(output)

    return run


@pytest.fixture(scope="session")
def real(shared_data):
    """The path of a real snapshot, by its short name."""
    return lambda name: shared_data / "snapshots" / f"{name}.pickle.gz"


@pytest.fixture(scope="session")
def as_snapshot(tmp_path_factory):
    """A snapshot dictionary as `load` reads it."""
    path = tmp_path_factory.mktemp("raw") / "snapshot.pickle"

    def convert(raw):
        path.write_bytes(pickle.dumps(raw, 4))
        return allocator_compat.load(path)

    return convert


@pytest.fixture
def fake(monkeypatch):
    from devices import FakeDevice

    return FakeDevice(monkeypatch)


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request):
    """The same test on the fake device and, with `--device cuda`, on torch's own allocator."""
    from devices import RealDevice

    return RealDevice() if request.param == "real" else request.getfixturevalue("fake")


@pytest.fixture
def python(tmp_path):
    """Run Python in a fresh process, with no GPU unless asked and no allocator settings."""

    def run(*arguments, gpu=False, **variables):
        env = {key: value for key, value in os.environ.items() if "ALLOC_CONF" not in key}
        env |= variables | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=400
        )

    return run
