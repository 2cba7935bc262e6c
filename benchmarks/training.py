"""The time that a training loop loses to its checkpoints."""

import itertools
import os
import shutil
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import portable_ckpt as pc

from harness import Row, check, gpt2, in_ranks, race, stepped, touch_free_memory

SAVES, SECONDS = 3, 3  # in one loop, and between them


class Trained(nn.Module):
    """GPT-2's weights, in a computation that uses them all."""

    def __init__(self):
        super().__init__()
        self.parts = gpt2()

    def forward(self):
        weights = list(self.parameters())
        return sum((w @ torch.ones(w.shape[-1], 8)).mean() for w in weights)


def losses(group=None):
    """For each contender, the milliseconds lost to each save. All keep the last two checkpoints."""
    model = Trained()
    optimizer, trained = torch.optim.AdamW(model.parameters(), fused=True), pc.wrap(model, "cpu")
    is_first = group is None or dist.get_rank() == 0
    aside = group and dist.new_group()  # DCP's thread must not share the training's

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad(set_to_none=False)
            trained().backward()
            optimizer.step()

    steps = torch.tensor(max(1, round(1000 * SECONDS / race({"step": partial(train, 1)}, rounds=3)["step"])))
    if group:
        dist.broadcast(steps, 0)

    def loop(save):
        for number in range(SAVES):
            save(number)
            train(steps)

    def state():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def ours():
        with pc.Run("run", keep=2, group=group) as run:
            loop(lambda number: run.save({"model": model, "optimizer": optimizer}, number + 1))

    def by_torch(number):
        if is_first:
            torch.save(state(), f"run/{number}")
            if number >= 2:
                os.unlink(f"run/{number - 2}")

    def by_dcp():
        pending = []

        def save(number):
            for future in pending:
                future.result()
            pending[:] = [dcp.async_save(state(), checkpoint_id=f"run/{number}", process_group=aside)]
            if number >= 2 and is_first:
                pending[0].add_done_callback(lambda _: shutil.rmtree(f"run/{number - 2}"))

        loop(save)
        pending[0].result()

    def before(_):
        if is_first:
            shutil.rmtree("run", ignore_errors=True)
            os.mkdir("run")
            os.sync()
            touch_free_memory(model)
        if group:
            dist.barrier()

    loops = {"ours": ours, "torch": partial(loop, by_torch), "DCP, async": by_dcp}
    figures = race(
        loops | {"none": partial(loop, lambda _: None)}, rounds=3, seconds=180, before=before, warm_up=False
    )
    return {name: (figures[name] - figures["none"]) / SAVES for name in loops}


def idle():
    """A loop that leaves the CPU idle between saves, as one that waits for a GPU does."""
    state = stepped(gpt2())
    moments = (x for each in state["optimizer"].state.values() for x in each.values())
    tensors = [*state["model"].state_dict().values(), *moments]
    copies, steps = [tensor.clone() for tensor in tensors], itertools.count()
    with pc.Run("run", keep=2) as run:
        contenders = {
            "ours": lambda: run.save(state, next(steps)),
            "memory copy": lambda: [copy.copy_(tensor) for copy, tensor in zip(copies, tensors)],
        }
        figures = race(contenders, rounds=9, after=lambda name, result: name == "ours" and result.result())
    check(pc.load(run.latest, key="model"), state["model"])
    yield Row("an idle loop with `Run`, time lost to a save of 1.5 GB", figures, {"memory copy": 1 / 1.2})


def _on_a_rank():
    pc.save(losses(dist.group.WORLD), "figures", group=dist.group.WORLD)


def rows():
    targets = {"torch": 1, "DCP, async": 1}
    yield Row("training with `Run`, time lost to a save of 1.5 GB", losses(), targets)
    in_ranks(2, _on_a_rank)
    yield Row("the same, under DDP on 2 ranks", pc.load("figures"), targets)
