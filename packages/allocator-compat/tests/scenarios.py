"""Small jobs with a known cause, recorded by the reference allocator."""

from reference_allocator import GIB, MIB, ReferenceAllocator


def pinned(**options):
    """A 4 MiB block pins a 600 MiB segment, so the next 600 MiB fails in 1 GiB."""
    real = ReferenceAllocator(GIB, **options)
    real.malloc(100 * MIB, "model.py:10:__init__")
    real.free(real.malloc(600 * MIB, "model.py:20:forward"))
    real.malloc(4 * MIB, "train.py:30:log_metrics")
    real.malloc(600 * MIB, "model.py:20:forward")
    return real


def too_large():
    """Layer after layer keeps 100 MiB until the eleventh fails in 1 GiB."""
    real = ReferenceAllocator(GIB + 10 * MIB)
    inside = ("model.py:50:forward", "train.py:8:main")
    while True:
        scratch = real.malloc(2 * MIB, "model.py:21:forward", *inside)
        if not real.malloc(100 * MIB, "model.py:22:forward", *inside):
            return real
        real.free(scratch)


def training(steps, leak_mib=0, capacity=1 << 50, stacks=True):
    """Steps of six layers. With a leak, each step's output is kept."""
    real = ReferenceAllocator(capacity)

    def malloc(size, *places):
        return real.malloc(size * MIB, *(places if stacks else ()))

    malloc(200, "model.py:10:__init__")
    for _ in range(steps):
        held = [malloc(12, "train.py:7:main")]
        held += [malloc(30, "model.py:22:forward", "model.py:50:forward") for _ in range(6)]
        if None in held or (leak_mib and not malloc(leak_mib, "train.py:9:main")):
            break
        for piece in held:
            real.free(piece)
    return real


def stamped(real, rank=0, external=0, **more):
    """As `dump_on_oom` writes it."""
    origin = {
        "format": 1,
        "rank": rank,
        "device": real.device,
        "total_bytes": real.capacity + external,
        "capacity_bytes": real.capacity,
        "external_bytes": external,
    }
    return real.snapshot() | {"allocator_compat": origin | more}
