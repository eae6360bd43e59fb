"""Where graph classes, real or emulated, say that they finished a capture or a replay."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

Kind = Literal["capture", "replay"]
Method = TypeVar("Method", bound=Callable[..., Any])

#: Each is called with the kind and the graph. The list is empty unless something is counting.
listeners: list[Callable[[Kind, object], None]] = []
_thread = threading.local()


def counted(kind: Kind) -> Callable[[Method], Method]:
    """Decorate a graph's `capture_end` or `replay`, so that each call that returns is counted.

    Where one such method calls another, as an override does, only the outer one counts.
    """

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def spy(graph: object, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not listeners or getattr(_thread, kind, False):
                return method(graph, *args, **kwargs)
            setattr(_thread, kind, True)
            try:
                result = method(graph, *args, **kwargs)
            finally:
                setattr(_thread, kind, False)
            for listener in tuple(listeners):
                listener(kind, graph)
            return result

        return cast("Method", spy)

    return decorate
