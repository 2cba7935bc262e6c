"""Checksums, threads, portable paths, progress, and staging through an accelerator's streams."""

import collections
import contextlib
import importlib
import os
import sys
import threading
import time
import types
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import portable_ckpt as pc
from portable_ckpt._storage import checksums, system, threads
from portable_ckpt._transfer import lazy, staging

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
    for count, nbytes, expected in ((1, 1 << 30, 1), (64, 1 << 30, 3), (64, 100, 1)):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        assert threads.thread_count(nbytes) == expected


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


class Stream:
    """It works as late as it may, so that a missing wait gives wrong values."""

    def __init__(self):
        self.queue, self.lock = collections.deque(), threading.RLock()

    def record_event(self):
        def synchronize():
            with self.lock, torch.inference_mode():
                while not reached:
                    self.queue.popleft()()

        reached = []
        self.queue.append(lambda: reached.append(True))
        return types.SimpleNamespace(synchronize=synchronize)

    def wait_event(self, event):
        self.queue.append(event.synchronize)


class Accelerator(threading.local):
    """Stands in for `torch.cuda`. As there, each thread has a current stream of its own."""

    def __init__(self, streams):
        self.current, self.streams = Stream(), streams

    def current_stream(self, device):
        return self.current

    def device(self, device):
        return contextlib.nullcontext()

    def Stream(self, device):
        self.streams.append(stream := Stream())
        return stream

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before


@pytest.fixture
def accelerator(monkeypatch):
    """Sends the CPU's tensors through the real code for streams."""
    module, buffers, copy = Accelerator([]), [], torch.Tensor.copy_

    def buffer(_, nbytes):
        buffers.append(nbytes)
        return torch.full((nbytes,), 0xAB, dtype=torch.uint8)

    def copy_later(target, source, non_blocking=False):
        if non_blocking:
            module.current.queue.append(lambda: copy(target, source))
        return target if non_blocking else copy(target, source)

    module.buffers = buffers
    monkeypatch.setattr(torch.Tensor, "copy_", copy_later)
    monkeypatch.setattr(staging._Streams, "buffer", buffer)
    monkeypatch.setattr(staging, "backend_for", lambda device: staging._Streams(module, device))
    return module


def test_staging_keeps_order_and_bounds_its_memory(accelerator):
    round_trip()
    assert len(accelerator.streams) >= 4
    assert not any(stream.queue for stream in accelerator.streams)  # nothing is left in flight
    assert len(accelerator.buffers) <= 2 * len(accelerator.streams)
    assert set(accelerator.buffers) == {staging.SLOT}


def test_transfers_wait_for_the_callers_work(accelerator):
    def queue_filling(model, value):
        accelerator.current.queue.append(lambda: model.weight.fill_(value))

    source, model = nn.Linear(2000, 1500), nn.Linear(2000, 1500)
    queue_filling(source, 1)
    pc.save(source, "x.pt")
    queue_filling(source, 2)
    pc.save_async(source, "y.pt").result()
    queue_filling(model, 3)
    pc.load_into(model, "x.pt")
    accelerator.current.record_event().synchronize()
    assert (model.weight.unique().tolist(), pc.load("y.pt")["weight"].unique().tolist()) == ([1], [2])


@pytest.mark.parametrize("to_file", [True, False])
def test_a_tensor_gathered_during_a_save_is_waited_for(accelerator, to_file):
    def gather():
        whole = torch.zeros(5)
        accelerator.current.queue.append(lambda: whole.fill_(7))
        return whole

    state = {
        "buffer": torch.ones(2),
        "gathered": lazy.Gathered(torch.float32, (5,), gather=gather, local=None, home=torch.device("cpu")),
    }
    pc.save(state, "x.pt") if to_file else Path("x.pt").write_bytes(pc.save(state))
    assert pc.load("x.pt")["gathered"].tolist() == [7] * 5


def test_a_backend_without_streams_copies_plainly_and_one_at_a_time(monkeypatch):
    assert type(staging.backend_for(torch.device("mps"))) is staging.Backend
    copy, inside, crowds = torch.Tensor.copy_, [], []

    def slow_copy(target, source):
        inside.append(None)
        time.sleep(0.002)
        crowds.append(len(inside))
        inside.pop()
        return copy(target, source)

    monkeypatch.setattr(staging, "backend_for", lambda device: staging.Backend())
    monkeypatch.setattr(torch.Tensor, "copy_", slow_copy)
    round_trip()
    refused(nn.Linear(1, 1), "y.pt")
    assert max(crowds) == 1
