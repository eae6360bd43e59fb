"""What CUDA keeps for each thread."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._capture import Capture
    from ._placement import Place
    from ._streams import Stream


class _ThreadState(threading.local):
    emulating = False
    # For check_graph on plain CPU code, where the CPU stands for the device.
    cpu_is_device = False
    device_index = 0
    stream: Stream | None = None  # None is the default stream
    capture: Capture | None = None
    # The torch function in progress: its arguments, and the place that it asked for.
    function: object = None
    target: Place | None = None
    arguments: tuple[Any, ...] | None = None


state = _ThreadState()
