"""A run that can be stopped, and resumed on other hardware.

python examples/resume.py RUN_FOLDER --epochs 2
torchrun --nproc-per-node 2 examples/resume.py RUN_FOLDER --epochs 5
"""

import argparse
import gc
import os

import torch
import torch.distributed as dist
from torch import nn

import portable_ckpt as pc


def train(folder, epochs, group):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if group else (0, 1)
    inputs = torch.randn(512, 8, generator=torch.Generator().manual_seed(0))
    labels = inputs[:, :3].argmax(1)

    torch.manual_seed(rank)
    model = pc.wrap(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3)))
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": pc.RandomState()}

    with pc.Run(folder, keep=3, group=group) as run:
        done = run.resume(state)
        if rank == 0:
            print(f"Resuming after epoch {done}" if done else "Starting afresh", f"on {ranks} process(es)")
        for epoch in range(done + 1, epochs + 1):
            order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(epoch))
            for batch in order.split(64):  # the same batches, however many ranks share them
                mine = batch[rank::ranks]
                loss = nn.functional.cross_entropy(model(inputs[mine].to(device)), labels[mine].to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            scheduler.step()
            run.save(state, epoch, metrics={"loss": loss})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", default="run")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        train(options.folder, options.epochs, None)
    else:
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
        train(options.folder, options.epochs, dist.group.WORLD)
        dist.barrier()  # or gloo may still be releasing the last collective when Python exits, and abort
        gc.collect()  # DDP lies in a reference cycle, and would keep the group's threads running
        dist.destroy_process_group()
