"""Writes the folders beside this file with real DeepSpeed runs on the CPU, and what its own `zero_to_fp32` makes of each.

Usage: python make.py [FOLDER]     Needs deepspeed. Written with 0.20.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

HERE = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
RUNS = {"stage1": (1, 2), "stage2": (2, 3), "stage3": (3, 3)}  # each with its stage and its ranks


def net():
    """It has a buffer, a frozen layer, a tie, and sizes that no number of ranks divides."""
    model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 7), nn.Linear(7, 7))
    model[0].requires_grad_(False)
    model[3].weight = model[2].weight
    model.register_buffer("scale", torch.tensor([1.5, 2.5]))
    return model


def train(rank, name, store):
    stage, size = RUNS[name]
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    deepspeed.comm.torch.build_shm_op = lambda: None  # which would have to be compiled
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    torch.manual_seed(0)
    model = net()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [each for each in trained if each.dim() == dim]} for dim in (2, 1)]
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, 0.01), config=config)
    torch.manual_seed(rank)
    for _ in range(2):
        engine.backward(engine(torch.randn(2, 5).bfloat16()).square().sum())
        engine.step()
    engine.save_checkpoint(HERE / name, client_state={"epoch": 7})
    if rank == 0:
        expected = get_fp32_state_dict_from_zero_checkpoint(str(HERE / name))
        torch.save({key: tensor.detach().clone() for key, tensor in expected.items()}, HERE / f"{name}.expected.pt")
        for script in (HERE / name).glob("*.py"):
            script.unlink()
    dist.barrier()


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    for name, (_, size) in RUNS.items():
        shutil.rmtree(HERE / name, ignore_errors=True)
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(train, (name, f"{folder}/store"), size)
