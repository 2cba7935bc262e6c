"""Ranks that differ in what they hold or were asked to do get the right result, or are all refused."""

import collections
import os
import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import portable_ckpt as pc
from portable_ckpt.cli import main

from support import assert_same, flip_bit, needs_fsdp2, quietly, tree
from support.awkward import describe
from support.processes import on_ranks
from support.routes import CONTAINERS, convert

KINDS = {"x.pt": False, "folder": True}


def save(obj, path, **options):
    pc.save(obj, path, group=dist.group.WORLD, sharded=KINDS.get(path, False), **options)


def load_into(target, path, **options):
    return pc.load_into(target, path, group=dist.group.WORLD, **options)


def layers(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))


def sharded_layers(seed=0):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(layers(seed), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def trained(model, make=torch.optim.Adam):
    """A model and its optimizer, which lists the parameters in this rank's own order."""
    optimizer = make(list(model.parameters())[:: -1 if dist.get_rank() else 1])
    model(torch.full((1, 4), 1.0 + dist.get_rank())).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def replicas_that_differ():
    model = layers(dist.get_rank())
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, ["1.weight", "2.weight"]
    )
    state = trained(pc.wrap(model, "cpu"))
    alone = pc.save(state)
    if dist.get_rank() == 0:
        pc.save(state, "first.pt")
    for path in KINDS:
        save(state, path)
        assert_same(pc.load(path), pc.load(alone))
        target = trained(layers(5))  # its optimizer has this rank's own order again
        load_into(target, path)
        assert_same(pc.load(pc.save(target)), pc.load(alone))
    assert all(
        entry.stat().st_size > 500 for entry in os.scandir("folder")
    )  # the second rank wrote its share


def test_each_rank_gets_its_own_weights_and_optimizer_back_and_any_other_reader_the_first_ranks():
    on_ranks(2, replicas_that_differ)
    first = torch.load("first.pt", weights_only=True)
    assert_same(torch.load("x.pt", weights_only=True), first)
    for path in KINDS:
        with pytest.warns(pc.CheckpointWarning, match=r"model, optimizer: this was saved on 2 ranks"):
            assert_same(pc.load(path), first)


def own_values(rank):
    norm = nn.BatchNorm1d(2)
    norm.running_mean += rank + 0.5
    return {"model": norm, "queue": torch.full((3,), rank), "nested": [{"same": torch.ones(2), "seen": rank}]}


def saving_own_values():
    rank = dist.get_rank()
    for path in KINDS:
        save(own_values(rank), path)
        assert_same(pc.load(path), own_values(rank))
    save(own_values(rank), "half-x.pt", dtype=torch.half)
    assert_same(pc.load("half-x.pt")["model"], own_values(rank)["model"].half())
    save(torch.tensor(rank), "bare.pt")
    assert pc.load("bare.pt") == rank
    with pytest.raises(pc.CheckpointError, match="safetensors cannot hold a state for each rank"):
        save(own_values(rank)["model"], "never.safetensors")


def loading_on_three():
    for path in KINDS:
        target = own_values(7)
        del target["nested"]
        with pytest.warns(pc.CheckpointWarning, match="saved on 2 ranks.* 3 ranks.* the values of rank 0"):
            assert load_into(target, path).extra["nested"][0]["seen"] == 0
        assert_same(target["model"], own_values(0)["model"])
        assert target["queue"].tolist() == [0, 0, 0]


def test_buffers_tensors_and_plain_values_are_each_ranks_own_on_as_many_ranks():
    on_ranks(2, saving_own_values)
    on_ranks(3, loading_on_three)


def usual_ddp():
    model = pc.wrap(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), "cpu")
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 4) + dist.get_rank()).square().sum().backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer, "epoch": 3}
    save(state, "x.pt")
    save(model, "x.safetensors")
    if dist.get_rank() == 0:
        with open("x.pt", "rb") as file:
            assert file.read() == pc.save(state)


def test_the_usual_ddp_state_is_stored_once_although_its_batch_statistics_differ():
    on_ranks(2, usual_ddp)


