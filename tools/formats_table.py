"""Rewrite the table in docs/formats.md, by running `torch.load` and our `load` on the tests' files."""

import fnmatch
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

# Each row's files: specimens by a pattern of their names, and files below tests/data.
ROWS = {
    "`pc.save`, `torch.save`": ["ours", "torch zip", "torch zip, big-endian"],
    "saved on a GPU": ["saved on *"],
    "a whole pickled model, or weights beside other objects": ["a whole *", "beside *", "in a *"],
    "torch before 1.6": ["torch stream", "torch tar", f"{SAMPLES.name}/py27-torch1.0.0/training.pth.tar"],
    "unzipped, zipped again, or gzip, bzip2, xz": ["*again*", "*unzipped*", "gzip", "bzip2", "xz"],
    "safetensors": ["safetensors"],
    "Hugging Face folder": ["Hugging Face *"],
    "diffusers pipeline": ["trainers/diffusers"],
    "folder of `Trainer` or accelerate": ["trainers/trainer", "trainers/accelerate"],
    "DeepSpeed ZeRO folder": ["zero/stage?"],
    "sharded folder: ours, torch's, Lightning's": ["sharded *", "trainers/dcp_*[!t]", "trainers/lightning"],
    "a file for each rank (verl)": ["trainers/verl", "trainers/ranks_*[!t]"],
    "TorchScript": ["TorchScript*", "torchscript/*.pt"],
    "`torch.export` archive": ["trainers/exported"],
    "zip or tar of files (Stable Baselines 3, SageMaker)": ["* of files *"],
    "plain pickle (Detectron2, skorch, joblib)": ["pickle.dump *"],
}
WAYS = {
    "yes": {"weights_only": True},
    "with `map_location`": {"weights_only": True, "map_location": "cpu"},
    "only by running code": {"weights_only": False, "map_location": "cpu"},
}


def opens(load, path, **options):
    try:
        load(path, **options)
    except Exception:
        return False
    return True


def files(patterns, folder):
    for pattern in patterns:
        found = sorted(DATA.glob(pattern)) if "/" in pattern else []
        for name in fnmatch.filter(specimens.SPECIMENS, pattern):
            found.append(
                Path(tempfile.mkdtemp(dir=folder), "x.safetensors" if name == "safetensors" else "x")
            )
            specimens.SPECIMENS[name](str(found[-1]))
        assert found, pattern
        yield from found


def facts(path):
    theirs = next((way for way, options in WAYS.items() if opens(torch.load, path, **options)), "no")
    ours, checked = ("yes" if fact else "no" for fact in (opens(pc.load, path), pc.inspect(path).checksummed))
    return ours, theirs, checked


def cell(answers):
    return answers[0] if len(set(answers)) == 1 else "some" if "yes" in answers else "some, by running code"


def table(folder):
    yield f"| file | `pc.load` | `torch.load` {torch.__version__.split('+')[0]}, no GPU | checksummed |"
    yield "|---|---|---|---|"
    for name, patterns in ROWS.items():
        columns = zip(*map(facts, files(patterns, folder)))
        yield f"| {name} | {' | '.join(map(cell, columns))} |"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    page = ROOT / "docs" / "formats.md"
    with tempfile.TemporaryDirectory() as folder:
        text = "\n".join(table(folder))
    page.write_text(
        re.sub(r"\| file \|.*?\n\n", lambda _: text + "\n\n", page.read_text(), count=1, flags=re.DOTALL)
    )
