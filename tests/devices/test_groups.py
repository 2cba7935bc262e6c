"""Process groups: NCCL with a rank for each of up to two devices, and gloo with two ranks on one."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import portable_ckpt as pc

from support import assert_same, scrambled
from support.accelerator import BACKEND, COUNT, FIRST, GLOO, KIND, NCCL, counted, has_context, like_cuda
from support.processes import on_ranks

pytestmark = like_cuda
RANKS = min(2, COUNT)


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))


def step(state, device):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(6, 4, device=device)).square().sum().backward()
    state["optimizer"].step()


def resumes(make, device, /, **options):
    """Save to a file and to a folder, and check that training goes on alike from each."""
    group, state = dist.group.WORLD, make(0)
    step(state, device)
    pending = [pc.save_async(state, path, group=group, sharded=path == "x") for path in ("x.pt", "x")]
    step(state, device)
    assert [future.result() for future in pending] == [None, None]
    pc.save(state, "expected.pt", group=group)
    for path in ("x.pt", "x"):
        pc.load_into(state := make(1), path, group=group, **options)
        step(state, device)
        pc.save(state, "resumed.pt", group=group)
        assert_same(pc.load("resumed.pt", "cpu"), pc.load("expected.pt", "cpu"))


def with_optimizer(model, kind=torch.optim.Adam, *arguments):
    return {"model": model, "optimizer": kind(model.parameters(), *arguments), "rng": pc.RandomState()}


def under_wrap(devices):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    own = torch.device(KIND, dist.get_rank()) if devices == "auto" else devices
    resumes(lambda seed: with_optimizer(pc.wrap(net(seed), devices)), own)
    resumes(
        lambda seed: with_optimizer(pc.wrap(net(seed), devices), ZeroRedundancyOptimizer, torch.optim.Adam),
        own,
    )
    assert BACKEND.current_device() == own.index
    assert [index for index in range(COUNT) if has_context(index)] == [own.index]


@pytest.mark.parametrize(
    ("backend", "size", "devices"), [(NCCL, RANKS, "auto"), (GLOO, 2, FIRST)], ids=["nccl", "gloo"]
)
def test_wrap_needs_no_set_device(backend, size, devices):
    on_ranks(size, under_wrap, devices, backend=backend)


def without_wrap(how):
    rank, group = dist.get_rank(), dist.group.WORLD
    os.environ["LOCAL_RANK"] = str(rank)
    own = torch.device(KIND, rank if how == "on the cpu" else RANKS - 1 - rank)
    if how == "set_device":
        BACKEND.set_device(own)
    model = net().to("cpu" if how == "on the cpu" else own)
    pc.save({"model": model, "rng": pc.RandomState()}, "x.pt", group=group)
    pc.load_into(scrambled(model), "x.pt", group=group)
    with pytest.raises(pc.MismatchError, match=f"rank {RANKS - 1}"):
        pc.load_into(nn.Linear(1, 1) if rank == RANKS - 1 else model, "x.pt", group=group)
    assert_same(model, net())
    assert {index for index in range(COUNT) if has_context(index)} <= {own.index}
    assert BACKEND.current_device() == (own.index if how == "set_device" else 0)
    BACKEND.set_device(own)


@pytest.mark.parametrize("how", ["on the cpu", "moved", "set_device"])
def test_collectives_find_the_ranks_device(how):
    on_ranks(RANKS, without_wrap, how, backend=NCCL)


def under_fsdp(offload):
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    BACKEND.set_device(own := torch.device(KIND, dist.get_rank()))
    mesh = dist.init_device_mesh(KIND, (RANKS,))

    def sharded(seed, where=own):
        with torch.device(where):
            model = net(seed)
        for module in (model[0], model):
            fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy() if offload else OffloadPolicy())
        return with_optimizer(model)

    resumes(sharded, own)
    for device in (None, "auto", *["cpu"] * offload):
        resumes(lambda seed: sharded(seed, "meta" if seed else own), own, device=device)
        pc.load_into(model := sharded(1, "meta")["model"], "x.pt", device=device)
        assert {each.device.type for each in model.parameters()} == {"cpu" if offload else KIND}
        assert {each.device for each in model.buffers()} == {own}
    if not offload:
        with pytest.raises(pc.DeviceError, match="cannot move to cpu"):
            pc.load_into(sharded(1, "meta"), "x.pt", device="cpu")


@pytest.mark.parametrize("offload", [False, True], ids=["on the device", "offloaded"])
def test_fully_shard(offload):
    on_ranks(RANKS, under_fsdp, offload, backend=NCCL)


def misuse():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device=KIND))  # the current device


@counted
def test_the_simulated_group_is_as_strict_as_nccl():
    on_ranks(2, misuse, backend=NCCL)
