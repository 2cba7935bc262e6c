"""Loading code that reaches the model, or remembers that it has run, by a roundabout route."""

import os
import sys
import threading
import types

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import assert_same

HELPER = """
model, seen, legacy = None, set(), True

def current():
    return model

def is_first():
    return not (seen or seen.add(1))

class Context:
    @classmethod
    def get(cls):
        return model

def far_0(function):
    return function()
"""
HELPER += "".join(f"\ndef far_{n + 1}(function):\n    return far_{n}(function)\n" for n in range(400))
HELPER += "\ndef far_model():\n    return far_400(lambda: model)\n"
HELPER += "\ndef far_is_first():\n    return far_400(is_first)\n"


@pytest.fixture
def helper(monkeypatch):
    monkeypatch.setitem(sys.modules, "helper", module := types.ModuleType("helper"))
    monkeypatch.setenv("LEGACY", "1")
    exec(HELPER, vars(module))
    return module


def weights(rows=3):
    return {"weight": torch.arange(3.0 * rows).view(rows, 3), "bias": torch.ones(rows)}


READER = """
import helper
from helper import Context, current

class Reader:
    def state_dict(self):
        return {{}}

    def load_state_dict(self, state):
        {imports}
        self.seen = ({route}).detach().clone()
"""


@pytest.mark.parametrize(
    ("imports", "route", "held"),
    [
        ("", "helper.current().weight", None),
        ("", "current().weight", None),
        ("", "helper.far_model().weight", None),  # past the bound on the functions that are followed
        ("", "Context.get().weight", None),
        ("", "getattr(helper, 'mod' + self.held).weight", lambda _: "el"),
        ("", "getattr(Context, self.held)().weight", lambda _: "get"),
        ("", "vars(helper)[self.held].weight", lambda _: "model"),
        ("", "globals()[self.held]().weight", lambda _: "current"),
        ("", "eval(self.held).weight", lambda _: "helper.model"),
        ("import sys", "sys.modules[self.held].model.weight", lambda _: "helper"),
        ("import importlib", "importlib.import_module(self.held).model.weight", lambda _: "helper"),
        ("from helper import model", "model.weight", None),
        ("", "self.held.get().weight", lambda helper: helper.Context()),
        ("", "next(self.held)", lambda helper: helper.model.parameters()),
        ("", "self.held[0]", lambda helper: [helper.model.weight] * 10_001),
    ],
)
def test_an_object_sees_the_new_weights(helper, imports, route, held):
    helper.model = nn.Linear(3, 3)
    exec(READER.format(imports=imports, route=route), names := {"__name__": "script"})
    reader = names["Reader"]()
    reader.held = held and held(helper)
    pc.load_into({"model": helper.model, "reader": reader}, {"model": weights(), "reader": {}})
    assert_same(reader.seen, weights()["weight"])


HOOK = """
import os, helper
from sys import modules

def mark(module):
    module.legacy = False

class Once:
    done = False

    def __call__(self):
        done, type(self).done = self.done, True
        return not done

once = Once()

def hook(module, state, *_):
    global DONE
    if {is_first}:
        {remember}
        state["weight"] = state["weight"].t()
"""


@pytest.mark.parametrize(
    ("is_first", "remember"),
    [
        ("once()", ""),
        ("helper.is_first()", ""),
        ("helper.far_is_first()", ""),
        ("getattr(helper, 'is_' + 'first')()", ""),
        ("globals().setdefault('RUNS', []) == []", "globals()['RUNS'] = [1]"),
        ("helper.legacy", "setattr(helper, 'leg' + 'acy', False)"),
        ("helper.legacy", "helper.legacy = False"),
        ("helper.legacy", "mark(helper)"),
        ("getattr(helper, 'legacy', None)", "mark(helper)"),
        ("modules['helper'].legacy", "modules['helper'].legacy = False"),
        ("not hasattr(hook, 'done')", "hook.done = True"),
        ("'DONE' not in globals()", "DONE = True"),
        ("os.environ.pop('LEGACY', None)", ""),
    ],
)
def test_a_hook_that_acts_once_acts_in_the_real_load(helper, is_first, remember):
    exec(HOOK.format(is_first=is_first, remember=remember), names := {"__name__": "script"})
    (model := nn.Linear(3, 3))._register_load_state_dict_pre_hook(names["hook"], with_module=True)
    pc.load_into(model, pc.save(weights()))
    assert model.weight.equal(weights()["weight"].t())


