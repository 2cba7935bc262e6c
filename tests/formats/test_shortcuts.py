"""Our own files are opened with less work. That must never give another result than the long way does."""

import io
import os
import zipfile
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import portable_ckpt as pc
from portable_ckpt._formats.pickling.plain_tensors import PlainTensors

from support import Net, assert_same, flip_bit, scrambled
from support.specimens import unzipped, zipped

PICKLE = "archive/data.pkl"


def varied():
    base = torch.arange(600.0)
    return {
        "first": torch.ones(2),
        "same shape": torch.zeros(2),
        "integers": [torch.arange(2), torch.arange(2) + 5],
        "scalar": torch.tensor(3.0),
        "views": [base[:300].view(3, 100).t(), base[300:], base[300:], base.view(2, 3, 4, 5, 5)],
        "empty": torch.ones(0, 3),
        "trained": torch.ones(2, requires_grad=True),
    }


def outcome(data, **options):
    try:
        return pc.load(data, **options)
    except (pc.CheckpointError, pc.CheckpointWarning) as error:
        return type(error).__name__


def by_opcodes(data):
    with mock.patch.object(PlainTensors, "at", return_value=None):
        return outcome(data)


@pytest.mark.parametrize("before", [0, 300], ids=["short memo", "long memo"])
def test_tensors_are_read_in_one_step_and_as_torch_reads_them(before):
    data, found, at = pc.save([[str(n) for n in range(before)], varied()]), [], PlainTensors.at
    with mock.patch.object(PlainTensors, "at", lambda *args: found.append(at(*args)) or found[-1]):
        ours = pc.load(data)
    assert sum(map(bool, found)) == 8  # not the first of each dtype, nor the one with a gradient
    assert_same(ours, torch.load(io.BytesIO(data), weights_only=True))
    assert [x.stride() for x in ours[1]["views"]] == [x.stride() for x in varied()["views"]]


@settings(max_examples=400)
@given(st.data())
def test_a_changed_pickle_gives_the_same_either_way(data):
    members = unzipped(pc.save(varied()))
    pickle = bytearray(members[PICKLE])
    at = data.draw(st.integers(0, len(pickle) - 1))
    pickle[at] = data.draw(st.sampled_from([pickle[at] ^ 1, pickle[at] ^ 128, *b"()tKh\x85\x86\0\xff"]))
    changed = zipped(members | {PICKLE: bytes(pickle)})
    assert repr(outcome(changed)) == repr(by_opcodes(changed))


def test_a_later_tensor_of_a_known_shape_must_lie_within_its_record():
    members = unzipped(pc.save([torch.ones(4) for _ in range(3)]))
    with pytest.raises(pc.FormatError, match="smaller than its storage"):
        pc.load(zipped(members | {"archive/data/2": bytes(8)}), verify=False)


@pytest.mark.skipif(not hasattr(os, "pread"), reason="reads are counted at the system's calls")
def test_many_small_tensors_take_a_few_reads():
    source, target = (nn.Sequential(*(nn.Linear(8, 8) for _ in range(200))) for _ in range(2))
    pc.save(source, "x.pt")
    with mock.patch("os.pread", wraps=os.pread) as pread, mock.patch("os.preadv", wraps=os.preadv) as preadv:
        pc.load_into(target, "x.pt")
    assert pread.call_count + preadv.call_count < 40
    assert_same(target, source)
    flip_bit("x.pt", "data/201")
    with pytest.raises(pc.FormatError, match=r'"100\.bias"'):
        pc.load_into(target, "x.pt")


@pytest.mark.parametrize("extra", [b"", b"FB\x3c\0" + bytes(60), b"FB\x7c\0" + bytes(124)])
@pytest.mark.parametrize("gap", [0, 64])
def test_a_tool_that_keeps_our_entries_and_moves_the_data_misleads_no_load(extra, gap):
    model, rewritten = scrambled(Net()), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(pc.save(model))) as old, zipfile.ZipFile(rewritten, "w") as new:
        for entry in old.infolist():
            content, entry.extra = old.read(entry), extra
            new.writestr(entry, content)
            new.start_dir += rewritten.write(bytes(gap))
    assert_same(pc.load(rewritten.getvalue()), model)


def test_verify_checks_the_version_record_which_only_torch_reads():
    data = bytearray(pc.save(torch.ones(3)))
    data[data.rindex(b"archive/version") - 4] ^= 2  # where the directory says that it lies
    with pytest.raises(RuntimeError, match="corrupted"):
        torch.load(io.BytesIO(data), weights_only=True)
    with pytest.raises(pc.FormatError, match="archive/version"):
        pc.verify(bytes(data))
    assert_same(pc.load(bytes(data)), torch.ones(3))


def test_headers_are_checked_by_verify_and_where_no_checksum_is():
    model = Net()
    data = bytearray(pc.save(model))
    data[zipfile.ZipFile(io.BytesIO(data)).getinfo("archive/data/3").header_offset] ^= 1
    assert_same(pc.load(bytes(data)), model)
    with pytest.raises(pc.FormatError, match="header"):
        pc.verify(bytes(data))
    with pytest.raises(pc.FormatError, match="header"):
        pc.load(bytes(data), verify=False)