def streams_saved_by_one_rank():
    from torchdata.stateful_dataloader import StatefulDataLoader

    rank = dist.get_rank()
    for make in (lambda: quietly(StatefulDataLoader, range(9)), torch.Generator):
        quietly(pc.save, {"data": make()}, f"{rank}.pt")
        dist.barrier()
        pc.load_into({"data": make()}, f"{rank}.pt")
        with pytest.warns(pc.CheckpointWarning, match="group="):
            pc.load_into({"data": make()}, f"{1 - rank}.pt")
        dist.barrier()


def test_a_rank_that_gets_another_ranks_stream_is_warned():
    pytest.importorskip("torchdata")
    on_ranks(2, streams_saved_by_one_rank)


def sharded_state_in_another_order():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    for state in (
        trained(sharded_layers()),
        {
            "model": (model := layers()),
            "optimizer": ZeroRedundancyOptimizer(
                list(model.parameters())[:: -1 if dist.get_rank() else 1], torch.optim.Adam
            ),
        },
    ):
        for path in KINDS:
            with pytest.raises(pc.CheckpointError, match=r"Rank 1 .* another order"):
                save(state, path)
    assert not os.listdir()


@needs_fsdp2
def test_sharded_optimizer_state_in_another_order_is_refused():
    on_ranks(2, sharded_state_in_another_order)


def asked_for_different_things():
    rank, model, world = dist.get_rank(), sharded_layers(), dist.group.WORLD
    for options, cause in (
        ({"f": "x.safetensors"}, "Rank 1 was asked for safetensors, and rank 0 for torch zip"),
        ({"sharded": True}, "Rank 1 was asked for sharded folder"),
        ({"pickle_modules": True}, "pickle_modules"),
        ({"pickle_protocol": 1}, "rank 1: .*pickle_protocol"),
        ({"f": None}, "rank 1: .*None"),
        ({"progress": "yes", "sharded": True}, "Rank 1"),
    ):
        with pytest.raises(pc.CheckpointError, match=cause):
            pc.save(model, **{"f": "x.pt", **(options if rank else {})}, group=world)
    with pytest.raises(pc.CheckpointError, match="Rank 1's path is not written"):  # a warning, made an error
        pc.save(model, f"rank{rank}.pt", group=world)
    assert not os.listdir()

    target = sharded_layers(2)
    before = [p.to_local().clone() for p in target.parameters()]
    for path in KINDS:
        save({"model": model, "ema": sharded_layers(1)}, path)
        for options in ({"key": "ema"}, {"ignore": "0.*"}, {"rename": {"0": "1", "1": "0"}}):
            with pytest.raises(pc.CheckpointError, match="Rank 1 would fill its shards from other tensors"):
                load_into(target, path, **{"key": "model", **(options if rank else {})})
    save({"model": sharded_layers(3)}, "other.pt")
    with pytest.raises(pc.CheckpointError, match="other tensors"):
        load_into(target, "other.pt" if rank else "x.pt", key="model")

    # Whichever tensor is damaged in one rank's copy, or whichever rank does not verify, the damage is found.
    for member in ("data/0", "data/1"):
        if rank == 0:
            shutil.copy2("x.pt", "copy.pt")
            flip_bit("copy.pt", member)
        dist.barrier()
        for path, verify in (
            ("copy.pt" if rank else "x.pt", True),
            ("copy.pt", rank == 0),
            ("copy.pt", rank == 1),
        ):
            with pytest.raises(pc.FormatError, match="checksum"):
                load_into(target, path, key="model", verify=verify)
    assert_same([p.to_local() for p in target.parameters()], before)


@needs_fsdp2
def test_ranks_compare_what_they_were_asked_to_do():
    on_ranks(2, asked_for_different_things)


