"""Rewrite the table in docs/formats.md, by running `torch.load` and our `load` on the tests' files."""

import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import portable_ckpt as pc

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support import DATA, SAMPLES, specimens  # noqa: E402


def opens(load, path, **options):
    try:
        load(path, **options)
    except Exception:
        return False
    return True


def row(name, path):
    ways = {
        "yes": {"weights_only": True},
        "with `map_location`": {"weights_only": True, "map_location": "cpu"},
        "only by running code": {"weights_only": False, "map_location": "cpu"},
    }
    theirs = next((way for way, options in ways.items() if opens(torch.load, path, **options)), "no")
    ours, checked = ("yes" if fact else "no" for fact in (opens(pc.load, path), pc.inspect(path).checksummed))
    return f"| {name} | {ours} | {theirs} | {checked} |"


def table(folder):
    yield f"| file | `pc.load` | `torch.load` {torch.__version__.split('+')[0]}, no GPU | checksummed |"
    yield "|---|---|---|---|"
    for number, (name, write) in enumerate(specimens.SPECIMENS.items()):
        path = os.path.join(folder, f"{number}.{'safetensors' if name == 'safetensors' else 'pt'}")
        write(path)
        yield row(name, path)
    for path in sorted(DATA.glob("torchscript/*.pt")):
        yield row(f"TorchScript, by torch {path.stem.removeprefix('torch')}", path)
    for name, what in (
        ("dp_whole_model.pkl", "a whole `DataParallel`"),
        ("training.pth.tar", "a training run"),
    ):
        yield row(f"{what}, by Python 2.7 and torch 1.0", SAMPLES / "py27-torch1.0.0" / name)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    page = ROOT / "docs" / "formats.md"
    with tempfile.TemporaryDirectory() as folder:
        text = "\n".join(table(folder))
    page.write_text(
        re.sub(r"\| file \|.*?\n\n", lambda _: text + "\n\n", page.read_text(), count=1, flags=re.DOTALL)
    )
