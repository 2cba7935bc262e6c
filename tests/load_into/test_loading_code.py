"""Modules and other objects with loading code of their own: hooks, overrides, extra state, lazy and quantized layers.

Such code never runs on a live object in `diff`, or before all else that can refuse has passed. It sees what it would
see under torch. Where it cannot be undone, the error says so.
"""

import collections
import copy
import functools
import gc
import hashlib
import pickle
import random
import threading
import types
import weakref
from typing import ClassVar

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import portable_ckpt as pc

from support import Holder, Net, assert_same, flip_bit, paste_fix, quietly, refused, scrambled, tree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*quantize.*deprecated")


def pre_hook(module, hook):
    module._register_load_state_dict_pre_hook(
        lambda module, state, prefix, *_: hook(module, state, prefix), True
    )
    return module


def test_old_weight_norm_into_the_new_kind():
    old = nn.DataParallel(nn.Sequential(quietly(nn.utils.weight_norm, nn.Linear(3, 2))))
    new = nn.Sequential(parametrizations.weight_norm(nn.Linear(3, 2)))
    report = pc.load_into(new, pc.save({"a": nn.Linear(9, 9), "net": old.state_dict()}))
    x = torch.randn(3)
    assert_same(new(x), old.module(x))
    assert "own loading code" in report.notes[0]


def test_spectral_norm_round_trips():
    source, model = (nn.utils.spectral_norm(nn.Linear(3, 2)) for _ in range(2))
    pc.load_into(model, pc.save(source))
    assert_same(model, source)


def quantized(outputs=3):
    model = nn.Sequential(nn.Linear(4, outputs), nn.Linear(outputs, 2))
    return quietly(torch.ao.quantization.quantize_dynamic, model)


@pytest.mark.parametrize("wrap", [nn.DataParallel, checkpoint_wrapper, lambda m: m])
def test_a_wrapped_quantized_model(wrap):
    source, x = quantized(), torch.randn(2, 4)
    torch.save(wrap(source).state_dict(), "x.pt")
    without_versions = dict(source.state_dict())
    for f, wrap_target in (("x.pt", lambda m: m), (pc.save(source), wrap), (without_versions, wrap)):
        model = quantized()
        pc.load_into(wrap_target(model), f)
        assert_same(model(x), source(x))


def test_a_quantized_layer_of_another_shape_or_with_missing_keys_is_refused():
    assert "0._packed_params._packed_params" in refused(quantized(), pc.save(quantized(5))).report.mismatched
    state = quantized().state_dict()
    del state["1.scale"]
    assert refused(quantized(), state).report.missing_keys == ["1.scale"]
    assert pc.load_into(quantized(), state, ignore="1.*").ok


def test_lazy_modules_are_initialised_only_by_a_load_that_succeeds():
    source = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2))
    model = nn.Sequential(quietly(nn.LazyLinear, 2), nn.Linear(2, 3))
    weight = model[0].weight
    with pytest.raises(pc.MismatchError):
        pc.load_into(model, pc.save(source))
    assert nn.parameter.is_lazy(weight)
    model[1] = nn.Linear(2, 2)
    pc.load_into(model, pc.save(source))
    assert_same(model, source)
    assert model[0].weight is weight


class Counting(nn.Linear):
    def __init__(self, state=None):
        super().__init__(2, 2)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        if state == "poison":
            raise ValueError("cannot take that")
        self.state = state


def test_extra_state_round_trips_and_may_refuse():
    state = {"steps": 3, "scale": torch.tensor([1.5]), "names": ("a", b"b")}
    source, model = Holder(Counting(state)), Holder(Counting())
    pc.load_into(model, pc.save(source))
    assert_same(model, source)
    assert "cannot take that" in str(refused(model, pc.save(Holder(Counting("poison")))))


class Settings:
    pass


def test_an_opaque_is_never_handed_to_a_target():
    torch.save(Counting(Settings()).state_dict(), "x.pt")
    model = Counting()
    assert "classes=" in str(refused(model, "x.pt"))
    pc.load_into(model, "x.pt", classes=[Settings])
    assert type(model.state) is Settings


