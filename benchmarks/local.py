"""The cases that move a large model to and from the local disk."""

import os
import zlib
from functools import partial
from unittest import mock

import torch

import portable_ckpt as pc

import floors
from harness import Row, check, gpt2, race, stepped, touch_free_memory
from peers import LOADERS, SAVERS
from races import copier, fresh, from_meta, loading, remove, saving, write_afresh

BARE_WRITE, BARE_READS = "bare write and sync", "two bare reads"
CAN_EVICT = hasattr(os, "posix_fadvise")


def saves(model, synced, unsynced, **options):
    floor = (
        {BARE_WRITE: partial(floors.write_and_sync, floors.chunks_of(model), BARE_WRITE)}
        if floors.AVAILABLE
        else {}
    )
    yield Row("`save`", saving(model, ["ours", *synced], **options, **floor), {BARE_WRITE: 1 / 1.08})
    figures = saving(model, unsynced, **options, ours=partial(pc.save, model, "ours", sync=False))
    yield Row("`save(sync=False)`", figures, {"torch": 2, "safetensors": 1})


def cached_load(label, model, target, names, **options):
    floor = (
        {BARE_READS: partial(floors.read_twice, floors.chunks_of(target), BARE_READS)}
        if floors.AVAILABLE
        else {}
    )
    if floor:
        remove(BARE_READS)
        touch_free_memory(model)
        floors.write_and_sync(floors.chunks_of(model), BARE_READS)
    figures = loading(model, target, names, **options, **floor)
    return Row(label, figures, {BARE_READS: 1 / 1.2, "safetensors": 1})


def cold_from_meta(model, names, **options):
    figures = from_meta(model, names, **options)
    return Row("`load_into` from `meta`, cold", figures, {name: 1 for name in figures if name != "ours"})


def quick():
    """The headline rows. On a slow disk there are fewer rounds, down to one."""
    model, target, names = gpt2(), gpt2(), ["ours", "torch", "safetensors"]
    yield from saves(model, ["safetensors, synced"], names[1:], seconds=10)
    write_afresh(model, names)
    yield cached_load("`load_into`, cached", model, target, names, seconds=10)
    if CAN_EVICT:
        yield cold_from_meta(model, names, seconds=10)


def main():
    unsynced = [name for name in ("torch", "safetensors", "tensorizer") if name in SAVERS]
    model, target = gpt2(), gpt2()
    yield from saves(model, ["safetensors, synced", "DCP"], unsynced)
    write_afresh(model)
    yield cached_load("`load_into`, cached", model, target, LOADERS)
    others = {
        "ours": partial(pc.load_into, target, "ours", verify=False),
        "memory copy": copier(model, target),
    }
    yield Row("`load_into(verify=False)`, cached", loading(model, target, ["safetensors"], 31, **others))
    yield Row("`load`, cached", fresh(model, "cpu"), {"torch": 2.5})
    model, target = gpt2(4, words=17_500), gpt2(4, words=17_500)
    write_afresh(model, names := ["ours", "torch", "safetensors"])
    yield cached_load("`load_into`, cached, 170 MB", model, target, names, rounds=31)


def cold():
    if not CAN_EVICT:
        return
    model, pair = gpt2(), ["ours", "safetensors"]
    write_afresh(model)
    yield Row("`load_into`, cold", loading(model, gpt2(), cold=True))
    yield cold_from_meta(model, LOADERS)
    cast = gpt2().bfloat16()
    cast.load_state_dict(model.state_dict())
    yield Row(
        "`load_into` with a cast, cold", loading(cast, gpt2().bfloat16(), pair, cold=True), {"safetensors": 1}
    )
    yield Row("the same, from `meta`", from_meta(cast, pair), {"safetensors": 1})


def with_optimizer():
    """A model of 85 MB with its AdamW, into a run that has taken a step already."""
    source, target = (stepped(gpt2(2, words=8_000)) for _ in range(2))
    pc.save(source, "ours")
    torch.save({name: each.state_dict() for name, each in source.items()}, "torch")

    def by_torch():
        for name, state in torch.load("torch", weights_only=True).items():
            target[name].load_state_dict(state)

    def tensors(state):
        moments = (x for each in state["optimizer"].state.values() for x in each.values())
        return dict(enumerate([*state["model"].state_dict().values(), *moments]))

    def before(_):
        for tensor in tensors(target).values():
            tensor.zero_()
        chunks[:] = floors.chunks_of(tensors(target))  # torch's load has replaced the state's tensors
        touch_free_memory(source["model"])

    loaders, chunks = {"ours": partial(pc.load_into, target, "ours"), "torch": by_torch}, []
    if floors.AVAILABLE:
        floors.write_and_sync(floors.chunks_of(tensors(source)), BARE_READS)
        loaders[BARE_READS] = partial(floors.read_twice, chunks, BARE_READS)
    figures = race(
        loaders, rounds=21, before=before, after=lambda *_: check(tensors(target), tensors(source))
    )
    yield Row("a model with its AdamW, 255 MB, `load_into`", figures, {"torch": 1, BARE_READS: 1 / 1.2})


def one_thread():
    """As under torchrun, which sets OMP_NUM_THREADS=1."""
    model, target, cast, usual = gpt2(), gpt2(), gpt2().bfloat16(), torch.get_num_threads()
    pc.save(model, "ours")
    calls = {
        "`load_into`": partial(pc.load_into, target, "ours"),
        "`load_into` with a cast": partial(pc.load_into, cast, "ours"),
        "`load`": partial(pc.load, "ours"),
        "`save(sync=False)`": partial(pc.save, model, "new", sync=False),
    }

    def before(name):
        torch.set_num_threads(1 if name == "ours" else usual)
        remove("new")
        touch_free_memory(model)

    for work, call in calls.items():
        figures = race({"ours": call, "all threads": call}, rounds=15, before=before)
        torch.set_num_threads(usual)
        yield Row(f"{work}, with one thread of torch's", figures, {"all threads": 1 / 1.1})


def plain():
    """Without the `fast` extra."""
    model, target, names = gpt2(), gpt2(), ["ours", "torch"]
    with mock.patch("portable_ckpt._storage.checksums._implementation", lambda: zlib.crc32):
        figures = saving(model, ["torch"], ours=partial(pc.save, model, "ours", sync=False))
        yield Row("`save(sync=False)`, no extras", figures)
        write_afresh(model, names)
        yield Row("`load_into`, cached, no extras", loading(model, target, names), {"torch": 2})
