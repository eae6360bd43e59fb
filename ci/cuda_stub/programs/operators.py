"""Captures samples from torch's own operator tests, forward and backward, and prints the verdicts
as JSON. The argument is `real` or `emulated`."""

import contextlib
import json
import re
import sys
import warnings

import torch
from torch.testing._internal import common_methods_invocations as catalogue
from torch.utils._pytree import tree_leaves, tree_map

from graph_test_harness import GraphWarning, emulate_cuda

MAX_SAMPLES = 12
DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bool)


def to_device(value):
    if isinstance(value, torch.Tensor):
        return value.detach().to("cuda").requires_grad_(value.requires_grad)
    return "cuda" if isinstance(value, str | torch.device) and str(value) == "cpu" else value


def needing_gradients(values):
    return [t for t in tree_leaves(values) if torch.is_tensor(t) and t.requires_grad]


def call(op, args, kwargs):
    outputs = needing_gradients(op.op(*args, **kwargs))
    if outputs and (inputs := needing_gradients((args, kwargs))):
        torch.autograd.grad(outputs, inputs, list(map(torch.ones_like, outputs)), allow_unused=True)


def capture(op, sample):
    args, kwargs = tree_map(to_device, ((sample.input, *sample.args), sample.kwargs))
    with contextlib.suppress(Exception):  # a warm-up, in which every value may read as zero
        call(op, args, kwargs)
    graph, anything = torch.cuda.CUDAGraph(), torch.ones(1, device="cuda")
    graph.capture_begin()
    try:
        anything.neg_()
        call(op, args, kwargs)
    finally:
        with contextlib.suppress(RuntimeError):
            graph.capture_end()


def verdict(op, sample):
    """Any other failure, such as that of a library with no stand-in, is unknown."""
    with torch.cuda.stream(torch.cuda.Stream()), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            capture(op, sample)
        except NotImplementedError:
            return "unknown"
        except Exception as error:
            return "refused" if re.search("(?i)captur", str(error)[:300]) else "unknown"
    return "warned" if any(w.category is GraphWarning for w in caught) else "captured"


def verdicts(device):
    for op in catalogue.op_db:
        dtype = next((dtype for dtype in DTYPES if op.supports_dtype(dtype, "cpu")), None)
        if dtype is None:
            continue
        torch.cuda.empty_cache()
        has_backward = op.supports_autograd and dtype.is_floating_point
        for way in ["forward", "backward"][: 1 + has_backward]:
            samples = list(op.sample_inputs("cpu", dtype, requires_grad=way == "backward"))
            with device():
                for index in range(0, len(samples), -(-len(samples) // MAX_SAMPLES) or 1):
                    yield f"{op.full_name} {way} {index}", verdict(op, samples[index])


torch._C._set_cudnn_enabled(False)  # it has no stand-in
catalogue.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # in the capture
device = {"real": contextlib.nullcontext, "emulated": emulate_cuda}[sys.argv[1]]
print(json.dumps(dict(verdicts(device))))
