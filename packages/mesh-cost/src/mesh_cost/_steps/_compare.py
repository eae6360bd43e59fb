"""Tracing a user's `build` function on each layout."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import logging
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from .._cluster import Cluster
from .._shared.cli import Progress
from .._shared.errors import InputError, import_extra
from ._estimates import PricedTape
from ._layouts import Layout, Shape

Build = Callable[[Any, int], Callable[[], object] | None]


@dataclass
class Traced:
    layouts: list[Layout] = field(default_factory=list)
    skipped: list[Shape] = field(default_factory=list)
    failed: list[tuple[Shape, str]] = field(default_factory=list)


def trace_layouts(
    target: str, cluster: Cluster, shapes: Sequence[Shape], global_batch: int, *, jobs: int
) -> Traced:
    """A layout that fails is reported with its error, and the others are still ranked."""
    attempt = functools.partial(_attempt, *_split(target), cluster, global_batch)
    traced = Traced()
    with Progress("layouts", len(shapes)) as progress, _mapper(min(jobs, len(shapes))) as mapper:
        for shape, outcome in zip(shapes, mapper(attempt, shapes), strict=True):
            if outcome is None:
                traced.skipped.append(shape)
            elif isinstance(outcome, str):
                traced.failed.append((shape, outcome))
            else:
                traced.layouts.append(outcome)
            progress.advance()
    return traced


@contextlib.contextmanager
def _mapper(jobs: int) -> Iterator[Callable[..., Iterator[Layout | str | None]]]:
    if jobs == 1:
        yield map
        return
    pool = ProcessPoolExecutor(
        jobs,
        multiprocessing.get_context("spawn"),
        initializer=signal.signal,  # so that Ctrl-C ends the workers at once, and quietly
        initargs=(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        yield pool.map
    except BrokenProcessPool:
        raise InputError(
            "a tracing process died, perhaps for lack of memory; try again with --jobs 1"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _attempt(
    path: str, name: str, cluster: Cluster, global_batch: int, shape: Shape
) -> Layout | str | None:
    """The priced layout, why it failed, or None if the script skips it."""
    import_extra("torch", purpose="compare")
    from ._trace import fake_mesh, record_step

    # DTensor would repeat its advice for every layout.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the answer
        build = _load(os.path.abspath(path), name)
        try:
            with fake_mesh(shape) as mesh:
                step = build(mesh, global_batch)
                if step is None:
                    return None
                if not callable(step):
                    return f"expected the step function or None, but got {type(step).__name__}"
                return Layout.priced(shape, PricedTape(record_step(step), cluster))
        except (Exception, SystemExit) as error:
            return _describe(error, path)


def _split(target: str) -> tuple[str, str]:
    path, _, name = target.rpartition(":")
    if not path or not name.isidentifier():
        raise InputError(f"{target}: name the script and its function, as in script.py:build")
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such script")
    return path, name


@functools.cache
def _load(path: str, name: str) -> Build:
    """Import the script, so that its `if __name__ == "__main__"` part does not run."""
    loader = importlib.machinery.SourceFileLoader("mesh_cost_script", path)
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader))
    module.__file__ = loader.path
    sys.modules[loader.name] = module
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        exec(loader.source_to_code(loader.get_data(loader.path), loader.path), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}: importing it failed with {_describe(error, path)}") from error
    build: Build | None = getattr(module, name, None)
    if not callable(build):
        raise InputError(f"{path}: there is no function named {name}")
    return build


def _describe(error: BaseException, path: str) -> str:
    """One line, with the last place in the user's script."""
    if isinstance(error, InputError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == os.path.abspath(path)]
    place = f" at {os.path.basename(path)}:{lines[-1]}" if lines else ""
    return f"{type(error).__name__}{place}: {' '.join(str(error).split())[:400]}"
