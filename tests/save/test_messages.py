"""Objects between ranks."""

import torch
import torch.distributed as dist

from portable_ckpt._ranks import Ranks

from support.processes import on_ranks


def exchange():
    torch.Tensor.numpy = None  # which torch's own functions need
    dist.gather = dist.scatter = None  # under NCCL they would cost the first rank memory for each other
    group = dist.new_group([1, 2])
    for ranks in [Ranks(dist.group.WORLD), *([Ranks(group)] if dist.get_rank() else [])]:
        for length in (0, 20, 41, 100_000, 9_000_000):
            values = ["x" * (length + rank) for rank in range(ranks.size)]
            assert ranks.gather(values[ranks.rank]) == values
            assert ranks.collect(values[ranks.rank]) == (values if ranks.is_first else [])
            assert ranks.deal(values if ranks.is_first else []) == values[ranks.rank]


def test_of_any_length_and_without_numpy():
    on_ranks(3, exchange)
