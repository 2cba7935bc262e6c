"""Training loops as people write them lose nothing."""

import argparse
import collections
import copy
import dataclasses
import enum
import functools
import gc
import math
import os
import random
import re
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import assert_same, posix_only, tree
from support.runs import at, filled, kinds, resumed, steps_in

# --- Nothing is pruned by surprise


@pytest.mark.parametrize("folder", ["run", "memory://used"])
def test_a_first_save_into_a_used_folder_needs_a_resume(folder):
    pytest.importorskip("fsspec")
    filled(1, 2, folder=folder)
    with pc.Run(folder, keep=1) as run:
        for step in (2, 100):
            with pytest.raises(pc.CheckpointError, match=r"has not resumed.*resume\(state\).*another folder"):
                run.save(at(step), step)
        assert run.resume(at(0), step=1) == 1


@pytest.mark.parametrize("folder", ["run", "memory://shared"])
def test_of_two_runs_in_one_process_only_one_may_write(folder):
    pytest.importorskip("fsspec")
    first, second = pc.Run(folder, keep=1), pc.Run(folder + "/", keep=1)
    assert first.resume(at(0)) == second.resume(at(0)) == 0
    first.save(at(1), 1)
    with pytest.raises(pc.CheckpointError, match="another Run has saved"):
        second.save(at(2), 2)
    assert second.resume(at(0)) == 1  # as for an evaluation, which must not stop the training
    first.save(at(2), 2)
    assert second.resume(at(0)) == 2
    second.save(at(3), 3)
    with pytest.raises(pc.CheckpointError, match="another Run has saved"):
        first.save(at(4), 4)
    first.resume(at(0))
    second.save(at(3), 3)
    with pytest.raises(pc.CheckpointError, match="another Run has saved"):
        first.save(at(-3), 3)
    with second:
        second.save(at(4), 4)
        with pytest.raises(pc.CheckpointError, match="another Run of this one"):
            first.resume(at(0))
    assert resumed(folder) == 4


def test_a_file_of_the_users_is_never_overwritten():
    with pc.Run("run", keep=1) as run:
        run.save(at(1), 1).result()
        torch.save("mine", "run/step-00000002.pt")
        with pytest.raises(pc.CheckpointError, match="Move it away"):
            run.save(at(2), 2)
        Path("run/step-00000003.pt").write_text("notes")
        run.save(at(3), 3).result()
        torch.save("mine too", "run/step-00000003.pt")
        with pytest.raises(pc.CheckpointError, match="Move it away"):
            run.save(at(3), 3)
            run.resume(at(0))  # which waits for it
    assert [pc.load(f"run/step-0000000{step}.pt") for step in (2, 3)] == ["mine", "mine too"]
    assert Path("run/step-00000003.pt.damaged").read_text() == "notes"


@posix_only
def test_nor_is_the_file_behind_a_link():
    archived = filled(1, folder="archive").latest
    os.mkdir("run")
    os.symlink(archived, "run/step-00000001.pt")
    with pc.Run("run") as run:
        run.save(at(9), run.resume(at(0)))
    assert [pc.load(path)["weight"][0] for path in (archived, run.latest)] == [1, 9]


@pytest.mark.parametrize("given", ["val/loss", "Val_Loss", "valloss", "loss/val"])
def test_the_best_metric_in_another_spelling_is_refused(given):
    with pc.Run("run", best=("val_loss", "min")) as run:
        with pytest.raises(pc.CheckpointError, match=f'"val_loss", but save was given "{given}"'):
            run.save(at(1), 1, metrics={given: 1})
        run.save(at(2), 2, metrics={"loss": 1, "val_loss_2": 1})
        run.save(at(3), 3, metrics={given: 1, "val_loss": 1})
    assert steps_in() == [2, 3]


def test_a_best_checkpoint_stays_the_best_when_its_metric_is_respelled():
    filled(1, 2)
    with pc.Run("run", keep=1, best=("Loss", "max")) as run:
        run.save(at(3), run.resume(at(0)) + 1, metrics={"Loss": 0})
    assert steps_in() == [1, 3]


def test_a_best_metric_that_is_never_given_warns_before_anything_is_pruned():
    with pytest.raises(pc.CheckpointWarning, match=r'the metric "accuracy".*so far: loss'):
        filled(1, 2, 3, keep=2, best=("accuracy", "max"))
    assert steps_in() == [1, 2, 3]
    with pytest.warns(pc.CheckpointWarning) as warned:
        filled(4, 5, keep=2, best=("accuracy", "max"))
    assert (len(warned), steps_in()) == (1, [4, 5])


