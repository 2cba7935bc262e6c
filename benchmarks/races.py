"""The races that several cases run: saving, loading into a model, and loading into fresh tensors."""

import os
import shutil
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

import portable_ckpt as pc

from harness import check, clear, gpt2, race, sync, touch_free_memory
from peers import LOADERS, SAVERS

ROUNDS = 15


def file_of(name):
    return Path(name.replace(", ", "-"))


def remove(name):
    path = file_of(name)
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    if hasattr(os, "sync"):  # or whoever syncs next pays for the removal
        os.sync()


def saving(model, names, rounds=ROUNDS, seconds=60, **more):
    """Each writes a new file, which is then removed: what an unsynced one leaves to the disk slows nobody else."""
    savers = {name: partial(SAVERS[name], model, file_of(name)) for name in names} | more
    return race(
        savers,
        rounds=rounds,
        seconds=seconds,
        before=lambda name: (remove(name), touch_free_memory(model)),
        after=lambda name, _: remove(name),
    )


def write_afresh(model, names=LOADERS):
    """The files that these loaders read."""
    for name in dict.fromkeys(LOADERS[name][0] for name in names):
        remove(name)
        touch_free_memory(model)
        SAVERS[name](model, file_of(name))
        sync(file_of(name))


def loading(model, target, names=LOADERS, rounds=ROUNDS, seconds=60, *, cold=False, **more):
    loaders = {name: partial(LOADERS[name][1], target, file_of(LOADERS[name][0])) for name in names} | more

    def before(name):
        clear(target)
        if cold:
            sync(file_of(LOADERS[name][0]), evict=True)
        touch_free_memory(model)

    return race(loaders, rounds=rounds, seconds=seconds, before=before, after=lambda *_: check(target, model))


def from_meta(model, names, seconds=60):
    """Into a model that has no memory yet, with nothing cached. Each peer does it in its own usual way."""
    targets = []

    def load(name):
        target, (file, loader) = targets.pop(), LOADERS[name]
        if name == "torch" and next(target.parameters()).dtype == torch.float32:
            target.load_state_dict(torch.load(file_of(file), weights_only=True), assign=True)
        else:
            loader(target if name == "ours" else target.to_empty(device="cpu"), file_of(file))
        return target

    def before(name):
        targets.append(gpt2(device="meta").to(next(model.parameters()).dtype))
        sync(file_of(LOADERS[name][0]), evict=True)
        touch_free_memory(model)

    loaders = {name: partial(load, name) for name in names}
    return race(
        loaders, rounds=ROUNDS, seconds=seconds, before=before, after=lambda _, got: check(got, model)
    )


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
