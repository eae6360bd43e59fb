"""A device to allocate on: torch's own allocator, or its Python layer over the reference one.

The fake replaces only the functions in `torch._C` and a few of `torch.cuda`, so each torch's own
`_snapshot` and `_record_memory_history` still run, with the arguments that they really take.
"""

import copy
from types import SimpleNamespace

import torch
from reference_allocator import GIB, MIB, ReferenceAllocator

CONTEXT = 400 * MIB


class RealDevice:
    def __init__(self):
        torch.cuda.empty_cache()
        self.index = torch.cuda.current_device()

    def malloc(self, size):
        return [torch.empty(size, dtype=torch.uint8, device="cuda")]

    def free(self, block):
        block.clear()

    def is_recording(self):
        return torch._C._cuda_isHistoryEnabled()


class FakeDevice:
    index = 0

    def __init__(self, patch):
        self.allocators = [ReferenceAllocator(GIB, device=index) for index in range(2)]
        self.calls, self.observers, self.queued = [], [], []
        self.started, self.limit = False, 0
        natives = {
            "_cuda_memorySnapshot": self._snapshot,
            "_cuda_record_memory_history": self._record,
            "_cuda_isHistoryEnabled": self.is_recording,
            "_cuda_attach_out_of_memory_observer": self.observers.append,
        }
        for name, function in natives.items():
            patch.setattr(torch._C, name, function, raising=False)
        functions = {
            "device_count": lambda: 2,
            "current_device": lambda: 0,
            "init": self.start,
            "is_initialized": lambda: self.started,
            "_lazy_call": lambda call: call() if self.started else self.queued.append(call),
            "mem_get_info": lambda n: (GIB - self.allocators[n].reserved, GIB + CONTEXT),
            "get_device_properties": lambda n: SimpleNamespace(total_memory=GIB + CONTEXT),
            "memory_reserved": lambda n: self.allocators[n].reserved,
            "memory_stats": self._stats,
        }
        for name, function in functions.items():
            patch.setattr(torch.cuda, name, function)
        patch.setattr(torch.cuda.memory, "get_per_process_memory_fraction", lambda n: 1.0)

    def start(self):
        self.started = True
        while self.queued:
            self.queued.pop(0)()

    def malloc(self, size, device=0, **lane):
        self.start()
        allocator = self.allocators[device]
        if piece := allocator.malloc(size, "test_job.py:1:main", **lane):
            return piece
        for observer in self.observers:
            observer(device, size, GIB + CONTEXT, GIB - allocator.reserved)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def free(self, block):
        self.allocators[0].free(block)

    def is_recording(self):
        assert self.started, "the real one would crash"
        return self.limit > 0

    def _record(self, enabled, context, stacks, max_entries, *later):
        self.calls.append((enabled, context, stacks, max_entries, *later))
        for allocator in self.allocators if not (self.limit and enabled) else ():
            allocator.events.clear()
        self.limit = max_entries if enabled else 0
        self.skipped = next((option for option in later if isinstance(option, list)), [])

    def _snapshot(self, *_):
        parts = [a.snapshot(last=min(self.limit, len(a.events))) for a in self.allocators]
        raw = parts[0] | {"segments": parts[0]["segments"] + parts[1]["segments"]}
        traces = (part["device_traces"][-1] for part in parts)
        raw["device_traces"] = [[e for e in t if e["action"] not in self.skipped] for t in traces]
        return copy.deepcopy(raw)

    def _stats(self, index):
        allocator = self.allocators[index]
        live = sum(p.size for span in allocator.spans for p in span.pieces if p.state == "live")
        return {
            "allocated_bytes.all.current": live,
            "allocated_bytes.all.peak": live,
            "reserved_bytes.all.current": allocator.reserved,
            "reserved_bytes.all.peak": allocator.peak_reserved,
        }
