"""Print our GB/s on one thread if the bus, the disk and the checksum cost nothing, as JSON.

The device is the simulation of `tests/simulation`. These are figures of our Python code, and not of any GPU.
"""

import functools
import json
import os
import sys
import tempfile
import zlib
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import portable_ckpt as pc

from harness import clear, gpt2, race

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import simulation

LARGE = 64 << 10  # the file's own records are smaller than this, and are really read


@functools.cache
def crc_of_zeros(nbytes, value):
    return zlib.crc32(bytes(nbytes), value)


def crc32(data, value):
    return zlib.crc32(data, value) if len(data) < LARGE else crc_of_zeros(len(data), value)


def preadv(descriptor, buffers, position, real=os.preadv):
    return real(descriptor, buffers, position) if len(buffers[0]) < LARGE else len(buffers[0])


def measure(model, folder):
    simulation.set_number("free copies", 0)
    clear(model)
    pc.save(model, saved := f"{folder}/saved.pt")
    simulation.set_number("free copies", 1)
    calls = {
        "`load_into`": partial(pc.load_into, model, saved),
        "`load`": partial(pc.load, saved),
        "`save`": partial(pc.save, model, f"{folder}/x.pt"),
        "`save_async`, until it returns": partial(pc.save_async, model, f"{folder}/x.pt"),
    }
    with (
        mock.patch.multiple(os, preadv=preadv, pwrite=lambda _, data, __: len(data), fsync=lambda _: None),
        mock.patch("portable_ckpt._storage.system._linux", lambda *_: None),
        mock.patch("portable_ckpt._storage.checksums._implementation", lambda: crc32),
    ):
        times = race(calls, rounds=21, after=lambda name, result: "async" in name and result.result())
    return {name: os.path.getsize(saved) / milliseconds / 1e6 for name, milliseconds in times.items()}


if __name__ == "__main__":
    os.environ[simulation.VARIABLE] = "cuda"
    simulation.start()
    torch.set_num_threads(1)
    os.environ["LOCAL_WORLD_SIZE"] = str(os.cpu_count())  # which leaves this process one core
    models = {
        "tensors of 64 MB": nn.Sequential(*(nn.Linear(4096, 4096, device="sim") for _ in range(8))),
        "GPT-2": gpt2(device="sim"),
    }
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps({name: measure(model, scratch) for name, model in models.items()}))
