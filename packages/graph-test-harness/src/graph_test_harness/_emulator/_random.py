"""Device generators. They are CPU generators, so random numbers equal those of CPU code."""

from __future__ import annotations

from typing import Any

import torch

from . import _rules
from ._placement import place_named
from ._state import state

_TorchGenerator = torch.Generator


def _forbid(method: str) -> None:
    if state.capture is not None:
        state.capture.fail(_rules.RNG_STATE, f"a device generator's {method}()")


class DeviceGenerator(torch.Generator):
    """What `torch.Generator("cuda")` returns during emulation."""

    device: Any = None

    def manual_seed(self, seed: int) -> Any:
        _forbid("manual_seed")
        return super().manual_seed(seed)

    def get_state(self) -> torch.Tensor:
        _forbid("get_state")
        return super().get_state()

    def set_state(self, new_state: torch.Tensor) -> Any:
        _forbid("set_state")
        return super().set_state(new_state)


class DefaultGenerator:
    """Stands in `torch.cuda.default_generators`, in front of the CPU's default generator."""

    def __getattr__(self, name: str) -> Any:
        if name in ("get_state", "set_state", "manual_seed", "seed"):
            _forbid(name)
        return getattr(torch.default_generator, name)


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _TorchGenerator)


class Generator(metaclass=_AnyGenerator):
    """Takes the place of `torch.Generator`, which is a C type and cannot be patched."""

    def __new__(cls, device: Any = "cpu") -> Any:
        place = place_named(device)
        if place is None or not place.device:
            return _TorchGenerator(device)
        generator = DeviceGenerator()
        generator.device = place.device
        return generator
