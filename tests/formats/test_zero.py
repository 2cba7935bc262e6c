"""Folders of real DeepSpeed runs, against what its own `zero_to_fp32` made of them."""

import math
import random
import shutil

import fsspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import portable_ckpt as pc
from portable_ckpt._formats.trainers import zero
from portable_ckpt.cli import main

from support import OTHER_TRAINERS

DATA = OTHER_TRAINERS / "zero"
SHARE = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"

each_stage = pytest.mark.parametrize("stage", ["stage1", "stage2", "stage3"])


def net():
    model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 7), nn.Linear(7, 7))
    model[3].weight = model[2].weight
    model.register_buffer("scale", torch.zeros(2))
    return model


def assert_deepspeeds(state, stage, **options):
    expected = torch.load(DATA / f"{stage}.expected.pt", weights_only=True)
    if stage == "stage1":  # where `zero_to_fp32` loses the frozen layer, which is the same in every run
        frozen = torch.load(DATA / "stage2.expected.pt", weights_only=True)
        expected.update({name: frozen[name] for name in ("0.weight", "0.bias")})
    torch.testing.assert_close(dict(state), expected, rtol=0, atol=0, **options)


def copy_of(stage, tmp_path):
    return shutil.copytree(DATA / stage / "global_step2", tmp_path / "step")


@each_stage
@pytest.mark.parametrize("inner", ["", "global_step2"])
def test_load_equals_deepspeeds_own_result(stage, inner):
    state = pc.load(DATA / stage / inner)
    assert_deepspeeds(state, stage)
    assert list(state) == list(net().state_dict())
    assert state["2.weight"].data_ptr() == state["3.weight"].data_ptr()


@each_stage
def test_it_loads_into_a_model(stage):
    pc.load_into(model := net(), DATA / stage)
    assert_deepspeeds(model.state_dict(), stage, check_dtype=False)


@each_stage
@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_it_converts(stage, name, tmp_path):
    assert main(["convert", str(DATA / stage), str(tmp_path / name)]) == 0
    assert_deepspeeds(pc.load(tmp_path / name), stage)


def test_it_opens_at_a_url(tmp_path):
    fsspec.filesystem("memory").put(
        str(DATA / "stage3" / "global_step2"), f"/{tmp_path.name}", recursive=True
    )
    assert_deepspeeds(pc.load(f"memory://{tmp_path.name}"), "stage3")


def test_inspect_lists_what_was_not_read(tmp_path, capsys):
    (copy_of("stage2", tmp_path) / "notes.txt").touch()
    assert main(["inspect", str(tmp_path / "step")]) == 0
    shown = capsys.readouterr().out
    assert "DeepSpeed ZeRO folder" in shown and "notes.txt" in shown
    assert "optimizer's and the trainer's state are left out" in shown


@each_stage
def test_each_missing_file_is_named(stage, tmp_path):
    folder = copy_of(stage, tmp_path)
    for file in list(folder.iterdir()):
        file.rename(tmp_path / "away")
        with pytest.raises(pc.FormatError, match=f"{file.name}.* is missing"):
            pc.load(folder)
        (tmp_path / "away").rename(file)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("layer_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        (SHARE.format(3), "saved by 3 ranks, but has 4"),
    ],
)
def test_a_folder_that_cannot_be_joined_is_refused(name, cause, tmp_path):
    (copy_of("stage2", tmp_path) / name).touch()
    with pytest.raises(pc.FormatError, match=cause):
        pc.load(tmp_path / "step")


def test_a_share_from_a_run_of_another_size_is_refused(tmp_path):
    shutil.copy(
        DATA / "stage1" / "global_step2" / SHARE.format(0), copy_of("stage2", tmp_path) / SHARE.format(1)
    )
    with pytest.raises(pc.FormatError, match="more values than its weights"):
        pc.load(tmp_path / "step")


@each_stage
def test_damage_gives_an_error_or_the_right_weights(stage, tmp_path):
    folder, chance, refused = copy_of(stage, tmp_path), random.Random(0), 0
    for _ in range(100):
        file = chance.choice(sorted(folder.iterdir()))
        data = bytearray(sound := file.read_bytes())
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        file.write_bytes(data)
        try:
            assert_deepspeeds(pc.load(folder), stage)
        except pc.FormatError:
            refused += 1
        file.write_bytes(sound)
    assert refused > 20


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_blocks_hold_exactly_a_flat_range(shape, data):
    whole = torch.arange(math.prod(shape)).reshape(shape)
    start, end = sorted(data.draw(st.integers(0, whole.numel())) for _ in range(2))
    found = [
        whole[tuple(slice(at, at + size) for at, size in zip(offsets, sizes))].flatten().tolist()
        for offsets, sizes in zero._blocks(tuple(shape), start, end)
    ]
    assert [value for block in found for value in block] == list(range(start, end))
    assert len(found) <= max(1, 2 * len(shape) - 1)
