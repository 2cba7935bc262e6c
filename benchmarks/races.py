"""The races that several cases run: saving, loading into a model, and loading into fresh tensors."""

import os
import shutil
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

import portable_ckpt as pc

from harness import check, clear, race, sync, touch_free_memory
from peers import LOADERS, SAVERS

ROUNDS = 15


def file_of(name):
    return Path(name.replace(", ", "-"))


def remove(name):
    path = file_of(name)
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    if hasattr(os, "sync"):  # or whoever syncs next pays for the removal
        os.sync()


def saving(model, names=SAVERS, rounds=ROUNDS, **more):
    """Each writes a new file. What an unsynced one leaves to the disk is flushed before the next starts."""
    savers = {name: partial(SAVERS[name], model, file_of(name)) for name in names} | more
    return race(
        savers,
        rounds=rounds,
        before=lambda name: (remove(name), touch_free_memory(model)),
        after=lambda name, _: sync(file_of(name)),
    )


def write_afresh(model):
    """A file written into fragmented memory is cached in small pages, which slows those who map it."""
    for name in SAVERS:
        remove(name)
    for name in ("safetensors", *(name for name, _ in LOADERS.values())):
        if not file_of(name).exists():
            SAVERS[name](model, file_of(name))
            sync(file_of(name))


def loading(model, target, names=LOADERS, rounds=ROUNDS, *, cold=False, **more):
    loaders = {name: partial(LOADERS[name][1], target, file_of(LOADERS[name][0])) for name in names} | more

    def before(name):
        clear(target)
        if cold:
            sync(file_of(LOADERS[name][0]), evict=True)
        touch_free_memory(model)

    return race(loaders, rounds=rounds, before=before, after=lambda *_: check(target, model))


def copier(model, target):
    pairs = list(zip(target.state_dict().values(), model.state_dict().values()))
    return lambda: [a.copy_(b) for a, b in pairs]


def fresh(model, device, rounds=ROUNDS):
    loaders = {"ours": partial(pc.load, "ours"), "torch": partial(torch.load, "torch", weights_only=True)}
    if device == "cpu":  # these leave the reading to the first use
        loaders["torch, only mapped"] = partial(loaders["torch"], mmap=True)
        loaders["safetensors, only mapped"] = partial(safetensors.torch.load_file, "safetensors")
    elif device == "cuda":
        loaders["safetensors"] = partial(safetensors.torch.load_file, "safetensors", device)
    return race(
        loaders,
        rounds=rounds,
        before=lambda _: touch_free_memory(model),
        after=lambda _, state: check(state, model),
    )
