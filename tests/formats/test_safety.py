"""Hostile files: they run nothing, reach outside nothing, and fail quickly."""

import builtins
import decimal
import gzip
import json
import os
import pickle
import struct
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import linux_only, python, quietly, tree
from support.specimens import saved, stream, unzipped, zipped

pytestmark = pytest.mark.filterwarnings("ignore::portable_ckpt.CheckpointWarning")


class Reduces:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def every_verb(data):
    for verb in (pc.load, pc.inspect, lambda f: pc.load_into(nn.Linear(1, 1), f), lambda f: pc.diff(f, f)):
        try:
            str(verb(data))
        except pc.CheckpointError as error:
            yield error


PAYLOAD = Reduces(os.mkdir, ("ran",))
ATTACKS = {
    "reduce": saved(PAYLOAD),
    "stream": stream({"a": PAYLOAD}),
    "eval": pickle.dumps([Reduces(builtins.eval, ("__import__('os').mkdir('ran')",))]),
    "inst": b"\x80\x02(U\x03ranios\nmkdir\n.",
    "obj": b"\x80\x02(cos\nmkdir\nU\x03rano.",
    "dotted": b"\x80\x04\x8c\x05torch\x8c\x16serialization.os.mkdir\x93\x8c\x03ran\x85R.",
    "embedded": pickle.dumps([Reduces(torch.storage._load_from_bytes, (stream(PAYLOAD),))]),
    "as_rebuilder": saved(
        Reduces(torch._tensor._rebuild_from_type_v2, (os.mkdir, torch.Tensor, ("ran",), {}))
    ),
    "as_factory": b"\x80\x02ccollections\ndefaultdict\ncos\nmkdir\n\x85R.",
    "as_codec": b"\x80\x02c_codecs\nencode\nU\x01aU\x0aevil_codec\x86R.",
    "import": b"\x80\x02cevil_codec\nx\n.",
    "state_on_a_class": b"\x80\x02ccollections\nOrderedDict\n}U\x04evilK\x01sb.",
    "state_on_a_dtype": b"\x80\x02ctorch\nfloat32\n}U\x04evilK\x01sb.",
}


@pytest.mark.parametrize("name", ATTACKS)
def test_nothing_is_imported_or_called(name, monkeypatch):
    Path("evil_codec.py").write_text("import os; os.mkdir('ran')")
    monkeypatch.syspath_prepend(os.getcwd())
    list(every_verb(ATTACKS[name]))
    assert not os.path.exists("ran")
    assert "evil_codec" not in sys.modules


def test_the_payload_is_real():
    pc.load(ATTACKS["reduce"], weights_only=False)
    assert os.path.exists("ran")


def test_attributes_from_a_file_cannot_shadow_or_call_anything():
    state = {"data": 1, "backward": 2, "__class__": 3, "note": 4}
    parameter = pc.load(
        saved(Reduces(torch._utils._rebuild_parameter_with_state, (torch.ones(1), True, {}, state)))
    )
    assert (vars(parameter), parameter.tolist()) == ({"note": 4}, [1])
    assert vars(pc.load(b"\x80\x02ccollections\nOrderedDict\n)R}U\x05itemsK\x01sb.")) == {}


def on_storage(*geometry):
    return Reduces(torch._utils._rebuild_tensor_v2, (quietly(torch.ones(4).storage), *geometry, False, {}))


@pytest.mark.parametrize("write", [saved, stream])
@pytest.mark.parametrize(
    "geometry",
    [
        (0, (5,), (1,)),
        (4, (1,), (1,)),
        (-1, (1,), (1,)),
        (3, (2,), (-1,)),
        (0, (2, 2), (1,)),
        (0, (2**40, 2**40), (0, 0)),
    ],
)
def test_a_tensor_cannot_reach_outside_its_storage(write, geometry):
    with pytest.raises(pc.FormatError, match="damaged"):
        pc.load(write(on_storage(*geometry)))


