"""allocator_compat.h, linked with the real libc10_cuda."""

import pytest
import stand_in
from oracle import is_known
from stand_in import MIB

EXPANDABLE = "expandable_segments:True"


@pytest.mark.parametrize(
    ("case", "conf"),
    [
        ("snapshots", ""),
        ("history", ""),
        ("threads", ""),
        ("threads", EXPANDABLE),
        ("threads", f"{EXPANDABLE},large_segment_size_mb:32"),
        ("threads", "release_lock_on_cudamalloc:True"),
        ("removal_order", ""),
        ("removal_order", EXPANDABLE),
        ("throwing_callback", ""),
        ("before_init", ""),
    ],
)
def test_the_header(case, conf):
    if not is_known(conf):
        pytest.skip("this torch has no such setting")
    program = stand_in.build_program("header")
    done = stand_in.run(program, case, conf=conf, capacity_bytes=900 * MIB)
    said = [line for line in done.stderr.splitlines() if "failed with OOM" not in line]
    assert (done.returncode, done.stdout) == (0, "passed\n"), said
    assert len(said) == (case == "throwing_callback"), said