def placed(whole, mesh, placements):
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    plain = [Replicate() if placement.is_partial() else placement for placement in placements]
    local = distribute_tensor(whole, mesh, plain).to_local().clone()
    for axis, placement in enumerate(placements):
        local = local / mesh.size(axis) if placement.is_partial() else local
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def every_placement():
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    strided = _StridedShard(0, split_factor=2)
    for mesh, placements, rows, blocks in (
        (line, [Shard(0)], 5, True),
        (line, [Shard(1)], 8, True),
        (line, [Replicate()], 8, True),
        (grid, [Replicate(), Shard(0)], 5, True),
        (grid, [Shard(0), Shard(0)], 7, True),
        (grid, [Shard(1), Shard(0)], 5, True),
        (grid, [strided, Shard(0)], 8, True),
        (line, [strided], 16, False),
        (line, [Partial()], 8, False),
        (grid, [Shard(0), Partial()], 8, False),
    ):
        whole = torch.arange(rows * 3.0).view(rows, 3)
        source, target = (
            placed(whole, mesh, placements),
            tree(x=nn.Parameter(placed(0 * whole, mesh, placements))),
        )
        for path, sharded in KINDS.items():
            if sharded and not blocks:
                with pytest.raises(pc.CheckpointError, match=r'"x" is placed as .* no block'):
                    save({"x": source}, path)
                continue
            save({"x": nn.Parameter(source)}, path)
            assert_same(loaded := pc.load(path)["x"], whole)
            assert (type(loaded), loaded.requires_grad) == (nn.Parameter, True)
            if blocks:
                load_into(target, path)
                assert_same(target.x.to_local(), source.to_local())
            else:
                with pytest.raises(pc.CheckpointError, match="no block"):
                    load_into(target, path)
                assert not target.x.to_local().any()

    z = placed(torch.randn(8, 2, dtype=torch.cfloat, generator=torch.manual_seed(0)), line, [Shard(0)])
    swapped = tree(
        a=nn.Parameter(placed(torch.zeros(4), line, [Shard(0)])),
        b=nn.Parameter(placed(torch.ones(4), line, [Shard(0)])),
    )
    load_into(swapped, {"a": swapped.b.detach(), "b": swapped.a.detach()})
    assert (swapped.a.to_local().item(), swapped.b.to_local().item()) == (1, 0)
    conjugate = type(z).from_local(z.to_local().conj(), line, [Shard(0)])
    for path in KINDS:
        save({"z": z, "conjugate": conjugate, "tied": z.detach()}, path)
        loaded = pc.load(path)
        assert_same(loaded["conjugate"], loaded["z"].conj())
        assert loaded["tied"].data_ptr() == loaded["z"].data_ptr()


def irregular_sharded_tensors():
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

    rank, line = dist.get_rank(), init_device_mesh("cpu", (2,))
    uneven = DTensor.from_local(torch.ones(2 + rank), line, [Shard(0)], shape=(5,), stride=(1,))
    copies = {
        f"w{n}": DTensor.from_local(torch.full((9,), float(rank)), line, [Replicate()]) for n in range(4)
    }
    for path in KINDS:
        with pytest.raises(pc.CheckpointError, match="other sizes than its placement"):
            save({"x": uneven}, path)
        save(copies, path)
        assert not any(tensor.any() for tensor in pc.load(path).values())
    for ranks, part in (([1, 0], torch.arange(4.0).chunk(2)[1 - rank]), ([1], torch.arange(4.0))):
        state = {"x": DTensor.from_local(part, DeviceMesh("cpu", ranks), [Shard(0)], shape=(4,), stride=(1,))}
        with pytest.raises(pc.CheckpointError, match="Pass sharded=True"):
            save(state, "x.pt")
        save(state, "folder")
        assert pc.load("folder")["x"].tolist() == [0, 1, 2, 3]


@needs_fsdp2
def test_irregular_sharded_tensors_are_right_or_refused():
    on_ranks(2, irregular_sharded_tensors)


@needs_fsdp2
def test_every_placement_is_right_or_refused():
    on_ranks(4, every_placement)


class Own:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


Pair = collections.namedtuple("Pair", "model step")


