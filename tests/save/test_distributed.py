"""Saving and resuming across layouts, with real processes on gloo."""

import itertools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import portable_ckpt as pc

from support import ROOT, assert_same, environment, flip_bit, needs_fsdp2, posix_only, python, quietly
from support.layouts import BATCH, LAYOUTS, build, step
from support.processes import on_ranks

KINDS = {"pt": False, "sharded": True}


def world():
    return dist.group.WORLD if dist.is_initialized() else None


def layouts_here():
    return [name for name, size in LAYOUTS.items() if size == (dist.get_world_size() if world() else 1)]


def save_all():
    for layout in layouts_here():
        state = build(layout)
        step(state)
        step(state)
        with torch.no_grad():
            state["model"](BATCH)  # leaves fully_shard's root unsharded
        for kind, sharded in KINDS.items():
            pc.save({**state, "epoch": {1: layout}}, f"{layout}.{kind}", group=world(), sharded=sharded)
        pc.save(state["model"], f"{layout}.safetensors", group=world())
        pc.save([step(state), step(state)], f"{layout}.losses", group=world())


def load_all():
    for layout, source, kind in itertools.product(layouts_here(), LAYOUTS, KINDS):
        state = build(layout, seed=1)
        with torch.no_grad():
            state["model"](BATCH)
        assert pc.load_into(state, f"{source}.{kind}", group=world()).extra == {"epoch": {1: source}}
        pc.save(state, "again.pt", group=world())
        again, expected = pc.load("again.pt"), pc.load(f"{source}.pt")
        assert_same(
            [again["model"], again["optimizer"]["state"]], [expected["model"], expected["optimizer"]["state"]]
        )
        assert [step(state), step(state)] == pytest.approx(pc.load(f"{source}.losses"), rel=1e-4)
    for layout in {"fsdp", "uneven"} & set(layouts_here()):
        state = build(layout, device="meta")
        pc.load_into(state, "one.pt", group=world())
        assert [step(state), step(state)] == pytest.approx(pc.load("one.losses"), rel=1e-4)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("layouts"))
        save_all()
        on_ranks(2, save_all)
        on_ranks(3, save_all)
    return folder


def test_every_layout_resumes_from_every_other_in_both_kinds(checkpoints, monkeypatch):
    monkeypatch.chdir(checkpoints)
    load_all()
    on_ranks(2, load_all)
    on_ranks(3, load_all)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_plain_process_opens_either_kind_and_so_does_torch(checkpoints, layout):
    gathered, folder = (
        torch.load(checkpoints / f"{layout}.pt", weights_only=True),
        checkpoints / f"{layout}.sharded",
    )
    assert_same(pc.load(folder), gathered)
    assert_same(pc.load(checkpoints / f"{layout}.safetensors"), gathered["model"])
    summary = pc.inspect(folder)
    assert (summary.checksummed, summary.tensors["model.2.weight"].shape) == (True, (2, 8))
    theirs = {"model": build("one")["model"].state_dict()}
    quietly(dcp.load, theirs, checkpoint_id=folder)
    quietly(dcp_to_torch_save, folder, "converted.pt")
    assert_same([theirs["model"], pc.load("converted.pt")["model"]], [gathered["model"]] * 2)


def test_a_folder_from_torch_itself_loads_by_name():
    from torch.distributed.checkpoint.state_dict import get_state_dict

    source, target = build("one"), build("one", seed=1)
    step(source)
    model, optimizer = get_state_dict(source["model"], source["optimizer"])
    quietly(dcp.save, {"model": model, "optimizer": optimizer, "epoch": 3}, checkpoint_id="theirs")
    report = pc.load_into({name: target[name] for name in ("model", "optimizer")}, "theirs")
    assert (report.extra, report.notes) == ({"epoch": 3}, [])
    assert step(target) == step(source)
    assert_same(target["model"], source["model"])


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_folder_runs_no_code_from_either_place():
    quietly(dcp.save, {"w": torch.ones(2), "value": Payload()}, checkpoint_id="folder")
    with pytest.warns(pc.CheckpointWarning, match="mkdir"):
        assert pc.load("folder")["w"].tolist() == [1, 1]
    Path("folder/.metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(pc.FormatError):
        pc.load("folder")
    assert not os.path.exists("ran")


def test_no_damaged_byte_in_a_folder_gives_wrong_weights():
    source, caught = nn.Linear(3, 2), 0
    pc.save(source, "folder", sharded=True)
    for path in Path("folder").iterdir():
        data = path.read_bytes()
        for position in range(0, len(data), 3):
            path.write_bytes(data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :])
            try:
                assert_same(pc.load("folder"), source)
            except pc.FormatError:
                caught += 1
        path.write_bytes(data)
    assert caught > 500


