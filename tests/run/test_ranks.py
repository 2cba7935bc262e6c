"""`save_async` and `Run` in a process group."""

import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import portable_ckpt as pc

from support import assert_same, flip_bit, linux_only, needs_fsdp2
from support.layouts import build, step
from support.processes import on_ranks


def beside_training(layouts):
    group = dist.group.WORLD
    for layout in layouts:
        for sharded in (False, True):
            state, go = build(layout), threading.Event()
            step(state)
            pc.save(state, "expected.pt", group=group)
            paths = [f"{layout}{sharded}{number}" for number in range(2)]
            options = {"group": group, "sharded": sharded, "progress": lambda *_, go=go: go.wait()}
            pending = [pc.save_async(state, path, **options) for path in paths]
            for number in range(6):  # its collectives go on, while the saves wait and while they end
                step(state)
                if number == 2:
                    go.set()
            for path, future in zip(paths, pending):
                future.result()
                assert_same(pc.load(path), pc.load("expected.pt"))


@pytest.mark.parametrize("layouts", [["ddp", "zero"], pytest.param(["fsdp"], marks=needs_fsdp2)], ids=str)
def test_a_background_save_has_the_state_of_its_call(layouts):
    on_ranks(2, beside_training, layouts)


def failing():
    def fail_on_the_last(*_):
        assert dist.get_rank() < 2

    group, state = dist.new_group([1, 2]), {"model": nn.Linear(300, 300)}
    if dist.get_rank():  # the rank outside the group takes no part
        pc.save_async(state, "ck", group=group, sharded=True).result()
        with pytest.raises(pc.CheckpointError, match="rank 2: AssertionError"):
            pc.save_async(
                {"other": nn.Linear(9, 9)}, "ck", group=group, sharded=True, progress=fail_on_the_last
            ).result()
        assert list(pc.load("ck")) == ["model"]
        with pytest.raises(pc.CheckpointError, match="rank 2"):
            pc.save_async(state, "x.pt", group=group, dtype=1 if dist.get_rank() == 2 else None)


def test_a_failure_on_one_rank_reaches_every_future():
    on_ranks(3, failing)


def agreeing():
    rank, group = dist.get_rank(), dist.group.WORLD
    state = {"generator": torch.Generator().manual_seed(rank), "weight": torch.ones(9)}
    with pc.Run("run", group=group, keep=2, interval=1000 * rank, best=("loss", "min")) as run:
        assert (run.resume(state), run.due(), run.stopping) == (0, True, False)
        for number in (1, 2, 3, 4):
            run.save(state, number, metrics={"loss": number * (1 - 2 * rank)})
        with pytest.raises(pc.CheckpointError, match="Rank 1 saves step 6"):
            run.save(state, 5 + rank)
        with pytest.raises(pc.CheckpointError, match="has step 4"):
            run.save(state, 3)
    if not (rank):
        flip_bit(run.latest)
    dist.barrier()
    with pc.Run("run", group=group) as run:
        with pytest.raises(pc.CheckpointError):  # damage on one rank and a mismatch on the other
            run.resume({"weight": torch.ones(9 + rank)})
        with pytest.warns(pc.CheckpointWarning, match="from step 3"):
            assert run.resume({"generator": (other := torch.Generator()), "weight": torch.ones(9)}) == 3
    assert other.initial_seed() == rank
    assert sorted(os.listdir("run")) == ["step-00000001.pt", "step-00000003.pt", "step-00000004.pt.damaged"]


def test_the_ranks_agree():
    on_ranks(2, agreeing)


def slimmed():
    group = dist.group.WORLD

    def tuned(layout, seed=0):
        state = build(layout, seed)
        state["model"].requires_grad_(False)
        next(layer for layer in reversed(list(state["model"].modules()))).requires_grad_(True)
        return state["model"]

    if dist.get_rank() == 0:
        pc.save(build("one")["model"], "expected.pt", dtype=torch.half)
    for layout in ("ddp", "fsdp", "tp"):
        for path in ("x.pt", "x.safetensors", "folder"):
            options = {"group": group, "sharded": path == "folder"}
            for save in (pc.save, lambda *args, **kwargs: pc.save_async(*args, **kwargs).result()):
                save(build(layout)["model"], path, dtype=torch.half, **options)
                assert_same(loaded := pc.load(path), pc.load("expected.pt"))
                assert loaded["3.weight"].data_ptr() == loaded["4.weight"].data_ptr()
            pc.save(tuned(layout), path, trainable_only=True, **options)
            assert "0.weight" not in pc.load(path)
            for other in ("one", "fsdp"):
                assert "and the same" in str(pc.load_into(tuned(other), path, group=group))
                with pytest.raises(pc.MismatchError, match="another base"):
                    pc.load_into(tuned(other, 1), path, group=group)


@needs_fsdp2
def test_casts_and_frozen_parameters_under_any_layout():
    on_ranks(2, slimmed)


def diverging(layouts):
    """Only the last rank sees the NaN: in its shard, or in its own copy of a parameter."""
    rank, group = dist.get_rank(), dist.group.WORLD
    for layout in layouts:
        for sharded in (False, True):
            step(state := build(layout))
            options = {"group": group, "keep": 1, "sharded": sharded}
            with (
                pytest.warns(pc.CheckpointWarning, match=r'"model.0.weight" is not finite at step 2'),
                pc.Run(folder := f"{layout}{sharded}", **options) as run,
            ):
                run.save(state, 1)
                weight = next(state["model"].parameters()).detach()
                (weight.to_local() if layout == "fsdp" else weight)[0, 0] = torch.nan if rank else 0
                run.save(state, 2)
            with pytest.warns(pc.CheckpointWarning, match="from step 1"), pc.Run(folder, **options) as run:
                assert run.resume(build(layout)) == 1


@pytest.mark.parametrize("layouts", [["ddp", "zero"], pytest.param(["fsdp"], marks=needs_fsdp2)], ids=str)
def test_divergence_on_one_rank_counts_for_all(layouts):
    on_ranks(2, diverging, layouts)


def own_counters_and_bases():
    rank, group = dist.get_rank(), dist.group.WORLD

    def state(seed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(4, 4), nn.Linear(2, 2)).requires_grad_(False)
        model[1].bias.fill_(seed)
        model[2].requires_grad_(True)
        return {"model": model, "seen": seed, "history": [seed] * seed}

    with pc.Run("run", group=group, trainable_only=True) as run:
        run.save(state(rank), 1)
    assert list(pc.load(run.latest)["model"]) == ["1.bias", "2.weight", "2.bias"]
    with pc.Run("run", group=group) as run:
        run.resume(target := state(5))
    assert_same(target, state(rank))


def test_plain_values_and_frozen_parameters_that_differ_come_back_to_their_rank():
    on_ranks(2, own_counters_and_bases)


def unconnected():
    from portable_ckpt import _ranks

    _ranks._CONNECTING = 2
    if dist.get_rank():
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with (
        pytest.raises(pc.CheckpointError, match="Set GLOO_SOCKET_IFNAME"),
        pc.Run("run", group=dist.group.WORLD),
    ):
        pytest.fail("it has started")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with pc.Run("run", group=dist.group.WORLD) as run:
        run.save({"epoch": 1}, 1)


@linux_only
def test_a_run_finds_out_at_its_start_that_gloo_cannot_connect():
    on_ranks(2, unconnected)
