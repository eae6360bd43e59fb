"""The dispatcher's side: results inherit their inputs' place, and a capture takes device work."""

from __future__ import annotations

from typing import Any

from . import _torch
from ._placement import (
    HOST,
    UNDECIDED,
    Place,
    current_device,
    device_among,
    mark_if_new,
    place_of,
    tensors_in,
)
from ._state import state


class OperatorMode(_torch.TorchDispatchMode):
    """On for the whole emulation. Composite operators take other paths under a mode, so this
    also makes eager code and captured code round alike."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled during emulation, and the guard costs each call

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with _torch.C.DisableTorchFunction():
            if _torch.is_faking() or func.namespace in ("profiler", "prim"):
                return func(*args, **kwargs)
            if _torch.has_subclass(types):
                return NotImplemented  # a subclass such as DTensor comes back with plain tensors
            operator = _torch.describe(func)
            if operator.is_composite:  # they arrive whole under inference_mode
                with self:
                    return operator.decompose(args, kwargs)
            return _run(operator, args, kwargs)


def _run(operator: _torch.Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    if operator.name == "aten::lift_fresh":  # Python data, which torch has just made a tensor of
        mark_if_new(args[0], HOST)
    inputs = tensors_in((*args, *kwargs.values()))
    place = _place_of_results(inputs, "device" in operator.parameters)
    capture = state.capture
    if capture is None or _is_meta(inputs, kwargs):
        result = operator.overload(*args, **kwargs)
    elif place.device or (place is UNDECIDED and not operator.is_view):
        place = place if place.device else current_device()
        result = capture.record(operator, args, kwargs)
    else:
        result = capture.run_on_host(operator, args, kwargs)
    if not operator.is_view:
        for tensor in tensors_in((result,)):
            # An argument that comes back, as from host.copy_(device), stays where it was.
            if not any(tensor is given for given in inputs) or place_of(tensor) is UNDECIDED:
                mark_if_new(tensor, place)
    return result


def _is_meta(inputs: list[Any], kwargs: dict[str, Any]) -> bool:
    return str(kwargs.get("device")) == "meta" or any(tensor.is_meta for tensor in inputs)


def _place_of_results(inputs: list[Any], takes_device: bool) -> Place:
    if takes_device and state.target is not None:
        return state.target
    if inputs:
        undecided = (UNDECIDED for tensor in inputs if place_of(tensor) is UNDECIDED)
        return device_among(inputs) or next(undecided, HOST)
    # C++ passes options such as `self.options()`, where the pretend device reads as the CPU.
    if state.arguments is None:
        return UNDECIDED
    return device_among(tensors_in(state.arguments)) or HOST
