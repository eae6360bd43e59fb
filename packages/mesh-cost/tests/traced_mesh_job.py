"""Known collectives on a 2 x 2 mesh, under the profiler: `traced_mesh_job.py BACKEND FOLDER`."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

backend, folder = sys.argv[1:]
device = "cuda" if backend == "nccl" else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(backend)
mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
dp, tp = mesh.get_group("dp"), mesh.get_group("tp")
full, other, shard = (torch.zeros(size, device=device) for size in (1024, 1024, 512))

with torch.profiler.profile(record_shapes=True) as profile:
    for _ in range(4):
        dist.all_gather_into_tensor(full, shard, group=dp)
        dist.all_reduce(full, group=tp)
        dist.all_to_all_single(other, full, group=tp)
        dist.reduce_scatter_tensor(shard, full, group=dp)
        dist.broadcast(full, 0)
        dist.all_reduce(full)
    full.sum().item()  # waits for the device
profile.export_chrome_trace(f"{folder}/{dist.get_rank()}.json.gz")
dist.destroy_process_group()
