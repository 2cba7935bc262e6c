"""An optimizer that has state keeps its tensors, and is still loaded exactly or not at all."""

import copy

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import assert_same, flip_bit, refused, state_of
from support.processes import on_ranks


def trained(seed, kind=torch.optim.Adam, dtype=torch.float32):
    torch.manual_seed(seed)
    model = nn.Linear(3, 2).to(dtype)
    optimizer = kind(model.parameters())
    for _ in range(1 + seed):
        model(torch.randn(3).to(dtype)).square().sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def tensors_of(optimizer):
    return [tensor for state in optimizer.state.values() for tensor in state.values()]


class Witness:
    """Notes what the optimizer holds when its own turn comes, and may then refuse."""

    def __init__(self, optimizer=None, refuses=False):
        self.see, self.refuses = lambda: optimizer and state_of(optimizer), refuses

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.seen = self.see()
        assert not self.refuses


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam, torch.optim.ASGD, torch.optim.Rprop])
@pytest.mark.parametrize("with_code", [False, True])
def test_its_tensors_are_filled_where_they_are(kind, with_code):
    source, target = trained(0, kind), trained(1, kind)
    before, witness = tensors_of(target["optimizer"]), Witness(target["optimizer"])
    pc.load_into(target | {"witness": witness} if with_code else target, pc.save(source | {"witness": {}}))
    assert_same(state_of(target), state_of(source))
    assert list(map(id, tensors_of(target["optimizer"]))) == list(map(id, before))
    if with_code:
        assert_same(witness.seen, state_of(source["optimizer"]))


def test_a_later_refusal_or_damage_leaves_the_old_values():
    pc.save(trained(0) | {"witness": {}}, "x.pt")
    refused(trained(1) | {"witness": Witness(refuses=True)}, "x.pt")
    flip_bit("x.pt", "data/7")
    refused(trained(1), "x.pt", pc.FormatError)


def test_state_in_another_dtype_than_its_parameter_keeps_it():
    source, target = (trained(seed, dtype=torch.bfloat16) for seed in (0, 1))
    for each in (source, target):
        for state in each["optimizer"].state.values():
            state["exp_avg"] = torch.randn(state["exp_avg"].shape)
    pc.load_into(target, pc.save(source))
    assert_same(state_of(target), state_of(source))


def test_tensors_that_are_shared_are_replaced_instead():
    def both(second):
        return {"a": trained(0), "b": trained(second)}

    source, target = both(1), both(2)
    target["b"]["optimizer"].load_state_dict(target["a"]["optimizer"].state_dict())  # torch copies no tensor
    pc.load_into(target, pc.save(source))
    assert_same(state_of(target), state_of(source))

    swapped = {
        name: {key: obj.state_dict() for key, obj in target[other].items()} for name, other in ("ab", "ba")
    }
    expected = copy.deepcopy(swapped)
    pc.load_into(target, swapped)
    assert_same(state_of(target), expected)


def test_a_subclass_that_computes_with_its_new_state_finds_it_there():
    class Summing(torch.optim.Adam):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.total = sum(float(each["step"]) for each in self.state.values())

    pc.load_into(target := trained(2, Summing), pc.save(trained(0, Summing)))
    assert target["optimizer"].total == 2


def test_state_that_would_not_work_as_it_is_gets_new_tensors():
    model = nn.Conv2d(2, 2, 2)
    optimizer = torch.optim.Adagrad(model.parameters())  # it makes its state at once
    model.to(memory_format=torch.channels_last)
    with torch.inference_mode():
        optimizer.state[model.bias]["sum"] = torch.zeros(2)
    pc.load_into(optimizer, pc.save(optimizer))
    assert optimizer.state[model.weight]["sum"].stride() == model.weight.stride()
    assert not optimizer.state[model.bias]["sum"].is_inference()


def test_state_that_is_the_learning_rate_itself_does_not_overwrite_it():
    source, target = trained(0), trained(1)
    source["optimizer"].state[source["model"].bias]["t"] = torch.tensor(5.0)
    target["optimizer"].state[target["model"].bias]["t"] = rate = torch.tensor(0.5)
    target["optimizer"].param_groups[0]["lr"] = rate
    pc.load_into(target, pc.save(source))
    assert (rate.item(), target["optimizer"].state[target["model"].bias]["t"]) == (pytest.approx(1e-3), 5)


def hooked_under_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    source, target = (
        trained(seed, lambda ps: ZeroRedundancyOptimizer(ps, torch.optim.Adam)) for seed in (0, 2)
    )
    seen = []
    target["optimizer"].optim.register_load_state_dict_pre_hook(
        lambda _, state: seen.append(float(state["state"][0]["step"]))
    )
    pc.save(source, "x.pt", group=torch.distributed.group.WORLD)
    pc.load_into(target, "x.pt")
    assert seen == [1]


def test_the_code_of_an_optimizer_inside_zero_sees_the_new_values():
    on_ranks(1, hooked_under_zero)
