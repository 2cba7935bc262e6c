import itertools

import pytest
import torch
from torch import nn

import portable_ckpt as pc
from portable_ckpt._devices import Machine, remap, resolve, resolve_all
from portable_ckpt._state.moving import retarget

from support import SAMPLES, Net, refused

LAPTOP, MAC, TWO = Machine(), Machine({"mps": 1}), Machine({"cuda": 2})
MACHINES = [LAPTOP, *(Machine({kind: n}) for kind in ("cuda", "xpu", "mps") for n in (1, 2, 3, 8))]


@pytest.mark.parametrize(
    ("saved", "machine", "expected"),
    [
        ("cuda:1", TWO, "cuda:1"),
        ("cuda:3", TWO, "cuda:1"),
        ("cuda", TWO, "cuda:0"),
        ("cpu", TWO, "cpu"),
        ("cuda:3", LAPTOP, "cpu"),
        ("cuda:0", MAC, "cpu"),
        ("mps", MAC, "mps:0"),
        ("npu:5", TWO, "cpu"),
        ("xpu:2", Machine({"cuda": 1, "xpu": 2}), "xpu:0"),
    ],
)
def test_remap(saved, machine, expected):
    assert str(remap(saved, machine)) == expected


def test_any_saved_device_lands_on_one_that_exists_and_a_named_one_is_never_substituted():
    for machine, kind, index in itertools.product(MACHINES, ("cuda", "xpu", "mps"), range(10)):
        name, present = f"{kind}:{index}", str(machine).split(", ")
        assert str(remap(name, machine)) in present
        if name in present:
            assert str(remap(name, machine)) == str(resolve(name, machine)) == name
        else:
            with pytest.raises(pc.DeviceError, match=str(machine)):
                resolve(name, machine)


@pytest.mark.parametrize(
    ("wanted", "machine", "expected"),
    [
        ("auto", LAPTOP, "cpu"),
        ("auto", MAC, "mps:0"),
        ("auto", Machine({"cuda": 4}, current=2), "cuda:2"),
        ("auto", Machine({"cuda": 4}, local_rank=3), "cuda:3"),
        ("auto", Machine({"cuda": 4}, current=1, local_rank=0), "cuda:1"),
        ("auto", Machine({"cuda": 4}, current=2, local_rank=3), "cuda:2"),
        ("auto", Machine({"cuda": 1}, local_rank=3), "cuda:0"),
        ("cuda", Machine({"cuda": 4}, current=2), "cuda:2"),
        (1, Machine({"xpu": 2}), "xpu:1"),
        (torch.device("cpu"), TWO, "cpu"),
    ],
)
def test_resolve(wanted, machine, expected):
    assert str(resolve(wanted, machine)) == expected


@pytest.mark.parametrize("wanted", [2, -1, "gpu", "cuda:x", "cuda:"])
def test_devices_that_do_not_exist(wanted):
    with pytest.raises(pc.DeviceError):
        resolve(wanted, TWO)


def test_devices_for_wrap():
    def names(wanted, machine, distributed=False):
        return [str(device) for device in resolve_all(wanted, machine, distributed=distributed)]

    assert names("auto", TWO) == ["cuda:0", "cuda:1"]
    assert names([1, "cuda:0"], TWO) == ["cuda:1", "cuda:0"]
    assert names("auto", LAPTOP) == names(["cpu", "cpu"], TWO) == ["cpu"]
    rank = Machine({"cuda": 2}, local_rank=1)
    assert names("auto", rank, distributed=True) == names("auto", rank) == ["cuda:1"]
    assert (names("auto", MAC), names("auto", MAC, distributed=True)) == (["mps:0"], ["cpu"])
    for wanted, distributed in (([], False), (["cpu", 0], False), ([0, 1], True)):
        with pytest.raises(pc.DeviceError):
            names(wanted, TWO, distributed)


@pytest.mark.parametrize(
    ("machine", "ids"), [(TWO, [0, 1]), (Machine({"cuda": 1}), [0]), (Machine({"cuda": 8}), [0, 1, 2, 3])]
)
def test_a_data_parallel_from_four_gpus_is_pointed_at_those_present(machine, ids):
    wrapper = nn.DataParallel(nn.Identity())
    vars(wrapper).update(device_ids=[0, 1, 2, 3], output_device=3, src_device_obj=torch.device("cuda:0"))
    retarget(wrapper, lambda saved: remap(saved, machine))
    assert (wrapper.device_ids, wrapper.output_device, str(wrapper.src_device_obj)) == (
        ids,
        ids[-1],
        "cuda:0",
    )


def test_map_location_as_in_torch():
    path, seen = SAMPLES / "py311-torch2.13.0" / "dp_state_dict.pth", set()

    def device(map_location):
        return pc.load(path, map_location)["module.conv.bias"].device.type

    assert device({"cuda:3": "meta"}) == device("meta") == "meta"
    assert device(lambda storage, saved: seen.add(saved) or storage) == "cpu"
    assert seen == {"cuda:3"}
    for absent in ("cuda:99", {"cuda:3": "cuda:99"}):
        with pytest.raises(pc.DeviceError, match="cuda:99"):
            device(absent)
    refused(Net(), path, pc.DeviceError, device="cuda:99")


@pytest.mark.parametrize("cpu", ["cpu", "cpu:0", torch.device("cpu")])
def test_a_call_for_the_cpu_never_asks_about_an_accelerator(monkeypatch, cpu):
    path, model, asked = SAMPLES / "py311-torch2.13.0" / "dp_state_dict.pth", Net(), []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name in ("is_available", "device_count"):
        monkeypatch.setattr(torch.cuda, name, lambda name=name: asked.append(name))
    pc.load(path, cpu)
    pc.load(path, {"cuda:3": cpu})
    pc.load_into(model, path, device=cpu)
    pc.save({"model": pc.wrap(pc.wrap(model, cpu), [cpu]), "rng": pc.RandomState()})
    assert asked == []
    pc.load(path)
    assert asked


@pytest.mark.parametrize(
    ("rank", "held", "expected"),
    [(0, {0: 1, 2: 9}, 0), (1, {1: 1, 3: 9}, 1), (1, {2: 1, 3: 9}, 3), (1, {}, 1)],
)
def test_a_rank_with_several_devices_sends_from_its_own(rank, held, expected, monkeypatch):
    from portable_ckpt import _devices

    monkeypatch.setattr(_devices, "this_machine", lambda: _devices.Machine({"cuda": 4}, 0, rank))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: held.get(index, 0))
    assert _devices.own_device("cuda").index == expected


def test_a_load_of_random_state_that_names_the_cpu_asks_about_no_accelerator(monkeypatch):
    saved, expected = pc.save({"rng": pc.RandomState()}), torch.rand(1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("it has asked"))
    pc.load_into({"rng": pc.RandomState()}, saved, device="cpu")
    assert torch.rand(1) == expected
