"""Pickle the library's own objects with plain `torch.save`, as users do. Run it with the release in question."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import portable_ckpt as pc

try:
    from portable_ckpt._wrap.data_parallel import DataParallel
except ImportError:
    from portable_ckpt._state.parallel import DataParallel


def model():
    layer = nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    return layer


folder = Path(__file__).with_name(f"pickles-{pc.__version__}")
folder.mkdir(exist_ok=True)
data = pc.save({"model": model(), "epoch": 3, "large": torch.zeros(3_000_000)})
objects = {
    "data_parallel": DataParallel(model(), [torch.device("cpu", 0)]),  # what `wrap` gives on several devices
    "random_state": pc.RandomState(),
    "limits": pc.Limits(depth=7),
    "opaque": pc.Opaque("old.Config", {"lr": 0.1}),
    "report": pc.load_into(model(), data),
    "mismatch": pc.diff(nn.Linear(3, 1), data),
    "tensor_info": pc.inspect(data).tensors["model.bias"],
}
torch.save(objects, folder / "objects.pt")
with tempfile.TemporaryDirectory() as scratch:
    dist.init_process_group("gloo", store=dist.FileStore(f"{scratch}/store", 1), rank=0, world_size=1)
    torch.save(pc.wrap(model(), "cpu"), folder / "ddp.pt")
    dist.destroy_process_group()
