"""`verify` and `convert` as functions, and a run's folder as the source of every verb."""

import argparse
import os

import numpy as np
import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import SAMPLES, Net, assert_reproduces, assert_same, flip_bit, scrambled
from support.specimens import zipped

FOLDER = SAMPLES / "py27-torch1.0.0"


def test_verify_returns_what_the_command_prints(run):
    pc.save({"a": torch.tensor([1, torch.nan, torch.inf]), "b": torch.ones(1)}, "x.pt")
    assert pc.verify("x.pt") and pc.verify("x.pt").tensors == 2
    report = pc.verify("x.pt", finite=True)
    assert not report and report.not_finite == {"a": 2}
    assert run("verify", "x.pt", "--finite", status=1).strip() == str(report)
    flip_bit("x.pt", "data/1")
    with pytest.raises(pc.FormatError, match='"b"'):
        pc.verify("x.pt")


def test_convert_returns_what_the_command_prints(run):
    report = pc.convert(FOLDER / "training.pth.tar", "net.safetensors", key="state_dict")
    pc.load_into(model := Net(), "net.safetensors")
    assert_reproduces(model, FOLDER)
    with pytest.raises(pc.CheckpointError, match="force=True"):
        pc.convert(FOLDER / "training.pth.tar", "net.safetensors")
    printed = run("convert", FOLDER / "training.pth.tar", "net.safetensors", "--key", "state_dict", "--force")
    assert printed.strip() == str(report)


def test_convert_says_how_to_get_a_file_that_plain_torch_opens(run):
    torch.save({"args": argparse.Namespace(a=1), "scores": np.ones(3), "w": torch.ones(2)}, "x.pt")
    assert 'ignore=["args", "scores"]' in str(pc.convert("x.pt", "y.pt"))
    assert "--ignore args --ignore scores" in run("convert", "x.pt", "y.pt", "--force")
    assert "refuse" not in str(pc.convert("x.pt", "z.pt", ignore=["args", "scores"]))
    assert_same(torch.load("z.pt", weights_only=True), {"w": torch.ones(2)})


class Tokenizer:
    pass


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ({"tokenizer": Tokenizer()}, {}),
        ({"epoch": 1}, {"key": "model"}),
        ({}, {"ignore": ["head.*"]}),
        ({}, {"dtype": torch.half}),
    ],
)
def test_convert_replaces_its_source_only_if_nothing_is_lost(more, options, tmp_path):
    torch.save({"model": nn.DataParallel(Net()).state_dict(), **more}, "x.pt")
    before = (tmp_path / "x.pt").read_bytes()
    with pytest.raises(pc.CheckpointError):
        pc.convert("x.pt", tmp_path / "x.pt", force=True, **options)
    assert (tmp_path / "x.pt").read_bytes() == before


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["script", "zip", "two checkpoints", "open file"])
def test_convert_keeps_a_source_that_holds_more_than_its_entries(kind, tmp_path):
    state = {"model": Net().state_dict(), "epoch": 1}
    with open("x.pt", "wb") as file:
        if kind == "script":
            torch.jit.save(torch.jit.script(Net()), file)
        elif kind == "zip":
            file.write(zipped({"last.pt": pc.save(state), "README.txt": b"text"}))
        else:
            for _ in range(1 + (kind == "two checkpoints")):
                torch.save(state, file, _use_new_zipfile_serialization=False)
    before = (tmp_path / "x.pt").read_bytes()
    with open("x.pt", "rb") as file, pytest.raises(pc.CheckpointError, match="it is the source"):
        source, key = (file, "model") if kind == "open file" else ("x.pt", None)
        pc.convert(source, "x.pt", force=True, key=key)
    assert (tmp_path / "x.pt").read_bytes() == before


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
def test_convert_in_place_keeps_a_file_of_ours(name):
    pc.save(model := Net(), name)
    pc.convert(name, name, force=True)
    assert_same(pc.load(name), model)


def test_convert_in_place_removes_wrappers():
    torch.save(nn.DataParallel(model := Net()).state_dict(), "x.pt")
    pc.convert("x.pt", "x.pt", force=True)
    assert_same(pc.load("x.pt"), model)


@pytest.fixture
def steps():
    """The models of three steps in the folder `run`, by their files."""
    models = [scrambled(Net()) for _ in range(3)]
    with pc.Run("run") as run:
        for step, model in enumerate(models):
            run.save({"model": model}, step)
    names = sorted(name for name in os.listdir("run") if name.endswith(".pt"))
    return {os.path.join("run", name): model for name, model in zip(names, models, strict=True)}


def test_a_runs_folder_stands_for_its_latest_checkpoint(steps):
    path, model = list(steps.items())[-1]
    name, target = os.path.basename(path), Net()
    assert name in str(pc.load_into(target, "run"))
    assert_same(target, model)
    assert_same(pc.load("run", key="model"), model)
    assert name in str(pc.diff(target, "run")) and name in str(pc.diff("run", "run"))
    assert name in str(pc.inspect("run"))
    assert name in str(pc.convert("run", "model.safetensors"))
    assert_same(pc.load("model.safetensors"), dict(model.state_dict()))


def test_a_damaged_latest_checkpoint_is_passed_over_and_verify_names_it(steps, run):
    (first, _), (second, model), (third, _) = steps.items()
    assert list(pc.verify("run").steps) == [0, 1, 2]
    flip_bit(third)
    with pytest.warns(pc.CheckpointWarning, match=os.path.basename(second)):
        assert_same(pc.load("run", key="model"), model)
    flip_bit(first)
    with pytest.raises(pc.FormatError, match="1 of 3") as caught:
        pc.verify("run")
    assert all(os.path.basename(path) in str(caught.value) for path in steps)
    assert run("verify", "run", status=1).count("is damaged") == 2


@pytest.mark.filterwarnings("ignore:Training has diverged")
def test_verify_finds_the_step_at_which_a_run_went_to_nan():
    with pc.Run("run") as run:
        for step in range(4):
            run.save({"scores": torch.tensor([1.0, torch.nan if step > 1 else 0])}, step)
    report = pc.verify("run", finite=True)
    assert [step for step, each in report.steps.items() if not each] == [2, 3]
    assert report.file == report.steps[2].file and report.not_finite == {"scores": 1}
