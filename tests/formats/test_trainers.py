"""What other libraries have written, against what they held at the time. See tests/data/trainers/make.py."""

import json
import random
import shutil
import sys
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed as dist

import portable_ckpt as pc
from portable_ckpt.cli import main

from support import OTHER_TRAINERS, assert_same, flip_bit, needs_fsdp2, python, quietly, refused
from support.processes import on_ranks
from support.tiny_run import Net, draws, optimize, train

DATA = OTHER_TRAINERS / "trainers"
NETS = sorted({path.name.partition(".")[0] for path in DATA.glob("*.expected.pt")} - {"diffusers", "skorch"})
FOLDERS = [name for name in NETS if name != "exported"]
BY_RANK = [name for name in NETS if name.startswith(("verl", "ranks"))]


def expected(name):
    return torch.load(DATA / f"{name}.expected.pt", weights_only=True)


def copy_of(name):
    return Path((shutil.copytree if (DATA / name).is_dir() else shutil.copy)(DATA / name, name))


def weights_in(f):
    pc.load_into(model := Net(), f)
    return model


@pytest.mark.parametrize("name", NETS)
def test_every_verb_opens_it(name):
    assert_same(weights_in(DATA / name), expected(name)["model"])
    assert "second.weight" in str(pc.inspect(DATA / name))
    assert main(["verify", str(DATA / name)]) == 0
    assert main(["convert", str(DATA / name), "out.pt"]) == 0
    assert_same(weights_in("out.pt"), expected(name)["model"])


@pytest.mark.parametrize("name", [name for name in FOLDERS if "consolidated" not in name])  # that holds two
def test_it_opens_at_a_url_and_in_a_zip(name, tmp_path):
    fsspec.filesystem("memory").put(str(DATA / name), f"/{tmp_path.name}", recursive=True)
    for f in (f"memory://{tmp_path.name}", shutil.make_archive("x", "zip", DATA, name)):
        assert_same(weights_in(f), expected(name)["model"])


def test_none_of_their_libraries_is_imported():
    code = """
        import sys, portable_ckpt as pc
        for f in sys.argv[1:]:
            pc.inspect(f), pc.load(f)
        print(*sys.modules)
    """
    imported = {name.partition(".")[0] for name in python(code, *(DATA / name for name in NETS)).split()}
    assert "torch" in imported
    assert not imported & {"transformers", "accelerate", "lightning", "verl", "safetensors"}


def run_like(name):
    model = Net()
    optimizer, scheduler = optimize(model)
    if name == "trainer":  # it leaves the biases undecayed, and lets the rate fall to zero
        groups = [[p for p in model.parameters() if p.dim() == dims] for dims in (2, 1)]
        optimizer = torch.optim.AdamW([{"params": group} for group in groups])
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (10 - step) / 10)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": pc.RandomState()}


@pytest.mark.parametrize("name", ["trainer", "accelerate"])
def test_a_plain_loop_goes_on_as_the_run_did(name):
    run, saved, scaler = run_like(name), expected(name), torch.amp.GradScaler("cpu")
    report = quietly(pc.load_into, run | ({"scaler": scaler} if name == "accelerate" else {}), DATA / name)
    assert_same(run["optimizer"].state_dict()["state"], saved["moments"])
    assert draws() == saved["draws"]
    train(run["model"], run["optimizer"], run["scheduler"])
    torch.testing.assert_close(run["model"].state_dict(), saved["later"])  # Trainer's steps are fused
    assert (report.extra["step"], scaler.get_scale()) == ((2, 65536) if name == "trainer" else (0, 512))


@pytest.mark.parametrize("name", ["verl", "verl_replicated"])
def test_verls_optimizer_is_joined_too(name):
    quietly(pc.load_into, run := run_like(name), DATA / name)
    assert_same(run["optimizer"].state_dict()["state"], expected(name)["moments"])
    assert (run["scheduler"].last_epoch, draws()) == (2, expected(name)["draws"])


def into_shards(name):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Net(), mesh=dist.init_device_mesh("cpu", (2,)))
    pc.load_into(model, DATA / name, group=dist.group.WORLD)
    assert_same(model.second.weight.full_tensor(), expected(name)["model"]["second.weight"])


@needs_fsdp2
def test_three_ranks_files_load_on_two():
    on_ranks(2, into_shards, "verl")


def test_load_gives_a_trainers_weights_alone_and_the_rest_by_key():
    assert_same(pc.load(DATA / "trainer"), expected("trainer")["model"])
    assert_same(pc.load(DATA / "trainer", key="optimizer")["state"], expected("trainer")["moments"])


@pytest.mark.parametrize("file", ["trainer/rng_state.pth", "accelerate/random_states_0.pkl"])
def test_a_file_of_random_state_loads_alone(file):
    pc.load_into(pc.RandomState(), DATA / file)
    assert draws() == expected(file.partition("/")[0])["draws"]


def test_damage_beside_the_weights_is_found_by_whoever_reads_it():
    flip_bit(copy_of("trainer") / "optimizer.pt")
    assert_same(weights_in("trainer"), expected("trainer")["model"])
    target = {name: member for name, member in run_like("trainer").items() if name != "rng"}
    quietly(refused, target, "trainer", pc.FormatError)
    assert main(["verify", "trainer"]) != 0


def test_lightnings_step_is_included():
    assert pc.load_into(Net(), DATA / "lightning").extra["global_step"] == 3


def test_a_pipeline_opens_by_part():
    assert_same(pc.load(DATA / "diffusers"), expected("diffusers"))
    assert main(["convert", str(DATA / "diffusers"), "unet.safetensors", "--key", "unet"]) == 0
    assert_same(pc.load("unet.safetensors"), expected("diffusers")["unet"])
    shutil.rmtree(copy_of("diffusers") / "unet")
    with pytest.warns(pc.CheckpointWarning, match="no folder: unet"):
        assert list(pc.load("diffusers")) == ["vqvae"]


