"""Write a TorchScript archive with whichever torch runs this (1.0 included), and the state that it holds."""

import json
import os

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Sequential(nn.Linear(2, 3, bias=False)))
model(torch.randn(4, 1, 2, 2))
name = os.path.join(os.path.dirname(os.path.abspath(__file__)), "torch" + torch.__version__.split("+")[0])
torch.jit.trace(model.eval(), torch.randn(1, 1, 2, 2)).save("traced.pt")
os.replace("traced.pt", name + ".pt")
with open(name + ".json", "w") as file:
    json.dump({key: value.tolist() for key, value in model.state_dict().items()}, file)
