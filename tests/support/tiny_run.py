"""The run that other libraries save in tests/data/trainers, and that the tests go on with."""

import random

import numpy as np
import torch
from torch import nn


def dropout(x):
    """torch's own gives another mask for the same seed in another build."""
    return 2 * x * (torch.rand(x.shape, dtype=torch.float64) < 0.5)


class Net(nn.Module):
    """It has a buffer, draws random numbers, and has sizes that the ranks do not divide."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 8), nn.Linear(8, 7)
        self.register_buffer("scale", torch.rand(7))

    def forward(self, x):
        return {"loss": (self.second(dropout(self.first(x))) * self.scale).square().mean()}


def optimize(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def train(model, optimizer, scheduler):
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(2, 5))["loss"].backward()
        optimizer.step()
        scheduler.step()


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]
