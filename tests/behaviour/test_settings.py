"""Settings that no state dict holds: a change is named, and a model that has not changed raises no alarm."""

import enum
import json
import pickle
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

import portable_ckpt as pc
from portable_ckpt.cli import main

from support import quietly, refused, tree
from support.changes import CHANGES, HARMLESS, pair


def blocks(eps=1e-5, name="norm"):
    return tree(
        blocks=nn.Sequential(*(tree(**{name: nn.LayerNorm(4, eps)}, act=nn.ReLU()) for _ in range(12)))
    )


def test_the_share_of_real_changes_that_settings_catch():
    missed = [name for name in CHANGES if not pc.diff(pair(name)[1], pc.save(pair(name)[0])).changed]
    assert len(CHANGES) == 25
    assert missed == ["post-norm", "a lost residual", "F.relu for F.gelu", "rope layout"]


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_change_raises_no_alarm(name):
    old, new, x = pair(name)
    old.train()(x)
    report = pc.load_into(new, pc.save(old, example=x))
    assert (report.changed, "gives the saved output" in str(report)) == ({}, True)


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors", "folder"])
def test_a_difference_gives_one_folded_warning_and_never_refuses(name):
    pc.save(nn.DataParallel(blocks()), name, sharded=name == "folder")
    with pytest.warns(pc.CheckpointWarning) as caught:
        report = pc.load_into(blocks(1e-6), name)
    assert (report.ok, len(caught), caught[0].filename) == (True, 1, __file__)
    assert report.changed == {f"blocks.{n}.norm.eps": (1e-5, 1e-6) for n in range(12)}
    for text in (str(report), str(caught[0].message)):
        assert "blocks.{0-11}.norm.eps  file 1e-05  model 1e-06" in text
    assert pickle.loads(pickle.dumps(report)).changed == report.changed
    advised = eval(str(caught[0].message).rpartition("ignore=")[2].rstrip("."))
    quiet = pc.load_into(blocks(1e-6), name, ignore=advised)
    assert (quiet.changed, quiet.notes, quiet.ignored) == ({}, [], [])


def test_settings_follow_renames_and_the_names_of_a_dict():
    model = tree(net=blocks(1e-6, "ln"))
    model.net.blocks[3].act = nn.GELU()
    rename = {"blocks.*.norm.": "net.blocks.*.ln.", "": "net."}
    report = pc.diff({"model": model}, pc.save({"model": blocks()}), rename=rename)
    assert report.changed["model.net.blocks.0.ln.eps"] == (1e-5, 1e-6)
    assert report.changed["model.net.blocks.3.act.class"] == ("ReLU", "GELU")
    assert not pc.diff({"m": blocks(1e-6)}, pc.save({"m": blocks()}), ignore="m.blocks.*.eps").changed


def test_a_list_that_was_numbered_anew_raises_no_alarm():
    old = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 4), nn.Tanh())
    new = nn.Sequential(nn.Linear(2, 3), nn.Dropout(), nn.ReLU(), nn.Linear(3, 4), nn.Tanh())
    assert pc.load_into(new, pc.save(old), rename={"2.": "3."}).changed == {}


