"""How often a load reads its file, how much it asks at once, and that neither costs a safeguard."""

import functools
import gc
import os
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import portable_ckpt as pc
from portable_ckpt._storage import threads
from portable_ckpt._storage.sources import RangeSet

from support import assert_same, flip_bit, needs_fsdp2, refused, tree
from support.processes import on_ranks

pytestmark = pytest.mark.skipif(not hasattr(os, "preadv"), reason="reads are counted at the system's calls")


def net(device="cpu", dtype=torch.float32):
    with torch.device(device):
        model = tree(
            a=nn.Linear(1500, 1000), norm=nn.BatchNorm1d(8), tied=nn.Linear(1500, 1000), b=nn.Linear(700, 900)
        )
    model.tied.weight = model.a.weight
    return model.to(dtype)


class Disk:
    """Counts the bytes that are read and the requests that wait at once, and can make each wait."""

    def __init__(self, patch, latency=0):
        self.latency, self.nbytes, self.waiting, self.most, self.alone = latency, 0, 0, 0, 0
        self.lock = threading.Lock()
        for name in ("pread", "preadv", "pwrite"):
            patch.setattr(os, name, self.watched(getattr(os, name)))

    def watched(self, call):
        def request(*arguments):
            with self.lock:
                self.alone, self.waiting = self.alone + (not self.waiting), self.waiting + 1
                self.most = max(self.most, self.waiting)
            time.sleep(self.latency)
            result = call(*arguments)
            with self.lock:
                self.waiting -= 1
                self.nbytes += result if isinstance(result, int) else len(result)
            return result

        return request


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors", "folder"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(("device", "passes"), [("cpu", 2), ("meta", 1)])
def test_a_verified_load_reads_twice_and_from_meta_once(device, passes, dtype, name, monkeypatch):
    pc.save(source := net(), name, sharded=name == "folder")
    # The last call, which reports the total whatever was counted, would hide a miscount.
    monkeypatch.setattr("portable_ckpt._storage.progress.Progress.finish", lambda _: None)
    nbytes, disk, calls = sum(p.nbytes for p in source.parameters()), Disk(monkeypatch), []
    pc.load_into(model := net(device, dtype), name, progress=lambda *done: calls.append(done))
    assert disk.nbytes / nbytes == pytest.approx(passes, abs=0.02)
    assert_same(model, source.to(dtype))
    assert model.tied.weight is model.a.weight
    assert calls[-2][0] < calls[-1][0] == calls[-1][1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("at", [0, 3_000_001, 5_999_999])
def test_damage_leaves_a_model_on_meta_and_frees_what_was_read(at, dtype):
    def large_tensors():
        gc.collect()
        tensors = (obj for obj in gc.get_objects() if type(obj) in (torch.Tensor, nn.Parameter))
        return sum(tensor.is_cpu and tensor.numel() > 500_000 for tensor in tensors)

    pc.save(net(), "x.pt")
    flip_bit("x.pt", "data/0", at=at)
    before = large_tensors()
    with pytest.raises(pc.FormatError, match=r'checksum of tensor "a\.weight"') as caught:
        pc.load_into(model := net("meta", dtype), "x.pt")
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    assert (caught.value.target_changed, large_tensors()) == (False, before)
    refused(net(dtype=dtype), "x.pt", pc.FormatError)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("beside", [0, float("nan"), float("inf")])
def test_an_overflow_is_found_in_the_same_pass(device, beside):
    source = net()
    source.a.weight.data[-1, -2:] = torch.tensor([beside, 60_000])
    pc.load_into(model := net(device, torch.half), pc.save(source))
    assert model.a.weight[-1, -1] == 60_000
    source.a.weight.data[-1, -1] = -70_000
    with pytest.raises(pc.MismatchError, match="-70000, which would overflow"):
        pc.load_into(model := net(device, torch.half), pc.save(source))
    assert model.b.weight.device.type == device


@settings(max_examples=25, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 3), st.booleans()), min_size=1, max_size=3),
    st.data(),
)
def test_views_of_one_storage_are_checked_whole_whatever_they_cover(views, data):
    whole = torch.randn(8, 20_000)
    parts = [whole[at : at + rows].t() if turned else whole[at : at + rows] for at, rows, turned in views]
    state = {f"t{number}": part for number, part in enumerate(parts)}
    torch.save(state, "x.pt")

    def target():
        dtypes = st.sampled_from([torch.float32, torch.half])
        return tree(
            **{key: torch.empty(x.shape, dtype=data.draw(dtypes), device="meta") for key, x in state.items()}
        )

    pc.load_into(model := target(), "x.pt")
    assert all(torch.equal(x, state[key].to(x.dtype)) for key, x in model.state_dict().items())
    flip_bit("x.pt", "data/0", at=data.draw(st.integers(0, whole.nbytes - 1)))
    with pytest.raises(pc.FormatError, match="checksum"):
        pc.load_into(target(), "x.pt")


