"""Real training processes are killed, and their checkpoints damaged. They end as if nothing had happened."""

import multiprocessing
import os
import random
import re
import signal
import tempfile
import time
import warnings
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
from torch import nn

import portable_ckpt as pc

from support import assert_same, linux_only, needs_fsdp2
from support.processes import start_method
from support.s3 import serving_s3

fsspec = pytest.importorskip("fsspec")
pytest.importorskip("torchdata")
pytestmark = [linux_only, pytest.mark.filterwarnings("ignore")]
KEEP, EVERY = 3, 10


@dataclass
class Job:
    folder: str
    layout: str = "one"  # or "ddp", or "fsdp"
    options: dict = field(default_factory=dict)

    def start(self, steps, *, saves=True, **options):
        """Returns the ranks' processes, once they have resumed."""
        context = multiprocessing.get_context(start_method())
        size, store = 1 if self.layout == "one" else 2, tempfile.mktemp(dir=os.getcwd())
        ours, theirs = context.Pipe()
        arguments = (size, store, os.getcwd(), theirs, steps, saves, options)
        ranks = [context.Process(target=self.main, args=(rank, *arguments)) for rank in range(size)]
        for rank in ranks:
            rank.start()
        theirs.close()
        assert ours.poll(120) and ours.recv()
        return ranks

    def finish(self, steps, **options):
        assert ended(self.start(steps, **options))
        return pc.load("final.pt")

    def main(self, rank, size, store, folder, pipe, steps, saves, options):
        from torchdata.stateful_dataloader import StatefulDataLoader

        os.chdir(folder)
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        if size > 1:
            dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(), nn.Linear(64, 1))
        if self.layout == "fsdp":
            from torch.distributed.fsdp import fully_shard

            fully_shard(model, mesh=dist.init_device_mesh("cpu", (size,)))
        else:
            model = pc.wrap(model, "cpu")
        torch.manual_seed(rank)
        optimizer, loader = (
            torch.optim.AdamW(model.parameters()),
            StatefulDataLoader(torch.randn(28, 8), 4, shuffle=True),
        )
        state = {"model": model, "optimizer": optimizer, "loader": loader, "rng": pc.RandomState()}
        group, losses = dist.group.WORLD if size > 1 else None, {}
        policy = {"keep": KEEP, "keep_every": EVERY, "best": ("loss", "min"), **self.options, **options}
        with pc.Run(self.folder if saves else "unused", group=group, **policy) as run:
            step = run.resume(state)
            if not (rank):
                pipe.send(True)
            while step < steps and not run.stopping:
                for batch in loader:
                    optimizer.zero_grad()
                    (loss := (model(batch) - 1).square().mean()).backward()
                    optimizer.step()
                    losses[step := step + 1] = loss.item()
                    if run.due() if "signals" in options else saves:
                        run.save(state, step, metrics={"loss": loss})
                    if step == steps or run.stopping:
                        break
        pc.save({"model": model, "optimizer": optimizer, "losses": losses}, "final.pt", group=group)
        if group:
            dist.barrier()


def ended(ranks):
    for rank in ranks:
        rank.join(120)
    return all(rank.exitcode == 0 for rank in ranks)


def damage(filesystem, path, chance):
    if filesystem.isdir(path):
        path = chance.choice([name for name in filesystem.ls(path, detail=False) if name.endswith(".distcp")])
    data = bytearray(filesystem.cat(path))
    if chance.random() < 0.5:
        del data[chance.randrange(len(data)) :]
    else:
        name = data.index(b"archive/data/0")  # the length of the padding after it stands just before it
        data[name + len(b"archive/data/0") + data[name - 2]] ^= 1
    filesystem.pipe(path, bytes(data))


def survive(job, kills, longest):
    chance, damaged = random.Random(0), 0
    filesystem, path = fsspec.core.url_to_fs(job.folder, **job.options.get("storage_options", {}))

    def names():
        filesystem.invalidate_cache()
        return (
            sorted(map(os.path.basename, filesystem.ls(path, detail=False)))
            if filesystem.exists(path)
            else []
        )

    def checkpoints():
        return [name for name in names() if re.fullmatch(r"step-\d+(\.pt)?", name)]

    job.finish(2)
    for kill in range(kills):
        ranks = job.start(10**6)
        time.sleep(chance.uniform(0, longest))
        for rank in chance.sample(ranks, len(ranks)):
            rank.kill()
            rank.join()
        assert -signal.SIGKILL in [rank.exitcode for rank in ranks]
        if kill % 4 == 1 and len(present := checkpoints()) > 1:
            damage(filesystem, f"{path}/{present[-1]}", chance)
            damaged += 1
    steps = int(checkpoints()[-1][5:13]) + 2
    final = job.finish(steps)
    unbroken = Job("unused", job.layout).finish(steps, saves=False)

    for name in ("model", "optimizer"):
        assert_same(final[name], unbroken[name])
    losses = unbroken["losses"]
    kept = {*range(steps - KEEP + 1, steps + 1), *range(EVERY, steps, EVERY), min(losses, key=losses.get)}
    assert [int(name[5:13]) for name in checkpoints()] == sorted(kept)
    assert [".damaged" in name for name in set(names()) - set(checkpoints())] == [True] * damaged
    assert damaged


def test_a_hundred_kills():
    survive(Job("run"), 100, 0.06)


def test_two_ranks_under_ddp():
    survive(Job("run", "ddp"), 6, 0.2)


@needs_fsdp2
def test_two_ranks_under_fully_shard_into_folders():
    survive(Job("run", "fsdp", {"sharded": True}), 3, 0.6)


def test_on_s3():
    pytest.importorskip("s3fs")
    with serving_s3() as options:
        survive(Job("s3://bucket/run", options={"storage_options": options}), 3, 0.6)


def test_sigterm_to_one_of_two_ranks_ends_in_one_checkpoint_and_a_clean_exit():
    ranks = Job("run", "ddp").start(10**6, signals=[signal.SIGTERM])
    time.sleep(0.2)
    os.kill(ranks[1].pid, signal.SIGTERM)
    assert ended(ranks)
    final = pc.load("final.pt")
    assert os.listdir("run") == [f"step-{max(final['losses']):08}.pt"]
    assert_same(pc.load(pc.Run("run").latest, key="model"), final["model"])
