"""The `convert` command."""

import argparse
import collections
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import portable_ckpt as pc

from support import (
    SAMPLES,
    Net,
    assert_reproduces,
    assert_same,
    flip_bit,
    quietly,
    scrambled,
    specimens,
    tree,
)
from support.specimens import SPECIMENS

OLD = SAMPLES / "py27-torch1.0.0"


@pytest.mark.parametrize("name", SPECIMENS)
@pytest.mark.parametrize("out", ["out.pt", "out.safetensors"])
def test_every_format_converts(run, name, out):
    SPECIMENS[name]("in")
    run("convert", "in", out)
    run("verify", "in", out, "--finite")
    pc.load_into(model := specimens.model(), out)
    assert_same(model, specimens.state())


def test_convert_says_what_it_left_out_and_needs_force(run):
    text = run("convert", OLD / "training.pth.tar", "out.safetensors")
    assert "left out optimizer" in text
    model = Net()
    model.load_state_dict(safetensors.torch.load_file("out.safetensors"))
    assert_reproduces(model, OLD)
    assert "--force" in run("convert", OLD / "state_dict.pt", "out.safetensors", status=2)
    run("convert", OLD / "state_dict.pt", "out.safetensors", "--force")
    SPECIMENS["beside a class and a config object"]("in")
    assert list(run("convert", "in", "out.pt", "--json")["left_out"]) == ["optimizer", "config"]
    assert list(torch.load("out.pt", weights_only=True)) == ["state_dict"]


def test_convert_with_every_option(run):
    model = tree(net=scrambled(Net()), big=torch.randn(2500, 2500).t())
    model.tied = model.net.conv
    pc.save({"model": Net(), "ema": model}, "in.pt")
    assert "--key model, --key ema" in run("convert", "in.pt", "out.safetensors", status=2)
    run("convert", "in.pt", "out.pt", "--key=ema", "--rename=net.=", "--ignore=head.*", "--dtype=bfloat16")
    loaded = torch.load("out.pt", weights_only=True)
    assert_same(
        [loaded["big"], loaded["bn.num_batches_tracked"]],
        [model.big.bfloat16(), model.net.bn.num_batches_tracked],
    )
    assert "head.bias" not in loaded
    assert loaded["tied.bias"] is loaded["conv.bias"]
    pc.save({"w": torch.tensor([1e6])}, "in.pt")
    assert "overflow" in run("convert", "in.pt", "never.pt", "--dtype=float16", status=2)
    assert not os.path.exists("never.pt")


def test_a_converted_run_still_resumes_by_name(run):
    def state(*names):
        model = tree(**{name: nn.Linear(2, 2) for name in names})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    source, target = state("a", "b"), state("b", "c")
    source["model"].a(torch.ones(2)).sum().backward()
    source["optimizer"].step()
    pc.save(source, "in.pt")
    run("convert", "in.pt", "out.pt", "--rename=a=c")
    pc.load_into(target, "out.pt")
    assert_same(
        target["optimizer"].state[target["model"].c.bias], source["optimizer"].state[source["model"].a.bias]
    )


def test_convert_tells_weights_from_what_lies_beside_them(run):
    one = torch.ones(2)
    torch.save({"module.a.w": one, "scaler": {"scale": torch.tensor(1.0), "more": one.clone()}}, "in.pt")
    assert "left out scaler" in run("convert", "in.pt", "out.safetensors")
    assert list(pc.load("out.safetensors")) == ["a.w"]

    state = {
        "model": {"w": one},
        "ema": {"w": 2 * one},
        "optimizer": {"m": {"w": 3 * one}},
        "best": {"score": torch.tensor(0.1)},
    }
    torch.save(state, "in.pt")
    run("convert", "in.pt", "out.pt", "--dtype=fp16", "--ignore=ema.*")
    assert_same(pc.load("out.pt"), state | {"model": {"w": one.half()}, "ema": {}})

    torch.save([one], "list.pt")
    run("convert", "list.pt", "half.pt", "--dtype=fp16")
    assert_same(pc.load("half.pt"), [one.half()])
    safetensors.torch.save_file({"w": one}, "lora", {"alpha": "8", "format": "flax"})
    run("convert", "lora", "lora.pt")
    assert pc.inspect("lora.pt").metadata == {"alpha": "8"}


