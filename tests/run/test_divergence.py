"""A run that diverges keeps its last finite checkpoint, and goes on from that."""

import json
import math
import os
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import portable_ckpt as pc
from portable_ckpt.cli import main

from support import flip_bit, quietly, tree
from support.runs import kinds, steps_in

pytestmark = pytest.mark.filterwarnings("ignore:Training has diverged")


def build(dtype=torch.float32):
    """A state with every value that is not finite by design."""
    model = tree(
        odd=torch.ones(3, dtype=torch.bool),
        layer=nn.Linear(3, 3),
        norm=nn.BatchNorm1d(3),
        gain=nn.Parameter(torch.ones(3)),
        codes=torch.ones(3),
        mask=torch.tensor([0, -math.inf]),
        frozen_mask=nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False),
        transitions=nn.Parameter(torch.tensor([0, -math.inf])),
        frozen_best=nn.Parameter(torch.tensor(math.inf), requires_grad=False),
        unset=torch.tensor([math.nan, 1]),
    ).to(dtype)
    optimizer = torch.optim.Adam(model.layer.parameters())
    optimizer.state[model.layer.bias].update(
        step=torch.tensor(1.0), exp_avg=torch.ones(3, dtype=dtype), exp_avg_sq=torch.ones(3, dtype=dtype)
    )
    return {"model": model, "optimizer": optimizer, "last_loss": torch.tensor(1.0)}


def spoil(state, key, value=math.nan):
    entry, _, name = key.partition(".")
    if entry == "optimizer":
        state[entry].state[state["model"].layer.bias]["exp_avg"][1] = value
    else:
        state[entry].state_dict()[name].view(-1)[-1] = value


def diverged_run(key, value=math.nan, dtype=torch.float32, **options):
    """Steps 1 and 2 are finite, and steps 3 to 6 are not. The loss goes on falling."""
    state = build(dtype)
    with pc.Run("run", **options) as run:
        for step in range(1, 7):
            if step == 3:
                spoil(state, key, value)
            run.save(state, step, metrics={"loss": -step})
    return run


def as_of_an_earlier_release():
    for path in Path("run").iterdir():
        with zipfile.ZipFile(path) as old:
            members = {name: old.read(name) for name in old.namelist()}
        record = json.loads(members["archive/portable_ckpt.json"])
        del record["run"]["diverged"], record["run"]["by_design"]
        with zipfile.ZipFile(path, "w") as new:
            for name, data in (members | {"archive/portable_ckpt.json": json.dumps(record)}).items():
                new.writestr(name, data)


SPOILED = [
    ("model.layer.weight", math.nan),
    ("model.layer.weight", math.inf),
    ("model.gain", -math.inf),
    ("model.frozen_mask", math.nan),
    ("model.codes", math.nan),
    ("model.norm.running_var", math.nan),
    ("optimizer.state.1.exp_avg", math.nan),
]


@kinds
@pytest.mark.parametrize(("key", "value"), SPOILED)
def test_it_is_written_with_a_warning_and_is_neither_the_best_nor_resumed(key, value, sharded):
    with pytest.warns(pc.CheckpointWarning, match=f'"{key}" is not finite at step') as warned:
        run = diverged_run(key, value, keep=2, best=("loss", "min"), sharded=sharded)
    assert [each.filename for each in warned] == [__file__] * 4
    assert (steps_in(), run.best.name[:13]) == ([2, 5, 6], "step-00000002")
    with pytest.warns(pc.CheckpointWarning, match=f'from step 2.*"{key}" is not finite.*1 later'):
        assert pc.Run("run").resume(build()) == 2
    assert [name.rpartition(".")[2] for name in steps_in()[1:]] == ["diverged"] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        {"dtype": torch.half, "sharded": True},
        {"pickle_modules": True},
        {"trainable_only": True},
    ],
    ids=str,
)
def test_under_any_option(options):
    with pytest.warns(pc.CheckpointWarning, match='"model.gain" is not finite'):
        diverged_run("model.gain", keep=1, **options)
    assert steps_in() == [2, 6]


@pytest.mark.parametrize(
    "dtype", [torch.half, torch.bfloat16, torch.float64, torch.complex64, torch.float8_e5m2], ids=str
)
def test_in_any_dtype_although_a_sum_may_overflow(dtype):
    largest = torch.finfo(dtype).max
    with pc.Run("run", keep=1) as run:
        for step, last in enumerate([largest, largest, math.inf]):
            run.save({"w": nn.Parameter(torch.tensor([largest, last], dtype=torch.float64).to(dtype))}, step)
    assert steps_in() == [1, 2]


