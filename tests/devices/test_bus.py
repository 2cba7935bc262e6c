"""Transfers: their values, their order among the caller's work, and what they cost the bus and the memory."""

import contextlib
import random
from pathlib import Path

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import assert_same, flip_bit, refused, tree
from support.accelerator import BACKEND, FIRST, LAST, LIKE_CUDA, counted, growth, holds, like_cuda, stall

MB = 1 << 20
SAVERS = {
    "file": pc.save,
    "stream": lambda state, path: Path(path).write_bytes(pc.save(state)),
    "background": lambda state, path: pc.save_async(state, path).result(),
    "safetensors": lambda state, path: (
        pc.save(state, f"{path}.safetensors") or Path(f"{path}.safetensors").rename(path)
    ),
    "folder": lambda state, path: pc.save(state, path, sharded=True),
}
savers = pytest.mark.parametrize("saver", SAVERS)


@pytest.fixture(params=[1, 8], ids=["one thread", "several threads"])
def threads(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(request.param), raising=False)


def noise(count, dtype=torch.float32, device=FIRST):
    """No two stretches of it are alike, and it is quick to make."""
    return (torch.arange(count, dtype=torch.int32) % 65_521 + random.random()).to(dtype).to(device)


def mixed(seed):
    """More than all the buffers hold, in tensors of every size, on every device. The seed changes only the values."""
    sizes, tensors = random.Random(0), {}
    random.seed(seed)
    for number in range(150):
        dtype = sizes.choice([torch.float32, torch.bfloat16, torch.uint8])
        count = int(2 ** sizes.uniform(0, 19))
        tensors[f"t{number}"] = noise(count, dtype, sizes.choice([FIRST, FIRST, LAST, "cpu"]))
    return tree(**tensors, large=noise(14 * MB + 3), gaps=noise(2 * MB).view(1024, -1)[:, ::2])


@savers
def test_tensors_of_every_size_cross_whole(saver, threads):
    source, model = mixed(0), mixed(1)
    SAVERS[saver](source, "x")
    pc.load_into(model, "x")
    loaded = pc.load("x")
    assert_same(model, source)
    assert_same(loaded, source)
    assert {name: t.device for name, t in loaded.items()} == {
        name: t.device for name, t in source.named_buffers()
    }


def test_damage_is_found_on_the_way_to_the_device():
    pc.save(model := tree(weight=noise(3 * MB)), "x.pt")
    flip_bit("x.pt", at=9 * MB)
    with pytest.raises(pc.FormatError, match="weight"):
        pc.load("x.pt")
    refused(model, "x.pt", pc.FormatError)


@contextlib.contextmanager
def on_a_stream_of_the_callers():
    BACKEND.synchronize()
    with BACKEND.stream(BACKEND.Stream(FIRST)) if LIKE_CUDA else contextlib.nullcontext():
        yield
        BACKEND.synchronize()


@savers
def test_a_save_comes_after_the_callers_work(saver):
    model = tree(large=noise(MB), small=noise(5), tiny=noise(1))
    with on_a_stream_of_the_callers():
        ones = [torch.ones_like(tensor) for tensor in model.buffers()]
        stall()
        for tensor, one in zip(model.buffers(), ones):
            tensor.copy_(one)
        SAVERS[saver](model, "x")
    assert all((tensor == 1).all() for tensor in pc.load("x", "cpu").values())


def test_a_background_save_has_its_copy_when_it_returns():
    model = tree(weight=noise(3 * MB))
    expected = model.weight.cpu()
    pending = pc.save_async(model, "x.pt")
    model.weight.zero_()
    BACKEND.synchronize()
    pending.result()
    assert_same(pc.load("x.pt")["weight"], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_load_comes_after_the_callers_work_and_has_landed_when_it_returns(dtype):
    saved, model = pc.save({"weight": torch.ones(MB)}), tree(weight=noise(MB, dtype))
    with on_a_stream_of_the_callers():
        stall()
        model.weight.fill_(4)
        pc.load_into(model, saved)
        assert (model.weight == 1).all()
    assert (model.weight == 1).all()


@pytest.mark.parametrize("verb", ["save", "load", "load_into"])
def test_a_failure_leaves_nothing_on_its_way(verb):
    def interrupt(done, total):
        if done > total - 24 * MB:
            raise KeyboardInterrupt

    pc.save(tree(weight=noise(10 * MB)), "x.pt")
    model = tree(weight=noise(10 * MB))
    with pytest.raises(KeyboardInterrupt):
        getattr(pc, verb)(*([] if verb == "load" else [model]), "x.pt", progress=interrupt)
    before = model.weight.cpu()
    BACKEND.synchronize()
    assert_same(model.weight, before)


@pytest.mark.parametrize("old", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int16])
@pytest.mark.parametrize("new", [torch.float16, torch.float32])
def test_casts_and_other_strides_give_what_the_cpu_gives(old, new):
    values = (torch.randn(1500, 1501) * 300).to(old)
    saved = {"a": values, "b": values.t(), "c": values[:7, :3].clone(), "d": values[0, :1].clone()}
    model = tree(
        **{name: torch.zeros(tensor.shape, dtype=new, device=LAST) for name, tensor in saved.items()}
    )
    pc.load_into(model, pc.save(saved))
    assert_same(model, {name: tensor.to(new) for name, tensor in saved.items()})


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("first", [0.0, float("nan"), float("-inf")])
def test_an_overflow_is_refused_wherever_it_hides(first, sharded):
    values = torch.ones(3 * MB)
    values[0], model = first, tree(weight=torch.zeros(3 * MB, dtype=torch.half, device=FIRST))
    pc.save({"weight": values}, "fits", sharded=sharded)
    values[-1] = -70_000
    pc.save({"weight": values}, "overflows", sharded=sharded)
    assert "holds -70000, which would overflow" in str(refused(model, "overflows"))
    assert pc.load_into(model, "fits").ok


