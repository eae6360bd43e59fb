"""A large trace made of a real one, repeated with its times, ids and steps moved on."""

import gzip
import re
import sys
from pathlib import Path

from targets import SHARED_DATA

SOURCE = SHARED_DATA / "traces" / "rccl_mi300_stack_rank0of8.json.gz"
#: What each copy adds to a number. The source spans 0.1 s and three steps.
STRIDES = {b'"ts": ': 200_000, b"ProfilerStep#": 3}
ID_STRIDE = 1_000_000
NUMBER = re.compile(rb'("ts": |"id": |"correlation": |"External id": |ProfilerStep#)(\d+)')


def write_big_trace(path, copies):
    text = gzip.decompress(SOURCE.read_bytes())
    start, end = text.index(b'"traceEvents": [') + 16, text.rindex(b"]")
    body = text[start:end].replace(b"%", b"%%")
    numbers = [(int(it[2]), STRIDES.get(it[1], ID_STRIDE)) for it in NUMBER.finditer(body)]
    template = NUMBER.sub(rb"\1%d", body)
    with open(path, "wb") as file:
        file.write(text[:start])
        for copy in range(copies):
            file.write(b"," * (copy > 0))
            file.write(template % tuple(value + copy * stride for value, stride in numbers))
        file.write(text[end:])


if __name__ == "__main__":
    write_big_trace(Path(sys.argv[1]), int(sys.argv[2]))
