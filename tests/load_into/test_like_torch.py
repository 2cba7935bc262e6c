"""A model with any loading code gets the values that `load_state_dict` gives it, or the load is refused."""

import itertools
import sys
import threading
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import portable_ckpt as pc

from support import assert_same, quietly, scrambled, state_of

REGISTRY = types.ModuleType("registry")
has_acted = False


# Each of these gives a layer of the model some loading code. Those in RENAMING expect "kernel" for "weight".


def before(layer, hook):
    return layer._register_load_state_dict_pre_hook(lambda state, prefix, *_: hook(state, prefix))


def rename(state, prefix):
    state[prefix + "weight"] = state.pop(prefix + "kernel").t()


def double(state, prefix):
    state[prefix + "bias"] = state[prefix + "bias"] * 2


def renames(layer, model):
    before(layer, rename)


def renames_while_a_dict_lasts(layer, model):
    pending = {"kernel": "weight"}
    before(layer, lambda state, prefix: pending.pop("kernel", None) and rename(state, prefix))


def doubles_until_a_flag_is_set(layer, model):
    is_done = False

    def hook(state, prefix):
        nonlocal is_done
        if not is_done:
            is_done = True
            double(state, prefix)

    before(layer, hook)


def doubles_until_a_global_is_set(layer, model):
    def hook(state, prefix):
        global has_acted
        if not has_acted:
            has_acted = True
            double(state, prefix)

    before(layer, hook)


def doubles_until_its_class_has_a_flag(layer, model):
    class Once(type(layer)):
        def _load_from_state_dict(self, state, prefix, *rest):
            if not hasattr(Once, "is_done"):
                Once.is_done = True
                double(state, prefix)
            super()._load_from_state_dict(state, prefix, *rest)

    layer.__class__ = Once


def adds_what_an_iterator_gives(layer, model):
    numbers = itertools.count(1)
    layer.register_load_state_dict_post_hook(
        lambda module, _: module.bias.data.add_(next(numbers)).any() and None
    )


def removes_itself(layer, model):
    def hook(state, prefix):
        double(state, prefix)
        handle.remove()

    handle = before(layer, hook)


def reads_the_first_layer_on_a_thread(layer, model):
    def hook(module, _):
        thread = threading.Thread(target=lambda: module.bias.data.add_(model[0].weight.data.sum()))
        thread.start()
        thread.join()

    layer.register_load_state_dict_post_hook(hook)


def reads_the_first_layer_through_numpy(layer, model):
    view = model[0].weight.detach().numpy()
    before(layer, lambda state, prefix: state.update({prefix + "bias": state[prefix + "bias"] + view.sum()}))


def reads_the_first_layer_through_a_python_module(layer, model):
    REGISTRY.model = model
    before(
        layer,
        lambda state, prefix: state.update({prefix + "bias": REGISTRY.model[0].weight[0].detach().clone()}),
    )


def calls_load_into(layer, model):
    layer.__dict__["spare"] = nn.Linear(2, 2)

    def hook(module, _):
        pc.load_into(module.spare, module.state_dict())
        module.bias.data.add_(module.spare.weight.data.sum())

    layer.register_load_state_dict_post_hook(hook)


RENAMING = [renames, renames_while_a_dict_lasts]
CODE = [
    *RENAMING,
    doubles_until_a_flag_is_set,
    doubles_until_a_global_is_set,
    doubles_until_its_class_has_a_flag,
    adds_what_an_iterator_gives,
    removes_itself,
    reads_the_first_layer_on_a_thread,
    reads_the_first_layer_through_numpy,
    reads_the_first_layer_through_a_python_module,
    calls_load_into,
]


