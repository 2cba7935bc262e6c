"""Write the golden file of the current format version. Files of released versions are never rewritten."""

import sys
from pathlib import Path

import torch

import portable_ckpt as pc
from portable_ckpt._formats.manifest import VERSION

sys.path.insert(0, str(Path(__file__).parents[2]))
from support import Net

model = Net()
for index, tensor in enumerate(model.state_dict().values()):
    tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape) + index)
state = {"model": torch.nn.DataParallel(model), "epoch": 3, "half": torch.tensor([0.5, 1.5]).bfloat16()}
optimizer = torch.optim.SGD(model.head.parameters(), lr=0.5, momentum=0.9)
optimizer.state[model.head.bias]["momentum_buffer"] = torch.tensor([7.0, 8.0])
state["optimizer"] = optimizer
pc.save(state["model"], Path(__file__).with_name(f"format-{VERSION}.safetensors"))
pc.save(state, Path(__file__).with_name(f"format-{VERSION}.pt"))
pc.save(state, Path(__file__).with_name(f"format-{VERSION}.sharded"), sharded=True)
# Release 0.1.0 kept parameters in the outline, and so wrote no chunk at all.
layer = torch.nn.Linear(2, 1)
layer.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
pc.save(dict(layer.named_parameters()), Path(__file__).with_name(f"format-{VERSION}.no-chunks"), sharded=True)