def test_a_hook_may_change_the_state_on_a_thread():
    def hook(state, *_):
        (thread := threading.Thread(target=lambda: state["weight"].mul_(2))).start()
        thread.join()

    (model := nn.Linear(3, 3))._register_load_state_dict_pre_hook(hook)
    pc.load_into(model, pc.save(weights()))
    assert model.weight.equal(2 * weights()["weight"])


def test_a_load_does_not_undo_what_another_thread_has_written():
    log, (asks, asked), (answers, answered) = [], os.pipe(), os.pipe()

    def hook(*_):
        os.write(asked, b"?")
        os.read(answers, 1)
        log.append("hook")

    def write():
        while os.read(asks, 1):
            log.append(next(numbers))
            os.write(answered, b"!")

    numbers = iter(range(9))
    (thread := threading.Thread(target=write)).start()
    (model := nn.Linear(3, 3))._register_load_state_dict_pre_hook(hook)
    try:
        pc.load_into(model, weights())
    finally:
        os.close(asked)
        thread.join()
        for descriptor in (asks, answers, answered):
            os.close(descriptor)
    assert log == [0, "hook"]


def trained(rows):
    """A layer that resizes itself in a hook which cannot be rehearsed, and its optimizer."""

    def resize(state, *_):
        model.weight.data, model.bias.data = map(torch.empty_like, (state["weight"], state["bias"]))

    (model := nn.Linear(3, rows))._register_load_state_dict_pre_hook(resize)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def test_an_optimizer_is_compared_with_the_shapes_that_a_hook_gives():
    pc.load_into(target := trained(2), pc.save(source := trained(5)))
    assert_same(target["optimizer"].state_dict(), source["optimizer"].state_dict())
    stale = {"model": weights(5), "optimizer": trained(2)["optimizer"].state_dict()}
    with pytest.raises(pc.MismatchError, match="optimizer"):
        pc.load_into(target := trained(2), stale)
    assert target["model"].weight.shape == (2, 3)


class Large(nn.Linear):
    """Its `forward` leads to more code than can be followed, but its loading code does not."""

    def forward(self, x):
        return sys.modules["helper"].far_model()(x)

    def _load_from_state_dict(self, state, prefix, *rest):
        if getattr(self, "legacy", True) and len(list(self.modules())) < sys.maxsize:
            state["weight"] = state.pop("kernel")
        super()._load_from_state_dict(state, prefix, *rest)


def test_getattr_with_a_constant_name_does_not_prevent_a_rehearsal():
    assert pc.diff(Large(3, 3), {"kernel": torch.ones(3, 3), "bias": torch.ones(3)}).ok


def test_a_refusal_of_a_load_inside_a_load_says_which_target_was_not_changed():
    def hook(*_):
        if os.path.exists("rehearsed"):
            pc.load_into(nn.Linear(1, 1), weights())
        open("rehearsed", "w").close()

    (model := nn.Linear(1600, 1600)).register_load_state_dict_post_hook(hook)
    with pytest.raises(pc.MismatchError, match=r"own loading code made that call.* mixture") as caught:
        pc.load_into(model, nn.Linear(1600, 1600))
    assert caught.value.target_changed


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_tensor_without_a_shape_is_refused():
    nested = nn.Parameter(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]))
    for target, cause in ((nn.UninitializedParameter(), "shape"), (nested, "nested tensor")):
        with pytest.raises(pc.MismatchError, match=cause):
            pc.load_into({"w": target}, pc.save({"w": torch.ones(2)}))
