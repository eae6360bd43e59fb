"""Runs the files in suites/ under a pytest of their own, and reads its JUnit report."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

SUITES = Path(__file__).parent / "suites"
# Spawned workers import `counted_engine` by name.
sys.path.append(str(SUITES))


@dataclass(frozen=True)
class Case:
    #: "passed", "failure", "error", "skipped" or "xfailed".
    outcome: str
    message: str
    report: str
    output: str
    properties: list


class Suite:
    """A copy of one suite, in a folder whose name has a space and an accent."""

    def __init__(self, name, parent):
        self.folder = parent / "suite é"
        self.temp = parent / "temp"
        self.folder.mkdir()
        self.temp.mkdir()
        shutil.copy(SUITES / f"{name}.py", self.folder / f"test_{name}.py")
        (self.folder / "pytest.ini").write_text("[pytest]\njunit_logging = all\n")

    def start(self, *options, **variables):
        environment = {**os.environ, "TMPDIR": str(self.temp), "COLUMNS": "200", **variables}
        for name in ("PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER", "OMP_NUM_THREADS"):
            if name not in variables:
                environment.pop(name, None)
        command = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest"]
        return subprocess.Popen(
            [*command, "--junitxml=report.xml", "-o", "junit_family=xunit1", *options],
            cwd=self.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A shell's background job ignores SIGINT, and would pass that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def run(self, *options, **variables):
        with self.start(*options, **variables) as process:
            try:
                self.text = process.communicate(timeout=500)[0]
            finally:
                process.kill()
        self.status = process.returncode
        found = ElementTree.parse(self.folder / "report.xml").iter("testcase")
        self.cases = {element.get("name"): _case(element) for element in found}
        print(self.text)
        return self

    def __getitem__(self, name):
        return self.cases[f"test_{name}"]

    def outcomes(self):
        return {name.removeprefix("test_"): case.outcome for name, case in self.cases.items()}


def _case(element):
    endings = [child for child in element if child.tag in ("failure", "error", "skipped")]
    output = "".join(child.text or "" for child in element if child.tag.startswith("system-"))
    properties = [(found.get("name"), found.get("value")) for found in element.iter("property")]
    if not endings:
        return Case("passed", "", "", output, properties)
    (ending,) = endings
    outcome = "xfailed" if ending.get("type") == "pytest.xfail" else ending.tag
    return Case(outcome, ending.get("message"), ending.text or "", output, properties)


@pytest.fixture(scope="session")
def suite(tmp_path_factory):
    return lambda name: Suite(name, tmp_path_factory.mktemp(name))


@pytest.fixture(scope="session")
def is_running():
    def check(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except (FileNotFoundError, ProcessLookupError):
            return False

    if sys.platform != "linux":
        pytest.skip("needs /proc")
    return check
