"""A job whose batches grow, and which keeps a small result from each. It never holds 1 GiB."""

import torch

MIB = 1 << 20


def empty(size_mib):
    return torch.empty(size_mib * MIB, dtype=torch.uint8, device="cuda")


weights, results = empty(200), []
for length in range(300, 620, 40):
    activations = empty(length)
    del activations
    results.append(empty(12))  # these pin the first batch's segment
print("finished")