def test_a_hook_that_computes_and_one_that_mutates_leave_the_callers_mapping_alone():
    def convert(module, state, prefix):
        state[prefix + "weight"] = state.pop(prefix + "kernel").t()
        state[prefix + "bias"].mul_(2)
        module.loads += 1

    state = {"kernel": torch.randn(3, 2), "bias": torch.ones(2)}
    for f in (state, pc.save(state)):
        model = pre_hook(nn.Linear(3, 2), convert)
        model.loads = 0
        refused(model, {**state, "kernel": torch.randn(4, 2)})
        pc.load_into(model, f)
        assert_same(model, {"weight": state["kernel"].t(), "bias": torch.full((2,), 2.0)})
        assert (model.loads, state["bias"].tolist()) == (1, [1, 1])


def test_what_a_hook_computes_is_checked_for_harm():
    model = pre_hook(nn.Linear(1, 1).half(), lambda _, state, prefix: state.update(bias=state["bias"] * 1e6))
    assert list(refused(model, {"weight": torch.ones(1, 1), "bias": torch.ones(1)}).report.mismatched) == [
        "bias"
    ]


def test_a_hook_that_keeps_a_tensor_or_resizes_gets_real_values():
    def adopt(module, state, prefix):
        module.seen = state["bias"]
        module.weight = nn.Parameter(state["weight"])

    source, model = nn.Linear(5, 2), pre_hook(nn.Linear(3, 2), adopt)
    pc.load_into(model, pc.save(source))
    assert_same([model, model.seen], [source, source.bias])


def test_a_post_hook_that_reads_the_weights():
    def summarise(module, keys):
        module.total = module.weight.sum().item()
        keys.missing_keys.remove("bias")

    source, model = nn.Linear(2, 2, bias=False), nn.Linear(2, 2)
    model.register_load_state_dict_post_hook(summarise)
    assert pc.load_into(model, pc.save(source)).ok
    assert model.total == source.weight.sum().item()


class Overriding(Holder):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({key.replace("old.", "model."): v for key, v in state.items()}, strict)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: m])
def test_the_roots_override_is_called(wrap):
    source, net = scrambled(Net()), Net()
    assert pc.load_into(wrap(Overriding(net)), pc.save(tree(old=source))).ok
    assert_same(net, source)
    assert pc.load_into(Overriding(wrap(net)), pc.save(Holder(source))).ok
    source.head = nn.Linear(4, 7)
    assert "model.head.bias" in refused(Overriding(Net()), pc.save(tree(old=source))).report.mismatched


@pytest.mark.parametrize(("size", "changed"), [(2, False), (1600, True)])
def test_code_that_fails_only_the_second_time_tells_the_truth(size, changed):
    def flaky(module, keys):
        open("lock", "x").close()  # a rehearsal does not put files back

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(size, size))
    model[1].register_load_state_dict_post_hook(flaky)
    before = model[1].weight.clone()
    with pytest.raises(FileExistsError, match="mixture" if changed else "not changed") as caught:
        pc.load_into(model, pc.save(nn.Sequential(nn.Linear(2, 2), nn.Linear(size, size))))
    assert caught.value.target_changed == changed == (not torch.equal(model[1].weight, before))


def test_swap_on_conversion():
    source, model = (nn.Sequential(Counting(n), nn.Linear(2, 2)) for n in range(2))
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        pc.load_into(model, pc.save(source))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_same(model, source)


class CopiesByHand(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2), nn.Linear(2, 2))

    def load_state_dict(self, state, strict=True):
        own = self.state_dict()
        for key, value in state.items():
            if key in own:
                own[key].copy_(value)


class TakesNoStrict(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2), nn.Linear(2, 2))

    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize("cls", [CopiesByHand, TakesNoStrict])
def test_an_override_that_reports_nothing_is_still_checked(cls):
    source, model = cls(), cls()
    data = pc.save(tree(backbone=source))
    assert paste_fix(refused(model, data), model=model, f=data).ok
    assert_same(model, source)
    refused(model, {}, strict=False)
    state = {**source.state_dict(), "1.bias": torch.ones(1)}
    assert list(refused(model, state).report.mismatched) == ["1.bias"]
    assert "overflow" in str(refused(cls().half(), {**state, "1.bias": torch.full((2,), 1e6)}))


