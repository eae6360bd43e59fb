"""Finding the steps of an unchanged program, without importing torch before it does."""

from __future__ import annotations

import contextlib
import importlib.abc
import importlib.util
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any


@contextlib.contextmanager
def after_import(name: str, callback: Callable[[], None]) -> Iterator[None]:
    """Call back once the module is imported: now if it is, and never after the block.

    Scripts set variables such as OMP_NUM_THREADS before they import torch, so an observer
    that imported it first would change the job.
    """
    finder = _ImportWatcher(name, callback)
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.retire()


@contextlib.contextmanager
def on_optimizer_step(callback: Callable[[], None]) -> Iterator[None]:
    """Call back after each `step()` of the first optimizer that steps, in this process only.

    If that optimizer is collected, the next one to step takes its place.
    """
    pid = os.getpid()
    first: Callable[[], object] = type(None)
    is_open = False

    def before(optimizer: object, *_: object) -> None:
        nonlocal first, is_open
        if first() is None:
            first = weakref.ref(optimizer)
        is_open = is_open or first() is optimizer

    def after(optimizer: object, *_: object) -> None:
        nonlocal is_open
        # A subclass whose step() calls its parent's runs the hooks twice.
        if is_open and first() is optimizer and os.getpid() == pid:
            is_open = False
            callback()

    def register() -> None:
        module = sys.modules["torch.optim.optimizer"]
        stack.callback(module.register_optimizer_step_pre_hook(before).remove)
        stack.callback(module.register_optimizer_step_post_hook(after).remove)

    with contextlib.ExitStack() as stack, after_import("torch.optim.optimizer", register):
        yield


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback
        self._searching = False

    def retire(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            if module.__name__ == self._name and self in sys.meta_path:
                self.retire()
                self._callback()

        loader.exec_module = exec_module
        return spec
