"""Starting processes, and making sure that none is left."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def fork(child: Callable[[], object]) -> int:
    """Run `child` in a new process and session. That process never returns from here."""
    flush_streams()
    with warnings.catch_warnings():
        # Python counts the idle pool that importing numpy starts, which is safe to fork.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        os.setsid()
        child()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        flush_streams()
        os._exit(status)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # None, or closed
            stream.flush()  # type: ignore[union-attr]


def python_command(function: Callable[..., object], *arguments: str | int) -> list[str]:
    """A command that calls `function` in a new interpreter with this one's flags and path."""
    code = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; "
        f"from {function.__module__} import {function.__name__} as main; main(*{arguments!a})"
    )
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *flags, "-c", code]


def adopt_orphans() -> None:
    """On Linux, become the parent of any descendant whose own parent dies."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def reap() -> Iterator[tuple[int, int]]:
    """The pid and exit code of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def kill(pids: Iterable[int], *, groups: bool = False) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            (os.killpg if groups else os.kill)(pid, signal.SIGKILL)


def has_children() -> bool:
    """Whether any child still runs. Those that have ended are reaped."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def children() -> Iterator[int]:
    """This process's children, where there is a /proc to tell."""
    own_pid = os.getpid()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):  # it ended in the meantime
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == own_pid:
                yield int(stat.parent.name)
