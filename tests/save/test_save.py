import collections
import io
import json
import os
import pathlib
import threading
import zipfile

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import DATA, TORCH, Holder, Net, assert_same, python, quietly, refused, scrambled, tree


def torch_load(f, **options):
    return quietly(torch.load, f, weights_only=True, **options)


def savable(dtype):
    try:
        quietly(torch.save, quietly(torch.empty, 1, dtype=dtype), io.BytesIO())
    except Exception:
        return False
    return not str(dtype).startswith("torch.q")


DTYPES = sorted(filter(savable, {v for v in vars(torch).values() if isinstance(v, torch.dtype)}), key=str)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_round_trips_bit_for_bit(dtype):
    raw = torch.randint(2 if dtype is torch.bool else 256, (4, 6 * dtype.itemsize), dtype=torch.uint8)
    pc.save({"whole": raw.view(dtype), "gaps": raw.clone().view(dtype)[:, ::2]}, "x.pt")
    target = tree(whole=torch.zeros_like(raw).view(dtype))
    pc.load_into(target, "x.pt", ignore="gaps")
    assert torch.equal(target.whole.view(torch.uint8), raw)
    for loaded in (
        pc.load("x.pt"),
        pc.load("x.pt", mmap=True),
        torch_load("x.pt"),
        torch_load("x.pt", mmap=True),
    ):
        assert loaded["whole"].dtype is dtype
        assert torch.equal(loaded["whole"].view(torch.uint8), raw)
        assert torch.equal(loaded["gaps"].view(torch.uint8), raw.view(4, 6, -1)[:, ::2].reshape(4, -1))


def per_channel():
    scales, zeros = torch.rand(3).double() + 0.1, torch.tensor([0, 1, 2])
    return torch.quantize_per_channel(torch.randn(3, 4), scales, zeros, 0, torch.qint8)


KINDS = {
    "scalar": lambda: torch.tensor(1.5),
    "empty": lambda: torch.empty(0, 3),
    "transposed": lambda: torch.randn(3, 4).t(),
    "strided": lambda: torch.randn(5, 8)[1:, ::3],
    "expanded": lambda: torch.randn(1, 3).expand(4, 3),
    "unfolded": lambda: torch.randn(8).unfold(0, 3, 1),
    "channels_last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "five_dimensions": lambda: torch.randn(2, 1, 3, 1, 300),
    "conjugate": lambda: torch.randn(3, dtype=torch.cfloat).conj(),
    "negative": lambda: torch.randn(3, dtype=torch.cfloat).conj().imag,
    "large_with_gaps": lambda: torch.randn(700, 2, 400)[:, 0],
    "coo": lambda: torch.eye(3).to_sparse(),
    "csr": lambda: torch.eye(3).to_sparse_csr(),
    "bsc": lambda: torch.eye(4).to_sparse_bsc((2, 2)),
    "quantized": lambda: torch.quantize_per_tensor(torch.randn(3, 4), 0.1, 3, torch.quint8),
    "per_channel": per_channel,
}


@pytest.mark.filterwarnings("ignore:.*quantize.*deprecated")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tensor_round_trips(kind):
    tensor, target = quietly(KINDS[kind]), tree(x=quietly(KINDS[kind]))
    pc.save({"x": tensor}, "x.pt")
    assert_same(pc.load("x.pt")["x"], tensor)
    assert_same(torch_load("x.pt")["x"], tensor)
    assert_same(torch_load("x.pt", mmap=True)["x"], tensor)
    pc.load_into(target, "x.pt")
    assert_same(target.x, tensor)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_tensor_round_trips():
    tensor = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(1, 3)])
    assert_same(pc.load(pc.save(tensor)), tensor)


def test_shared_tensors_stay_shared():
    base = torch.arange(100.0)
    parameter = nn.Parameter(base[10:20])
    pc.save({"a": base[10:20], "b": base[15:30], "p": parameter, "same": parameter}, "x.pt")
    for loaded in (pc.load("x.pt"), torch_load("x.pt")):
        loaded["b"][0] = -1
        assert loaded["a"][5] == loaded["p"][5] == -1
        assert loaded["p"] is loaded["same"]
        assert type(loaded["p"]) is nn.Parameter
        assert loaded["p"].requires_grad


