"""Write golden files that together have every field of the manifest. They are never rewritten.

Usage: SIMULATED_DEVICE=cuda python make_fields.py FOLDER, with the release that is to write them installed.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import portable_ckpt as pc

sys.path.insert(0, str(Path(__file__).parents[2]))
from support import golden
from support.processes import on_ranks


def on_two_ranks():
    pc.save(golden.of_rank(dist.get_rank()), "ranks.pt", group=dist.group.WORLD)


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    with pc.Run("run", trainable_only=True, metadata={"note": "golden"}) as run:
        for step in (1, 2):
            state = golden.tuned(step)
            run.save(state, step, metrics={"loss": 1 / step, "accuracy": float("nan")})
    pc.save(golden.tied(), "tied.safetensors")
    on_ranks(2, on_two_ranks)

    from support.accelerator import FIRST

    pc.save(torch.arange(3.0).to(FIRST), "device.pt")
