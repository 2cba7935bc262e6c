"""Any sequence of saves, divergence, kills, damage, restarts and rollbacks loses nothing that the manual promises."""

import itertools
import math
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

import portable_ckpt as pc

from support import flip_bit, linux_only
from support.routes import new_name

pytestmark = [linux_only, pytest.mark.filterwarnings("ignore")]

OPTIONS = st.fixed_dictionaries(
    {
        "keep": st.sampled_from([1, 1, 2, 3, None]),
        "keep_every": st.sampled_from([None, 4]),
        "best": st.sampled_from([("loss", "min"), ("loss", "max"), None]),
    }
)
SAVES = {
    "gap": st.integers(0, 2),
    "loss": st.sampled_from([None, 1, 2, 3, math.nan]),
    "diverges": st.booleans(),
}


@dataclass
class Known:
    """What the test knows of one checkpoint. No two have the same serial number."""

    serial: int
    loss: float | None
    is_finite: bool
    is_sound: bool = True


def state_for(serial=0, diverges=False):
    return {
        "weight": nn.Parameter(torch.full((50,), math.nan if diverges else float(serial))),
        "serial": serial,
    }


class Folder(RuleBasedStateMachine):
    """A run's folder, beside a plain model of what must be in it."""

    def __init__(self):
        super().__init__()
        self.folder, self.run, self.step = Path(new_name()).absolute(), None, 0
        self.serials = itertools.count(1)
        self.present = {}  # by step
        self.aside = []  # these must never be removed
        self.going_back = False

    def teardown(self):
        self.close()

    def close(self):
        if self.run is not None:
            self.run.__exit__(None, None, None)
        self.run = None

    def path(self, step):
        return self.folder / f"step-{step:08}.pt"

    def steps(self):
        names = os.listdir(self.folder)
        return {int(name[5:13]) for name in names if re.fullmatch(r"step-\d+\.pt", name)}

    def good(self):
        return [step for step, known in sorted(self.present.items()) if known.is_finite and known.is_sound]

    def best(self):
        scored = [step for step in self.good() if self.present[step].loss in (1, 2, 3)]
        choose = {"min": min, "max": max}[self.options["best"][1]] if self.options["best"] else None
        return choose(scored, key=lambda step: self.present[step].loss) if scored and choose else None

    def kept(self):
        keep, every = self.options["keep"], self.options["keep_every"]
        steps = sorted(self.present)
        newest = steps[-keep:] if keep else steps
        periodic = [step for step in steps if every and step % every == 0]
        return {*newest, *periodic, *self.good()[-1:], self.best()} - {None}

    def set_aside_after(self, step):
        self.aside += [self.present.pop(later) for later in list(self.present) if later > step]

    @initialize(options=OPTIONS)
    def start(self, options):
        self.restart(options)

    @rule(options=OPTIONS)
    def restart(self, options):
        self.close()
        self.options, self.going_back, state = options, False, state_for()
        run = pc.Run(self.folder, **options)
        if self.present and not self.good():
            with pytest.raises(pc.FormatError), run:
                run.resume(state)
            return
        self.run, self.step = run.__enter__(), run.resume(state)
        assert self.step == max(self.good(), default=0)
        assert state["serial"] == (self.present[self.step].serial if self.present else 0)
        self.set_aside_after(self.step)

    @precondition(lambda self: self.run and self.good())
    @rule(data=st.data())
    def go_back(self, data):
        self.step, self.going_back = data.draw(st.sampled_from(self.good())), True
        assert self.run.resume(state := state_for(), step=self.step) == self.step
        assert state["serial"] == self.present[self.step].serial

    def note_saved(self, step, known):
        earlier = self.present.get(step)
        if known.loss is None and earlier is not None:
            known.loss = earlier.loss
        if not known.is_finite and earlier is not None and earlier.is_finite:
            self.aside.append(known)
        else:
            self.present[step] = known

    def note_pruned(self):
        assert self.kept() <= self.steps() <= self.present.keys()
        self.present = {step: self.present[step] for step in self.steps()}

    @precondition(lambda self: self.run)
    @rule(**SAVES)
    def save(self, gap, loss, diverges):
        known = Known(next(self.serials), loss, not diverges)
        if self.going_back:
            self.set_aside_after(self.step)
        self.step, self.going_back = self.step + gap, False
        self.run.save(state_for(known.serial, diverges), self.step, metrics={"loss": loss}).result()
        self.note_saved(self.step, known)
        self.note_pruned()
        if self.present[self.step] is known and all(each.is_sound for each in self.present.values()):
            assert self.steps() == self.kept()
            assert self.run.best == (None if self.best() is None else self.path(self.best()))

    @precondition(lambda self: self.run)
    @rule(calls=st.integers(0, 12), **SAVES)
    def be_killed_during_a_save(self, calls, gap, loss, diverges):
        known = Known(next(self.serials), loss, not diverges)
        self.restart(self.options)
        if self.run is None:
            return
        step = self.step + gap
        self.close()

        def die_at_a_call(event, _):
            if event in ("open", "os.rename", "os.remove", "os.listdir") and next(count) == calls:
                os._exit(9)

        count = itertools.count()
        if not (child := os.fork()):
            try:
                torch.set_num_threads(1)
                (run := pc.Run(self.folder, **self.options)).resume(state_for())
                sys.addaudithook(die_at_a_call)
                run.save(state_for(known.serial, diverges), step, metrics={"loss": loss}).result()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, 9)
        if known.serial in self.serials_on_disk():
            self.note_saved(step, known)
        self.note_pruned()
        self.restart(self.options)

    @precondition(lambda self: any(known.is_sound for known in self.present.values()))
    @rule(data=st.data())
    def damage(self, data):
        step = data.draw(
            st.sampled_from([step for step, known in sorted(self.present.items()) if known.is_sound])
        )
        flip_bit(self.path(step))
        self.present[step].is_sound = False

    def serials_on_disk(self):
        return {pc.load(path, key="serial") for path in self.folder.glob("step-*")}

    @invariant()
    def nothing_is_lost(self):
        assert self.steps() == self.present.keys()
        assert {known.serial for known in self.aside} <= self.serials_on_disk()
        for step in {*self.good()[-1:], self.best()} - {None}:
            assert pc.load(self.path(step))["weight"].unique().tolist() == [self.present[step].serial]


TestFolder = Folder.TestCase
TestFolder.settings = settings(max_examples=60, stateful_step_count=25)
