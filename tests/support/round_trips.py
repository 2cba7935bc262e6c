"""Sending an awkward value or target through one writer, and back through the readers."""

import os

import torch
import torch.distributed as dist

import portable_ckpt as pc

from .awkward import describe, leaves, made, outcome
from .routes import CONTAINERS, READERS, new_name


def written(case, writer):
    """Write a case, and check that it falls short only as its row says. Returns the path, if all is in it."""
    path = new_name(writer.suffix)
    refusal, warning = outcome(writer.write, made(case), path)
    if (
        case.refused
        or (writer.flat and not case.flat and not writer.converts)
        or (writer.sharded and not case.folder)
    ):
        assert isinstance(refusal, pc.CheckpointError)
        assert not os.path.exists(path)
        return None
    if writer.converts and not (case.converts and (case.flat or not writer.flat)):
        assert isinstance(refusal, pc.CheckpointError) or "left out" in warning
        return None
    assert refusal is None
    if not writer.in_group or dist.get_rank() == 0:
        assert ("share memory" in warning or "sharing memory" in warning) == (
            case.warns or (writer.flat and case.split)
        )
    return path


def check_value(case, writer, readers=READERS):
    if (path := written(case, writer)) is None:
        return
    for reader in readers:
        read = READERS[reader]
        # safetensors has no place for `requires_grad`, and torch's reader of folders gives each name its own tensor.
        torchs_folder = reader == "torch" and writer.suffix == ".folder"
        kept = {"ties": not (case.warns or (writer.flat and case.split)), "flags": not writer.flat}
        original = made(case)
        if torchs_folder:
            found = [value for _, value in leaves(read(path)) if isinstance(value, torch.Tensor)]
            wanted = [value for _, value in leaves(original) if isinstance(value, torch.Tensor)]
            assert sorted(map(repr, (describe(x, flags=False) for x in found))) == sorted(
                map(repr, (describe(x, flags=False) for x in wanted))
            )
        elif not (reader == "torch" and writer.flat):  # which drops the later names of tied tensors
            assert describe(read(path), **kept) == describe(original, **kept), reader


def check_target(case, writer):
    group = dist.group.WORLD if writer.in_group else None
    if (path := written(case, writer)) is None:
        return
    expected = describe(made(case).state_dict(keep_vars=True))
    sources = {
        "path": (path, {}),
        "unverified": (path, {"verify": False}),
        "moved": (path, {"device": case.device or "cpu"}),
        "mapping": (pc.load(path), {}),
        "zip": (CONTAINERS["zip"](path), {}),
    }
    for reader, (source, options) in sources.items():
        target = made(case, seed=1)
        tensors = [*target.parameters(), *target.buffers()]
        assert pc.diff(target, source).ok, reader
        assert describe(target.state_dict(keep_vars=True)) == describe(
            made(case, 1).state_dict(keep_vars=True)
        )
        assert pc.load_into(target, source, group=group, **options).ok, reader
        assert describe(target.state_dict(keep_vars=True)) == expected, reader
        assert all(a is b for a, b in zip(tensors, [*target.parameters(), *target.buffers()], strict=True))