def own_states(seed):
    rank = dist.get_rank() + seed
    return {
        "counter": Own({"seen": 10 * rank}),
        "buffer": Own([torch.full((1 + rank,), 1.0)] * (1 + rank)),
        "average": Own(
            {"weight": torch.full((9,), float(seed)), "running_mean": torch.full((2,), float(rank))}
        ),
        "views": Own({"a": (x := torch.arange(4.0) + rank), "b": x[1:], "c": x.to(torch.uint16)}),
        "named": Own(Pair(layers(seed), rank)),
        "equal": Own({"epoch": seed}),
        "trainer": Own({"model": layers(seed), "inner": Own(rank), "step": rank}),
    }


def each_gets_its_own():
    for path in KINDS:
        source = own_states(0)
        quietly(save, source, path)
        expected = describe(pc.load(quietly(pc.save, source), classes=[Pair]))
        for f in (path, pc.load(path, classes=[Pair]), CONTAINERS["tar"](path)):
            target = own_states(5)
            assert load_into(target, f).ok
            got = describe(pc.load(quietly(pc.save, target), classes=[Pair]))
            assert got == expected
        load_into(model := tree(weight=torch.ones(9), running_mean=torch.ones(2)), path, key="average")
        assert_same(model, source["average"].state)

        shared = {"seen": torch.tensor([dist.get_rank()])}
        twice = Own({dist.get_rank(): torch.ones(1)})
        keyed = Own({torch.ones(2): torch.full((2,), dist.get_rank())})
        save({"plain": shared, "x": Own({"shared": shared}), "a": twice, "b": twice, "keyed": keyed}, "more")
        loaded = pc.load("more")
        assert_same([loaded["x"]["shared"], loaded["a"], loaded["b"]], [shared, twice.state, twice.state])
        assert_same(list(loaded["keyed"].values()), list(keyed.state.values()))
    with pytest.raises(pc.CheckpointError, match='"trainer" has other keys on other ranks'):
        save({"trainer": Own({"model": layers(), dist.get_rank(): 0})}, "never.pt")
    with pytest.raises(pc.CheckpointError, match="safetensors cannot hold a state for each rank"):
        save(source["average"], "never.safetensors")


def test_each_rank_gets_its_own_objects_state_back_and_other_readers_the_first_ranks():
    on_ranks(2, each_gets_its_own)
    with pytest.warns(pc.CheckpointWarning, match="saved on 2 ranks"):
        pc.load_into({"counter": (counter := Own(None))}, "x.pt")
    plain = torch.load("x.pt", weights_only=False)
    assert counter.state == plain["counter"] == {"seen": 0}
    assert plain["average"]["running_mean"].tolist() == [0, 0]
    assert "left out counter of other ranks" in convert("folder", "converted.pt")
    flip_bit("x.pt", "portable_ckpt.ranks/1", at=70)
    assert main(["verify", "x.pt"]) == 1


def interrupted():
    def ctrl_c(*_):
        if dist.get_rank() == 1:
            raise KeyboardInterrupt

    save(sharded_layers(), "folder")
    with pytest.raises(KeyboardInterrupt if dist.get_rank() else pc.CheckpointError):
        save({"new": sharded_layers()}, "folder", progress=ctrl_c)


@needs_fsdp2
def test_ctrl_c_on_one_rank_stays_ctrl_c_and_leaves_the_old_folder():
    on_ranks(2, interrupted)
    assert_same(pc.load("folder"), layers())
    assert len(os.listdir("folder")) == 4


def a_hook_that_is_collective():
    model = layers()
    model.register_load_state_dict_post_hook(lambda *_: dist.all_reduce(torch.ones(1)))
    save(model, "x.pt")
    with pytest.raises(pc.CheckpointError, match=r"rank 1: .*absent"):
        load_into(model, "absent.pt" if dist.get_rank() else "x.pt")
    assert load_into(model, "x.pt").ok


def test_no_rank_runs_a_hook_until_all_have_the_file():
    on_ranks(2, a_hook_that_is_collective)
