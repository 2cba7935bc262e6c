"""Optimizers, schedulers, random state and other stateful objects, in one process."""

import copy
import inspect
import os
import random

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import portable_ckpt as pc

from support import TORCH, assert_same, paste_fix, python, quietly, refused, tree
from support.specimens import saved


def run(model=None, make=optim.AdamW, steps=2, **options):
    model = model or tree(a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    state = {"model": model, "optimizer": make([p for p in model.parameters() if p.requires_grad], **options)}
    for _ in range(steps):
        step(state)
    return state


def step(state):
    def closure():
        state["optimizer"].zero_grad()
        loss = sum((p.float() - 1).pow(2).sum() for p in state["model"].parameters())
        loss.backward()
        for p in state["model"].parameters() if isinstance(state["optimizer"], optim.SparseAdam) else ():
            p.grad = p.grad.to_sparse()
        return loss

    state["optimizer"].step(closure)


def moments(state):
    return {name: dict(state["optimizer"].state.get(p, {})) for name, p in state["model"].named_parameters()}


def train(start, stop):
    torch.manual_seed(start)  # so that only the checkpoint can carry the streams over
    random.seed(start)
    np.random.seed(start)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
    optimizer = optim.AdamW(model.parameters(), 0.05)
    scheduler = schedulers.OneCycleLR(optimizer, 0.1, total_steps=20)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": pc.RandomState()}
    data = torch.arange(128.0).view(32, 4).sin()
    for _ in range(pc.load_into(state, f"{start}.pt").extra["step"] if start else 0, stop):
        batch = next(iter(torch.utils.data.DataLoader(data, 8, shuffle=True)))
        optimizer.zero_grad()
        (model(batch) - random.gauss(0, 1) - np.random.randn()).pow(2).mean().backward()
        optimizer.step()
        scheduler.step()
    pc.save({**state, "step": stop}, f"{stop}.pt")


def test_ten_steps_and_ten_more_in_a_new_process_are_twenty():
    # Not in this process, where a thread that another test left, retrying an upload, may draw random numbers.
    python("import test_resume; test_resume.train(0, 20); test_resume.train(0, 10)")
    straight = pc.load("20.pt")
    os.remove("20.pt")
    python("import test_resume; test_resume.train(10, 20)")
    assert_same(pc.load("20.pt"), straight)


OPTIMIZERS = [c for _, c in inspect.getmembers(optim, inspect.isclass) if c is not optim.Optimizer]


@pytest.mark.parametrize("cls", OPTIMIZERS, ids=lambda cls: cls.__name__)
@pytest.mark.parametrize("by_torch", [False, True])
def test_every_optimizer(cls, by_torch):
    def make(steps):
        options = {"momentum": 0.9} if cls is optim.SGD else {"max_iter": 2} if cls is optim.LBFGS else {}
        return run(
            tree(a=nn.Linear(3, 2, bias=False), b=nn.Linear(2, 4, bias=False)), cls, steps, lr=0.01, **options
        )

    source, target = make(2), make(0)
    data = saved({name: each.state_dict() for name, each in source.items()}) if by_torch else pc.save(source)
    assert ("position" in str(pc.load_into(target, data))) == by_torch
    make(0)["optimizer"].load_state_dict(pc.load(data)["optimizer"])
    step(source)
    step(target)
    assert_same([target["model"], moments(target)], [source["model"], moments(source)])


SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda n: 0.9**n),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda n: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [1, 5]),
    "ConstantLR": schedulers.ConstantLR,
    "LinearLR": schedulers.LinearLR,
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "SequentialLR": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [4]
    ),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(
        [schedulers.LinearLR(o), schedulers.StepLR(o, 2)]
    ),
    "PolynomialLR": schedulers.PolynomialLR,
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 9),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=3),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, 20),
}


