"""Running torch's real `replicate` without a GPU."""

import sys

import torch
from torch import nn

from portable_ckpt._wrap import data_parallel


def on_cpu_replicas(monkeypatch, model, *, repaired):
    """Two replicas, as `DataParallel.forward` would make them. Only the broadcast is replaced, by clones."""

    def broadcast(tensors, devices, detach=False):
        return [
            [tensor.detach().clone() if detach else tensor.clone() for tensor in tensors] for _ in devices
        ]

    monkeypatch.setattr(sys.modules["torch.nn.parallel.replicate"], "_broadcast_coalesced_reshape", broadcast)
    wrapper = (
        data_parallel.DataParallel(model, [torch.device("cpu", 0)]) if repaired else nn.DataParallel(model)
    )
    model.cpu()
    vars(wrapper)["src_device_obj"] = torch.device("cpu")
    return wrapper.replicate(model, [0, 1])