@posix_only
def test_a_killed_sharded_save_leaves_the_old_or_the_new():
    python("""
        import os, random, signal, time, torch, portable_ckpt as pc
        from support.versions import read_version, version
        torch.set_num_threads(1)
        versions, rng, seen = [version(0, 99), version(1, 99)], random.Random(0), set()
        pc.save(versions[0], "x", sharded=True)
        for _ in range(60):
            if (child := os.fork()) == 0:
                while True:
                    pc.save(versions[1], "x", sharded=True), pc.save(versions[0], "x", sharded=True)
            time.sleep(rng.uniform(0.01, 0.12))
            os.kill(child, signal.SIGKILL), os.waitpid(child, 0)
            seen.add(read_version("x"))
        pc.save(versions[0], "x", sharded=True)
        assert (seen, len(os.listdir("x"))) == ({0, 1}, 3)
    """)


def test_a_sharded_save_replaces_only_a_sharded_checkpoint():
    pc.save(1, "folder/precious.pt")
    with pytest.raises(pc.CheckpointError, match="no sharded checkpoint"):
        pc.save({"a": 1}, "folder", sharded=True)
    assert os.listdir("folder") == ["precious.pt"]


def local_values(state):
    return [p.to_local().clone() for p in state["model"].parameters()], len(state["optimizer"].state)


def fail_on_one_rank():
    rank, state = dist.get_rank(), build("fsdp")
    step(state)
    with pytest.raises(pc.CheckpointError, match="group="):
        pc.save(state, "never.pt")
    with pytest.raises(pc.CheckpointError, match="group="):
        pc.save(build("zero"), "never.pt")
    pc.save(state, "good.pt", group=world())
    pc.save(state, "good", group=world(), sharded=True)

    def full_disk(done, total):
        if rank == culprit:
            raise OSError(28, "No space left on device")

    for path, culprit in (("good.pt", 0), ("good", 1)):
        with pytest.raises(pc.CheckpointError, match=f"rank {culprit}.*No space"):
            pc.save({**state, "new": 1}, path, group=world(), sharded=path == "good", progress=full_disk)
        assert "new" not in pc.load(path)
    with pytest.raises(pc.CheckpointError, match=r"rank 1.*pickled"):
        pc.save({**state, "x": (lambda: 0) if rank else 0}, "never.pt", group=world())
    with pytest.raises(pc.CheckpointError, match="Rank 1 was given other"):
        pc.save(nn.Linear(1, 1 + rank), "never.pt", group=world())

    class Refusing(torch.optim.lr_scheduler.ExponentialLR):
        def load_state_dict(self, saved):
            if rank == 1:
                raise ValueError("no")

    target = build("fsdp", seed=1)
    before = local_values(target)
    if rank == 0:
        Path("flipped.pt").write_bytes(Path("good.pt").read_bytes())
        flip_bit("flipped.pt", "data/1")
    for changes, path, options, error, cause in (
        ({}, "absent.pt" if rank else "good.pt", {}, pc.CheckpointError, "absent.pt"),
        ({}, "good", {"rename": {"0": "x"} if rank else None}, pc.MismatchError, "does not fit"),
        (
            {"scheduler": Refusing(target["optimizer"], 1)},
            "good.pt",
            {},
            pc.MismatchError,
            "refused its state",
        ),
        ({}, "flipped.pt", {}, pc.FormatError, r"model\.0\.bias"),
    ):
        with pytest.raises(error, match=f"rank 1: .*{cause}") as caught:
            pc.load_into(target | changes, path, group=world(), **options)
        assert not caught.value.target_changed, str(caught.value)
        assert_same(local_values(target), before)

    from torch.distributed.fsdp import FullyShardedDataParallel

    old = quietly(FullyShardedDataParallel, nn.Linear(2, 2), device_id=torch.device("cpu"))
    for verb in (pc.save, pc.load_into):
        with pytest.raises(pc.CheckpointError, match="FSDP1"):
            verb(old, "good.pt", group=world())


