"""C for a cuBLAS and a cuSOLVER that do nothing, so that torch's code around their calls can run.

There are about 900 functions, so they are written from the prototypes in NVIDIA's headers.
"""

from __future__ import annotations

import re
from pathlib import Path

HEADERS = ("cublas_api.h", "cusolverDn.h")
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_PROTOTYPE = re.compile(r"\b(cu(?:blas|solver)\w+)\s*\(([^()]*)\)\s*;")
_COUNT = re.compile(r"\s*(int|size_t)\s*\*\s*\w+\s*")
_REAL = re.compile(r"\s*(double|float)\s+\w+\s*")


def source(include: Path) -> str:
    """Each succeeds. A count that the host reads back, such as a workspace's size, is zero."""
    text = _COMMENT.sub("", "".join((include / header).read_text() for header in HEADERS))
    functions = {
        name: _define(name, listed.split(",")) for name, listed in _PROTOTYPE.findall(text)
    }
    return '#include "stub.h"\n' + "".join(functions.values())


def _define(name: str, parameters: list[str]) -> str:
    """Every parameter but a real number is passed as a pointer would be."""
    arguments, body = [], ""
    for number, text in enumerate(parameters):
        real, count = _REAL.fullmatch(text), _COUNT.fullmatch(text)
        arguments.append(f"{real[1] if real else 'void*'} a{number}")
        if count:
            body += f"if (a{number} && !is_device_address(a{number})) *({count[1]}*)a{number} = 0; "
    return f"EXPORT int {name}({', '.join(arguments)}) {{ {body}return 0; }}\n"
