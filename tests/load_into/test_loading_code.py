"""Modules with loading code of their own: hooks, overrides, extra state, lazy and quantized layers."""

import threading

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import portable_ckpt as pc

from support import Holder, Net, assert_same, paste_fix, quietly, refused, scrambled, tree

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


def closes_over_the_model():
    model = tree(first=nn.Linear(2, 2), second=nn.Linear(2, 2), count=torch.zeros(1))

    def hook(module, state, prefix):
        model.count.add_(1)
        model.loaded = True

    pre_hook(model.first, hook)
    return model


def cannot_be_copied():
    model = tree(first=nn.Linear(2, 2), second=nn.Linear(2, 2), count=torch.zeros(1))
    model.lock = threading.Lock()
    return pre_hook(model, lambda module, *_: (module.count.add_(1), setattr(module, "loaded", True)))


@pytest.mark.parametrize("make", [closes_over_the_model, cannot_be_copied])
def test_code_that_cannot_be_rehearsed_is_rolled_back(make):
    source, model = scrambled(make()), make()
    refused(model, {**source.state_dict(), "second.bias": torch.ones(3)})
    assert pc.diff(model, source).ok
    assert not hasattr(model, "loaded")
    pc.load_into(model, pc.save(source))
    assert_same([model.first, model.second], [source.first, source.second])
    assert model.loaded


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


def test_hooks_see_the_weights_that_torch_would_have_loaded_by_then():
    class Caching(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(2, 2), nn.Linear(2, 2))
            self[1].register_load_state_dict_post_hook(self.remember)

        def remember(self, module, keys):
            self.cache = self[0].weight.detach().clone()

    source, model = Caching(), Caching()
    pc.load_into(model, pc.save(source))
    assert_same(model.cache, source[0].weight)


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


def test_a_hook_that_closes_over_an_attribute_cannot_change_it_in_a_refused_load():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model.config = config = {"version": "old"}
    pre_hook(model[0], lambda *_: config.update(version="new"))
    refused(model, pc.save(nn.Sequential(nn.Linear(2, 2), nn.Linear(3, 3))))
    assert config == {"version": "old"}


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
