"""Looking at the values in files, for the command line, a piece of a tensor at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._building.values import Supply, Unusable
from ._diff import tables
from ._formats.checkpoint import names_of, open_checkpoint
from ._matching.rules import Rules
from ._storage.progress import ProgressOption, reporting
from ._storage.remote import StorageOptions
from ._transfer import pieces
from ._tree import CompositeRef, KeyPath, Lazy, Ref, blobs_in


@dataclass
class Verified:
    """What `verify` found in a sound file."""

    tensors: int
    checksummed: bool
    not_finite: dict[str, int]  # how many values of each tensor
    notes: list[str]


@dataclass
class Difference:
    """How many values of two tensors differ, and by how much at most."""

    differing: int
    total: int
    largest: float


def verify(f: str, *, finite: bool, progress: ProgressOption, storage_options: StorageOptions) -> Verified:
    with open_checkpoint(f, storage_options=storage_options) as checkpoint:
        supply, tensors = Supply(checkpoint), checkpoint.tensors()
        blobs = blobs_in(checkpoint.root) | set(checkpoint.contents.members)
        with reporting(progress, "verifying") as counter, supply.reader.reporting(counter):
            counter.expect(sum(blob.nbytes for blob in supply.reader.unverified(blobs)))
            supply.reader.verify(blobs)
        not_finite: dict[str, int] = {}
        for path, name in names_of(tensors).items():
            ref = tensors[path]
            inexact = finite and (ref.dtype.is_floating_point or ref.dtype.is_complex)
            if inexact or isinstance(ref, CompositeRef):  # assembling one checks its structure
                count = sum(int((~piece.isfinite()).sum()) for (piece,) in _numbers((supply, ref)))
                if inexact and count:
                    not_finite[name] = count
        return Verified(
            len(tensors), checkpoint.contents.checksummed, not_finite, checkpoint.contents.caveats
        )


def spelled_key(files: list[str], key: KeyPath, storage_options: StorageOptions) -> KeyPath | None:
    """A key from the command line, with numbers where the files have them."""
    for f in files if any(str(part).isdecimal() for part in key) else ():
        with open_checkpoint(f, storage_options=storage_options) as checkpoint:
            checkpoint.enter_sole_member([key])
            if checkpoint.has(path := checkpoint.spelled(key)):
                return path
    return key or None


def differing_values(
    a: str, b: str, key: KeyPath | None, rules: Rules, storage_options: StorageOptions
) -> dict[str, Difference]:
    """For the tensors that `diff` pairs up. NaN equals NaN."""
    found: dict[str, Difference] = {}
    with open_checkpoint(a, storage_options=storage_options) as first:
        supply = Supply(first)
        with open_checkpoint(b, storage_options=storage_options) as second:
            other = Supply(second)
            ours, theirs, _ = tables.matched_values(*tables.pair_up(first, second, key, rules), rules)
            for name, x, y in _pairs(ours, theirs):
                difference = Difference(0, math.prod(x.shape), 0.0)
                for left, right in _numbers((supply, x), (other, y)):
                    unequal = (left != right) & ~(left.isnan() & right.isnan())
                    if count := int(unequal.sum()):
                        wide = torch.complex128 if left.is_complex() or right.is_complex() else torch.float64
                        gaps = (
                            (left[unequal].to(wide) - right[unequal].to(wide))
                            .abs()
                            .nan_to_num(math.inf, math.inf)
                        )
                        difference.differing += count
                        difference.largest = max(difference.largest, float(gaps.max()))
                if difference.differing:
                    found[name] = difference
    return found


def _pairs(ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[tuple[str, Ref, Ref]]:
    for name in ours:
        x, y = ours[name], theirs.get(name)
        if isinstance(x, tuple) and isinstance(y, tuple):  # a quantized layer's weight and bias
            yield from _pairs(*({f"{name}.{i}": item for i, item in enumerate(side)} for side in (x, y)))
        elif isinstance(x, Ref) and isinstance(y, Ref) and x.shape == y.shape:
            yield name, x, y


def _numbers(*tensors: tuple[Supply, Any]) -> Iterator[tuple[Tensor, ...]]:
    """Matching pieces of each tensor, in dtypes that have the usual operators."""
    for supply, ref in tensors:  # an expanded or sparse tensor may stand for any number of values
        supply.checkpoint.context.budget.check(math.prod(ref.shape), "a tensor")
    try:
        values = [ref if isinstance(ref, Lazy) else _dense(supply, ref) for supply, ref in tensors]
    except Unusable:  # saved from meta
        return
    for parts in pieces.split(*values):
        yield tuple(_computable(supply.reader.read(part)) for (supply, _), part in zip(tensors, parts))


def _dense(supply: Supply, ref: Ref) -> Tensor:
    tensor: Tensor = supply.materialise(ref)
    if tensor.is_nested:
        return tensor.values()
    return tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()


def _computable(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    if "float4" in str(tensor.dtype) or "bits" in str(tensor.dtype):  # these have no values to torch
        return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    return tensor.double() if tensor.is_floating_point() else tensor.long()