@pytest.mark.parametrize("view", [lambda x: x[5], lambda x: x[:, 5]])
def test_a_lone_view_is_stored_without_the_rest(view):
    tensor = view(torch.randn(1000, 1000))
    data = pc.save(tensor)
    assert len(data) < 6000
    assert_same(pc.load(data), tensor)


def test_one_storage_as_two_dtypes_is_stored_apart_with_a_warning():
    z = torch.randn(3, dtype=torch.cfloat)
    with pytest.warns(pc.CheckpointWarning, match="real.*stored apart"):
        pc.save({"z": z, "real": z.real}, "x.pt")
    assert_same(torch_load("x.pt"), {"z": z, "real": z.real})


def test_wrappers_are_removed_at_every_depth_and_the_model_is_left_alone():
    net = scrambled(Net())
    model = nn.DataParallel(Holder(nn.DataParallel(net)))
    keys = list(model.state_dict())
    Pair = collections.namedtuple("Pair", "a b")
    with pytest.warns(pc.CheckpointWarning, match="Pair"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "Pair", Pair)
        pc.save(Pair(model, 1))
    pc.save({"all": [(model,)], "raw": model.state_dict()}, "x.pt")

    loaded = torch_load("x.pt")
    assert_same(loaded["all"][0][0], Holder(net))
    assert loaded["all"][0][0]._metadata == Holder(net).state_dict()._metadata
    assert list(loaded["raw"]) == list(model.state_dict()) == keys
    record = json.loads(zipfile.ZipFile("x.pt").read("archive/portable_ckpt.json"))
    assert record["modules"] == [
        {
            "path": ["all", 0, 0],
            "class": "Holder",
            "wrappers": [["", "DataParallel"], ["model", "DataParallel"]],
        }
    ]


def test_cycles_and_shared_containers_survive_beside_a_module():
    state = {"model": Net(), "log": (shared := [1]), "again": shared}
    state["self"] = state
    loaded = pc.load(pc.save(state))
    assert loaded["self"] is loaded
    assert loaded["log"] is loaded["again"]
    assert isinstance(state["model"], Net)


def test_bytes_do_not_depend_on_the_process_the_name_or_the_destination():
    script = """
        import sys, torch, portable_ckpt as pc
        torch.manual_seed(0)
        text = "ab" if sys.argv[1] == "a.pt" else "".join(["a", "b"])
        state = {"model": torch.nn.Linear(400, 400), "set": {"x", "y", "z", (1, "q")}, "texts": ["ab", text]}
        pc.save(state, sys.argv[1])
        assert pc.save(state) == open(sys.argv[1], "rb").read()
    """
    python(script, "a.pt", PYTHONHASHSEED="1")
    python(script, "other.ckpt", PYTHONHASHSEED="2")
    with open("a.pt", "rb") as a, open("other.ckpt", "rb") as b:
        assert a.read() == b.read()
    assert zipfile.ZipFile("a.pt").testzip() is None


def test_torch_reads_it_without_us():
    pc.save(nn.DataParallel(Net()), "net.pt")
    output = python("""
        import sys, torch
        sys.modules["portable_ckpt"] = None
        a, b = torch.load("net.pt", weights_only=True), torch.load("net.pt", weights_only=True, mmap=True)
        assert all(torch.equal(a[key], b[key]) for key in a)
        print(*a)
    """)
    assert output.split() == list(Net().state_dict())