@needs_fsdp2
def test_if_one_rank_fails_all_raise_and_nothing_changes():
    on_ranks(2, fail_on_one_rank)
    assert sorted(os.listdir()) == ["flipped.pt", "good", "good.pt"]


def draw_after(verb):
    state = {"rng": pc.RandomState()}
    torch.manual_seed(dist.get_rank() if verb == "save" else 99)
    report = getattr(pc, verb)(state, "rng.pt", group=world())
    pc.save((torch.rand(1).item(), report and report.notes), f"{verb}{dist.get_rank()}")


def test_each_rank_gets_its_own_stream_back_and_a_new_rank_a_new_one():
    on_ranks(2, draw_after, "save")
    on_ranks(3, draw_after, "load_into")
    saved, loaded = [pc.load(f"save{n}")[0] for n in range(2)], [pc.load(f"load_into{n}") for n in range(3)]
    assert [draw for draw, _ in loaded[:2]] == saved
    assert loaded[2][0] not in saved
    assert "rank 2 has no saved state" in loaded[2][1][1]


def test_the_example_resumes_from_python_in_torchrun_and_back():
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    for launcher, epochs, says in (
        ([], 1, "Starting afresh on 1"),
        ([*torchrun, "--nproc-per-node=2"], 3, "Resuming after step 8 on 2"),
        ([], 5, "Resuming after step 24 on 1"),
    ):
        command = [sys.executable, *launcher, ROOT / "examples" / "resume.py", f"--epochs={epochs}"]
        assert says in subprocess.check_output(
            command, text=True, env=environment(CUDA_VISIBLE_DEVICES=""), timeout=300
        )
    assert sorted(os.listdir("run")) == [f"step-000000{n}.pt" for n in (24, 32, 40)]


class Average:
    def __init__(self, model):
        self.shadow = [parameter.detach().clone() for parameter in model.parameters()]

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def keep_each_ranks_own():
    from torchdata.stateful_dataloader import StatefulDataLoader

    rank = dist.get_rank()
    for kind, sharded in KINDS.items():
        source, target = (
            {"average": Average(build("fsdp", seed)["model"]), "data": quietly(StatefulDataLoader, range(9))}
            for seed in (0, 1)
        )
        batches = iter(source["data"])
        list(itertools.islice(batches, 1 + rank))
        pc.save(
            {**source, "own": nn.Linear(2, 2).apply(lambda m: nn.init.constant_(m.bias, rank))},
            kind,
            group=world(),
            sharded=sharded,
        )
        assert pc.load_into(target, kind, group=world()).extra["own"]["bias"].tolist() == [rank, rank]
        assert next(iter(target["data"])) == 1 + rank
        assert_same(*([part.to_local() for part in each["average"].shadow] for each in (target, source)))

    a, b = source["average"].shadow[-2:]
    with pytest.raises(pc.CheckpointError, match="order"):
        pc.save({"x": {"a": a, "b": b} if rank else {"b": b, "a": a}}, "never.pt", group=world())
    with pytest.raises(pc.CheckpointError, match="tuple"):
        pc.save({"x": (a, b)}, "never", group=world(), sharded=True)


@needs_fsdp2
def test_loaders_and_sharded_tensors_in_other_objects_stay_each_ranks_own():
    on_ranks(2, keep_each_ranks_own)