def test_a_cast_from_a_dtype_that_the_device_lacks():
    if holds(torch.zeros(1, dtype=torch.double)):
        pytest.skip("the accelerator has float64")
    pc.load_into(model := tree(weight=noise(MB)), pc.save({"weight": torch.ones(MB, dtype=torch.double)}))
    assert (model.weight == 1).all()


@counted
@pytest.mark.parametrize("start", [FIRST, "meta"], ids=str)
def test_a_cast_and_its_check_run_on_the_device(start, monkeypatch):
    saved, model = (
        pc.save({"weight": torch.ones(MB)}),
        tree(weight=torch.zeros(MB, dtype=torch.half, device=start)),
    )
    monkeypatch.delattr(torch, "aminmax")  # which the host's check needs
    with growth("transferred") as grown:
        pc.load_into(model, saved, device=FIRST)
    assert grown["transferred"] // MB == (4 if start == "meta" else 8)  # as float32: checked, and cast


@counted
@savers
def test_several_transfers_are_on_their_way_in_bounded_memory(saver, threads):
    model = tree(**{f"t{number}": noise(MB) for number in range(20)})
    with growth("in flight", "pinned") as saving:
        SAVERS[saver](model, "x")
    with growth("in flight", "pinned") as loading:
        pc.load_into(model, "x")
    assert min(saving["in flight"], loading["in flight"]) >= 4
    assert loading["pinned"] <= 48 * MB
    assert saving["pinned"] <= (80 if saver == "background" else 48) * MB


@counted
@savers
def test_small_tensors_travel_together(saver):
    model = tree(**{f"t{number}": noise(1 + number) for number in range(300)})
    with growth("transfers") as grown:
        SAVERS[saver](model, "x")
        pc.load_into(model, "x")
        if saver != "folder":
            pc.load("x")
    assert grown["transfers"] <= 3


@counted
def test_a_background_save_copies_once_into_pinned_memory_that_it_keeps(monkeypatch):
    model = tree(**{f"t{number}": noise(MB + MB // 8) for number in range(7)})
    pc.save_async(0, "nothing").result()
    monkeypatch.delattr("ctypes.memmove")  # which copies on the host
    with growth("ever pinned", "transferred") as grown:
        for _ in range(3):
            pc.save_async(model, "x.pt").result()
    assert grown == {"ever pinned": 32 * MB, "transferred": 3 * sum(t.nbytes for t in model.buffers())}


@like_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loading_a_model_and_its_optimizer_adds_little_on_the_device(dtype, threads):
    def trained(dtype):
        model = tree(weight=nn.Parameter(noise(10 * MB, dtype)))
        model.weight.grad, optimizer = (
            torch.ones_like(model.weight),
            torch.optim.Adam(model.parameters(), fused=True),
        )
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    pc.save(trained(torch.float32), "x.pt")
    state = trained(dtype)
    with growth("memory 0") as grown:
        pc.load_into(state, "x.pt")
    assert grown["memory 0"] < (MB if dtype is torch.float32 else 64e6)


@pytest.mark.parametrize("saver", ["file", "background", "folder"])
def test_a_cast_on_saving_and_the_fingerprint_of_a_frozen_base(saver):
    model = tree(
        weight=nn.Parameter(noise(9 * MB + 1) / 2), base=nn.Parameter(noise(999, torch.bfloat16), False)
    )
    options = {"dtype": torch.half, "trainable_only": True, "sharded": saver == "folder"}
    if saver == "background":
        pc.save_async(model, "x", **options).result()
    else:
        pc.save(model, "x", **options)
    assert_same(pc.load("x"), {"weight": model.weight.half()})
    assert "the same in the model" in str(pc.load_into(model.cpu(), "x"))