def test_a_cast_from_meta_where_nothing_is_read_ahead():
    data, model = pc.save(source := net()), net("meta", torch.bfloat16)
    assert pc.diff(model, data).ok
    with pytest.raises(pc.MismatchError, match="rename"):
        pc.load_into(model, pc.save(tree(backbone=source)))
    model.register_load_state_dict_post_hook(lambda *_: None)
    pc.load_into(model, data)
    assert_same(model, source.bfloat16())


def test_an_empty_view_beyond_its_storage_is_no_damage():
    torch.save({"x": (x := torch.ones(10, 6)), "none": x[10:, 3:]}, "x.pt")
    assert pc.load_into(tree(x=x.to("meta"), none=torch.empty(0, 3, device="meta")), "x.pt").ok


def test_what_two_objects_share_on_meta_is_loaded_into_one_memory():
    def pair(device):
        first, second = net(device), net(device)
        second.b = first.b
        return {"first": first, "second": second}

    pc.load_into(target := pair("meta"), pc.save(source := pair("cpu")))
    assert_same(target, source)


def shards_from_meta():
    from torch.distributed.fsdp import fully_shard

    def sharded(device):
        torch.manual_seed(0)
        with torch.device(device):
            return fully_shard(nn.Sequential(nn.Linear(1500, 1001)), mesh=dist.init_device_mesh("cpu", (2,)))

    source, group = sharded("cpu"), dist.group.WORLD
    for name, passes in (("folder", 1), ("x.pt", 1.5)):
        pc.save(source, name, group=group, sharded=name == "folder")
        with pytest.MonkeyPatch.context() as patch:
            disk = Disk(patch)
            pc.load_into(model := sharded("meta"), name, group=group)
        dist.all_reduce(read := torch.tensor(disk.nbytes))
        assert read.item() / source[0].weight.nbytes == pytest.approx(passes, abs=0.02)
        assert_same(model[0].weight.full_tensor(), source[0].weight.full_tensor())


@needs_fsdp2
def test_shards_on_meta_are_read_once_too():
    on_ranks(2, shards_from_meta)


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors", "folder"])
def test_a_far_mount_gets_many_requests_at_once(name, monkeypatch):
    def make():
        return nn.Sequential(*(nn.Linear(300, 300) for _ in range(60)))

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1000")
    source, model = make(), make()
    for verb, obj in ((pc.save, source), (pc.load_into, model)):
        with monkeypatch.context() as patch:
            disk = Disk(patch, latency=0.01)
            verb(obj, name, **{"sharded": name == "folder"} if verb is pc.save else {})
        assert disk.most > 8
        assert disk.alone < 40  # of several hundred
    assert_same(model, source)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_large_tensors_on_a_far_mount_are_cut_smaller_and_still_checked(device, dtype, monkeypatch):
    def make(device="cpu"):
        return nn.Sequential(*(nn.Linear(1111, 1777, device=device) for _ in range(4)))

    pc.save(source := make(), "x.pt")
    disk = Disk(monkeypatch, latency=0.02)
    pc.load_into(model := make(device).to(dtype), "x.pt")
    assert_same(model, source.to(dtype))
    assert disk.most > 4
    flip_bit("x.pt", "data/2", source[1].weight.numel() * 4 - 1)
    with pytest.raises(pc.FormatError, match="checksum"):
        pc.load_into(make(device).to(dtype), "x.pt")


@pytest.mark.parametrize(("waits", "expected"), [("......", 1), ("..x...", 1), (".x..x.", 32)])
def test_neither_a_cached_page_nor_one_slow_read_misleads(waits, expected, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(threads, "time", types.SimpleNamespace(perf_counter=lambda: sum(clock)))
    assert (
        threads.requests_in_flight(lambda at: clock.append(0.02 * (waits[at] == "x")), range(6)) == expected
    )


def test_a_cast_leaves_torchs_threads_as_they_were(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(before := 2)  # a load uses one, so a test on one could not fail
    pc.load_into(net(dtype=torch.half), pc.save(net()))
    with ThreadPoolExecutor() as pool:
        assert (torch.get_num_threads(), pool.submit(torch.get_num_threads).result()) == (before, before)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30))), st.integers(0, 30), st.integers(0, 30))
def test_a_range_set_is_a_set_of_positions(ranges, start, end):
    def positions(ranges):
        return [at for low, high in ranges for at in range(low, high)]

    range_set = RangeSet(ranges)
    assert positions(range_set) == sorted(set(positions(ranges)))
    assert positions(range_set.gaps(start, end)) == sorted(set(range(start, end)) - set(positions(ranges)))