@pytest.mark.skipif(TORCH < (2, 6), reason="older releases refuse bytes and sets")
def test_plain_values_are_spelled_so_that_torch_accepts_them():
    values = [
        b"",
        b"\xff",
        bytearray(b"a"),
        {1, 2},
        1j,
        torch.Size([2]),
        torch.half,
        torch.device("cpu"),
        10**30,
    ]
    assert torch_load(io.BytesIO(pc.save(values))) == values


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_other_protocols_are_honoured(protocol):
    state = {"x": torch.ones(2), "big": b"a" * 100_000, "set": {1}}
    pc.save(state, "x.pt", pickle_protocol=protocol)
    assert zipfile.ZipFile("x.pt").read("archive/data.pkl")[1] == protocol
    assert_same(pc.load("x.pt"), state)
    assert_same(quietly(torch.load, "x.pt", weights_only=False), state)


def test_what_cannot_be_pickled_is_named_and_the_old_file_survives():
    pc.save({"good": 1}, "x.pt")
    with pytest.raises(pc.CheckpointError, match=r'"config\.locks\.1" cannot be pickled'):
        pc.save({"w": torch.ones(1), "config": {"locks": [None, threading.Lock()]}}, "x.pt")
    assert pc.load("x.pt") == {"good": 1}
    assert os.listdir() == ["x.pt"]


def test_tensors_without_data_are_refused_by_name():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta"))
    with pytest.raises(pc.CheckpointError, match=r"1\.weight, 1\.bias"):
        pc.save(model, "x.pt")
    assert not os.listdir()
    torch.save(model.state_dict(), "x.pt")
    assert set(refused(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), "x.pt").report.mismatched) == {
        "1.weight",
        "1.bias",
    }


class Config:
    pass


def test_one_warning_at_the_callers_line_lists_what_load_will_not_bring_back():
    with pytest.warns(pc.CheckpointWarning, match=r"test_save\.Config.*torch\.optim.*Adam") as caught:
        pc.save({"a": Config(), "b": torch.optim.Adam, "fine": collections.deque([range(3)])})
    assert [warning.filename for warning in caught] == [__file__]


def test_pickle_modules_stores_the_bare_module():
    model = nn.DataParallel(Holder(nn.DataParallel(scrambled(Net()))))
    pc.save(model, "x.pt", pickle_modules=True)
    loaded = torch.load("x.pt", weights_only=False)
    assert (type(loaded), type(loaded.model)) == (Holder, Net)
    assert_same(loaded.model, model.module.model.module)
    assert isinstance(model.module.model, nn.DataParallel)


def test_a_caller_who_may_expect_a_module_is_told():
    with pytest.warns(pc.CheckpointWarning, match="load_into.*pickle_modules"):
        assert "conv.weight" in pc.load(pc.save(Net()), weights_only=False)


def test_destinations(tmp_path):
    pc.save(1, tmp_path / "new" / "folders" / "x.pt")
    with open("stream.pt", "wb") as stream:
        assert pc.save(1, stream) is None
    assert pc.load("new/folders/x.pt") == pc.load("stream.pt") == 1
    for wrong in (None, 3, "", io.StringIO()):
        with pytest.raises(TypeError):
            pc.save(1, wrong)


@pytest.mark.parametrize("option", [{"pickle_protocol": 1}, {"pickle_module": json}])
def test_torchs_other_arguments_are_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        pc.save(1, "x.pt", **option)


def test_golden_files_of_format_version_1():
    model, twin = Net(), Net()
    optimizer = torch.optim.SGD([model.head.bias, model.head.weight], lr=1)
    report = pc.load_into({"model": model, "optimizer": optimizer}, DATA / "golden" / "format-1.pt")
    for index, tensor in enumerate(model.state_dict().values()):
        assert tensor.flatten().tolist() == [index + n for n in range(tensor.numel())]
    assert optimizer.state[model.head.bias]["momentum_buffer"].tolist() == [7, 8]
    assert (report.extra["epoch"], report.extra["half"].tolist()) == (3, [0.5, 1.5])
    pc.load_into(twin, DATA / "golden" / "format-1.safetensors")
    assert_same(twin, model)
    assert_same(pc.load(DATA / "golden" / "format-1.sharded"), pc.load(DATA / "golden" / "format-1.pt"))


