"""What-if predictions against a GPU's allocator. test_model_properties is their CPU half."""

import pytest

from allocator_compat import load, replay

PROGRAM = """
import random, sys, torch, allocator_compat
if limit := int(sys.argv[2]):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((limit + 4096) / total)
sizes, live = random.Random(0), []
with allocator_compat.record_history() as recording:
    try:
        for _ in range(400):
            size = int(2 ** sizes.uniform(8, 27))
            live.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
            if len(live) > 30:
                del live[sizes.randrange(30)]
    except torch.OutOfMemoryError:
        pass
recording.snapshot.save(sys.argv[1])
"""


@pytest.mark.cuda
@pytest.mark.parametrize("limit", [0, 700 << 20])
@pytest.mark.parametrize(
    "conf", ["expandable_segments:True", "max_split_size_mb:32", "roundup_power2_divisions:4"]
)
def test_a_what_if_predicts_the_real_peak(python, tmp_path, conf, limit):
    for name, room, settings in [("default", 0, ""), ("tried", limit, conf)]:
        done = python("-c", PROGRAM, name, room, gpu=True, PYTORCH_CUDA_ALLOC_CONF=settings)
        assert done.returncode == 0, done.stderr
    (real,) = replay(load(tmp_path / "tried")).devices
    (predicted,) = replay(tmp_path / "default", conf=conf, capacity=limit or None).devices
    assert real.exact
    assert predicted.peak_reserved_bytes == pytest.approx(real.peak_reserved_bytes, rel=0.05)
