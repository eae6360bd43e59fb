"""No process outlives its test, however the test or pytest ends."""

import os
import select
import signal

import pytest


def test_workers_die_with_their_test_and_a_lost_server_is_replaced(suite, is_running, tmp_path):
    pids = tmp_path / "pids"
    run = suite("processes").run("-k", "not waits", PIDS=str(pids))
    assert run.outcomes() == {
        "leaves_workers[passes]": "passed",
        "leaves_workers[fails]": "failure",
        "leaves_workers[dies]": "failure",
        "none_outlived_its_test": "passed",
        "kills_the_server": "error",
        "after_the_server": "passed",
    }
    assert "lost the process that starts the ranks" in run["kills_the_server"].message
    assert not list(filter(is_running, pids.read_text().split()))
    assert not [*run.temp.glob("ranks-*"), *run.temp.glob("graph-counts-*")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_nothing_is_left_when_pytest_gets_a_signal(suite, is_running, tmp_path, number):
    pids, run = tmp_path / "pids", suite("processes")
    with run.start("-s", "-k", "waits", PIDS=str(pids)) as process:
        try:
            server = int(next(line for line in process.stdout if "server" in line).split()[-1])
            started = pids.read_text().split()
            assert len(started) == 6
            assert all(map(is_running, started))
            server_ended = os.pidfd_open(server) if hasattr(os, "pidfd_open") else None
            os.killpg(process.pid, number)  # the whole group, as a terminal or a CI runner would
            process.communicate(timeout=120)  # returns when no process holds the output open
        finally:
            process.kill()
    if server_ended is not None:
        assert select.select([server_ended], [], [], 60)[0]
        os.close(server_ended)
    assert not list(filter(is_running, started))
    assert not list(run.temp.glob("ranks-*"))