def test_a_wrappers_own_hooks_and_state_are_not_dropped():
    class Stepping(nn.DataParallel):
        steps = 0

        def get_extra_state(self):
            return self.steps

        def set_extra_state(self, state):
            self.steps = state

    source, model = Stepping(Net()), Stepping(Net())
    source.steps = 4
    pc.load_into(model, pc.save(source))
    assert_same(model, source)
    hooked = pre_hook(nn.DataParallel(Net()), lambda _, state, prefix: state["module.head.bias"].zero_())
    pc.load_into(hooked, pc.save(Net()))
    assert not hooked.module.head.bias.any()


def test_lazy_buffers():
    source, model = scrambled(nn.BatchNorm1d(3)), quietly(nn.LazyBatchNorm1d)
    pc.load_into(model, pc.save(source))
    assert_same(model, source)


def test_the_fix_works_for_what_own_code_refuses_or_renames():
    new = parametrizations.weight_norm(nn.Linear(3, 4))
    for model, source in (
        (tree(a=Counting(), b=Net()), tree(a=Counting("poison"), b=Net())),
        (tree(a=new, b=Net()), tree(a=quietly(nn.utils.weight_norm, nn.Linear(3, 3)), b=Net())),
    ):
        data = pc.save(source)
        assert paste_fix(refused(model, data), model=model, f=data).ok
        assert_same(model.b, source.b)


# --- Rehearsals, and what a refusal undoes


class Slotted:
    __slots__ = ("value",)


def slotted():
    holder = Slotted()
    holder.value = 0
    return holder


# How to make something, change it in place, and look at it.
MUTABLES = {
    "Generator": (torch.Generator, lambda x: x.manual_seed(7), lambda x: x.get_state().tolist()),
    "array": (lambda: np.zeros(3), lambda x: x.fill(7), np.ndarray.tolist),
    "deque": (lambda: collections.deque([1], 4), lambda x: x.append(7), list),
    "Counter": (lambda: collections.Counter(a=2), lambda x: x.update("a"), dict),
    "bytearray": (lambda: bytearray(b"a"), lambda x: x.extend(b"b"), bytes),
    "Random": (lambda: random.Random(0), lambda x: x.random(), lambda x: x.getstate()),
    "numpy Generator": (
        lambda: np.random.default_rng(0),
        lambda x: x.random(),
        lambda x: x.bit_generator.state,
    ),
    "numpy RandomState": (lambda: np.random.RandomState(0), lambda x: x.rand(), pickle.dumps),
    "slots": (slotted, lambda x: setattr(x, "value", 7), lambda x: x.value),
    "nested": (
        lambda: types.SimpleNamespace(inner=types.SimpleNamespace(t=torch.zeros(2))),
        lambda x: x.inner.t.add_(7),
        lambda x: x.inner.t.tolist(),
    ),
}
SCRIPT = {}  # a global that class code can name, which no copy of a module can replace


class Keeper(nn.Linear):
    """Its loading code changes something in place."""

    def __init__(self, kind, obstacle=None, size=2):
        super().__init__(size, 2)
        self.kind, self.kept, self.obstacle = kind, MUTABLES[kind][0](), obstacle

    def get_extra_state(self):
        return "fine"

    def set_extra_state(self, state):
        MUTABLES[self.kind][1](self.kept)
        if state == "poison":
            raise ValueError("cannot take that")

    def look(self):
        return MUTABLES[self.kind][2](self.kept), self.weight.tolist()


class Unrehearsable(Keeper):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        SCRIPT["model"], self.runs = self, 0

    def set_extra_state(self, state):
        SCRIPT["model"].runs += 1
        SCRIPT["runs"] = SCRIPT.get("runs", 0) + 1
        super().set_extra_state(state)


def closing_over_it(kind):
    model = Keeper(kind)
    kept = model.kept
    model.register_load_state_dict_post_hook(lambda *_: (MUTABLES[kind][1](kept), None)[1])
    return model


KEEPERS = {
    "plain": Keeper,
    "with a lock": lambda kind: Keeper(kind, threading.Lock()),
    "with a closure": closing_over_it,
    "through a global": Unrehearsable,
}
FAULTS = {
    "shape": lambda state: state | {"weight": torch.ones(2, 3)},
    "missing": lambda state: {key: value for key, value in state.items() if key != "bias"},
    "overflow": lambda state: state | {"bias": torch.full((2,), 1e300, dtype=torch.double)},
    "its own code": lambda state: state | {"_extra_state": "poison"},
}


