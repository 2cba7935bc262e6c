"""Save files under this Python and torch, and open those that others saved: python tools/exchange.py FOLDER."""

import platform
import sys
from pathlib import Path

import torch
from torch import nn

import portable_ckpt as pc


def run(steps):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    for index, tensor in enumerate(model.state_dict().values()):
        tensor.fill_(index * steps)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    for _ in range(steps):
        sum(parameter.sum() for parameter in model.parameters()).backward()
        optimizer.step()
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": pc.RandomState()}


folder, source = Path(sys.argv[1]), run(2)
own = f"python{platform.python_version()}-torch{torch.__version__}"
torch.manual_seed(7)
pc.save(source, folder / f"{own}.pt")
pc.save(source, folder / f"{own}.sharded", sharded=True)
pc.save(source["model"], folder / f"{own}.safetensors")
expected_draw = torch.rand(1)

for path in sorted(folder.iterdir()):
    target = run(0)
    pc.load_into(target["model"] if path.suffix == ".safetensors" else target, path)
    torch.testing.assert_close(target["model"].state_dict(), source["model"].state_dict(), rtol=0, atol=0)
    if path.suffix != ".safetensors":
        torch.testing.assert_close(*(each["optimizer"].state_dict()["state"] for each in (target, source)))
        assert (target["scheduler"].last_epoch, torch.rand(1)) == (2, expected_draw)
    if path.suffix == ".pt":
        torch.testing.assert_close(torch.load(path, weights_only=True)["model"], source["model"].state_dict())
    print(f"{own} opens {path.name}")
