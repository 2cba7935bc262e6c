"""A write may take longer than the group's timeout."""

import datetime
import time

import torch
import torch.distributed as dist
from torch import nn

import portable_ckpt as pc

from support import assert_same
from support.processes import on_ranks

TIMEOUT = 3


def slowly():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    state = {"model": model, "optimizer": ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)}
    model(torch.ones(3)).sum().backward()
    state["optimizer"].step()
    group = dist.new_group(timeout=datetime.timedelta(seconds=TIMEOUT))
    pc.save(state, "quick.pt", group=group)

    def dawdle(done, total):
        if not waited and dist.get_rank() == slow_rank:
            waited.append(time.sleep(TIMEOUT + 1))

    for path, slow_rank in (("slow.pt", 0), ("folder", 1)):  # noqa: B007 (`dawdle` reads it)
        waited = []
        pc.save(state, path, group=group, sharded=path == "folder", progress=dawdle)
        assert_same(pc.load(path), pc.load("quick.pt"))


def test_no_wait_spans_it():
    on_ranks(2, slowly)
