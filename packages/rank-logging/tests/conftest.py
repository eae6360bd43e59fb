import json
import logging
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import rank_logging
from rank_logging._cli import main

sys.path.insert(0, str(Path(__file__).parent))  # for rank_logging_samples

_SETTINGS = ("RANK", "WORLD_SIZE", "LOCAL_", "TLLM_", "TORCHELASTIC_", "SLURM_", "PMI_", "OMPI_")


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for name in list(os.environ):
        if name.startswith(_SETTINGS):
            monkeypatch.delenv(name)
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    yield
    rank_logging.shutdown()
    root.handlers[:], root.level = handlers, level


@pytest.fixture
def be_rank(monkeypatch):
    def be_rank(rank, world_size=4):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("LOCAL_RANK", str(rank % 2))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))

    return be_rank


@pytest.fixture
def heard(capsys):
    """The lines on standard error since the last call."""
    return lambda: capsys.readouterr().err.splitlines()


@pytest.fixture
def records(tmp_path):
    """The records in `tmp_path/logs`, of one kind if it is named."""

    def records(kind=None):
        files = sorted((tmp_path / "logs").glob("*.jsonl"))
        found = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        return [r for r in found if kind in (None, r["kind"]) and not r.get("repeat")]

    return records


@pytest.fixture
def python(tmp_path):
    """Runs a script in a process of its own, in `tmp_path`."""

    def python(source, *before, **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        return subprocess.run(
            [sys.executable, *before, str(script)],
            cwd=tmp_path,
            env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **environment},
            capture_output=True,
            text=True,
            timeout=240,
        )

    return python


@pytest.fixture
def command(capsys):
    """Runs `rank-logging` here, and gives its status, output and errors."""

    def command(*words):
        return main([str(word) for word in words]), *capsys.readouterr()

    return command