def test_a_newer_format_version_says_to_upgrade():
    pc.save(1, "x.pt")
    with zipfile.ZipFile("x.pt") as old, zipfile.ZipFile("new.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"format_version":1', b'"format_version":99'))
    with pytest.raises(pc.FormatError, match=r"version 99.*Upgrade"):
        pc.load("new.pt")


def test_paths_are_taken_as_a_person_means_them(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    pc.save(Net(), "~/runs/a.pt")
    pc.save(Net(), "~/runs/b", sharded=True)
    pc.save_async(Net(), pathlib.Path("~/runs/M.SAFETENSORS")).result()
    assert os.listdir() == ["home"]
    formats = [pc.inspect(f"~/runs/{name}").format for name in ("a.pt", "b", "M.SAFETENSORS")]
    assert formats == ["torch zip", "sharded folder", "safetensors"]
    with pytest.raises(pc.CheckpointError, match=r"x\.SafeTensors.*Choose one"):
        pc.save(Net(), "x.SafeTensors", sharded=True)


def test_a_folder_pickles_modules_as_a_file_does():
    model = nn.DataParallel(scrambled(Net()))
    pc.save({"model": model}, "ck", sharded=True, pickle_modules=True)
    loaded = pc.load("ck", weights_only=False)["model"]
    assert type(loaded) is Net
    assert_same(loaded, model.module)


class Pairs(dict):
    def __reduce__(self):
        return Pairs, (list(self.items()),)


class Listing(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, list(value) if isinstance(value, tuple) else value)


@pytest.mark.parametrize("cls", [Pairs, Listing, collections.OrderedDict])
def test_a_folder_keeps_the_tensors_of_any_subclass_of_dict(cls):
    state = {"inner": cls(a=torch.randn(2))}
    quietly(pc.save, state, "ck", sharded=True)
    assert_same(pc.load("ck", weights_only=False), state)


def test_a_folder_keeps_strides_and_stores_no_repeats():
    state = {
        "expanded": torch.ones(1, 20_000).expand(20_000, 20_000),
        "last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        **dict.fromkeys(map(str, range(50)), b"x" * 100_000),
    }
    pc.save(state, "ck", sharded=True)
    loaded = pc.load("ck")
    assert [loaded[key].stride() for key in ("expanded", "last")] == [(0, 1), state["last"].stride()]
    assert sum(path.stat().st_size for path in pathlib.Path("ck").iterdir()) < 500_000


def test_a_released_folder_with_no_chunks_opens_whole():
    loaded = pc.load(DATA / "golden" / "format-1.no-chunks")
    assert {key: value.tolist() for key, value in loaded.items()} == {"weight": [[1, 2]], "bias": [3]}


def test_a_plain_save_adds_only_its_settings_to_what_the_release_wrote():
    state = {"model": nn.DataParallel(Net()), "epoch": 3, "half": torch.tensor([0.5, 1.5]).bfloat16()}
    state["optimizer"] = torch.optim.SGD(state["model"].module.head.parameters(), lr=0.5, momentum=0.9)
    pc.load_into(
        {name: state[name] for name in ("model", "optimizer")}, golden := DATA / "golden" / "format-1.pt"
    )
    if pc.inspect(golden).notes != pc.inspect(pc.save(0)).notes:
        pytest.skip("a file records the releases that wrote it")
    ours, theirs = (
        {name: file.read(name) for name in file.namelist()}
        for file in map(zipfile.ZipFile, (io.BytesIO(pc.save(state)), io.BytesIO(golden.read_bytes())))
    )
    record, earlier = (json.loads(members.pop("archive/portable_ckpt.json")) for members in (ours, theirs))
    assert list(ours.items()) == list(theirs.items())
    assert record == earlier | {name: record[name] for name in ("settings", "setting_sets")}


@pytest.mark.parametrize("sharded", [False, True])
def test_a_path_through_a_missing_folder_opens_afterwards(sharded):
    pc.save({"epoch": 3}, "missing/../e", sharded=sharded)
    assert pc.load("missing/../e") == {"epoch": 3}
