"""emulate_cuda(), and every name in torch that it replaces while it is open.

Where it can, it replaces the C++ function under torch.cuda's own Python code, so that names
imported earlier with `from torch.cuda import ...` are emulated too.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .._shared.optimizers import after_import
from . import _collectives, _graph, _random, _rules, _streams, _torch
from ._capture import refuse
from ._functions import FunctionMode
from ._operators import OperatorMode
from ._placement import is_device_storage, mark_storage, place_named
from ._state import state
from ._tape import note_move

_ABSENT = object()
_GRAPH_METHODS = [name for name in vars(_graph.Graph) if not name.startswith("_")]
_NOT_EMULATED_METHODS = ("debug_dump", "raw_cuda_graph", "raw_cuda_graph_exec")
_PROPERTIES = SimpleNamespace(name="emulated CUDA device", major=8, minor=0)

_lock = threading.Lock()
_threads_inside = 0


@contextlib.contextmanager
def emulate_cuda() -> Iterator[None]:
    """Run CUDA and CUDA-graph code on the CPU, with a device's capture rules.

    Raises CaptureError for what CUDA forbids during a capture, and ReplayError for a replay
    that would use freed memory. It may be nested, and used as a decorator.

        with emulate_cuda():
            x = torch.zeros(3, device="cuda")
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                y = x + 1
            x.fill_(2)
            graph.replay()  # y is now 3
    """
    if state.emulating:
        yield
        return
    with _torch_replaced(), FunctionMode(), OperatorMode():
        state.emulating = True
        try:
            yield
        finally:
            vars(state).clear()


class _Patches(contextlib.ExitStack):
    def set(self, owner: Any, **replacements: object) -> None:
        for name, value in replacements.items():
            old = vars(owner).get(name, _ABSENT)
            setattr(owner, name, value)
            if old is _ABSENT:
                self.callback(delattr, owner, name)
            else:
                self.callback(setattr, owner, name, old)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Call `wrapper(original, ...)` instead, if this torch has the name."""
        if (original := getattr(owner, name, None)) is not None:

            @functools.wraps(original)
            def wrapped(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            self.set(owner, **{name: wrapped})


_patches = _Patches()


@contextlib.contextmanager
def _torch_replaced() -> Iterator[None]:
    """Modules belong to the process, so the first thread in patches and the last out restores."""
    global _threads_inside
    try:
        with _lock:
            _threads_inside += 1
            if _threads_inside == 1:
                _torch.require_features()
                # This also imports dynamo first, which must not see a pretend device as it loads.
                importlib.import_module("torch._dynamo")
                _patches.enter_context(torch.compiler.set_stance("force_eager"))
                for install in _devices, _accelerator, _graphs, _memory, _training, _groups:
                    install(_patches)
                _patches.enter_context(after_import("triton.runtime.jit", _refuse_triton))
        yield
    finally:
        with _lock:
            _threads_inside -= 1
            if not _threads_inside:
                _patches.close()


def _nothing(*_: object, **__: object) -> None:
    """For calls that have no effect on the CPU."""


def _device_count() -> int:
    """One for each rank, so that every rank can select a device of its own."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() else 1


def _exchange_device(index: int) -> int:
    previous = state.device_index
    state.device_index = previous if index < 0 else index
    return previous


def _devices(patches: _Patches) -> None:
    def identify(stream: _streams.Stream) -> tuple[int, int, int]:
        return stream.stream_id, stream.device_index, stream.device_type

    class DefaultGenerators:
        def __getitem__(self, index: int) -> _random.DefaultGenerator:
            return _random.DefaultGenerator()

    patches.set(
        _torch.C,
        _cuda_getDevice=lambda: state.device_index,
        _cuda_setDevice=_exchange_device,
        _cuda_getCurrentStream=lambda _: identify(_streams.current_stream()),
        _cuda_getDefaultStream=lambda _: identify(_streams.DEFAULT_STREAM),
        _cuda_setStream=_streams.set_stream,
        _cuda_synchronize=lambda: _streams.forbid_wait("torch.cuda.synchronize()"),
        _cuda_sleep=_nothing,
    )
    patches.set(
        torch.cuda,
        _initialized=True,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        is_available=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        device_count=_device_count,
        get_device_properties=lambda device=None: _PROPERTIES,
        default_generators=DefaultGenerators(),
    )
    patches.set(torch.cuda.random, device_count=_device_count)
    patches.set(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing, mark=_nothing)
    patches.set(torch.cuda.Stream, __new__=staticmethod(_streams.new_stream))
    patches.set(torch.cuda.Event, __new__=staticmethod(lambda _, *a, **k: _streams.Event(*a, **k)))
    patches.set(torch, Generator=_random.Generator)
    patches.set(sys.modules["torch.nn.parallel._functions"], _streams=None)


def _accelerator(patches: _Patches) -> None:
    patches.set(
        torch.accelerator,
        is_available=lambda: True,
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        device_count=_device_count,
        current_device_index=torch.cuda.current_device,
        set_device_index=torch.cuda.set_device,
        current_stream=torch.cuda.current_stream,
        set_stream=torch.cuda.set_stream,
        synchronize=torch.cuda.synchronize,
    )


def _graphs(patches: _Patches) -> None:
    def enter(original: Any, context: Any) -> Any:
        if state.capture is not None:  # before it synchronizes, which would hide the cause
            state.capture.fail(_rules.ONE_CAPTURE, "a second capture")
        context._outer_stream = state.stream
        with _stream_restored_on_error(context):
            return original(context)

    def leave(original: Any, context: Any, *error: object) -> Any:
        with _stream_restored_on_error(context):
            return original(context, *error)

    base = _torch.C._CUDAGraph
    for name in ("__init__", *_GRAPH_METHODS):
        patches.set(base, **{name: _graph.forward(name, getattr(base, name, None))})
    for name in _NOT_EMULATED_METHODS:
        patches.set(base, **{name: lambda *_, name=name: refuse(f"CUDAGraph.{name}()")})
    patches.set(torch.cuda.CUDAGraph, __new__=staticmethod(_graph.GraphHandle))
    patches.set(
        torch.cuda.graphs,
        _cuda_isCurrentStreamCapturing=lambda: _streams.current_stream().is_capturing(),
        _graph_pool_handle=_graph.new_pool_handle,
    )
    patches.set(torch.cuda.graph, default_capture_stream=None)
    patches.wrap(torch.cuda.graph, "__enter__", enter)
    patches.wrap(torch.cuda.graph, "__exit__", leave)


@contextlib.contextmanager
def _stream_restored_on_error(context: Any) -> Iterator[None]:
    """torch leaves the capture stream current after a failure, which would spoil the next try."""
    try:
        yield
    except BaseException:
        state.stream = context._outer_stream
        raise


def _memory(patches: _Patches) -> None:
    def resize(original: Any, storage: Any, size_bytes: int) -> Any:
        result = original(storage, size_bytes)
        note_move(storage)
        if state.capture is not None and size_bytes and is_device_storage(storage):
            state.capture.tape.own(storage)
        return result

    def restore(storage: Any, location: str) -> Any:
        if location.startswith("cuda") and (place := place_named(location)):
            mark_storage(storage, place)
            return storage
        return None

    def make_wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
        if place_named(kwargs.get("device")):
            kwargs["device"] = torch.device("cpu")
        return original(*args, **kwargs)

    patches.set(
        _torch.C,
        _cuda_emptyCache=_nothing,
        _host_emptyCache=_nothing,
        _cuda_memoryStats=lambda device: {},
        _cuda_resetPeakMemoryStats=_nothing,
        _cuda_resetAccumulatedMemoryStats=_nothing,
    )
    patches.set(torch.Tensor, record_stream=_nothing)
    patches.wrap(torch.Tensor, "_make_wrapper_subclass", make_wrapper)
    patches.wrap(torch.UntypedStorage, "resize_", resize)
    loaders = [(0, _nothing, restore), *torch.serialization._package_registry]
    patches.set(torch.serialization, _package_registry=loaders)


def _training(patches: _Patches) -> None:
    def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        # A function mode is off while it handles backward(), and hooks run inside that call.
        with FunctionMode() if state.emulating else contextlib.nullcontext():
            return original(*args, **kwargs)

    def check_optimizer(_: Any, optimizer: Any) -> None:
        groups = optimizer.param_groups
        if state.capture is not None and not all(group.get("capturable") for group in groups):
            what = f"{type(optimizer).__name__}.step() without capturable=True"
            state.capture.fail(_rules.NOT_CAPTURABLE, what)

    def scaler_step(original: Any, *args: Any, **kwargs: Any) -> Any:
        if state.capture is not None:
            state.capture.fail(_rules.SCALER_STEP, "GradScaler.step()")
        return original(*args, **kwargs)

    def enter_autocast(original: Any, context: Any) -> Any:
        result = original(context)
        if context.device == "cuda":
            context._outer_cpu = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
            _set_cpu_autocast(torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda"))
        return result

    def leave_autocast(original: Any, context: Any, *error: object) -> Any:
        if outer := vars(context).pop("_outer_cpu", None):
            _set_cpu_autocast(*outer)
        return original(context, *error)

    patches.wrap(torch.autograd, "_engine_run_backward", backward)
    for name in "_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check":
        patches.wrap(torch.optim.Optimizer, name, check_optimizer)
    # Fused optimizers skip this method, and read nothing on the host.
    patches.wrap(torch.amp.GradScaler, "_maybe_opt_step", scaler_step)
    patches.wrap(torch.autocast, "__enter__", enter_autocast)
    patches.wrap(torch.autocast, "__exit__", leave_autocast)


def _set_cpu_autocast(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)


def _groups(patches: _Patches) -> None:
    def wait(original: Any, work: Any, *args: Any, **kwargs: Any) -> Any:
        if state.capture is not None:
            state.capture.wait_for(work)
        return original(work, *args, **kwargs)

    if dist.is_available():
        c10d = dist.distributed_c10d
        over_gloo = _collectives.over_gloo(c10d._new_process_group_helper)
        patches.set(c10d, _new_process_group_helper=over_gloo)
        patches.wrap(dist.Work, "wait", wait)
        patches.wrap(dist.Work, "get_future", wait)


def _refuse_triton() -> None:
    def launcher(kernel: Any, grid: object) -> Callable[..., None]:
        while not hasattr(kernel, "__name__") and hasattr(kernel, "fn"):  # under an autotuner
            kernel = kernel.fn
        name = getattr(kernel, "__name__", kernel)
        return lambda *_, **__: refuse(f"the launch of the Triton kernel {name}")

    _patches.set(sys.modules["triton.runtime.jit"].KernelInterface, __getitem__=launcher)
