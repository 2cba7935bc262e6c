"""Files that were written with every field of the manifest keep opening."""

import json
import shutil
import zipfile

import pytest
import safetensors
import torch
import torch.distributed as dist

import portable_ckpt as pc
from portable_ckpt._formats.manifest import NAME

from support import DATA, ROOT, assert_same, golden, refused, scrambled
from support.processes import on_ranks

releases = pytest.mark.parametrize("folder", sorted(DATA.glob("golden/fields-*")), ids=lambda path: path.name)


@releases
def test_a_run_with_a_frozen_base_that_has_diverged(folder):
    shutil.copytree(folder / "run", "run")
    run, state = pc.Run("run", best=("loss", "min")), golden.tuned(5)
    assert (run.best.name, run.latest.name) == ("step-00000001.pt", "step-00000002.pt")
    assert pc.inspect(run.best).metadata == {"note": "golden"}
    with pytest.warns(pc.CheckpointWarning, match=r'from step 1.*"model.head.bias" is not finite'):
        assert run.resume(state) == 1
    assert_same(state["model"], golden.tuned(1)["model"])
    assert pc.load_into(golden.tuned(5)["model"].half(), run.best).ok
    state["model"].module.base.weight[0, 0] += 1
    assert "another base" in str(refused(state, run.best))


@releases
def test_ties_versions_and_devices(folder):
    pc.load_into(model := scrambled(golden.tied()), folder / "tied.safetensors")
    assert_same(model, golden.tied())
    assert pc.load(folder / "tied.safetensors")._metadata["norm"] == {"version": 2}
    assert list(pc.inspect(folder / "device.pt").devices) == ["sim:0"]
    assert pc.load(folder / "device.pt", "cpu").tolist() == [0, 1, 2]


def each_gets_its_own(path):
    generator = torch.Generator()
    assert pc.load_into({"generator": generator}, path).extra["epoch"] == 3
    assert generator.initial_seed() == dist.get_rank()


@releases
def test_the_values_of_each_rank(folder):
    on_ranks(2, each_gets_its_own, folder / "ranks.pt")
    with pytest.warns(pc.CheckpointWarning, match="saved on 2 ranks"):
        assert pc.load(folder / "ranks.pt")["generator"].initial_seed() == 0


def test_the_settings_and_the_example():
    path = DATA / "golden" / "format-1.example.pt"
    assert "gives the saved output, and that of 3 layers" in str(pc.load_into(golden.normed(), path))
    with pytest.raises(pc.MismatchError, match='"1" is the first layer whose output differs') as caught:
        pc.load_into(golden.normed(eps=0.1), path)
    assert caught.value.report.changed == {"1.eps": (1e-5, 0.1)}


def test_every_documented_field_is_in_a_golden_file():
    records = [
        json.loads(zipfile.ZipFile(path).read(f"archive/{NAME}"))
        for path in (*DATA.glob("golden/fields-*/**/*.pt"), DATA / "golden" / "format-1.example.pt")
    ]
    for path in DATA.glob("golden/fields-*/*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            records.append(json.loads(file.metadata()["portable_ckpt"]))
    filled = {name for record in records for name, value in record.items() if value}
    rows = [
        row
        for row in (ROOT / "docs" / "file-format.md").read_text("utf-8").splitlines()
        if row.startswith("| `")
    ]
    documented = {name.strip(" `") for row in rows for name in row.split("|")[1].split(",")}
    assert filled == documented | {"ties", "versions"}
