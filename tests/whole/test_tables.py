"""Awkward values and awkward targets, each through every writer and every reader."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import portable_ckpt as pc

from support import assert_same, quietly
from support.awkward import TARGETS, VALUES, Wrapper, describe, leaves, made, outcome
from support.processes import on_ranks
from support.routes import CONTAINERS, READERS, WRITERS, new_name

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*quantize.*deprecated")
ALONE = [name for name, writer in WRITERS.items() if not writer.in_group]


def written(case, writer):
    """Write a case, and check that it falls short only as its row says. Returns the path, if all is in it."""
    path = new_name(writer.suffix)
    refusal, warning = outcome(writer.write, made(case), path)
    if (
        case.refused
        or (writer.flat and not case.flat and not writer.converts)
        or (writer.sharded and not case.folder)
    ):
        assert isinstance(refusal, pc.CheckpointError)
        assert not os.path.exists(path)
        return None
    if writer.converts and not (case.converts and (case.flat or not writer.flat)):
        assert isinstance(refusal, pc.CheckpointError) or "left out" in warning
        return None
    assert refusal is None
    if not writer.in_group or dist.get_rank() == 0:
        assert ("share memory" in warning or "sharing memory" in warning) == (
            case.warns or (writer.flat and case.split)
        )
    return path


def check_value(name, writer):
    case = VALUES[name]
    if (path := written(case, writer)) is None:
        return
    for reader, read in READERS.items():
        # safetensors has no place for `requires_grad`, and torch's reader of folders gives each name its own tensor.
        torchs_folder = reader == "torch" and writer.suffix == ".folder"
        kept = {"ties": not (case.warns or (writer.flat and case.split)), "flags": not writer.flat}
        original = made(case)
        if torchs_folder:
            found = [value for _, value in leaves(read(path)) if isinstance(value, torch.Tensor)]
            wanted = [value for _, value in leaves(original) if isinstance(value, torch.Tensor)]
            assert sorted(map(repr, (describe(x, flags=False) for x in found))) == sorted(
                map(repr, (describe(x, flags=False) for x in wanted))
            )
        elif not (reader == "torch" and writer.flat):  # which drops the later names of tied tensors
            assert describe(read(path), **kept) == describe(original, **kept), reader


def check_target(name, writer):
    case, group = TARGETS[name], dist.group.WORLD if writer.in_group else None
    if (path := written(case, writer)) is None:
        return
    expected = describe(made(case).state_dict(keep_vars=True))
    sources = {
        "path": (path, {}),
        "unverified": (path, {"verify": False}),
        "moved": (path, {"device": "cpu"}),
        "mapping": (pc.load(path), {}),
        "zip": (CONTAINERS["zip"](path), {}),
    }
    for reader, (source, options) in sources.items():
        target = made(case, seed=1)
        tensors = [*target.parameters(), *target.buffers()]
        assert pc.diff(target, source).ok, reader
        assert describe(target.state_dict(keep_vars=True)) == describe(
            made(case, 1).state_dict(keep_vars=True)
        )
        assert pc.load_into(target, source, group=group, **options).ok, reader
        assert describe(target.state_dict(keep_vars=True)) == expected, reader
        assert all(a is b for a, b in zip(tensors, [*target.parameters(), *target.buffers()], strict=True))


@pytest.mark.parametrize("writer", ALONE)
@pytest.mark.parametrize("name", VALUES)
def test_a_value_comes_back_whole_or_is_refused_as_its_row_says(name, writer):
    check_value(name, WRITERS[writer])


@pytest.mark.parametrize("writer", ALONE)
@pytest.mark.parametrize("name", TARGETS)
def test_a_target_gets_its_own_checkpoint_back(name, writer):
    check_target(name, WRITERS[writer])


def check_all(check, names):
    for name in names:
        for label, writer in WRITERS.items():
            try:
                quietly(check, name, writer) if writer.in_group else None
            except Exception as error:
                raise AssertionError(f"{name}, by {label}") from error


@pytest.mark.parametrize(
    ("check", "table"), [(check_value, VALUES), (check_target, TARGETS)], ids=["values", "targets"]
)
def test_on_two_ranks(check, table):
    on_ranks(2, check_all, check, list(table))


@pytest.mark.parametrize("name", ["tied to its conjugate", "tied to its negative", "tied to its transpose"])
def test_views_that_were_built_on_meta_stay_views(name):
    with torch.device("meta"):
        target = made(TARGETS[name])
    source = made(TARGETS[name])
    pc.load_into(target, pc.save(source))
    assert describe(target.state_dict()) == describe(source.state_dict())


@pytest.mark.parametrize("name", [name for name in TARGETS if name.startswith("tied t")])
def test_values_that_contradict_a_tie_are_refused(name):
    target = made(TARGETS[name])
    with pytest.raises(pc.MismatchError, match=r"tied|shares memory"):
        pc.load_into(target, {"a": made(TARGETS[name], 1).a, "b": made(TARGETS[name], 2).b})
    assert_same(target, made(TARGETS[name]))


@pytest.mark.parametrize("writer", ALONE)
def test_a_wrapper_subclass_is_kept_for_a_caller_who_trusts_it_or_is_named(writer):
    state, path = {"x": Wrapper(torch.randn(3)), "w": torch.ones(1)}, new_name(WRITERS[writer].suffix)
    refusal, warning = outcome(WRITERS[writer].write, state, path)
    if WRITERS[writer].converts:
        assert "left out x" in warning
    elif WRITERS[writer].flat:
        assert '"x" is not a plain dense tensor' in str(refusal)
    else:
        assert "Wrapper" in warning
        assert_same(pc.load(path, weights_only=False)["x"].inner, state["x"].inner)


def test_a_folder_stores_tied_tensors_once():
    weight = nn.Parameter(torch.randn(500, 500))
    pc.save({"a": weight, "b": weight.detach(), "c": {"d": weight}}, "ck", sharded=True)
    assert sum(entry.stat().st_size for entry in os.scandir("ck")) < 1.02 * weight.nbytes
    assert pc.inspect("ck").nbytes == weight.nbytes
