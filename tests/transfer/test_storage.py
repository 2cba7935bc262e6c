"""Checksums, threads, portable paths and progress."""

import importlib
import os
import sys
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import portable_ckpt as pc
from portable_ckpt._storage import checksums, threads

from support import flip_bit, python, scrambled, tree


def large():
    return tree(
        a=nn.Linear(2000, 1500), b=nn.Linear(3, 3), gaps=torch.randn(1200, 1400)[:, ::2], c=torch.ones(0)
    )


def assert_equal(a, b):
    a, b = (x.state_dict() if isinstance(x, nn.Module) else x for x in (a, b))
    torch.testing.assert_close(dict(a), dict(b), rtol=0, atol=0)


def round_trip():
    source, model = scrambled(large()), large()
    pc.save(source, "x.pt")
    pc.save_async(source, "y.pt").result()
    pc.load_into(model, "x.pt")
    for loaded in (model, pc.load("y.pt"), pc.load(pc.save(source)), torch.load("x.pt", weights_only=True)):
        assert_equal(loaded, source)
    flip_bit("x.pt", "data/1", at=9_000_000)
    with pytest.raises(pc.FormatError, match=r"a\.weight"):
        pc.load_into(model, "x.pt")


@given(st.lists(st.binary(max_size=300)))
def test_checksums_of_pieces_combine(pieces):
    assert checksums.combine((zlib.crc32(p), len(p)) for p in pieces) == zlib.crc32(b"".join(pieces))


def test_without_any_of_linuxs_calls_or_the_fast_extra():
    python(f"""
        import ctypes, os, sys
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        sys.modules["isal"] = None
        from test_storage import round_trip
        for name in ("pread", "preadv", "pwrite", "sched_getaffinity", "chown", "posix_fadvise"):
            vars(os).pop(name, None)
        ctypes.CDLL = lambda name: None  # a C library without any of the calls
        round_trip()
    """)


@pytest.mark.parametrize(
    ("own", "launchers", "ranks", "quota", "expected"),
    [(3, 3, "", None, 3), (64, 64, "", None, 8), (16, 16, "4", None, 4), (4, 16, "4", None, 4), (2, 2, "8", None, 1),
     (64, 64, "2", 6, 3), (3, 64, "x", None, 3)],
)  # fmt: skip
def test_threads_are_this_ranks_share_of_the_cores(monkeypatch, own, launchers, ranks, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launchers if pid else own), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(threads, "_quota", lambda: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert (threads.thread_count(1 << 30), threads.thread_count(100)) == (expected, 1)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, None),
        (
            "2:cpuset:/\n1:cpu,cpuacct:/docker/x",
            {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"},
            2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
def test_a_containers_quota(tmp_path, groups, files, expected):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads._quota(str(tmp_path)) == expected


@pytest.mark.parametrize("verb", ["save", "load", "load_into"])
def test_progress_counts_up_to_its_total(verb, capsys):
    pc.save(model := large(), "x.pt")
    calls, arguments = [], ("x.pt",) if verb == "load" else (model, "x.pt")
    getattr(pc, verb)(*arguments, progress=lambda done, total: calls.append((done, total)))
    assert len(calls) > 2
    assert calls == sorted(calls)
    assert {total for _, total in calls} == {calls[-1][0]}
    getattr(pc, verb)(*arguments, progress=True)
    assert "100%" in capsys.readouterr().err


def test_a_missing_extra_is_named(monkeypatch):
    importlib.import_module("tqdm")
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(ImportError, match='"progress" extra'):
        pc.save(1, progress=True)