class Halving(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({key: value / 2 for key, value in state.items()}, strict)


class Delegating(nn.Sequential):
    """A framework's model, whose own method calls us."""

    def load_state_dict(self, state, strict=True):
        return pc.load_into(self, {key: value / 2 for key, value in state.items()}, strict=strict)


def build(root, layout):
    global has_acted
    has_acted = False
    torch.manual_seed(0)
    model = root(*(nn.Linear(2, 2) for _ in layout))
    for layer, add_code in zip(model, layout):
        if add_code is not None:
            add_code(layer, model)
    return model


def saved_for(layout):
    state = scrambled(nn.Sequential(*(nn.Linear(2, 2) for _ in layout))).state_dict()
    return {
        key.replace("weight", "kernel") if layout[int(key[0])] in RENAMING else key: value
        for key, value in state.items()
    }


def outcome(root, layout, state, *, after_diff):
    """Compare us with torch. Returns whether we have loaded it."""
    expected = build(Halving if root is Delegating else root, layout)
    try:
        expected.load_state_dict(dict(state))
    except (RuntimeError, KeyError):
        expected = None
    before = state_of(model := build(root, layout))
    if after_diff:
        quietly(pc.diff, model, state)
    try:
        report = quietly(pc.load_into, model, pc.save(state))
    except pc.CheckpointError as error:
        assert error.target_changed or not assert_same(model, before)
        return False
    assert report.ok and expected is not None
    assert_same(model, expected)
    return True


@pytest.mark.parametrize("root", [nn.Sequential, Halving, Delegating])
@pytest.mark.parametrize("code", [None, *CODE])
def test_each_kind_of_code_loads(code, root):
    assert outcome(root, [None, code], saved_for([None, code]), after_diff=True)


@settings(max_examples=150)
@given(
    st.sampled_from([nn.Sequential, Halving, Delegating]),
    st.lists(st.sampled_from([None, *CODE]), min_size=1, max_size=4),
    st.sampled_from([None, None, "missing", "unexpected", "shape"]),
    st.booleans(),
)
def test_any_mixture_gives_torchs_values_or_a_refusal(root, layout, fault, after_diff):
    state = saved_for(layout)
    if fault == "missing":
        del state[next(iter(state))]
    elif fault is not None:
        state["0.other" if fault == "unexpected" else next(iter(state))] = torch.ones(3, 3)
    assert outcome(root, layout, state, after_diff=after_diff) == (fault is None)


def test_an_override_that_calls_load_into_runs_once_when_it_is_called_itself():
    state = saved_for([None])
    (model := Delegating(nn.Linear(2, 2))).load_state_dict({"module." + key: x for key, x in state.items()})
    assert_same(model[0].bias, state["0.bias"] / 2)


class Shadow:
    """An object whose loading code reads the model's weights."""

    def __init__(self, read):
        self.read, self.runs = read, 0

    def state_dict(self):
        return {"decay": 0.9}

    def load_state_dict(self, state):
        self.runs += 1
        try:
            self.copy = self.read()
        except BaseException:
            self.copy = None


def on_a_thread(model):
    def read():
        found = []
        thread = threading.Thread(target=lambda: found.append(model.weight.detach().clone()))
        thread.start()
        thread.join()
        return found[0]

    return read


def through_numpy(model):
    view = model.weight.detach().numpy()
    return lambda: torch.tensor(view)


def through_a_python_module(model):
    REGISTRY.model = model
    return lambda: REGISTRY.model.weight.detach().clone()


@pytest.mark.parametrize("route", [on_a_thread, through_numpy, through_a_python_module])
def test_an_object_that_reads_the_weights_by_any_route_runs_once_and_sees_them_loaded(route):
    source, model = nn.Linear(2, 2), nn.Linear(2, 2)
    shadow = Shadow(route(model))
    pc.load_into({"shadow": shadow, "model": model}, pc.save({"model": source, "shadow": shadow}))
    assert_same([shadow.copy, shadow.runs], [source.weight, 1])


def test_code_whose_real_run_takes_other_keys_than_its_rehearsal_is_refused():
    def hook(state, prefix):
        if not hasattr(sys, "test_has_acted"):  # no rehearsal can put this back
            sys.test_has_acted = True
            rename(state, prefix)

    before(model := nn.Linear(2, 2), hook)
    try:
        with pytest.raises(pc.CheckpointError, match=r"no longer takes kernel, weight.*not changed"):
            pc.load_into(model, {"kernel": torch.ones(2, 2), "bias": torch.ones(2)})
    finally:
        del sys.test_has_acted
