"""The register of programs, and the few lines that most of them share."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Bug:
    program: object
    verdict: type  # what the emulator raises or warns
    words: str  # a pattern in its message
    is_cured: bool  # in this torch


GALLERY = {}


def bug(verdict, words, cured_in=None):
    is_cured = cured_in is not None and torch.__version__ >= cured_in

    def register(program):
        GALLERY[program.__name__] = Bug(program, verdict, words, is_cured)
        return program

    return register


def cuda(*values):
    return torch.tensor(values, device="cuda")


def warm_up(fn):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        fn()
    torch.cuda.current_stream().wait_stream(side)


def capture(fn, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = fn()
    return graph, result


def replayed(fn):
    graph, result = capture(fn)
    graph.replay()
    return result.tolist()
