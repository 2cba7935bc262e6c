"""Our two functions in the place of torch's."""

import copy
import mmap
import os
import pickle
import types
import zipfile

import pytest
import torch
from torch import nn, serialization

import portable_ckpt as pc

from support import TORCH, Net, assert_same, flip_bit, posix_only

has_settings = pytest.mark.skipif(TORCH < (2, 7), reason="the settings are newer")


def test_they_can_be_assigned_to_torchs_names(monkeypatch):
    monkeypatch.setattr(torch, "save", pc.save)
    monkeypatch.setattr(torch, "load", pc.load)
    model = Net()
    for twin in (
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ):  # torch pickles a storage by saving it
        assert_same(twin, model)
    torch.save(model.state_dict(), "x.pt")
    assert_same(torch.load("x.pt"), model)


@pytest.mark.parametrize(
    "option", [{"_use_new_zipfile_serialization": False}, {"_disable_byteorder_record": True}], ids=str
)
def test_what_torch_encodes_is_still_captured_and_atomic(option):
    pc.save({"model": nn.DataParallel(model := Net()).cpu()}, "new/x.pt", **option)
    assert zipfile.is_zipfile("new/x.pt") == ("_disable_byteorder_record" in option)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pc.save([torch.ones(9), lambda: 1], "new/x.pt", **option)
    assert os.listdir("new") == ["x.pt"]
    assert_same(torch.load("new/x.pt", weights_only=True), {"model": model})
    for path, other in (("x.safetensors", {}), ("x.pt", {"dtype": torch.half})):
        with pytest.raises(ValueError, match=f"{next(iter(option))}.*cannot go with"):
            pc.save(model, path, **option, **other)


def test_an_empty_storage_under_two_dtypes_in_the_old_format():
    tensors = [empty := torch.empty(0), empty.view(torch.int32)]
    assert_same(pc.load(pc.save(tensors, _use_new_zipfile_serialization=False)), tensors)


def test_another_pickle_module_saves_and_for_a_trusting_caller_loads():
    dill = pytest.importorskip("dill")
    pc.save({"weight": torch.ones(3), "double": lambda x: 2 * x}, "x.pt", dill)
    loaded = pc.load("x.pt", pickle_module=dill, weights_only=False)
    assert loaded["double"](loaded["weight"]).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="weights_only=False"):
        pc.load("x.pt", pickle_module=dill)
    flip_bit("x.pt")
    with pytest.raises(pc.FormatError, match="weight"):
        pc.load("x.pt", pickle_module=dill, weights_only=False)


def test_its_unpickler_finds_the_classes_and_an_absent_device_is_still_mapped(monkeypatch):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return dict if name == "Net" else super().find_class(module, name)

    monkeypatch.setattr(serialization, "location_tag", lambda _: "absent:3")
    torch.save([Net, torch.ones(1)], "x.pt")
    module = types.SimpleNamespace(__name__="own", Unpickler=Unpickler, load=pickle.load)
    assert_same(pc.load("x.pt", None, module, weights_only=False), [dict, torch.ones(1)])


@has_settings
def test_the_settings_for_saving():
    from torch.utils.serialization import config

    state = {"a": torch.ones(3), "b": torch.ones(5)}
    with config.patch({"save.compute_crc32": False, "save.storage_alignment": 4096}):
        pc.save(state, "x.pt")
        (run := pc.Run("run")).save(state, 1).result()
    assert (pc.inspect("x.pt").checksummed, pc.inspect(run.latest).checksummed) == (False, True)
    assert_same([loaded := pc.load("x.pt", mmap=True), torch.load("x.pt")], [state] * 2)
    assert [tensor.data_ptr() % 4096 for tensor in loaded.values()] == [0, 0]
    with serialization.skip_data():
        pc.save(state, "x.pt")
        for call in (lambda: pc.save_async(state, "y.pt"), lambda: pc.load("x.pt")):
            with pytest.raises((pc.CheckpointError, ValueError), match="skip_data"):
                call()
    assert_same(
        [torch.load("x.pt"), pc.load("x.pt")], [{name: 0 * tensor for name, tensor in state.items()}] * 2
    )
    assert not pc.inspect("x.pt").checksummed


@has_settings
@posix_only
def test_the_settings_for_loading():
    from torch.utils.serialization import config

    torch.save(torch.tensor([1], dtype=torch.int16), "new.pt")
    with zipfile.ZipFile("new.pt") as new, zipfile.ZipFile("x.pt", "w") as old:  # as before torch 2.1
        for name in (name for name in new.namelist() if not name.endswith("byteorder")):
            old.writestr(name, new.read(name))
    with config.patch({"load.endianness": serialization.LoadEndianness.BIG}):
        assert pc.load("x.pt") == torch.load("x.pt") == 256
    with config.patch({"load.mmap": True}):
        assert [pc.load("new.pt", mmap=given).untyped_storage().resizable() for given in (None, False)] == [
            False,
            True,
        ]
        with (
            config.patch({"load.mmap_flags": mmap.MAP_SHARED}),
            pytest.raises(ValueError, match="MAP_SHARED"),
        ):
            pc.load("x.pt")


def test_a_registered_package_restores_its_own_storages(monkeypatch):
    monkeypatch.setattr(serialization, "_package_registry", list(serialization._package_registry))
    seen = []
    serialization.register_package(99, lambda _: None, lambda storage, tag: seen.append(tag) or storage)
    pc.load(pc.save(torch.ones(1)))
    monkeypatch.setattr(serialization, "location_tag", lambda _: "theirs:1")
    torch.save(torch.ones(1), "x.pt")
    assert (pc.load("x.pt"), seen) == (1, ["theirs:1"])


class Batch:
    def __init__(self):
        self.values, self.kind = torch.ones(2), Net

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def test_an_object_with_a_state_dict_is_pickled_whole_if_its_class_is_named():
    for others in ({}, {"model": Net()}):
        with pytest.warns(pc.CheckpointWarning) as caught:
            pc.load(pc.save({"batch": Batch(), **others}), weights_only=False)
        assert "classes=[Batch]" in str(caught[-1].message)
    assert type(pc.load(pc.save({"batch": Batch()}, classes=[Batch]), weights_only=False)["batch"]) is Batch
    with pytest.warns(pc.CheckpointWarning, match="Net"):
        pc.save([Net, Batch()], classes=[Batch])


def test_no_advice_would_trust_getattr():
    state = {"values": Batch().state_dict}
    with pytest.raises(pc.MismatchError, match="holds a method or a function") as caught:
        pc.load_into(Batch(), pc.save(state, pickle_modules=True))
    assert "classes=" not in str(caught.value)
    with pytest.warns(pc.CheckpointWarning) as warned:
        opaque = pc.load(pc.save(state))["values"]
    with pytest.raises(pc.CheckpointError) as used:
        opaque()
    assert ["classes=" in str(text) for text in (*(w.message for w in warned), used.value)] == [False] * 3


def test_a_state_in_place_of_an_object_is_warned_of_whoever_pickles():
    dill = pytest.importorskip("dill")
    with pytest.warns(pc.CheckpointWarning, match="only the state dict of the model"):
        pc.load(pc.save(Net()), pickle_module=dill, weights_only=False)
    for obj, option in (
        (Net(), {"pickle_module": dill}),
        (Batch(), {"_use_new_zipfile_serialization": False}),
    ):
        with pytest.warns(pc.CheckpointWarning, match=rf"classes=\[{type(obj).__name__}\]"):
            pc.save(obj, **option)
        assert type(pc.load(pc.save(obj, classes=[type(obj)], **option), weights_only=False)) is type(obj)