STATES = {
    "a module": lambda model: model,
    "a state dict": lambda model: {"model": model.state_dict()},
    "a plain dict": lambda model: {"model": dict(model.state_dict()), "loss": torch.ones(1)},
    "a wrapped module in a list": lambda model: [nn.DataParallel(model)],
    "bare tensors": lambda model: {"w": model[0].weight.detach()},
    "one tensor": lambda model: model[0].weight.detach(),
}


@pytest.mark.parametrize("form", STATES)
def test_in_any_form_of_state(form):
    model = nn.Sequential(nn.Linear(2, 2))
    with pc.Run("run", keep=1) as run:
        run.save(STATES[form](model), 1)
        model[0].weight.data[0, 0] = math.nan
        run.save(STATES[form](model), 2)
    assert steps_in() == [1, 2]


@kinds
def test_values_that_are_meant_do_not_count_across_restarts(sharded):
    warnings.simplefilter("error")
    flat = torch.tensor([1, math.nan, 1])  # the gap between two views is no part of either
    for step in range(1, 5):
        with pc.Run("run", keep=1, sharded=sharded) as run:
            state = build()
            assert run.resume(state) == step - 1
            state["last_loss"].fill_(math.nan if step > 1 else 1)
            spoil(state, "model.codes", math.inf)
            state["model"].unset[0] = 1 if step == 2 else math.nan
            state["norms"] = {"layer.weight": torch.tensor(math.nan if step > 1 else 1.0)}
            state["views"] = tree(a=nn.Parameter(flat[:1]), b=nn.Parameter(flat[2:]))
            if step > 2:
                state["added"] = tree(unset=torch.tensor(math.nan))
            run.save(state, step)
    assert steps_in() == [4]


def test_a_state_dict_is_judged_by_the_module_that_was_resumed():
    with pc.Run("run", keep=1) as run:
        run.resume({"model": (model := build()["model"])})
        run.save({"model": model.state_dict()}, 1)
        model.gain.data[0] = math.inf
        run.save({"model": model.state_dict()}, 2)
    assert steps_in() == [1, 2]


def test_a_buffer_that_turns_to_nan_just_after_a_restart_counts():
    pc.Run("run").save(build(), 1)
    with pc.Run("run", keep=1) as run:
        run.resume(state := build())
        spoil(state, "model.codes")
        run.save(state, 2)
    assert steps_in() == [1, 2]


@pytest.mark.parametrize(("key", "value"), SPOILED)
def test_checkpoints_of_an_earlier_release_are_examined(key, value):
    diverged_run(key, value)
    as_of_an_earlier_release()
    state = build()
    with pc.Run("run", keep=1, best=("loss", "min")) as run:
        with pytest.warns(pc.CheckpointWarning, match=f'from step 2.*"{key}"'):
            assert run.resume(state) == 2
        run.save(state, 3)
    assert steps_in()[:2] == [2, 3]


@pytest.mark.parametrize("is_old", [False, True])
def test_with_no_finite_checkpoint_every_restart_raises_and_the_advice_works(is_old):
    spoil(state := build(), "model.gain")
    pc.Run("run").save(state, 7).result()
    if is_old:
        as_of_an_earlier_release()
    for _ in range(2):
        with pytest.raises(pc.FormatError, match=r"none is sound and finite.*step=7"):
            pc.Run("run").resume(state := build())
        assert state["model"].gain.isfinite().all()
    with pytest.warns(pc.CheckpointWarning, match="Step 7 .* has diverged"):
        assert pc.Run("run").resume(state, step=7) == 7
    assert state["model"].gain.isnan().any()


def test_a_diverged_save_does_not_replace_a_finite_one_of_its_step():
    with pc.Run("run", keep=1) as run:
        run.save(state := build(), 1)
        spoil(state, "model.gain")
        run.save(state, 1)
    assert steps_in() == [1, "step-00000001.pt.diverged"]
    assert pc.load(run.latest)["model"]["gain"].isfinite().all()


def test_if_the_newest_finite_one_is_damaged_the_one_before_is_kept():
    with pc.Run("run", keep=2) as run:
        run.save(state := build(), 1)
        run.save(state, 2)
        flip_bit(run.latest)
        spoil(state, "model.gain")
        for step in (3, 4, 5):
            run.save(state, step)
    assert steps_in() == [1, 2, 4, 5]


def test_inspect_shows_it(capsys):
    diverged_run("model.gain", keep=1)
    with pytest.warns(pc.CheckpointWarning, match="has diverged"):
        assert "step-00000002.pt" in str(pc.inspect("run"))
    quietly(main, ["inspect", "run"])
    table = capsys.readouterr().out.partition("\n\n")[0]
    assert ["(diverged)" in line for line in table.splitlines()] == [False, False, True]
    assert "model.gain is not finite" in str(pc.inspect(os.path.join("run", "step-00000006.pt")))
