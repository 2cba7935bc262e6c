import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import (
    SAMPLES,
    Net,
    flip_bit,
    posix_only,
    python,
    tree,
)

OLD = SAMPLES / "py27-torch1.0.0"


def test_both_spellings_work_and_help_does_not_import_torch():
    script = Path(sysconfig.get_path("scripts"), "portable-ckpt")
    assert "inspect" in subprocess.check_output([script, "--help"], text=True)
    command = [sys.executable, "-X", "importtime", "-m", "portable_ckpt", "convert", "--help"]
    assert "torch\n" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_inspect(run):
    text = run("inspect", OLD / "dp_whole_model.pkl")
    for fact in (
        "torch stream",
        "fails on a CPU",
        "conv.weight",
        "(4, 3, 3, 3)",
        "cuda:0",
        "DataParallel",
        "__main__.Net",
    ):
        assert fact in text
    data = run("inspect", OLD / "training.pth.tar", "--json")
    assert data["tensors"]["state_dict.module.head.bias"] == {
        "shape": [2],
        "dtype": "float32",
        "device": "cuda:1",
        "nbytes": 8,
    }


def test_inspect_folds_repeated_layers(run):
    pc.save(nn.Sequential(*(nn.Linear(2, 2) for _ in range(300))), "x.pt")
    assert "{0-299}.weight (300)" in run("inspect", "x.pt")


def test_diff(run):
    model = Net()
    pc.save(model, "a.pt")
    pc.save(nn.DataParallel(model).state_dict(), "b.safetensors")
    pc.save(tree(net=model), "c.pt")
    assert "are equal" in run("diff", "a.pt", "b.safetensors", "--values")
    *text, fix = run("diff", "a.pt", "c.pt", status=1).splitlines()
    assert text == str(pc.diff("a.pt", "c.pt")).replace("values=True", "--values").splitlines()[:-1]
    assert fix == "  portable-ckpt diff a.pt c.pt --rename net.="
    model.head.bias.data[0] += 0.5
    model.bn.running_mean[1] = float("nan")
    pc.save({"runs": [tree(net=model)]}, "c.pt")
    arguments = ("diff", "a.pt", "c.pt", "--key", "runs", "--key", "0", "--rename", "net.=")
    run(*arguments)
    assert "head.bias: 1 of 2, by up to 0.5" in run(*arguments, "--values", status=1)
    assert run(*arguments, "--values", "--json", status=1)["values"]["bn.running_mean"]["largest"] is None


def test_verify(run):
    for name in ("good.pt", "bad.pt"):
        pc.save({"w": torch.tensor([1.0, float("inf")])}, name)
    flip_bit("bad.pt")
    assert run("verify", "good.pt") == "good.pt: ok, 1 tensor\n"
    assert "w: 1 NaN or infinite" in run("verify", "good.pt", "--finite", status=1)
    assert [file["ok"] for file in run("verify", "bad.pt", "good.pt", "--json", status=1)["files"]] == [
        False,
        True,
    ]
    assert "no checksums" in run("verify", OLD / "state_dict.pt", "absent.pt", status=2)


def test_mistakes_give_a_message_and_no_traceback(run):
    Path("page.pt").write_text("<html>")
    Path("short.pt").write_bytes(pc.save(Net())[:-200])
    assert "HTML" in run("inspect", "page.pt", status=2)
    assert "truncated" in run("inspect", "short.pt", status=1)
    assert "absent.pt" in run("--json", "diff", "absent.pt", "absent.pt", status=2)["error"]
    assert "nonsense" in run("inspect", "nonsense://x", status=2)
    assert "bfloat16" in run("convert", "page.pt", "x.pt", "--dtype=int8", status=2)
    assert "'typo'" in run("convert", OLD / "state_dict.pt", "x.pt", "--key=typo", status=2)


def test_control_characters_never_reach_the_terminal(run):
    hostile = "\x1b]0;x\x07\x9b\u202e"
    torch.save({hostile: hostile, "a." + hostile: torch.tensor([float("nan")])}, "x.pt")
    pc.save(Net(), "y.pt")
    text = (
        run("inspect", "x.pt")
        + run("diff", "y.pt", "x.pt", status=1)
        + run("verify", "x.pt", "--finite", status=1)
    )
    assert (text + run("convert", "x.pt", "z.safetensors")).replace("\n", "").isprintable()


@posix_only
def test_progress_shows_on_a_terminal_only():
    pc.save(Net(), "x.pt")
    output = python("""
        import pty, sys
        pty.spawn([sys.executable, "-c", "import os, sys; from portable_ckpt.cli import main;"
                   "os.system('stty cols 80 rows 24'); main(['verify', 'x.pt'])"], stdin_read=lambda _: b"")
    """)
    assert "verifying: 100%" in output


@pytest.mark.parametrize(
    "around", [lambda t: t, lambda t: [t], lambda t: {"model": {"w": torch.ones(1)}, "bank": [t]}]
)
def test_diff_sees_tensors_that_have_no_name(run, around):
    for name, tensor in (("a.pt", torch.ones(2)), ("b.pt", torch.zeros(2)), ("c.pt", torch.ones(3))):
        pc.save(around(tensor), name)
    run("diff", "a.pt", "b.pt")
    assert "2 of 2, by up to 1" in run("diff", "a.pt", "b.pt", "--values", status=1)
    assert "shape" in run("diff", "a.pt", "c.pt", status=1)


def test_a_file_url_is_decoded(run):
    pc.save(1, "a b.pt")
    assert "ok" in run("verify", Path("a b.pt").resolve().as_uri(), "nonsense://x", status=2)
