"""Checksums, threads, portable paths, progress, and staging through an accelerator's streams."""

import importlib
import os
import sys
import threading
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import portable_ckpt as pc
from portable_ckpt._storage import checksums, parallel, reading, sources, staging, system

from support import flip_bit, refused, scrambled, tree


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


def test_without_any_of_linuxs_calls_or_the_fast_extra(monkeypatch):
    for name in ("pread", "preadv", "pwrite", "sched_getaffinity", "chown", "posix_fadvise"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.setattr(system, "_linux", lambda *_: None)
    for name in ("isal.isal_zlib", "zlib_ng.zlib_ng"):
        monkeypatch.setitem(sys.modules, name, None)
    checksums._implementation.cache_clear()
    try:
        assert checksums._implementation() is zlib.crc32
        round_trip()
    finally:
        checksums._implementation.cache_clear()


def test_threads_respect_torchs_count_and_the_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    for threads, nbytes, expected in ((1, 1 << 30, 1), (64, 1 << 30, 3), (64, 100, 1)):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert parallel.thread_count(nbytes) == expected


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


class Lazy(staging.Backend):
    """Streams that do their copies as late as they may, so that a missing wait gives wrong values."""

    def __init__(self, log):
        self.log = log
        log["made in"].add(threading.current_thread())

    def buffer(self, nbytes):
        self.log["buffers"].append(nbytes)
        return super().buffer(nbytes).fill_(0xAB)

    def stream(self):
        self.log["streams"].append(queue := [])
        return queue

    def copy(self, stream, target, source):
        stream.append(job := (target, source))

        def wait():
            with torch.inference_mode():
                while any(queued is job for queued in stream):
                    torch.Tensor.copy_(*stream.pop(0))

        return wait


def test_staging_keeps_order_and_bounds_its_memory(monkeypatch):
    log = {"buffers": [], "streams": [], "made in": set()}
    monkeypatch.setattr(staging, "backend_for", lambda device: Lazy(log))
    round_trip()
    assert len(log["streams"]) >= 4
    assert not any(log["streams"])  # nothing is left in flight
    assert len(log["buffers"]) <= 2 * len(log["streams"])
    assert set(log["buffers"]) == {staging.SLOT}
    assert log["made in"] == {threading.current_thread()}  # so it is the caller's stream that is waited for


def test_a_backend_without_streams_copies_plainly(monkeypatch):
    assert type(staging.backend_for(torch.device("mps"))) is staging.Backend
    monkeypatch.setattr(staging, "backend_for", lambda device: staging.Backend())
    round_trip()
    refused(nn.Linear(1, 1), "y.pt")


def test_tied_weights_are_read_once(monkeypatch):
    source, model = (
        tree(a=nn.Linear(300, 300, bias=False), b=nn.Linear(300, 300, bias=False)) for _ in range(2)
    )
    source.b.weight, model.b.weight = source.a.weight, model.a.weight
    data, sizes, read_into = pc.save(source), [], sources.BytesSource.read_into
    monkeypatch.setattr(
        sources.BytesSource, "read_into", lambda *args: (sizes.append(len(args[1])), read_into(*args))
    )
    pc.load_into(model, data, verify=False)
    assert_equal(model, source)
    assert sum(sizes) == model.a.weight.nbytes


def test_a_damaged_header_is_refused_before_an_unverified_load_changes_anything():
    data = pc.save(scrambled(large())).replace(b"archive/data/1", b"archive/dat4/1", 1)
    with pytest.raises(pc.FormatError, match="header") as caught:
        pc.load_into(large(), data, verify=False)
    assert not caught.value.target_changed


@given(st.integers(0, 40), st.integers(1, 8))
def test_taking_turns_leaves_no_chunk_out(count, threads):
    assert sorted(reading._in_turns(list(range(count)), threads)) == list(range(count))
