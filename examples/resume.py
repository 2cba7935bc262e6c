"""A run that can be stopped at any step, by SIGTERM too, and resumed on other hardware.

python examples/resume.py RUN_FOLDER --epochs 2
torchrun --nproc-per-node 2 examples/resume.py RUN_FOLDER --epochs 5

On the same number of ranks, a run that was stopped ends bit for bit like one that was not.
"""

import argparse
import gc
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import portable_ckpt as pc

SAMPLES, BATCH = 512, 64
STEPS_PER_EPOCH = SAMPLES // BATCH


def batches(first_step, epochs, rank, ranks):
    """This rank's samples for each step from `first_step` on. They depend on the step alone, so they need no state."""
    for step in range(first_step, epochs * STEPS_PER_EPOCH):
        epoch, position = divmod(step, STEPS_PER_EPOCH)
        order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
        yield order.split(BATCH)[position][rank::ranks].tolist()


def train(options, group):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if group else (0, 1)
    features = torch.randn(SAMPLES, 8, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(features, features[:, :3].argmax(1))

    torch.manual_seed(rank)
    model = pc.wrap(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3)))
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": pc.RandomState()}

    with pc.Run(options.folder, keep=3, signals=[signal.SIGTERM], group=group) as run:
        done = run.resume(state)
        if rank == 0:
            print(
                f"Resuming after step {done}" if done else "Starting afresh",
                f"on {ranks} process(es)",
                flush=True,
            )
        loader = DataLoader(
            dataset,
            batch_sampler=batches(done, options.epochs, rank, ranks),
            num_workers=options.workers,
            generator=torch.Generator(),  # or starting the loader would draw from the stream that dropout uses
        )
        for step, (inputs, labels) in enumerate(loader, done + 1):
            loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if run.due() or step % STEPS_PER_EPOCH == 0:
                run.save(state, step, metrics={"loss": loss})
            if run.stopping:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", default="run")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2, help="of each rank's data loader")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        train(options, None)
    else:
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
        train(options, dist.group.WORLD)
        dist.barrier()  # or gloo may still be releasing the last collective when Python exits, and abort
        gc.collect()  # DDP lies in a reference cycle, and would keep the group's threads running
        dist.destroy_process_group()