@pytest.mark.parametrize(
    ("kind", "keeper"),
    [
        *((kind, "through a global") for kind in MUTABLES),
        *(("nested", keeper) for keeper in list(KEEPERS)[:-1]),
    ],
)
def test_after_diff_and_after_a_refusal_all_is_as_it_was(kind, keeper):
    state, model = dict(Keeper(kind).state_dict()), KEEPERS[keeper](kind)
    before = model.look()
    assert pc.diff(model, state).ok
    for name, fault in FAULTS.items():
        pc.diff(model, fault(state))
        with pytest.raises(pc.MismatchError, match="not changed") as caught:
            pc.load_into(model, pc.save(fault(state)))
        assert (model.look(), caught.value.target_changed) == (before, False), name
    assert pc.load_into(model, pc.save(state)).ok
    assert model.look()[0] != before[0]
    assert_same(model, state)


def test_code_that_cannot_be_rehearsed_runs_once_and_last():
    source = tree(a=Keeper("deque"), b=nn.Linear(2, 2))
    model, SCRIPT["runs"] = tree(a=Unrehearsable("deque"), b=nn.Linear(2, 2)), 0
    pc.save(source, "x.pt")
    pc.save(source, "flipped.pt")
    flip_bit("flipped.pt", "data/3")
    assert "cannot be tried on a copy" in str(pc.diff(model, "x.pt"))
    for f in (
        "flipped.pt",
        {**source.state_dict(), "a.bias": torch.ones(3)},
        {**source.state_dict(), "c.w": torch.ones(1)},
    ):
        with pytest.raises(pc.CheckpointError):
            pc.load_into(model, f)
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1)
    with pytest.raises(pc.MismatchError):
        pc.load_into({"model": model, "scheduler": scheduler}, {"model": source, "scheduler": 3})
    assert SCRIPT["runs"] == 0
    assert pc.load_into(model, "x.pt").notes == []
    assert SCRIPT["runs"] == 1