class WarmUp(schedulers.LRScheduler):
    """Holds another scheduler as an attribute, as the usual warm-up packages do."""

    def __init__(self, optimizer):
        self.after = schedulers.ExponentialLR(optimizer, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        return [base * (self.last_epoch + 1) / 2 for base in self.base_lrs]

    def step(self):
        if self.last_epoch < 1:
            super().step()
        else:
            self.after.step()


def test_that_list_is_complete():
    assert set(SCHEDULERS) == set(schedulers.__all__) - {"LRScheduler"}


def rates(state, count):
    for _ in range(count):
        step(state)
        state["scheduler"].step(*[1.0] * isinstance(state["scheduler"], schedulers.ReduceLROnPlateau))
        yield state["optimizer"].param_groups[0]["lr"]


def scheduled(make):
    state = run(steps=0)
    return state | {"scheduler": make(state["optimizer"])}


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("make", [*SCHEDULERS.values(), WarmUp, lambda o: optim.swa_utils.SWALR(o, 0.1)])
@pytest.mark.parametrize("by_torch", [False, True])
def test_every_scheduler(make, by_torch):
    source, target = scheduled(make), scheduled(make)
    list(rates(source, 3))
    data = (
        saved({name: each.state_dict() for name, each in source.items()})
        if by_torch
        else quietly(pc.save, source)
    )
    pc.load_into(target, data)
    assert list(rates(target, 5)) == list(rates(source, 5))


def test_state_follows_names_when_layers_are_declared_in_another_order():
    source, target = run(), run(tree(b=nn.Linear(3, 3), a=nn.Linear(3, 3)), steps=0)
    pc.load_into(target, pc.save(source))
    assert_same(moments(target), moments(source))


def test_rename_and_ignore_reach_the_optimizer():
    source, target = run(), run(tree(first=nn.Linear(3, 3), b=nn.Linear(3, 5)), steps=1)
    data, head = pc.save(source), copy.deepcopy(moments(target)["b.bias"])
    error = refused(target, data)
    assert str(error).endswith('load_into(state, f, rename={"a.": "first."}, ignore=["b.*"])')
    assert paste_fix(error, state=target, f=data).ok
    assert_same([moments(target)["first.bias"], moments(target)["b.bias"]], [moments(source)["a.bias"], head])


def test_by_position_every_shape_is_checked():
    source, target = (
        run(tree(a=nn.Linear(2, 3), b=nn.Linear(3, 2))),
        run(tree(b=nn.Linear(3, 2), a=nn.Linear(2, 3))),
    )
    report = refused(target, {name: each.state_dict() for name, each in source.items()}).report
    assert report.mismatched["optimizer.b.weight"] == ((3, 2), (2, 3), "shape")


@pytest.mark.parametrize(
    ("make", "ours", "theirs"),
    [
        (optim.SGD, "is AdamW in the file, and SGD here", "another kind of optimizer"),
        (optim.Adamax, "is AdamW in the file, and Adamax here", "another kind of optimizer"),
    ],
)
def test_another_optimizer_gets_a_diff_and_a_way_to_load_the_rest(make, ours, theirs):
    source, target = run(), run(make=make)
    for data, cause in ((pc.save(source), ours), (pc.load(pc.save(source)), theirs)):
        error = refused(target, data, strict=False)
        assert cause in str(error)
        assert paste_fix(error, state=target, f=data).ok


def test_a_frozen_layer():
    source, model = run(), tree(a=nn.Linear(3, 3).requires_grad_(False), b=nn.Linear(3, 3))
    target, data = run(model, steps=0), pc.save(source)
    error = refused(target, data)
    assert error.report.unexpected_keys == ["optimizer.a.weight", "optimizer.a.bias"]
    assert "frozen" in str(error)
    with pytest.warns(pc.CheckpointWarning):
        paste_fix(error, state=target, f=data)
    assert_same([model, moments(target)["b.bias"]], [source["model"], moments(source)["b.bias"]])
    assert "frozen" in str(refused(target, pc.load(data)))


def test_hardware_options_stay_the_targets_own():
    source, target = run(lr=0.3), run(steps=0, foreach=True)
    source["optimizer"].param_groups[0].update(capturable=True, fused=True)
    pc.load_into(target, pc.save(source))
    group = target["optimizer"].param_groups[0]
    assert (group["lr"], group["capturable"], group["fused"], group["foreach"]) == (0.3, False, None, True)
    step(target)


def test_state_keeps_its_values_exactly_unless_its_parameter_is_cast():
    source, target = (run(nn.Linear(2, 2).bfloat16(), steps=steps) for steps in (1, 0))
    own = {"master": torch.full((2,), 1.001), "count": torch.tensor(1001), "mode": "fast"}
    source["optimizer"].state[source["model"].bias].update(own)
    pc.load_into(target, pc.save(source))
    assert_same(moments(target), moments(source))

    wider = run(nn.Linear(2, 2).double(), steps=0)
    pc.load_into(wider, pc.save(source))
    assert [moments(wider)["bias"][key].dtype for key in ("exp_avg", "master")] == [torch.double, torch.float]
    step(wider)


def test_a_target_never_shares_memory_with_its_source():
    mapping = {name: each.state_dict() for name, each in run().items()}
    before, target = copy.deepcopy(mapping), run(steps=0)
    pc.load_into(target, mapping)
    step(target)
    assert_same(mapping, before)


def test_an_optimizer_built_on_meta_and_an_optimizer_alone():
    source = run()
    with torch.device("meta"):
        model = tree(a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    target, alone = run(model, steps=0), run(steps=0)
    pc.load_into(target, pc.save(source))
    with pytest.warns(pc.CheckpointWarning, match="Load both in one call"):
        pc.load_into(alone["optimizer"], pc.save(source))
    assert_same(moments(alone), moments(source))
    step(source)
    step(target)
    assert_same(model, source["model"])


class Fussy:
    def __init__(self):
        self.history = [1]

    def state_dict(self):
        return {"history": list(self.history)}

    def load_state_dict(self, state):
        self.history[:] = state["history"]
        if len(self.history) > 1:
            self.broken = True
            raise ValueError("too long")


def test_if_the_last_object_refuses_its_state_all_are_as_they_were():
    source, target = (scheduled(SCHEDULERS["StepLR"]) | {"last": Fussy()} for _ in range(2))
    list(rates(source, 3))
    list(rates(target, 1))
    source["last"].history.append(2)
    assert 'too long), from the entry "last"' in str(refused(target, pc.save(source)))
    assert not hasattr(target["last"], "broken")


def test_another_scheduler_is_refused():
    source, target = scheduled(SCHEDULERS["CosineAnnealingLR"]), scheduled(SCHEDULERS["StepLR"])
    assert "is CosineAnnealingLR in the file, and StepLR here" in str(refused(target, pc.save(source)))
    assert "lacks step_size" in str(refused(target, pc.load(pc.save(source))))


def test_a_scheduler_restored_without_its_optimizer_warns():
    source, target = scheduled(SCHEDULERS["StepLR"]), scheduled(SCHEDULERS["StepLR"])
    list(rates(source, 3))
    with pytest.warns(pc.CheckpointWarning, match="the two differ"):
        pc.load_into({"scheduler": target["scheduler"]}, pc.save(source))


def test_grad_scalers():
    def scaler(enabled, scale=2.0):
        return {"scaler": torch.amp.GradScaler("cpu", scale, enabled=enabled)}

    target = scaler(True)
    assert "disabled" in pc.load_into(target, pc.save(scaler(False))).notes[0]
    assert "disabled" in pc.load_into(scaler(False), pc.save(scaler(True))).notes[0]
    pc.load_into(target, pc.save(scaler(True, 64.0)))
    assert target["scaler"].get_scale() == 64


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_random_state_survives_any_map_location_and_plain_torch():
    pc.save({"rng": pc.RandomState()}, "x.pt")
    expected = draws()
    for loaded in ("x.pt", pc.load("x.pt", "meta"), torch.load("x.pt", weights_only=True)):
        pc.load_into({"rng": pc.RandomState()}, loaded)
        assert draws() == expected


@pytest.mark.skipif(TORCH < (2, 6), reason="torchdata needs a newer torch")
@pytest.mark.filterwarnings("ignore::UserWarning:torchdata")
def test_a_stateful_data_loader_goes_on_where_it_was():
    from torchdata.stateful_dataloader import StatefulDataLoader

    source, target = (StatefulDataLoader(range(20), 2, shuffle=True) for _ in range(2))
    batches = iter(source)
    next(batches)
    next(batches)
    pc.load_into({"data": target}, pc.save({"data": source}))
    assert_same(list(target), list(batches))


class Trainer:
    def __init__(self, steps):
        self.parts = run(steps=steps) | {"steps": steps}

    def state_dict(self):
        return dict(self.parts)

    def load_state_dict(self, state):
        self.parts = state


def test_modules_and_optimizers_inside_another_objects_state_are_loaded():
    source, target = Trainer(2), Trainer(0)
    pc.load_into({"trainer": target}, pc.save({"trainer": source}))
    assert_same(
        [target.parts["model"], moments(target.parts)], [source.parts["model"], moments(source.parts)]
    )
    assert target.parts["steps"] == 2


def test_matching_by_position_warns_when_the_layers_have_moved():
    mapping = {name: each.state_dict() for name, each in run().items()}
    with pytest.warns(pc.CheckpointWarning, match="may be swapped"):
        pc.load_into(run(tree(b=nn.Linear(3, 3), a=nn.Linear(3, 3))), mapping)
    assert pc.load_into(
        run(tree(a=nn.Linear(3, 3), b=nn.Linear(3, 3), new=nn.Linear(1, 1))), mapping, ignore="new.*"
    ).ok


def test_state_reaches_a_tied_parameter_through_any_name_and_through_a_load_hook():
    def tied():
        model = tree(a=nn.Linear(3, 3), b=nn.Linear(3, 3))
        model.b.weight = model.a.weight
        return model

    source, target = run(tied()), run(tied(), steps=0)
    pc.load_into(target, pc.save(source), ignore="a.weight")
    assert_same(moments(target), moments(source))

    old = run(quietly(nn.utils.weight_norm, nn.Linear(3, 2)))
    new = run(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), steps=0)
    pc.load_into(new, pc.save(old))
    assert_same(list(moments(new).values()), list(moments(old).values()))


def test_another_scheduler_inside_a_sequence_is_refused():
    def sequence(name):
        return scheduled(
            lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), SCHEDULERS[name](o)], [2])
        )

    assert "lacks step_size" in str(refused(sequence("StepLR"), pc.save(sequence("CosineAnnealingLR"))))