def test_live_modules_whole_pickles_and_two_files_are_compared_too(capsys):
    expected = {f"blocks.{n}.norm.eps": (1e-5, 1e-6) for n in range(12)}
    torch.save(nn.DataParallel(blocks()), "whole.pt")
    pc.save(blocks(), "old.pt")
    pc.save(blocks(1e-6), "new.pt")
    for a, b in (
        (blocks(1e-6), blocks()),
        (blocks(1e-6), "whole.pt"),
        ("new.pt", "old.pt"),
        ("new.pt", "whole.pt"),
    ):
        assert pc.diff(a, b).changed == expected
    assert main(["diff", "new.pt", "old.pt", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["changed"]["blocks.0.norm.eps"] == [1e-5, 1e-6]
    assert pc.load_into(blocks(1e-6), blocks().state_dict()).changed == {}


@pytest.mark.parametrize("name", [*CHANGES, *HARMLESS])
def test_a_whole_pickle_says_what_our_record_says(name):
    old, new, _ = pair(name)
    torch.save(old, "whole.pt")
    assert pc.diff(new, "whole.pt").changed == pc.diff(new, pc.save(old)).changed


class Mode(enum.Enum):
    SECRET_MODE = 1


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
def test_a_users_text_is_stored_as_a_hash_and_saves_stay_the_same(name):
    def model(key):
        net = tree(conv=nn.Conv1d(1, 1, 1, padding_mode="reflect"))
        net.key, net.keys, net.mode, net.act = key, [key], Mode.SECRET_MODE, F.gelu
        return net

    pc.save(source := model("hf_SECRET"), name)
    data = Path(name).read_bytes()
    assert b"SECRET" not in data and b"reflect" in data
    pc.save(source, name)
    assert Path(name).read_bytes() == data
    assert list(
        safetensors.torch.load_file(name) if "safe" in name else torch.load(name, weights_only=True)
    ) == list(source.state_dict())
    report = pc.diff(model("hf_OTHER"), name)
    assert (list(report.changed), "OTHER" in str(report)) == (["key", "keys"], False)


class Unsaved(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.out = nn.Linear(4, 2)
        self.extra = make(self)


@pytest.mark.parametrize(
    "make",
    [
        lambda _: torch.randn(4, 4),
        lambda _: torch.randperm(40),
        lambda _: nn.Parameter(torch.randn(20)).double(),
        lambda _: [nn.Linear(4, 4)],
        lambda _: {"a": nn.Linear(4, 4)},
        lambda _: [nn.Parameter(torch.randn(3))],
    ],
)
def test_values_outside_the_state_dict_are_named_at_the_save_and_at_the_load(make):
    torch.manual_seed(0)
    with pytest.warns(
        pc.CheckpointWarning, match=r"lacks the values of model\.extra, which are in no state dict"
    ):
        pc.save({"model": (source := Unsaved(make))}, "x.pt")
    torch.save(source, "whole.pt")
    for name in ("x.pt", "whole.pt"):
        with pytest.warns(pc.CheckpointWarning, match="extra  file"):
            assert list(pc.load_into(Unsaved(make), name).changed) == ["extra"]
        assert pc.load_into(source, name).changed == {}


@pytest.mark.parametrize(
    "make",
    [
        lambda _: torch.ones(9, 9).tril(),
        lambda _: torch.arange(50),
        lambda _: torch.tensor([0.485, 0.456, 0.406]),
        lambda _: torch.tensor([0.3, 0.9, 0.1, 0.75, 0.2, 0.6, 0.05, 0.8, 0.4]),
        lambda _: torch.linspace(1e-4, 0.02, 1000).cumsum(0),
        lambda _: (torch.arange(50.0)[:, None] * 1e4 ** -(torch.arange(32) / 32)).sin(),
        lambda _: torch.hann_window(400),
        lambda _: [nn.ReLU()],
        lambda self: [self.out, self],
        lambda self: self.out.weight.data,
        lambda self: self.out(torch.randn(9, 4)),
    ],
)
def test_tables_and_shortcuts_are_not_called_unsaved(make):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert pc.load_into(Unsaved(lambda _: None), pc.save(Unsaved(make))).changed == {}


def test_a_refusal_shows_the_settings_too_and_convert_keeps_them_while_they_are_true(capsys):
    model = blocks(1e-6)
    model.head = nn.Linear(4, 2)
    pc.save(blocks(), "x.pt")
    assert "norm.eps  file 1e-05" in str(refused(model, "x.pt"))
    main(["convert", "x.pt", "half.safetensors", "--dtype", "bf16"])
    assert len(pc.diff(blocks(1e-6), "half.safetensors").changed) == 12
    main(
        [
            "convert",
            "x.pt",
            "renamed.pt",
            "--rename",
            "blocks.0.=blocks.1.",
            "--rename",
            "blocks.1.=blocks.0.",
        ]
    )
    assert "left out the settings of the model" in capsys.readouterr().out
    assert quietly(pc.load_into, blocks(1e-6), "renamed.pt").changed == {}