class Renaming(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        SCRIPT["model"] = self

    def _load_from_state_dict(self, state, prefix, *args):
        SCRIPT["model"].loaded = True
        if prefix + "kernel" in state:
            state[prefix + "weight"] = state.pop(prefix + "kernel").t()
        super()._load_from_state_dict(state, prefix, *args)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_code_that_cannot_be_rehearsed_may_still_bridge_keys_or_fail_to(device):
    with torch.device(device):
        model = tree(a=Renaming(), b=nn.Linear(2, 2))
    state = {
        "a.kernel": torch.randn(2, 2),
        "a.bias": torch.randn(2),
        "b.weight": torch.randn(2, 2),
        "b.bias": torch.randn(2),
    }
    before = copy.deepcopy(model.b)
    with pytest.raises(pc.MismatchError, match="not changed") as caught:
        pc.load_into(model, state | {"a.kernel": torch.randn(3, 2)})
    assert list(caught.value.report.mismatched) == ["a.weight"]
    assert (hasattr(model.a, "loaded"), model.b.weight.device.type) == (False, device)
    assert device == "meta" or torch.equal(model.b.weight, before.weight)
    assert pc.load_into(model, state).ok
    assert_same([model.a.weight, model.b.bias], [state["a.kernel"].t(), state["b.bias"]])


HELD = {
    "as it is": lambda hook: hook,
    "partial": functools.partial,
    "argument": lambda hook: functools.partial(lambda call, *rest: call(*rest), hook),
    "closure": lambda hook: lambda *rest: hook(*rest),
    "default": lambda hook: lambda *rest, call=hook: call(*rest),
    "list": lambda hook: functools.partial(lambda *rest, calls: calls[0](*rest), calls=[hook]),
}


@pytest.mark.parametrize("held", HELD)
def test_a_hook_that_closes_over_its_model_runs_only_for_real_and_its_fix_works(held):
    model = tree(a=nn.Linear(2, 2), b=nn.Linear(2, 2))

    def rename(state, prefix, *_):
        model.loaded = True
        state[prefix + "weight"] = state.pop(prefix + "kernel")

    model.a._register_load_state_dict_pre_hook(HELD[held](rename))
    state = {
        key.replace("a.weight", "a.kernel"): value
        for key, value in scrambled(copy.deepcopy(model)).state_dict().items()
    }
    assert str(pc.diff(model, state)).endswith("only load_into can tell.")
    with pytest.raises(pc.MismatchError) as caught:
        pc.load_into(model, f := state | {"b.bias": torch.ones(3)})
    assert not hasattr(model, "loaded")
    assert paste_fix(caught.value, model=model, f=f).ok
    assert_same(model.a.weight, state["a.kernel"])


class HookHolder:
    def __init__(self, hook):
        self.hook = hook


class SameAttributes(HookHolder):
    def __deepcopy__(self, memo):
        twin = object.__new__(SameAttributes)
        twin.__dict__ = vars(self)
        return twin


class Proxy:
    __slots__ = ("held",)

    def __init__(self, hook):
        self.held = HookHolder(hook)

    def __getattr__(self, name):
        return getattr(self.held, name)

    def __deepcopy__(self, memo):
        twin = Proxy(None)
        twin.held = self.held
        return twin


class Singleton(HookHolder):
    only = None

    def __new__(cls, *_):
        cls.only = cls.only or super().__new__(cls)
        return cls.only


class Borg(HookHolder):
    attributes: ClassVar = {}

    def __new__(cls, *_):
        new = super().__new__(cls)
        new.__dict__ = cls.attributes
        return new


@pytest.mark.parametrize("make", [SameAttributes, Proxy, Singleton, Borg])
def test_a_rehearsal_does_not_write_to_attributes_that_a_copy_shares(make):
    model = nn.Linear(2, 2)

    def hook(*_):
        model.loaded = True

    model.holder = make(hook)
    model.holder.__dict__["model"] = model
    model._register_load_state_dict_pre_hook(lambda *rest: model.holder.hook(*rest))
    state = scrambled(nn.Linear(2, 2)).state_dict()
    assert pc.diff(model, state).ok
    assert model.holder.hook is hook and model.holder.model is model and not hasattr(model, "loaded")
    pc.load_into(model, state)
    assert model.loaded
    assert_same(model.state_dict(), state)


class Logging(nn.Linear):
    def __init__(self, file):
        super().__init__(2, 2)
        self.file = file

    def get_extra_state(self):
        return 1

    def set_extra_state(self, state):
        self.file.write("loading")
        if state != 1:
            raise ValueError("no")


class Journal:
    def __init__(self, file):
        self.file = file

    def state_dict(self):
        return {"n": 1}

    def load_state_dict(self, state):
        self.file.write("loading")
        raise ValueError("no")


@pytest.mark.parametrize("make", [Logging, Journal])
def test_what_cannot_be_undone_is_named_and_never_called_unchanged(make):
    with open("log", "w") as file:
        target = make(file)
        state = {"x": dict(target.state_dict(), _extra_state=2)}
        pc.diff({"x": target}, state)
        assert file.tell() == 0
        with pytest.raises(pc.MismatchError, match=r"TextIOWrapper.* cannot be undone") as caught:
            pc.load_into({"x": target}, state)
    assert caught.value.target_changed
    assert "not changed" not in str(caught.value) + str(caught.value.report)


def test_hidden_state_is_noticed_in_any_class_that_is_written_in_c():
    digest = hashlib.sha256()
    file = types.SimpleNamespace(write=lambda text: digest.update(text.encode()), digest=digest)
    with pytest.raises(pc.MismatchError, match=r"HASH cannot be undone"):
        pc.load_into({"x": Journal(file)}, {"x": {"n": 2}})


class Changing:
    """An object that changes more than its state, and then refuses."""

    def __init__(self, kind):
        self.kind, self.kept = kind, MUTABLES[kind][0]()

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        MUTABLES[self.kind][1](self.kept)
        raise ValueError("no")


@pytest.mark.parametrize("kind", MUTABLES)
def test_another_objects_code_is_undone_beyond_its_state(kind):
    target = Changing(kind)
    before = copy.deepcopy(MUTABLES[kind][2](target.kept))
    with pytest.raises(pc.MismatchError, match="not changed"):
        pc.load_into({"x": target}, {"x": {}})
    assert MUTABLES[kind][2](target.kept) == before


# Ways for one module to hold another without making it a child. Each gives a function that gets it back.
HOLDS = {
    "list": lambda other: functools.partial(list.__getitem__, [other], 0),
    "closure": lambda other: lambda: other,
    "weak reference": weakref.ref,
    "global": lambda other: (SCRIPT.update(other=other), lambda: SCRIPT["other"])[1],
}


class Watching(nn.Linear):
    def __init__(self, size):
        super().__init__(size, size)
        self.seen = []
        self._register_load_state_dict_pre_hook(Watching.look, with_module=True)
        self.register_load_state_dict_post_hook(Watching.look)

    def look(self, *_):
        self.seen.append([self.other().weight.sum().item(), self.weight.sum().item()])


def watching(layout, hold, size):
    torch.manual_seed(0)
    layers = [Watching(size) if other is not None else nn.Linear(size, size) for other in layout]
    for layer, other in zip(layers, layout):
        if other is not None:
            layer.other = HOLDS[hold](layers[other % len(layers)])
    return nn.Sequential(nn.Sequential(*layers[:2]), *layers[2:]), [
        x for x in layers if isinstance(x, Watching)
    ]


@settings(max_examples=60)
@given(st.lists(st.none() | st.integers(0, 4), min_size=2, max_size=5), st.sampled_from(sorted(HOLDS)))
def test_hooks_see_exactly_what_they_see_under_torch(layout, hold):
    state = scrambled(watching(layout, hold, 2)[0]).state_dict()
    seen = []
    for load in (nn.Module.load_state_dict, lambda model, state: pc.load_into(model, pc.save(state))):
        model, watchers = watching(layout, hold, 2)
        load(model, state)
        seen.append([layer.seen for layer in watchers])
    assert seen[0] == seen[1]


def test_a_hook_of_a_large_model_sees_its_loaded_sibling_and_another_entry():
    source, _ = watching([None, 0], "list", 1200)
    model, (watcher,) = watching([None, 0], "list", 1200)
    pc.load_into(model, pc.save(scrambled(source)))
    assert watcher.seen[-1][0] == source[0][0].weight.sum().item()

    teacher, student = nn.Linear(2, 2), Watching(2)
    student.other = HOLDS["list"](teacher)
    pc.load_into(
        {"teacher": teacher, "student": student},
        {"teacher": (new := nn.Linear(2, 2)), "student": nn.Linear(2, 2)},
    )
    assert [pair[0] for pair in student.seen] == [new.weight.sum().item()] * 2


def test_a_value_that_a_hook_keeps_anywhere_is_real():
    kept, model, source = collections.deque(), nn.Linear(2, 2), nn.Linear(2, 2)
    model._register_load_state_dict_pre_hook(lambda state, *_: kept.append(state["weight"]))
    pc.load_into(model, pc.save(source))
    assert_same(kept[-1], source.weight)


class Average:
    """It starts from the model's weights, if the file has no average."""

    def __init__(self, model):
        self.model, self.shadow = model, None

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = self.model.weight.detach().clone()
        if state["shadow"] is not None:
            raise ValueError("no")


def test_an_object_that_holds_the_model_sees_it_loaded_and_may_still_refuse():
    source, model = nn.Linear(1600, 1600), nn.Linear(1600, 1600)
    target, before = {"model": model, "average": Average(model)}, model.weight.clone()
    with pytest.raises(pc.MismatchError, match="not changed"):
        pc.load_into(target, {"model": source, "average": {"shadow": 1}})
    assert_same(model.weight, before)
    pc.load_into(target, {"model": source, "average": {"shadow": None}})
    assert_same(target["average"].shadow, source.weight)


def test_an_optimizers_hook_sees_the_loaded_weights():
    source, model, seen = nn.Linear(2, 2), nn.Linear(2, 2), []
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_load_state_dict_post_hook(
        lambda o: seen.append(o.param_groups[0]["params"][0].clone())
    )
    pc.load_into(
        {"model": model, "optimizer": optimizer},
        pc.save({"model": source, "optimizer": torch.optim.SGD(source.parameters())}),
    )
    assert_same(seen, [source.weight])


Pair = collections.namedtuple("Pair", "model steps")
NESTS = {
    "OrderedDict": (lambda m, n: collections.OrderedDict(m=m, n=n), lambda s: (s["m"], s["n"])),
    "defaultdict": (lambda m, n: collections.defaultdict(list, m=m, n=n), lambda s: (s["m"], s["n"])),
    "named tuple": (Pair, lambda s: (s.model, s.steps)),
    "deep": (
        lambda m, n: functools.reduce(lambda x, _: [x], range(12), (m, n)),
        lambda s: functools.reduce(lambda x, _: x[0], range(12), s),
    ),
}


class Trainer:
    def __init__(self, nest, steps):
        self.nest, self.model, self.steps = nest, nn.Linear(2, 2), steps

    def state_dict(self):
        return NESTS[self.nest][0](self.model, self.steps)

    def load_state_dict(self, state):
        self.model, self.steps = NESTS[self.nest][1](state)


@pytest.mark.parametrize("nest", NESTS)
def test_a_module_in_any_container_of_a_state_stays_the_live_module(nest):
    source, target = Trainer(nest, 5), Trainer(nest, 0)
    model = target.model
    pc.load_into({"trainer": target}, quietly(pc.save, {"trainer": source}))
    assert (target.model, target.steps) == (model, 5)
    assert_same(model, source.model)


def test_neither_a_rehearsal_nor_a_lazy_layer_disturbs_the_random_state():
    data = pc.save({"model": nn.Linear(3, 2), "rng": pc.RandomState()})
    expected, model = torch.rand(1), quietly(nn.LazyLinear, 2)
    model.register_load_state_dict_post_hook(lambda *_: torch.rand(1).item() and None)
    before = torch.get_rng_state()
    pc.diff({"model": model, "rng": pc.RandomState()}, data)
    assert_same(torch.get_rng_state(), before)
    pc.load_into({"model": model, "rng": pc.RandomState()}, data)
    assert_same(torch.rand(1), expected)


class Moving(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *args):
        state[prefix + "weight"] = state[prefix + "weight"].to(self.weight.device)
        super()._load_from_state_dict(state, prefix, *args)


class Assigning(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *args):
        self.weight.data[:] = state[prefix + "weight"]
        self.bias.data[...] = state[prefix + "bias"]


@pytest.mark.parametrize("cls", [Moving, Assigning])
def test_a_value_is_checked_however_the_code_moves_or_copies_it(cls):
    state = {"weight": torch.ones(2, 2), "bias": torch.ones(2)}
    assert "overflow" in str(refused(cls(2, 2).half(), state | {"weight": torch.full((2, 2), 1e5)}))
    assert not pc.diff(cls(3, 2), state)
    pc.load_into(model := cls(2, 2), state)
    assert_same(model, state)


class Tagged(nn.Parameter):
    def take(self, scale):
        self.scale.copy_(scale)


class Cleaning:
    def __del__(self):
        SCRIPT["cleaned"] = True


class Sharing(nn.Linear):
    """Its state lies where a plain deep copy would share it, lose it or destroy it."""

    words: ClassVar = {}

    def __init__(self):
        super().__init__(2, 2)
        self.weight = Tagged(self.weight.detach())
        self.weight.scale, self.helper = torch.zeros(1), Cleaning()

    def get_extra_state(self):
        return np.ones(1)

    def set_extra_state(self, state):
        self.weight.take(torch.from_numpy(state))
        self.words["seen"] = True


def test_a_rehearsal_shares_nothing_through_a_tensor_a_class_or_a_finalizer():
    model, SCRIPT["cleaned"] = Sharing(), False
    data = pc.save(model)
    assert pc.diff(model, data).ok
    gc.collect()
    assert (model.weight.scale.item(), Sharing.words, SCRIPT["cleaned"]) == (0, {}, False)
    pc.load_into(model, data)
    assert (model.weight.scale.item(), Sharing.words.pop("seen")) == (1, True)


class Attached(Keeper):
    def __getstate__(self):
        return vars(self) | {"obstacle": None}

    def set_extra_state(self, state):
        self.obstacle.append(state)


def test_an_attribute_that_a_copy_would_lose_does_not_make_a_load_fail():
    model = Attached("deque", [])
    assert pc.load_into(model, pc.save(model)).ok
    assert model.obstacle == ["fine"]


@pytest.mark.parametrize("used", [False, True])
def test_an_attribute_that_cannot_be_copied_is_touched_only_by_the_real_run(used):
    def hook(module, _):
        if used:
            module.view[0] += 1

    model, source = nn.Linear(2, 2), nn.Linear(2, 2)
    model.view = memoryview(bytearray(1))
    model.register_load_state_dict_post_hook(hook)
    assert pc.diff(model, source).ok
    assert model.view[0] == 0
    pc.load_into(model, source)
    assert model.view[0] == used
    assert_same(model, source)


def test_a_hook_that_resets_the_optimizer_runs_only_for_real_and_before_it_is_loaded():
    def trained():
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(2)).sum().backward()
        optimizer.step()
        model.register_load_state_dict_post_hook(lambda *_: optimizer.state.clear())
        return {"model": model, "optimizer": optimizer}

    source, target = trained(), trained()
    assert pc.diff(target, source).ok
    refused(target, source | {"model": nn.Linear(3, 2)})
    assert len(target["optimizer"].state) == 2
    pc.load_into(target, pc.save(source))
    assert_same(target["optimizer"].state_dict(), source["optimizer"].state_dict())


