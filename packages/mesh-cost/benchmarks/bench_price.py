"""CPU time of `price` on a group seen before, beside DTensor's formula in the same run."""

from __future__ import annotations

import time
from collections.abc import Callable

from torch.distributed.tensor._collective_utils import MeshTopoInfo, allgather_cost

from mesh_cost import Cluster
from targets import report

SIZES = [int(1.37**power) for power in range(20, 70)] * 40
GROUPS = {
    "a list of 8 ranks": list(range(8)),
    "a list of 128": list(range(0, 1024, 8)),
    "a tuple of 1,024": tuple(range(1024)),
    "a range of 16,384": range(16384),
    "a list of 1,024": list(range(1024)),
}


def each_us(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return (time.process_time() - start) * 1e6 / len(SIZES)


def main() -> None:
    cluster = Cluster.preset("h100")
    mesh = MeshTopoInfo(None, [128], [19.3], [2.7])
    for name, ranks in GROUPS.items():
        start = time.process_time()
        Cluster.preset("h100").price("all_gather", 0, ranks=ranks)
        first_ms = (time.process_time() - start) * 1e3
        cluster.price("all_gather", 0, ranks=ranks)

        def ours(ranks=ranks) -> None:
            for size in SIZES:
                cluster.price("all_gather", size, ranks=ranks)

        def theirs() -> None:
            for size in SIZES:
                allgather_cost(size / 2**30, mesh, 0)

        rounds = [(each_us(ours), each_us(theirs)) for _ in range(25)]
        ours_us, theirs_us = map(min, zip(*rounds, strict=True))
        report(
            f"price on {name}, seen before",
            measured=f"{ours_us:.2f} us, {ours_us / theirs_us:.1f}x DTensor's bare formula;"
            f" {first_ms:.1f} ms to load and price first",
            target="3 us",
            met=ours_us <= 3,
        )


if __name__ == "__main__":
    main()
