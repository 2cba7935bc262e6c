"""One small model, with its optimizer and scheduler, under each way of spreading it over ranks."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import portable_ckpt as pc

from . import TORCH

LAYOUTS = {"one": 1, "ddp": 2, "zero": 2} | ({"fsdp": 2, "tp": 2, "uneven": 3} if TORCH >= (2, 6) else {})
BATCH = torch.arange(24.0).view(6, 4).cos()


def build(layout, seed=0, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        # Two rows on three ranks leave one rank an empty shard. The last two layers are tied.
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    model[4].weight = model[3].weight
    mesh = init_device_mesh("cpu", (LAYOUTS[layout],)) if layout != "one" else None
    if layout in ("ddp", "zero"):
        model = pc.wrap(model, "cpu")
    elif layout == "tp":
        from torch.distributed.tensor import parallel

        parallel.parallelize_module(
            model, mesh, {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        )
    elif layout != "one":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    if layout == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def step(state):
    state["optimizer"].zero_grad()
    loss = (state["model"](BATCH) - 1).pow(2).mean()
    loss.backward()
    state["optimizer"].step()
    state["scheduler"].step()
    return loss.item()
