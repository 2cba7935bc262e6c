"""The rows for an accelerator, beside torch, safetensors and a bare copy through pinned memory."""

import importlib.util
from functools import partial
from pathlib import Path

import torch

import portable_ckpt as pc

from harness import Row, check, clear, gpt2, race
from races import fresh, loading, remove, saving

TARGETS = {"torch": 3, "safetensors": 1, "pinned copy": 0.8}


def rows(kind, *, rehearsal=False):
    """A rehearsal takes every step, on a model too small for its figures to mean anything."""
    size, rounds = ({"layers": 0, "words": 100}, 1) if rehearsal else ({}, 5)
    model, target, names = (
        gpt2(device=kind, **size),
        gpt2(device=kind, **size),
        ["ours", "torch", "safetensors"],
    )
    pinned = [torch.empty(t.shape, pin_memory=True).copy_(t) for t in model.state_dict().values()]

    def copier(targets, sources):
        pairs = list(zip(targets, sources))
        return lambda: [a.copy_(b, non_blocking=True) for a, b in pairs]

    pc.save(model, "ours")
    torch.save(model.state_dict(), "torch")
    pc.save(model, "x.safetensors")
    Path("x.safetensors").rename("safetensors")
    more = {
        "ours, unverified": partial(pc.load_into, target, "ours", verify=False),
        "pinned copy": copier(target.state_dict().values(), pinned),
    }
    yield Row("GPU, `load_into`", loading(model, target, names, rounds, **more), TARGETS)

    def after(name, future):
        if name == "ours":
            future.result()
            clear(target)
            pc.load_into(target, "ours")
            check(target, model)

    contenders = {
        "ours": partial(pc.save_async, model, "ours"),
        "torch": lambda: torch.save(model.state_dict(), "torch"),
        "pinned copy": (download := copier(pinned, model.state_dict().values())),
    }
    figures = race(
        contenders, rounds=rounds, before=lambda name: name == "ours" and remove(name), after=after
    )
    yield Row("GPU, `save_async`, until it returns", figures, TARGETS)
    yield Row("GPU, `load`", fresh(model, kind, rounds), TARGETS)
    names = names if importlib.util.find_spec("numpy") else names[:2]  # safetensors saves through it
    yield Row("GPU, `save`", saving(model, names, rounds, **{"pinned copy": download}), TARGETS)
