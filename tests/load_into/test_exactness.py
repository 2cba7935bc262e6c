"""Data loaders, bare tensors and generators resume exactly, and a setting that a load replaces is noted."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import portable_ckpt as pc

from support import assert_same, quietly


class Noisy(torch.utils.data.Dataset):
    """It draws numbers wherever it runs. In a worker, it keeps their state as the docs say."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(())

    def state_dict(self):
        return {"random": torch.get_rng_state()} if torch.utils.data.get_worker_info() else {}

    def load_state_dict(self, state):
        if state:
            torch.set_rng_state(state["random"])


def loading(seed, workers, order, **options):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    torch.manual_seed(seed)
    if order == "own generator":
        options["generator"] = torch.Generator().manual_seed(seed)
    elif order == "by epoch":
        options["sampler"] = torch.utils.data.DistributedSampler(Noisy(), 1, 0)
    loader = quietly(
        stateful.StatefulDataLoader, Noisy(), 4, order != "by epoch", num_workers=workers, **options
    )
    return {"rng": pc.RandomState(), "loader": loader}


def batches(state, epoch=0):
    for number in itertools.count(epoch):
        getattr(state["loader"].sampler, "set_epoch", lambda _: None)(number)
        for batch in state["loader"]:
            yield number, batch + torch.rand(())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:This DataLoader will create")
@pytest.mark.parametrize("order", ["shuffled", "own generator", "by epoch"])
@pytest.mark.parametrize(("workers", "done"), [(0, 0), (0, 1), (0, 3), (0, 5), (2, 3), (2, 5)])
def test_a_loader_goes_on_exactly_from_any_batch(workers, done, order):
    stream = batches(first := loading(0, workers, order))
    epoch = max((number for number, _ in itertools.islice(stream, done)), default=0)
    saved = pc.save(first)
    expected = list(itertools.islice(stream, 5))
    report = pc.load_into(second := loading(1, workers, order), saved)
    assert_same(list(itertools.islice(batches(second, epoch), 5)), expected)
    assert report.notes == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:This DataLoader will create")
def test_workers_whose_numbers_cannot_be_restored_are_noted():
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    loader = quietly(stateful.StatefulDataLoader, range(4), num_workers=1)
    assert "in the workers" in pc.load_into(loader, pc.save(loader)).notes[0]


def entries(seed):
    torch.manual_seed(seed)
    model, temperature = nn.Linear(2, 2), nn.Parameter(torch.rand(()))
    optimizer = torch.optim.Adam([*model.parameters(), temperature])
    (model(torch.randn(2)) * temperature).sum().backward()
    optimizer.step()
    others = {
        "count": torch.tensor(seed),
        "lists": [torch.randn(3)],
        "torch": torch.Generator().manual_seed(seed),
    }
    others |= {"numpy": np.random.default_rng(seed), "philox": np.random.Generator(np.random.Philox(seed))}
    return {"model": model, "temperature": temperature, "optimizer": optimizer, **others}


def drawn(state):
    return [
        torch.rand(2, generator=state["torch"]),
        state["numpy"].random(),
        state["numpy"].spawn(1)[0].random(),
        state["philox"].random(),
    ]


@pytest.mark.parametrize("how", ["file", "folder", "mapping"])
def test_bare_tensors_and_generators_are_entries(how):
    source, target = entries(0), entries(1)
    pc.save(source, "x", sharded=how == "folder")
    temperature, expected = target["temperature"], drawn(source)
    assert pc.diff(target, "x").ok
    assert pc.load_into(target, pc.load("x") if how == "mapping" else "x").extra == {}
    assert target["temperature"] is temperature and temperature.requires_grad
    assert_same([drawn(target), drawn(pc.load("x"))], [expected] * 2)
    for name in ("temperature", "count", "lists"):
        assert_same(target[name], source[name])
    assert_same(target["optimizer"].state_dict(), source["optimizer"].state_dict())
    assert how != "file" or torch.load("x", weights_only=True).keys() == source.keys()


@pytest.mark.parametrize(
    "wrong",
    [
        {"count": torch.ones(2)},
        {"count": 1},
        {"count": torch.tensor(0.5)},
        {"numpy": torch.Generator()},
        {"philox": np.random.default_rng()},
    ],
)
def test_they_are_loaded_all_or_not_at_all(wrong):
    target = entries(1)
    with pytest.raises(pc.MismatchError, match=next(iter(wrong))):
        pc.load_into(target, pc.save(entries(0) | wrong))
    before = entries(1)
    assert_same(
        *([drawn(each), each["temperature"], each["count"], each["model"]] for each in (target, before))
    )


def test_a_generator_under_two_names_is_one_and_a_state_dict_is_no_target():
    loaded = pc.load(pc.save({"a": (generator := torch.Generator()), "b": [generator]}))
    assert loaded["a"] is loaded["b"][0]
    with pytest.raises(TypeError, match="module itself"):
        pc.load_into({"model": nn.Linear(2, 2).state_dict(), "rng": generator}, {})


def test_a_rate_that_a_plateau_has_lowered_is_no_setting():
    source, target = (
        scheduled(lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=0)) for _ in range(2)
    )
    source["scheduler"].step(1)
    source["scheduler"].step(2)
    assert "replaces" not in str(pc.load_into(target, pc.save(source)))
    assert target["optimizer"].param_groups[0]["lr"] < 1e-3


def test_tensors_that_are_swapped_or_tied():
    a, b = torch.zeros(2), torch.ones(2)
    pc.load_into({"a": a, "b": b}, {"a": b, "b": a})
    assert (a.tolist(), b.tolist()) == ([1, 1], [0, 0])
    model = nn.Linear(2, 2)
    with pytest.raises(pc.MismatchError, match="tied"):
        pc.load_into({"model": model, "bias": model.bias}, {"model": nn.Linear(2, 2), "bias": a})


def scheduled(make, **options):
    optimizer = torch.optim.AdamW(nn.Linear(2, 2).parameters(), **options)
    return {"optimizer": optimizer, "scheduler": make(optimizer)}


SCHEDULERS = {
    "cosine": lambda length: lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length),
    "one cycle": lambda length: lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=length),
    "chained": lambda length: (
        lambda optimizer: lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, length)])
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_setting_that_the_load_replaces_is_noted_and_progress_is_not(name):
    source = scheduled(SCHEDULERS[name](10), weight_decay=0.01)
    for _ in range(3):
        source["optimizer"].step()
        source["scheduler"].step()
    saved = pc.save(source)
    assert "replaces" not in str(pc.load_into(scheduled(SCHEDULERS[name](10), weight_decay=0.01), saved))
    notes = " ".join(pc.load_into(scheduled(SCHEDULERS[name](20), weight_decay=0.5), saved).notes)
    assert "weight_decay (0.5 becomes 0.01)" in notes
    assert " (20 becomes 10)" in notes