def test_a_learning_rate_stays_a_tensor_or_a_number():
    rate = torch.tensor(0.5)
    as_tensor, as_number = run(steps=0, lr=rate), run(steps=0, lr=0.25)
    data = pc.save(as_tensor)
    pc.load_into(as_tensor, pc.save(as_number))
    pc.load_into(as_number, data)
    assert as_tensor["optimizer"].param_groups[0]["lr"] is rate
    assert (rate, repr(as_number["optimizer"].param_groups[0]["lr"])) == (0.25, "0.5")


def test_state_that_would_overflow_is_refused_as_weights_are():
    source, target = run(nn.Linear(2, 2)), run(nn.Linear(2, 2).half(), steps=0)
    source["optimizer"].state[source["model"].bias]["exp_avg_sq"].fill_(1e5)
    for f in (pc.save(source), pc.load(pc.save(source))):
        assert not pc.diff(target, f).ok
        error = refused(target, f)
        assert "100000, which would overflow" in error.report.mismatched["optimizer.bias.exp_avg_sq"].cause


class Shadow:
    def __init__(self, values):
        self.values = values

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values.copy_(state["values"])


def test_an_overflow_in_another_objects_own_copy_is_refused():
    target = {"ema": Shadow(torch.zeros(2).half())}
    assert "overflow" in str(refused(target, {"ema": {"values": torch.full((2,), 1e5)}}))
    assert pc.load_into(target, {"ema": {"values": torch.ones(2)}}).ok


