"""What the golden files in tests/data/golden/fields-* hold."""

import torch
from torch import nn

from . import tree


def counted(module, start=0):
    for tensor in module.parameters():
        tensor.data = torch.arange(start, start + tensor.numel()).view(tensor.shape) / 7
    return module


def tuned(step):
    """A frozen base, a buffer that holds NaN by design, and a head that diverges at step 2."""
    base, head = counted(nn.Linear(8, 8)).requires_grad_(False), counted(nn.Linear(8, 2), step)
    if step == 2:
        head.bias.data[1] = torch.nan
    model = tree(base=base, head=head, unset=torch.tensor([torch.nan]))
    return {"model": nn.DataParallel(model), "optimizer": torch.optim.Adam(head.parameters())}


def tied():
    model = counted(tree(a=nn.Linear(2, 2), b=nn.Linear(2, 2), norm=nn.BatchNorm1d(2)))
    model.b.weight = model.a.weight
    return model


def of_rank(rank):
    return {"generator": torch.Generator().manual_seed(rank), "epoch": 3}


def normed(eps=1e-5):
    return nn.Sequential(nn.Linear(3, 100), nn.LayerNorm(100, eps), nn.GELU("tanh"))
