"""Every way to write a checkpoint, and every way to read one. A new format or option joins by adding one line."""

import contextlib
import gzip
import io
import itertools
import os
import shutil
import tarfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import portable_ckpt as pc
from portable_ckpt.cli import main

from . import quietly


def convert(source, destination, *options):
    """Run the command, raising as the library would. Returns what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        status = main(["convert", str(source), str(destination), *options])
    if status:
        raise pc.CheckpointError(output.getvalue())
    return output.getvalue()


def converted(**first):
    def write(obj, path):
        pc.save(obj, f"{path}.first", **first)
        text = convert(f"{path}.first", path)
        if "left out" in text or "no longer" in text:
            warnings.warn(text, pc.CheckpointWarning, stacklevel=1)

    return write


def saved(*, group=False, **options):
    return lambda obj, path: pc.save(obj, path, group=dist.group.WORLD if group else None, **options)


@dataclass
class Writer:
    write: object
    suffix: str = ".pt"
    sharded: bool = False  # the tensors pass through a sharded folder
    converts: bool = False
    in_group: bool = False

    @property
    def flat(self):
        return self.suffix == ".safetensors"


WRITERS = {
    "save": Writer(saved()),
    "bytes": Writer(lambda obj, path: Path(path).write_bytes(pc.save(obj))),
    "protocol 5": Writer(saved(pickle_protocol=5), ".p5"),
    "save_async": Writer(lambda obj, path: pc.save_async(obj, path).result()),
    "safetensors": Writer(saved(), ".safetensors"),
    "safetensors, async": Writer(lambda obj, path: pc.save_async(obj, path).result(), ".safetensors"),
    "sharded": Writer(saved(sharded=True), ".folder", sharded=True),
    "convert": Writer(converted(), converts=True),
    "convert to safetensors": Writer(converted(), ".safetensors", converts=True),
    "convert a folder": Writer(converted(sharded=True), sharded=True, converts=True),
    "group": Writer(saved(group=True), in_group=True),
    "group, safetensors": Writer(saved(group=True), ".safetensors", in_group=True),
    "group, sharded": Writer(saved(group=True, sharded=True), ".folder", sharded=True, in_group=True),
}

_numbers = itertools.count()


def new_name(suffix=""):
    """A name that no earlier call in this process gave, and that the same call on another rank gives."""
    return f"file{next(_numbers)}{suffix}"


def _own_copy(path):
    """A folder of this process's own, with a copy of the checkpoint in it as `ck`."""
    os.mkdir(folder := new_name(f"-{os.getpid()}"))
    (shutil.copytree if os.path.isdir(path) else shutil.copy)(path, f"{folder}/ck")
    return folder


def archived(kind):
    return lambda path: shutil.make_archive(folder := _own_copy(path), kind, folder)


def gzipped(path):
    return archived("gztar")(path) if os.path.isdir(path) else gzip.compress(Path(path).read_bytes(), 1)


def in_a_tar_of_its_files(path):
    with tarfile.open(name := f"{_own_copy(path)}.tar", "w") as archive:
        archive.add(path, "." if os.path.isdir(path) else "deep/down/ck")
    return name


# Each takes a path, and gives something else that holds the same checkpoint.
CONTAINERS = {
    "zip": archived("zip"),
    "tar": archived("tar"),
    "tar.gz": archived("gztar"),
    "tar.xz": archived("xztar"),
    "tar of its files": in_a_tar_of_its_files,
    "gzip": gzipped,
}


def unpacked(f):
    """What `load` gives, out of the one-entry dict that it makes of an archive of one file."""
    loaded = pc.load(f)
    return next(iter(loaded.values())) if "of checkpoints" in pc.inspect(f).format else loaded


def by_torch(path):
    if os.path.isdir(path):
        quietly(dcp_to_torch_save, path, path := new_name(f"-{os.getpid()}.pt"))
    return quietly(torch.load, path, weights_only=False)


READERS = {
    "load": pc.load,
    "mmap": lambda path: pc.load(path, mmap=True),
    "unverified": lambda path: pc.load(path, "cpu", verify=False),
    "trusted": lambda path: pc.load(path, weights_only=False),
    "bytes": lambda path: pc.load(path if os.path.isdir(path) else Path(path).read_bytes()),
    "tar.gz": lambda path: unpacked(CONTAINERS["tar.gz"](path)),
    "torch": by_torch,
}