def test_a_folder_with_another_scripts_checkpoint_warns_and_its_advice_works():
    os.mkdir("run")
    Path("run/log.txt").touch()
    run, model = pc.Run("run"), nn.Linear(2, 2)
    assert run.resume(model) == 0
    for name in ("epoch_9.pt", "epoch_10.pt"):
        torch.save({"model": (source := nn.Linear(2, 2)).state_dict(), "iter_num": 7}, f"run/{name}")
    with pytest.warns(pc.CheckpointWarning, match="starts at step 0") as warned:
        assert run.resume(model) == 0
    names = {"run": run, "model": model, "load_into": pc.load_into}
    exec(re.search(r"^  (.*)$", str(warned[0].message), re.MULTILINE)[1], names)
    assert_same(model, source)
    assert names["report"].extra["iter_num"] == 7


# --- Going back


@kinds
def test_going_back_sets_the_later_steps_aside_only_once_training_saves(sharded):
    filled(10, 20, 30, sharded=sharded)
    with pc.Run("run", keep=1, sharded=sharded) as run:
        assert run.resume(state := at(0), step=10) == state["weight"][0] == 10
    assert steps_in() == [10, 20, 30]
    with pc.Run("run", keep=1, sharded=sharded) as run:
        run.resume(at(0), step=10)
        for step in (20, 25):
            run.save(at(-step), step)
    aside = sorted(Path("run").glob("*.rolled-back"))
    assert [pc.load(path)["weight"][0] for path in (run.latest, *aside)] == [-25, 20, 30]
    assert len(steps_in()) == 3


def test_a_step_that_is_absent_or_damaged_is_no_reason_to_take_another():
    os.truncate(filled(10, 20).latest, 99)
    with pytest.raises(pc.CheckpointError, match=r"no checkpoint of step 15.*10, 20"):
        pc.Run("run").resume(at(0), step=15)
    with pytest.raises(pc.FormatError, match="truncated"):
        pc.Run("run").resume(at(0), step=20)
    assert steps_in() == [10, 20]


# --- The same step again


@kinds
def test_saving_the_latest_step_again_replaces_it_and_keeps_its_metrics(sharded):
    options = {"keep": 1, "best": ("loss", "min"), "sharded": sharded}
    with pc.Run("run", **options) as run:
        run.save(at(-1), run.resume(at(0)), metrics={"loss": 5, "accuracy": 1})
        run.save(at(-2), 0, metrics={"loss": 1})
    with pc.Run("run", **options | {"sharded": not sharded}) as run:
        run.save(at(-3), run.resume(at(0)))
        run.save(at(1), 1, metrics={"loss": 2})
    assert (steps_in(), pc.load(run.best)["weight"][0]) == ([0, 1], -3)
    assert "step 0 of a run, loss 1, accuracy 1" in pc.inspect(run.best).notes


# --- Plain values


class Phase(enum.Enum):
    WARM_UP, MAIN = 1, 2


@dataclasses.dataclass
class Progress:
    tokens: int = 0
    phase: Phase = Phase.WARM_UP


VALUES = {  # as a script starts it, and as it is saved
    "a number": (0, 7),
    "infinity": (math.inf, 0.5),
    "text": ("", "run-7"),
    "None": (None, None),
    "None, later a list": (None, [1, 2]),
    "a number, later a tensor": (0.0, torch.tensor(0.5)),
    "a list": ([], [0.5, {"a": (1, 2)}]),
    "a shorter list": ([1, 2, 3], [4]),
    "a list of tensors": ([], [torch.ones(2)]),
    "a list of tensors that has grown": ([torch.zeros(2)], [torch.ones(2), torch.ones(3)]),
    "a dict": ({0: 1, "sum": torch.zeros(2)}, {"sum": torch.ones(2), "history": [1]}),
    "an empty tensor that has grown": (torch.zeros(0), torch.ones(3)),
    "a scalar tensor": (torch.tensor(0.0), torch.tensor(2.0)),
    "a scalar tensor, later a number": (torch.tensor(0.0), 2.0),
    "a tuple": ((0, 0), (1, 2)),
    "a tuple with a tensor": ((torch.zeros(2), 0), (torch.ones(2), 5)),
    "a set": (set(), {1, 2}),
    "a deque": (collections.deque(maxlen=2), collections.deque([1, 2], maxlen=2)),
    "a counter": (collections.Counter(a=5), collections.Counter(a=2)),
    "a defaultdict": (collections.defaultdict(list), collections.defaultdict(list, a=[2])),
    "a namespace": (argparse.Namespace(seen=0), argparse.Namespace(seen=3)),
    "a dataclass": (Progress(), Progress(9, Phase.MAIN)),
    "a numpy scalar": (0, np.float32(2)),
    "a state dict": (nn.Linear(2, 2).state_dict(), nn.Linear(2, 2).state_dict()),
}
REPLACED = {
    "a number",
    "infinity",
    "text",
    "None, later a list",
    "a number, later a tensor",
    "a numpy scalar",
    "an empty tensor that has grown",
    "a scalar tensor, later a number",
}


