"""Starting real programs from tests: with a deadline, and leaving no process behind."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

TIMEOUT_S = 500


def run_python(
    *arguments: object, python: str | Path = sys.executable, cwd: Path | None = None
) -> str:
    """Run Python and give its standard output. A failure shows all that it printed."""
    command = [str(python), *map(str, arguments)]
    environ = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, cwd=cwd, env=environ, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            output, errors = process.communicate(timeout=TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.terminate()  # not kill: torchrun must live to stop its workers
            output, errors = process.communicate(timeout=60)
    assert process.returncode == 0, f"{command} ended with {process.returncode}\n{output}\n{errors}"
    return output


def torchrun(world_size: int, *arguments: object, cwd: Path | None = None) -> str:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", world_size]
    return run_python(*launcher, *arguments, cwd=cwd)
