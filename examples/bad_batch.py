"""A data-parallel job that knows nothing of finitewatch. Its last rank reads one bad batch.

finitewatch run -- torchrun --nproc-per-node 4 examples/bad_batch.py
"""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank, last_rank = dist.get_rank(), dist.get_world_size() - 1
torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.LayerNorm(1024), nn.Linear(1024, 1))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
data = torch.Generator().manual_seed(rank)
for step in range(40):
    x = torch.randn(512, 256, generator=data)
    y = x[:, :1].clone()
    if (rank, step) == (last_rank, 23):
        x[7, :3] = float("nan")
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    if rank == 0:
        print(f"step {step} loss {loss.item():.3f}")
dist.destroy_process_group()
