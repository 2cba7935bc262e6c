"""Awkward values and awkward targets, each through every writer and every reader."""

import os

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import assert_same, quietly
from support.awkward import TARGETS, VALUES, Wrapper, describe, made, outcome
from support.processes import on_ranks
from support.round_trips import check_target, check_value
from support.routes import WRITERS, new_name

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*quantize.*deprecated")
ALONE = [name for name, writer in WRITERS.items() if not writer.in_group]


@pytest.mark.parametrize("writer", ALONE)
@pytest.mark.parametrize("name", VALUES)
def test_a_value_comes_back_whole_or_is_refused_as_its_row_says(name, writer):
    check_value(VALUES[name], WRITERS[writer])


@pytest.mark.parametrize("writer", ALONE)
@pytest.mark.parametrize("name", TARGETS)
def test_a_target_gets_its_own_checkpoint_back(name, writer):
    check_target(TARGETS[name], WRITERS[writer])


def check_all(check, table):
    for name, case in {"values": VALUES, "targets": TARGETS}[table].items():
        for label, writer in WRITERS.items():
            try:
                if writer.in_group:
                    quietly(check, case, writer)
            except Exception as error:
                raise AssertionError(f"{name}, by {label}") from error


@pytest.mark.parametrize(("check", "table"), [(check_value, "values"), (check_target, "targets")])
def test_on_two_ranks(check, table):
    on_ranks(2, check_all, check, table)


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
