"""Small runs, for the tests of `Run`."""

import os
import re

import pytest
import torch

import portable_ckpt as pc

kinds = pytest.mark.parametrize("sharded", [False, True], ids=["files", "folders"])


def at(step):
    return {"weight": torch.full((300,), float(step))}


def filled(*steps, folder="run", **options):
    with pc.Run(folder, **options) as run:
        run.resume(at(0))
        for step in steps:
            run.save(at(step), step, metrics={"loss": 1 / (step + 1)})
    return run


def steps_in(folder="run"):
    return [
        int(name[5:13]) if re.fullmatch(r"step-\d+(\.pt)?", name) else name
        for name in sorted(os.listdir(folder))
    ]


def resumed(folder="run", **options):
    with pc.Run(folder, **options) as run:
        step = run.resume(state := at(-1))
    assert state["weight"][0] == step
    return step