def layer(*names):
    return {name: torch.randn(2) for name in names}


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (
            lambda: {"last": collections.deque([layer("a"), layer("b")], 5)},
            "last was a collections.deque, and is now a list",
        ),
        (
            lambda: {"ema": argparse.Namespace(**layer("a"), decay=0.9)},
            "ema was a argparse.Namespace, and is now a dict",
        ),
        (lambda: {"model": tree(module=nn.Linear(2, 2))}, ""),
        (
            lambda: {"model": layer("module.a", "module.b"), "bank": collections.deque([torch.ones(2)])},
            "removed wrappers",
        ),
        (lambda: {"w": np.ones(2), "config": Net}, "left out config"),
        (lambda: {"a": (tied := layer("module.w")), "b": [tied]}, "removed wrappers"),
    ],
)
@pytest.mark.parametrize("options", [[], ["--dtype=bf16"]])
def test_what_changes_is_noted_and_converting_twice_equals_converting_once(run, make, says, options):
    quietly(pc.save, make(), "in.pt")
    assert says in run("convert", "in.pt", "once.pt", *options)
    run("convert", "once.pt", "twice.pt", *options)
    assert Path("once.pt").read_bytes() == Path("twice.pt").read_bytes()


def test_a_child_called_module_survives_any_number_of_conversions(run):
    source = tree(module=nn.Linear(2, 2))
    torch.save(source, "0.pt")
    for old, new in (("0.pt", "1.pt"), ("1.pt", "2.safetensors"), ("2.safetensors", "3.pt")):
        run("convert", old, new)
        assert_same(pc.load(new), source)


def test_damage_in_the_source_stops_a_conversion(run):
    pc.save({"w": torch.ones(3)}, "in.pt")
    flip_bit("in.pt")
    for options in (["out.pt"], ["out.safetensors"], ["out.pt", "--dtype=fp16"]):
        assert 'checksum of tensor "w"' in run("convert", "in.pt", *options, status=1)
    assert os.listdir() == ["in.pt"]


@pytest.mark.parametrize(("ignored", "kept"), ["ab", "ba"])
def test_ignoring_a_key_of_a_shared_dict_leaves_it_under_the_other_name(run, ignored, kept):
    pc.save({"w": torch.ones(9), "a": (shared := {"k": 1}), "b": shared}, "in.pt")
    run("convert", "in.pt", "out.pt", f"--ignore={ignored}.k")
    assert (pc.load("out.pt", key=ignored), pc.load("out.pt", key=kept)) == ({}, {"k": 1})


def test_a_result_that_plain_torch_would_refuse_is_noted(run):
    torch.save({"w": torch.ones(1), "args": argparse.Namespace(lr=1)}, "in.pt")
    assert "plain torch.load will refuse it" in run("convert", "in.pt", "out.pt")
    assert "refuse" not in run("convert", "in.pt", "bare.pt", "--ignore=args")


def test_an_index_with_long_metadata_before_its_map(run):
    safetensors.torch.save_file({"w": torch.ones(1)}, "a.safetensors")
    with open("model.safetensors.index.json", "w") as file:
        json.dump({"metadata": {"log": "x" * 70_000}, "weight_map": {"w": "a.safetensors"}}, file)
    assert "Wrote 1 tensor" in run("convert", ".", "out.pt")


@pytest.mark.parametrize(
    ("value", "out"), [(print, "out.pt"), (print, "out.safetensors"), (b"weights", "out.safetensors")]
)
def test_writing_nothing_is_an_error(run, value, out):
    torch.save({"lr": 0.1, "net": value}, "in.pt")
    run("convert", "in.pt", out, status=2)
    assert not os.path.exists(out)


def test_settings_alone_convert(run):
    torch.save(settings := {"last_epoch": 3, "base_lrs": [0.1]}, "in.pt")
    run("convert", "in.pt", "out.pt")
    assert pc.load("out.pt") == settings
