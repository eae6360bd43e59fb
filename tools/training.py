"""The main job: a small transformer under FSDP2 x tensor parallel. It uses none of the packages.

python -m torch.distributed.run --standalone --nproc-per-node 4 tools/training.py
"""

from __future__ import annotations

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import _world
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

VOCABULARY, WIDTH, HEAD_WIDTH, LAYERS, BATCH, LENGTH = 128, 64, 16, 2, 4, 32
#: In torch 2.6 it calls stream methods that the CPU lacks, and its second gather upsets autograd.
FSDP2_SUPPORTS_CPU = hasattr(torch.cpu.Stream, "record_event")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)
        )
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            projection(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def make_mesh(device_type: str) -> DeviceMesh:
    """2 x 2 on four ranks. Fewer ranks, as on a one-GPU runner, have no tensor parallelism."""
    world_size = dist.get_world_size()
    tp = 2 if world_size >= 4 else 1
    return init_device_mesh(device_type, (world_size // tp, tp), mesh_dim_names=("dp", "tp"))


def shard(model: Transformer, mesh: DeviceMesh) -> None:
    if not FSDP2_SUPPORTS_CPU:
        torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *arguments: None
    for block in model.blocks:
        if mesh["tp"].size() > 1:
            columns = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
            rows = {name: RowwiseParallel() for name in ("out", "down")}
            parallelize_module(block, mesh["tp"], columns | rows)
        fully_shard(block, mesh=mesh["dp"], reshard_after_forward=FSDP2_SUPPORTS_CPU)
    fully_shard(model, mesh=mesh["dp"])


def build_step(mesh: DeviceMesh | None, delay_s: float = 0) -> Callable[[], Tensor]:
    """A function that trains one step and returns its loss. With no mesh, it is one CPU's."""
    torch.manual_seed(0)
    device = mesh.device_type if mesh else "cpu"
    with torch.device(device):
        model = Transformer()
    if mesh:
        shard(model, mesh)
        torch.manual_seed(1 + mesh["dp"].get_local_rank())
    # foreach kernels refuse parameters on two different meshes.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)

    def step() -> Tensor:
        if delay_s:
            time.sleep(delay_s)
        starts = torch.randint(VOCABULARY, (BATCH, 1), device=device)
        tokens = (starts + torch.arange(LENGTH + 1, device=device)) % VOCABULARY  # learn to count
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def collectives_so_far() -> list[int]:
    """How many collectives each process group has run, in the order that they were made."""
    return [group._get_sequence_number_for_group() for group in _world.pg_names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--slow-rank", type=int)
    parser.add_argument("--delay-s", type=float, default=0.3)
    parser.add_argument("--results", type=Path, help="a folder for each rank's losses and counts")
    arguments = parser.parse_args()

    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    mesh, rank = make_mesh(arguments.device), dist.get_rank()
    step = build_step(mesh, arguments.delay_s if rank == arguments.slow_rank else 0)
    losses = [step() for _ in range(arguments.steps)]
    if arguments.results:
        arguments.results.mkdir(parents=True, exist_ok=True)
        results = {"losses": torch.stack(losses).tolist(), "collectives": collectives_so_far()}
        (arguments.results / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