def test_skorchs_weights_are_found():
    quietly(pc.load_into, model := torch.nn.Linear(5, 1), DATA / "skorch")
    assert_same(model, expected("skorch")["model"])


@pytest.mark.parametrize("name", [*FOLDERS, "diffusers"])
def test_inspect_lists_what_was_not_read(name):
    (copy_of(name) / "a note.txt").touch()
    assert "not read: a note.txt" in str(pc.inspect(name)).replace('"', "")


@pytest.mark.parametrize("name", [*BY_RANK, "dcp_without_collectives", "dcp_safetensors", "lightning"])
def test_each_missing_file_is_named(name):
    files = [*(folder := copy_of(name)).glob("model_*"), *folder.glob("__*")]
    assert len(files) > 1
    for file in files:
        file.rename("away")
        assert file.name in str(refused(Net(), name, pc.FormatError))
        Path("away").rename(file)


@pytest.mark.parametrize("rank", [1, 2])
def test_hub_shards_without_a_rank_fill_no_model(rank):
    next(copy_of("dcp_hub_shards").glob(f"shard-0000{rank}*")).unlink()
    refused(Net(), "dcp_hub_shards", pc.CheckpointError)


def test_one_ranks_file_under_anothers_name_is_refused():
    shutil.copy(
        *(copy_of("verl").joinpath("model_world_size_3_rank_0.pt"), "verl/model_world_size_3_rank_2.pt")
    )
    assert "missing or a copy" in str(refused(Net(), "verl", pc.FormatError))


@pytest.mark.parametrize(
    "file",
    [
        "verl/model_world_size_3_rank_0.pt",
        "dcp_hub_shards/shard-00001-model-00001-of-00001.safetensors",
        "dcp_safetensors/__0_0.distcp",
    ],
)
def test_one_ranks_file_alone_points_to_the_folder(file):
    assert "folder" in str(quietly(refused, Net(), DATA / file, pc.CheckpointError))


def test_compressed_chunks_name_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(ImportError, match="pip install zstandard"):
        pc.load(DATA / "dcp_zstd")


def test_an_index_may_have_much_metadata():
    index = copy_of("dcp_hub_whole") / "model.safetensors.index.json"
    index.write_text(
        json.dumps(json.loads(index.read_text()) | {"metadata": {"card": "x" * 70_000}}, sort_keys=True)
    )
    for f in (index, index.parent):
        assert_same(weights_in(f), expected("dcp_hub_whole")["model"])


@pytest.mark.filterwarnings("ignore::portable_ckpt.CheckpointWarning")
@pytest.mark.parametrize("name", [*NETS, "diffusers"])
def test_damage_gives_an_error_or_where_there_are_checksums_the_right_weights(name):
    path, chance, errors = copy_of(name), random.Random(0), 0
    files = sorted(file for file in [path, *path.rglob("*")] if file.is_file())
    for _ in range(60):
        file = chance.choice(files)
        data = bytearray(sound := file.read_bytes())
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        file.write_bytes(data)
        try:
            is_checked = pc.inspect(path).checksummed
            loaded = pc.load(path)
            if is_checked:
                assert_same(loaded, expected(name)["model"])
        except pc.FormatError:
            errors += 1
        errors += main(["verify", name]) != 0
        file.write_bytes(sound)
    assert errors > 5


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}])
def test_ranks_parts_that_say_nothing_of_their_places_are_refused(options):
    for rank, part in enumerate(torch.arange(6.0).chunk(2)):
        torch.save({"w": part}, f"model_world_size_2_rank_{rank}.pt", **options)
    with pytest.raises(pc.FormatError, match="do not say where"):
        pc.load(".")


def test_hub_shards_that_show_themselves_to_be_incomplete():
    for file in list(copy_of("dcp_hub_shards").iterdir()):
        file.rename(str(file).replace("of-00001", "of-00002"))
    with pytest.warns(pc.CheckpointWarning, match="model-00002-of-00002"):
        pc.load("dcp_hub_shards")
    shutil.copy(
        max(Path("dcp_hub_shards").iterdir()), copy_of("dcp_hub_whole") / "model-00001-of-00001.safetensors"
    )
    with pytest.raises(pc.FormatError, match="only one rank's shards"):
        pc.load("dcp_hub_whole")


def test_a_part_of_a_pipeline_without_its_weights():
    next((copy_of("diffusers") / "unet").glob("*.safetensors")).unlink()
    with pytest.warns(pc.CheckpointWarning, match="unet has no file of weights"):
        pc.load("diffusers")


def test_a_file_of_random_state_that_holds_none():
    torch.save(3, copy_of("accelerate") / "random_states_0.pkl")
    before = torch.get_rng_state()
    with pytest.raises(pc.CheckpointError):
        pc.load_into({"rng": pc.RandomState()}, "accelerate")
    assert_same(torch.get_rng_state(), before)


def test_zeros_files_apart_from_their_folder_point_to_it():
    folder = OTHER_TRAINERS / "zero" / "stage3"
    with pytest.raises(pc.MismatchError, match="pass the unpacked folder"):
        pc.load_into(torch.nn.Sequential(torch.nn.Linear(5, 7)), shutil.make_archive("x", "zip", folder))
    assert "pass its folder" in str(pc.diff(Net(), next(folder.rglob("*_model_states.pt"))))


def test_a_target_with_other_names_is_told_of_key():
    assert 'key={"opt": ...}' in str(refused({"opt": run_like("trainer")["optimizer"]}, DATA / "trainer"))