class Acting:
    """An object with no state of its own, whose loading code does something with what it holds."""

    def __init__(self, held, action):
        self.held, self.action = held, action

    def state_dict(self):
        return {"n": 1}

    def load_state_dict(self, state):
        self.result = state.pop("n"), self.action(self.held)


def test_an_object_that_reaches_the_weights_through_an_optimizer_sees_them_loaded():
    source, model = nn.Linear(2, 2), nn.Linear(2, 2)
    master = Acting(torch.optim.SGD(model.parameters()), lambda o: o.param_groups[0]["params"][0].clone())
    pc.load_into({"model": model, "master": master}, pc.save({"model": source, "master": master}))
    assert_same(master.result, (1, source.weight))


def test_an_optimizer_that_refuses_leaves_a_large_model_as_it_was():
    class Refusing(torch.optim.SGD):
        def load_state_dict(self, state):
            raise ValueError("another version")

    source, target = (
        {"model": (m := nn.Linear(1600, 1600)), "optimizer": Refusing(m.parameters())} for _ in "ab"
    )
    assert "not changed" in str(refused(target, pc.save(source), pc.CheckpointError))


def test_an_optimizers_own_code_may_change_its_state():
    class Halving(torch.optim.Adam):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            for values in self.state.values():
                values["exp_avg"] = values["exp_avg"].double() / 2

    model = nn.Linear(2, 2)
    optimizer = Halving(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    expected, state = (
        optimizer.state[model.bias]["exp_avg"].double() / 2,
        {"model": model, "optimizer": optimizer},
    )
    pc.load_into(state, pc.save(state))
    assert_same(optimizer.state[model.bias]["exp_avg"], expected)


def holding_everything():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    data = torch.utils.data.Subset(range(3), [0, 1, 2])
    dead = weakref.proxy(nn.Linear(1, 1))
    return types.SimpleNamespace(
        model=model, optimizer=optimizer, data=data, big=torch.zeros(3_000_000), dead=dead
    )


@pytest.mark.parametrize(
    ("action", "undone"),
    [
        (lambda held: held.optimizer.state.clear(), True),
        (lambda held: held.data.indices.reverse(), True),
        (lambda held: (held.model.zero_grad(), held.model.requires_grad_(False)), True),
        (lambda held: held.big.add_(1), False),
        (lambda held: held.big.data.fill_(1), False),
    ],
)
def test_a_failure_says_not_changed_only_if_that_is_so(action, undone):
    with open("log", "w") as untouched:
        held = holding_everything()
        held.log, failing = untouched, Acting(held, lambda held: (action(held), {}["key"]))
        with pytest.raises(pc.MismatchError) as caught:
            pc.load_into({"model": held.model, "x": failing}, {"model": nn.Linear(2, 2), "x": {"n": 1}})
    assert ("not changed" in str(caught.value), caught.value.target_changed) == (undone, not undone)
    assert (len(held.optimizer.state), held.data.indices) == (2, [0, 1, 2])
    assert (held.model.bias.requires_grad, held.model.bias.grad.tolist()) == (True, [1, 1])


class InPlace(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.array, self.nest = np.full(2, value), {"q": [torch.full((2,), value)]}

    def get_extra_state(self):
        return self.array, self.nest

    def set_extra_state(self, state):
        self.array[:] = state[0]
        self.nest["q"][0].copy_(state[1]["q"][0])


def test_extra_state_may_be_the_targets_own():
    model = nn.Sequential(InPlace(0.0), InPlace(1.0))
    pc.load_into(model, model.state_dict(), rename={"0": "1", "1": "0"})
    assert [(each.array[0], each.nest["q"][0][0]) for each in model] == [(1, 1), (0, 0)]
