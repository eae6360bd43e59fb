import json
import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))  # for trace_samples and trace_reference

from activity_filter._cli import main


@pytest.fixture(autouse=True)
def _no_ambient_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ACTIVITY_FILTER")]:
        monkeypatch.delenv(name)


@pytest.fixture
def traces(shared_data):
    return shared_data / "traces"


@pytest.fixture
def command(capsys):
    """Run the command in this process, for its status, output and errors."""

    def run(*words):
        status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in words and status == 0 else out, err

    return run