@kinds
@pytest.mark.filterwarnings("ignore:.*a default load will not bring back")
@pytest.mark.parametrize("name", VALUES)
def test_what_save_accepts_resume_restores(name, sharded):
    start, saved = copy.deepcopy(VALUES[name])
    pc.Run("run", sharded=sharded).save({"model": nn.Linear(2, 2), "x": saved, "more": [saved]}, 1)
    state = {"model": nn.Linear(2, 2), "x": start, "more": [copy.deepcopy(start)]}
    assert pc.Run("run").resume(state) == 1
    assert_same([state["x"], state["more"]], [saved, [saved]])
    assert type(state["x"]) is type(saved)
    assert (state["x"] is start) == (name not in REPLACED and "tuple" not in name)


class Meter:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_objects_are_restored_in_place_and_their_classes_need_no_word():
    def build(seed, **more):
        meter = Meter(total=seed, scale=nn.Parameter(torch.full((2,), float(seed))), **more)
        return {"meter": meter, "python": random.Random(seed), "numpy": np.random.RandomState(seed)}

    with pc.Run("run") as run:
        run.resume(source := build(1))
        run.save(source, 1)
    state = build(2, added_since=3)
    meter, python, numpy, scale = *state.values(), state["meter"].scale
    pc.Run("run").resume(state)
    assert (meter.total, meter.added_since, meter.scale is scale, scale.tolist()) == (1, 3, True, [1, 1])
    assert (python.random(), numpy.rand()) == (source["python"].random(), source["numpy"].rand())


def test_a_class_that_the_state_does_not_hold_stays_untrusted():
    with pytest.warns(pc.CheckpointWarning, match="Meter"):
        pc.Run("run").save({"x": Meter(), "f": functools.partial(print)}, 1)
    for state in ({"x": Progress()}, {"x": None, "other": [functools.partial(print)]}):
        with pytest.raises(pc.MismatchError, match=r"Meter: pass its class"):
            pc.Run("run").resume(state)


def test_entries_that_start_as_one_object_get_their_own_values():
    pc.Run("run").save({"losses": {"train": [1], "val": [5]}, "now": np.ones(2), "best": np.zeros(2)}, 1)
    state = {
        "losses": dict.fromkeys(["train", "val"], start := []),
        "now": (array := np.empty(2)),
        "best": array,
    }
    pc.Run("run").resume(state)
    assert (state["losses"], start) == ({"train": [1], "val": [5]}, [1])
    assert (state["now"].tolist(), state["best"].tolist()) == ([1, 1], [0, 0])


def test_a_key_that_a_dict_loses_is_warned_of():
    pc.Run("run").save({"settings": {"rate": 1}}, 1)
    with pytest.warns(pc.CheckpointWarning, match='"settings" .* loses warm_up'):
        pc.Run("run").resume({"settings": {"rate": 2, "warm_up": 5}})


def test_an_array_is_filled_in_place_unless_it_has_grown():
    pc.Run("run").save({"same": np.arange(3.0), "grown": np.arange(4), "large": np.ones(2_000_000)}, 1)
    state = {"same": (same := np.zeros(3)), "grown": np.zeros(0), "large": None}
    pc.Run("run").resume(state)
    assert (same.tolist(), state["grown"].tolist(), state["large"].sum()) == ([0, 1, 2], [0, 1, 2, 3], 2e6)


def test_a_refusal_changes_no_plain_value_and_its_fix_restores_them():
    pc.Run("run").save({"model": tree(body=nn.Linear(2, 2), head=nn.Linear(2, 2)), "epoch": 7}, 1)
    for head, extra in ((3, {}), (2, {"new": 5})):
        run = pc.Run("run")
        state = {"model": tree(body=nn.Linear(2, 2), head=nn.Linear(2, head)), "epoch": 0, **extra}
        with pytest.raises(pc.MismatchError) as caught:
            run.resume(state)
        assert state["epoch"] == 0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert eval(str(caught.value).splitlines()[-1], {"run": run, "state": state}) == 1
        assert state.items() >= {"epoch": 7, **extra}.items()


def test_what_cannot_be_restored_is_refused():
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters())
    for kind, obj in {
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
    }.items():
        with pytest.raises(TypeError, match=f"Pass the {kind} itself"):  # at the first start already
            pc.Run("run").resume({"x": obj.state_dict()})
    pc.Run("run").save({"ema": nn.Linear(2, 2), "epoch": 1}, 1)
    with pytest.raises(pc.MismatchError, match="state of a Linear in the file: build that"):
        pc.Run("run").resume({"ema": None, "epoch": 0})


# --- Pending saves


