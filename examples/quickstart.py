"""Train a small model wrapped, save it, load it bare, and mend a mismatch. Needs no network."""

import os
import tempfile

import torch
from torch import nn

import portable_ckpt as pc


def classifier(classes):
    features = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU())
    model = nn.Sequential()
    model.add_module("features", features)
    model.add_module("head", nn.Linear(32, classes))
    return model


def main():
    torch.manual_seed(0)
    inputs = torch.randn(256, 8)
    labels = inputs[:, :3].argmax(1)

    model = pc.wrap(classifier(3))  # on all of this machine's GPUs, or else on the CPU
    device = next(model.parameters()).device
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
        optimizer.step()
    pc.save({"model": model, "steps": 60}, "model.pt")

    bare = classifier(3).eval()
    report = pc.load_into(bare, "model.pt")
    accuracy = (bare(inputs).argmax(1) == labels).float().mean()
    print(f"{report}\nAccuracy after {report.extra['steps']} steps: {accuracy:.0%}\n")

    print("Into a model with another head:")
    model = classifier(5)
    try:
        pc.load_into(model, "model.pt")
    except pc.MismatchError as error:
        print(f"{error}\n")
    print("With that fix:")
    print(pc.load_into(model, "model.pt", ignore=["head.*"]))


if __name__ == "__main__":
    start = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            main()
        finally:
            os.chdir(start)
