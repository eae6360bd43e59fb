"""CUDA graphs on the CPU.

`_replacements` patches torch.cuda. `_functions` and `_operators` give CPU tensors a pretend device,
`_capture` turns their operators into a `_tape`, and `_rules` says what a capture may not do.
`_check` is built on torch's public CUDA API alone, so it runs on a device as well.
Modules set `__tracebackhide__`, so that pytest shows the user's frames alone.
"""

from ._check import check_graph
from ._emulate import emulate_cuda
from ._errors import CaptureError, GraphWarning, ReplayError

__all__ = ["CaptureError", "GraphWarning", "ReplayError", "check_graph", "emulate_cuda"]
