"""Real renamings, as plain modules and files, and the verdict on the fix that is printed for each."""

import gzip
import itertools
import json
import math
from typing import NamedTuple

import torch
from torch import nn

import portable_ckpt as pc

from . import DATA


class Case(NamedTuple):
    """A file, and the state that a model must have once that is loaded."""

    name: str
    file: dict
    expected: dict


def module_of(state):
    """A plain module with these keys and shapes, full of zeros."""
    root = nn.Module()
    for key, tensor in state.items():
        *path, leaf = key.split(".")
        module = root
        for name in path:
            module = module._modules.setdefault(name, nn.Module())
        module._buffers[leaf] = torch.zeros(tensor.shape)
    return root


def judge(case):
    """Paste the fix or the guess. A fix is "right" if every tensor is then as expected, and "harmful" if one is not."""
    model, file = module_of(case.expected), dict(sorted(case.file.items()))
    report = pc.diff(model, file)
    if not report.ok and not (report.fix or report.guess):
        return "none", report
    pc.load_into(model, file, **(report.fix or report.guess or {}))
    right = all(torch.equal(tensor, case.expected[key]) for key, tensor in model.state_dict().items())
    if report.guess:
        return "right guess" if right else "wrong guess", report
    return "right" if right else "harmful", report


def _read(name):
    return json.loads(gzip.decompress((DATA / "renamings" / name).read_bytes()))


def from_transformers():
    """Each model's keys before and after the library renamed them, both ways round. Sizes are just ranks."""
    for name, rows in _read("transformers.json.gz").items():
        values = [torch.tensor(float(at)).expand(shape) for at, (_, _, shape) in enumerate(rows, 1)]
        new, old = ({row[side]: tensor for row, tensor in zip(rows, values)} for side in (0, 1))
        yield Case(name, old, new)
        yield Case(f"{name}, back", new, old)


def between_code_bases():
    """Each architecture from every code base that has it into every other."""
    for name, bases in _read("code_bases.json.gz").items():
        rows = [row for rows in bases.values() for row in rows]
        sizes = sorted({size for _, shape, _, _ in rows for size in shape} | {1})
        large = any(
            math.prod(shape) > 100_000 for _, shape, _, _ in rows
        )  # those fuse nothing, so ranks will do
        shrunk = {size: rank if large else size for rank, size in enumerate(sizes, 1)}
        numbers = torch.Generator().manual_seed(0)
        values = {
            things[0]: torch.rand(
                [shrunk[size] for size in (shape[::-1] if turned else shape)], generator=numbers
            )
            for _, shape, things, turned in rows
            if len(things) == 1
        }
        states = {base: dict(_state(rows, values, shrunk)) for base, rows in bases.items()}
        for old, new in itertools.permutations(states, 2):
            if states[old].keys() != states[new].keys() or any(row[3] for row in bases[old] + bases[new]):
                yield Case(f"{name}: {old} into {new}", states[old], states[new])


def _state(rows, values, shrunk):
    for key, shape, things, turned in rows:
        tensor = torch.cat([values[thing] for thing in things]) if len(things) > 1 else values[things[0]]
        yield key, (tensor.t() if turned else tensor).reshape([shrunk[size] for size in shape])