@pytest.mark.parametrize("by_torch", [False, True])
@pytest.mark.parametrize("dtype", [torch.float, torch.double])
def test_a_fresh_lazy_layer_resumes_with_its_optimizer(by_torch, dtype):
    source, target = run(nn.Linear(3, 2)), run(quietly(nn.LazyLinear, 2, dtype=dtype), steps=0)
    pc.load_into(
        target,
        saved({name: each.state_dict() for name, each in source.items()}) if by_torch else pc.save(source),
    )
    step(source)
    step(target)
    torch.testing.assert_close(moments(target), moments(source), check_dtype=False, rtol=1e-5, atol=1e-6)
    assert moments(target)["weight"]["exp_avg"].dtype is dtype


def test_a_model_and_its_average_can_be_swapped():
    model, average = tree(values=torch.zeros(2)), Shadow(torch.ones(2))
    pc.load_into({"model": model, "ema": average}, {"model": average.state_dict(), "ema": model.state_dict()})
    assert (model.values.tolist(), average.values.tolist()) == ([1, 1], [0, 0])


def test_an_optimizer_alone_follows_its_parameters_dtype():
    target = run(nn.Linear(2, 2).double(), steps=0)
    pc.load_into(target["optimizer"], run(nn.Linear(2, 2))["optimizer"].state_dict())
    step(target)
    assert moments(target)["bias"]["exp_avg"].dtype is torch.double


def test_a_parameter_that_a_hook_resizes_resumes_with_its_optimizer():
    def resize(module, state, *_):
        module.weight.data = torch.empty(state["weight"].shape, device=module.weight.device)

    source, target = run(nn.Embedding(5, 2)), run(nn.Embedding(3, 2), steps=0)
    target["model"]._register_load_state_dict_pre_hook(resize, with_module=True)
    pc.load_into(target, pc.save(source))
    assert_same([target["model"], moments(target)], [source["model"], moments(source)])