def test_a_storage_cannot_be_larger_than_its_bytes():
    members = unzipped(saved(torch.ones(4)))
    with pytest.raises(pc.FormatError, match="smaller than its storage"):
        pc.load(zipped(members | {"archive/data/0": bytes(8)}))
    header = json.dumps({"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}).encode()
    with pytest.raises(pc.FormatError, match="truncated"):
        pc.load(struct.pack("<Q", len(header)) + header)


def test_a_storage_that_the_old_format_never_fills_is_refused():
    data = stream(torch.ones(4))
    with pytest.raises(pc.FormatError, match="list of storages"):
        pc.load(data[: data.rindex(b"\x80\x02]")] + pickle.dumps([], 2))


def test_sparse_indices_are_checked():
    parts = (torch.tensor([[9]]), torch.ones(1), (2,), False)
    with pytest.raises(pc.FormatError):
        pc.load(saved(Reduces(torch._utils._rebuild_sparse_tensor, (torch.sparse_coo, parts))))


def test_cycles_neither_hang_nor_overflow():
    loop = {"weight": torch.ones(1, 1), "bias": torch.ones(1), "list": []}
    loop["list"].append((loop, loop["list"]))
    assert list(every_verb(saved(loop))) == []
    loaded = pc.load(saved(loop))
    assert loaded["list"][0][0] is loaded
    module = tree(a=nn.Linear(1, 1))
    module.a.parent = module
    assert "contains itself" in str(next(every_verb(saved(module))))


def doubling(opcodes):
    return b"\x80\x02K\x01" + opcodes * 80


def shared_children():
    module = nn.Linear(1, 1)
    for _ in range(40):
        module = tree(a=module, b=module)
    return saved(module)


def shared_by_many_objects():
    return b"\x80\x02](ca\nb\nq\0](" + b"N" * 100_000 + b"eq\1" + b"h\0)\x81K\0h\1s" * 20_000 + b"e."


def colliding_keys():
    return pickle.dumps({Reduces(decimal.Decimal, (str(n * (2**61 - 1)),)): 0 for n in range(20_000)})


BOMBS = {
    "depth": [
        lambda: b"\x80\x02" + b"]" * 200_000 + b"a" * 199_999 + b".",
        lambda: b"\x80\x02" + b"(" * 200_000,
        lambda: b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.",
    ],
    "expansion": [
        lambda: doubling(b"2\x86") + b".",
        lambda: b"\x80\x02}" + doubling(b"2\x86")[2:] + b"Ns.",
        shared_by_many_objects,
        lambda: gzip.compress(bytes(1 << 24), 9) * 200,
        lambda: zipped(
            unzipped(saved(torch.ones(1))) | {"archive/data/0": bytes(400 << 20)}, zipfile.ZIP_DEFLATED
        ),
        lambda: (
            b"\x80\x03cbuiltins\nbytearray\nq\0B\0\0\x10\0"
            + bytes(1 << 20)
            + b"\x85q\1]("
            + b"h\0h\1R" * 9999
            + b"e."
        ),
    ],
    "objects": [
        shared_children,
        colliding_keys,
        lambda: gzip.compress(b"\x80\x02](" + b"]" * 30_000_000 + b"e."),
    ],
}


@linux_only
def test_bombs_are_refused_under_a_cap_on_memory_and_time():
    names = []
    for limit, makers in BOMBS.items():
        for number, make in enumerate(makers):
            names.append(f"{limit}-{number}")
            Path(names[-1]).write_bytes(make())
    output = python(
        """
        import resource, sys, torch, portable_ckpt as pc
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
        for name in sys.argv[1:]:
            try:
                pc.load(name)
            except pc.FormatError as error:
                print(error)
        """,
        *names,
    )
    for name, line in zip(names, output.splitlines(), strict=True):
        assert f"limits=Limits({name.split('-')[0]}=" in line, name


def test_a_limit_can_be_lowered_or_raised_for_one_call():
    deep = b"\x80\x02" + b"]" * 3000 + b"a" * 2999 + b"."
    assert isinstance(pc.load(deep, limits=pc.Limits(depth=4000)), list)
    with pytest.raises(pc.FormatError, match="pickle_bytes=100"):
        pc.load(pc.save("a" * 999), limits=pc.Limits(pickle_bytes=100))


def test_a_huge_memo_index_costs_nothing():
    assert pc.load(b"\x80\x02]r\xff\xff\xff\x7f.") == []
