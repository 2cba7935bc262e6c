"""A checkpoint inside any container loads as it does outside."""

import glob
import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import portable_ckpt as pc
from portable_ckpt.cli import main

from support import assert_same, flip_bit, tree
from support.awkward import describe
from support.routes import CONTAINERS, convert, new_name, unpacked


def run(names, steps=0):
    model = tree(**{name: nn.Linear(2, 2) for name in names})
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    for _ in range(steps):
        sum((p * torch.randn(p.shape)).sum() for p in model.parameters()).backward()
        state["optimizer"].step()
    return state


def moments(state):
    return {name: state["optimizer"].state[p] for name, p in state["model"].named_parameters()}


@settings(max_examples=60)
@given(st.permutations(["a", "b", "module"]), st.sampled_from(sorted(CONTAINERS)), st.booleans())
def test_every_verb_sees_what_it_sees_outside(order, container, sharded):
    source = run(["a", "b", "module"], steps=1)
    pc.save({**source, "epoch": 3}, path := new_name(), sharded=sharded)
    packed, target = CONTAINERS[container](path), run(order)
    report = pc.load_into(target, packed)
    assert (report.notes, dict(report.extra)) == ([], {"epoch": 3})
    assert_same([target["model"], moments(target)], [source["model"], moments(source)])
    assert describe(unpacked(packed)) == describe(pc.load(path))
    assert pc.load(packed, key="epoch") == 3
    assert pc.load_into(run(order)["model"], packed, key="model").ok
    assert pc.diff(path, packed).ok
    assert pc.diff(packed, path).ok
    inside, outside = pc.inspect(packed), pc.inspect(path)
    assert (list(inside.tensors.values()), inside.checksummed) == (list(outside.tensors.values()), True)


def test_names_survive_beside_other_members_and_through_convert():
    source = run("ab", steps=1)
    pc.save(source, "all/last.pt")
    pc.save(source, "all/ck", sharded=True)
    pc.save({"n": 1}, "all/other.pt")
    convert(packed := shutil.make_archive("all", "tar", "all"), "converted.pt", "--key=last.pt")
    for f, key in ((packed, "last.pt"), (packed, "ck"), ("converted.pt", None)):
        pc.load_into(target := run("ba"), f, key=key)
        assert_same(moments(target), moments(source))


@pytest.mark.parametrize("container", [None, "zip", "tar.gz", "tar of its files"])
def test_a_folder_without_its_hidden_file_says_so(container):
    pc.save(nn.Linear(2, 2), "ck", sharded=True)
    os.remove("ck/.metadata")
    with pytest.raises(pc.FormatError, match=r"not its hidden file \.metadata.*cp FOLDER/\*"):
        pc.load(CONTAINERS[container]("ck") if container else "ck")


def test_one_file_of_a_folder_is_not_taken_for_a_checkpoint():
    pc.save(nn.Linear(2, 2), "ck", sharded=True)
    for name in os.listdir("ck"):
        with pytest.raises(pc.FormatError, match="Pass the folder"):
            pc.load(f"ck/{name}")


def test_damage_to_a_packed_folder_is_found(capsys):
    pc.save({"w": torch.ones(50)}, "ck", sharded=True)
    flip_bit(*glob.glob("ck/*.distcp"))
    assert main(["verify", CONTAINERS["tar.gz"]("ck")]) == 1
    assert 'checksum of tensor "w"' in capsys.readouterr().out


def test_another_file_in_a_packed_folder_is_named_and_changes_nothing():
    pc.save({"epoch": 3}, "ck", sharded=True)
    pc.save(1, "ck/extra.pt")
    with pytest.warns(pc.CheckpointWarning, match=r"extra\.pt"):
        assert pc.load(CONTAINERS["tar"]("ck")) == pc.load("ck")