def test_latest_and_best_wait_for_pending_saves():
    with pc.Run("run", best=("loss", "min"), progress=lambda *_: time.sleep(0.02)) as run:
        run.save(at(1), 1, metrics={"loss": 2})
        assert pc.Run("run").latest.name == "step-00000001.pt"
        run.save(at(2), 2, metrics={"loss": 1})
        assert run.best.name == "step-00000002.pt"


def test_leaving_by_a_clean_exit_raises_a_failure():
    with pytest.raises(ZeroDivisionError), pc.Run("run", progress=lambda *_: 1 / 0) as run:
        run.save(at(1), 1)
        sys.exit(0)


def test_a_closed_run_holds_no_copy_of_the_state():
    def copies():
        return [each for each in gc.get_objects() if type(each) is memoryview and each.nbytes == 1_234_560]

    with pc.Run("run") as run:
        run.save({"w": torch.ones(1_234_560 // 4)}, 1).result()
        assert copies()
    for thread in threading.enumerate():
        if thread.name == "portable_ckpt-save":
            thread.join()
    gc.collect()
    assert not copies()


@pytest.mark.parametrize(
    ("last", "options", "written"),
    [
        (3, {"keep": 5}, [1, 3]),
        (3, {}, [1, 2, 3]),
        (3, {"keep": 5, "keep_every": 2}, [1, 2, 3]),
        (3, {"keep": 5, "best": ("loss", "min")}, [1, 2, 3]),
        (3, {"keep": 5, "best": ("loss", "max")}, [1, 3]),
        (math.nan, {"keep": 5}, [1, 2, 3]),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Training has diverged")
def test_the_save_after_a_signal_does_not_wait_for_one_that_it_makes_needless(last, options, written):
    gate = threading.Event()
    with pc.Run("run", signals=[signal.SIGTERM], progress=lambda *_: gate.wait(), **options) as run:
        run.save(at(1), 1, metrics={"loss": 9})
        run.save(at(2), 2, metrics={"loss": 1})
        while not any(name.endswith("tmp") for name in os.listdir("run")):
            time.sleep(0.01)
        signal.raise_signal(signal.SIGTERM)
        threading.Timer(0.3, gate.set).start()
        run.save(at(last), 3, metrics={"loss": 5})
    assert steps_in() == written


# --- trainable_only


def staged(stage):
    """Stage 1 trains the first two layers, and stage 2 only the last. `lag` follows them under no telling name."""
    torch.manual_seed(0)
    model = tree(base=nn.Linear(5, 5), first=nn.Linear(4, 4), last=nn.Linear(3, 3), lag=nn.Linear(2, 2))
    model.requires_grad_(False).last.requires_grad_(True)
    model.first.requires_grad_(stage == 1)
    return model


class Trainer:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"model": self.model}

    def load_state_dict(self, state):
        self.model = state["model"]


@pytest.mark.parametrize("holder", [lambda model: model, Trainer], ids=["a module", "within an object"])
@pytest.mark.parametrize("first_job", [{"trainable_only": True}, {}], ids=str)
def test_whatever_has_changed_since_the_start_is_saved_across_restarts(first_job, holder):
    with pc.Run("run", keep=1, **first_job) as run:
        run.resume(state := {"x": holder(model := staged(1))})
        model.first.weight.data += 1
        model.lag.weight.data += 1
        model.first.requires_grad_(False)
        run.save(state, 1)
    for step in (2, 3):
        with pc.Run("run", keep=1, trainable_only=True) as run:
            run.resume(state := {"x": holder(later := staged(2))})
            assert_same(later, model)
            run.save(state, step)
        assert not [key for key in pc.inspect(run.latest).tensors if "base" in key]


def test_a_change_that_leaves_the_sums_alone_is_saved_too():
    nn.init.eye_((model := staged(2)).base.weight)
    with pc.Run("run", trainable_only=True) as run:
        run.save(model, 1)
        model.base.weight[[3, 4]] = model.base.weight[[4, 3]]
        run.save(model, 2)
    assert ["base.weight" in pc.load(path) for path in sorted(Path("run").iterdir())] == [False, True]


@pytest.mark.parametrize("resumes", [True, False])
def test_a_layer_that_was_trained_before_the_first_save_is_saved_and_so_is_its_copy(resumes):
    state = {"model": (model := staged(1))}
    with pc.Run("run", trainable_only=True) as run:
        if resumes:
            run.resume(state)
        model.first(torch.ones(4)).sum().backward()
        torch.optim.SGD(model.first.parameters(), lr=1).step()
        model.first.requires_grad_(False).zero_grad()
        run.save(state, 1)
        run.save(state | {"copy": copy.deepcopy(model)}, 2)
    for entry in pc.load(run.latest).values():
        assert {key.partition(".")[0] for key in entry} == {"first", "last"}
    assert not sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
