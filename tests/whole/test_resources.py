"""What a call holds on to, and how its work grows."""

import contextlib
import functools
import gc
import sys

import pytest
import torch
from torch import nn

import portable_ckpt as pc
from portable_ckpt.cli import main

from support import awkward, posix_only, python, quietly, tree
from support.routes import WRITERS, convert, new_name


def tensors_alive():
    return sum(issubclass(type(obj), (torch.Tensor, torch.UntypedStorage)) for obj in gc.get_objects())


class Average:
    def __init__(self):
        self.shadow = [torch.randn(3)]

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def scaled(state, prefix, *_):
    state[prefix + "bias"] = state[prefix + "bias"] * 1


def run():
    model = tree(
        big=nn.Linear(1100, 1100), extra=awkward.Counting(), tied=awkward.tied_layers(), norm=nn.Linear(2, 2)
    )
    model.norm._register_load_state_dict_pre_hook(scaled)
    model.norm.register_load_state_dict_post_hook(lambda module, _: module.weight.sum().item() and None)
    optimizer = torch.optim.Adam(model.parameters())
    sum(p.sum() for p in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "average": Average()}


def refused():
    with contextlib.suppress(pc.MismatchError):
        pc.load_into(run(), "x.pt", rename={"big": "other"})


def write_with(writer):
    writer.write(run()["model"] if writer.flat else run(), new_name(writer.suffix))


VERBS = {
    **{
        name: functools.partial(write_with, writer) for name, writer in WRITERS.items() if not writer.in_group
    },
    "save_async, failing": lambda: pc.save_async(run(), "x.pt/below.pt").exception() and None,
    "load": lambda: pc.load("x.pt"),
    "load, mapped": lambda: pc.load("x.pt", mmap=True),
    "load a folder": lambda: pc.load("folder"),
    "load_into": lambda: pc.load_into(run(), "x.pt"),
    "load_into, from a folder": lambda: pc.load_into(run(), "folder"),
    "load_into, from a mapping": lambda: pc.load_into(run(), run()),
    "load_into, with a cast": lambda: pc.load_into(run()["model"].half(), "x.pt"),
    "load_into, refused": refused,
    "diff": lambda: (
        pc.diff(run(), "x.pt"),
        pc.diff(run()["model"], run()["model"]),
        pc.diff("x.pt", pc.load("x.pt")),
    ),
    "inspect and verify": lambda: (pc.inspect("x.pt"), main(["verify", "x.pt", "--finite"])),
    "wrap": lambda: pc.wrap(run()["model"], "cpu"),
}


@pytest.mark.parametrize("verb", VERBS)
def test_with_the_collector_off_no_verb_holds_a_tensor_after_it_returns(verb):
    pc.save(run(), "x.pt")
    pc.save(run(), "folder", sharded=True)
    quietly(VERBS[verb])  # imports, and the one buffer that `save_async` keeps
    gc.collect()
    gc.disable()
    try:
        before = tensors_alive()
        quietly(VERBS[verb])
        assert tensors_alive() == before
    finally:
        gc.enable()


@posix_only
def test_more_shards_than_a_process_may_open():
    python("""
        import json, os, resource, torch, portable_ckpt as pc
        state = {f"w{n}": torch.full((2,), float(n)) for n in range(300)}
        for key, value in state.items():
            pc.save({key: value}, f"model/{key}.{'bin' if int(key[1:]) % 2 else 'safetensors'}")
        homes = {name.split(".")[0]: name for name in os.listdir("model")}
        with open("model/model.safetensors.index.json", "w") as file:
            json.dump({"weight_map": homes}, file)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        model = torch.nn.ParameterDict({key: torch.zeros(2) for key in state})
        assert pc.load_into(model, "model").ok and pc.diff("model", "model").ok
        for loaded in (model, pc.load("model"), pc.load("model", mmap=True)):
            assert all(torch.equal(loaded[key], value) for key, value in state.items())
    """)


def lines_run(function):
    """The work of a call, as the lines of Python that it runs. Unlike a time, that is the same on every run."""
    count, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def many_optimizers(count, separate):
    layers = [nn.Linear(1, 1) for _ in range(count)]
    optimizers = [torch.optim.SGD(layer.parameters()) for layer in layers]
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1) for optimizer in optimizers]
    return {
        "model": layers if separate else nn.Sequential(*layers),
        "optimizers": optimizers,
        "schedulers": schedulers,
    }


def resume(count, separate=False, names=True):
    state = many_optimizers(count, separate)
    return lambda: pc.load_into(state, pc.save(state) if names else pc.load(pc.save(state)))


def convert_dicts(count):
    pc.save({"all": [{"w": torch.ones(2), "inner": {"v": torch.ones(1)}} for _ in range(count)]}, "in.pt")
    return lambda: convert("in.pt", "out.pt", "--force", "--dtype=fp16")


def shared_deeply(depth):
    state = {"w": torch.ones(1)}
    for _ in range(depth):
        state = {"a": state, "b": state}
    return state


WORK = {
    "optimizers": resume,
    "optimizers and models": lambda count: resume(count, separate=True),
    "optimizers by position": lambda count: resume(count, separate=True, names=False),
    "dicts to convert": convert_dicts,
}


@pytest.mark.parametrize("work", WORK)
def test_ten_times_as_much_is_ten_times_the_work(work):
    WORK[work](2)()  # imports
    assert lines_run(WORK[work](300)) < 11 * lines_run(WORK[work](30))


def test_a_dict_shared_at_every_level_is_saved_once():
    pc.save(shared_deeply(2), "ck", sharded=True)
    assert lines_run(lambda: pc.save(shared_deeply(40), "ck", sharded=True)) < 3_000_000
    node = pc.load("ck", limits=pc.Limits(expansion=10**9))
    for _ in range(40):
        assert node["a"] is node["b"]
        node = node["a"]
    assert node["w"].item() == 1
