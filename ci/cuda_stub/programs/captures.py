"""Tries the emulator's test cases and its gallery on torch's own CUDAGraph, and prints as JSON the
first error of each, or null."""

import contextlib
import json

import capture_cases
import torch
from graph_gallery import GALLERY

from graph_test_harness import CaptureError, count_graphs


def first_error(action, *arguments):
    try:
        action(*arguments)
    except Exception as error:
        while error.__context__ is not None:  # ending a broken capture raises too
            error = error.__context__
        return f"{type(error).__name__}: {error}"[:300]
    finally:
        torch.cuda.set_stream(torch.cuda.default_stream())
    return None


def capture(action):
    with contextlib.suppress(
        RuntimeError, IndexError
    ):  # a warm-up, in which every value reads as zero
        action(capture_cases.tensors())
    given = capture_cases.tensors()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        given.x.neg()
        action(given)


forbidden = {name: action for name, (_, action) in capture_cases.FORBIDDEN.items()}
allowed = {name: action for name, (action, _) in capture_cases.ALLOWED.items()}
bugs = {n: b.program for n, b in GALLERY.items() if b.verdict is CaptureError and not b.is_cured}
found = {"forbidden": {name: first_error(capture, action) for name, action in forbidden.items()}}
with count_graphs() as graphs:
    first_error(capture, forbidden["item"])
    found["allowed"] = {name: first_error(capture, action) for name, action in allowed.items()}
found["captures"] = graphs.captures
found["bugs"] = {name: first_error(program, False) for name, program in bugs.items()}
print(json.dumps(found))
