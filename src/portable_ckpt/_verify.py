"""Looking at the values in files, for the command line, a piece of a tensor at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._building.values import CheckpointSupply
from ._diff import tables
from ._errors import dotted
from ._formats.checkpoint import open_checkpoint
from ._load_into.copy_checks import Unusable
from ._matching.rules import Rules
from ._storage.progress import ProgressOption, reporting
from ._storage.remote import StorageOptions
from ._transfer import pieces
from ._tree import CompositeRef, Path, Ref, blobs_in


@dataclass
class Verified:
    tensors: int
    checksummed: bool
    not_finite: dict[str, int]  # how many values of each tensor
    notes: list[str]


@dataclass
class Difference:
    differing: int
    total: int
    largest: float


def verify(f: str, *, finite: bool, progress: ProgressOption, storage_options: StorageOptions) -> Verified:
    with open_checkpoint(f, storage_options=storage_options) as checkpoint:
        supply, tensors = CheckpointSupply(checkpoint), checkpoint.tensors()
        blobs = blobs_in(checkpoint.root) | set(checkpoint.contents.members)
        with reporting(progress, "verifying") as counter, supply.reader.reporting(counter):
            counter.expect(sum(blob.nbytes for blob in supply.reader.unverified(blobs)))
            supply.reader.verify(blobs)
        not_finite: dict[str, int] = {}
        for path, ref in tensors.items():
            inexact = finite and (ref.dtype.is_floating_point or ref.dtype.is_complex)
            if inexact or isinstance(ref, CompositeRef):  # assembling one checks its structure
                count = sum(int((~piece.isfinite()).sum()) for (piece,) in _numbers((supply, ref)))
                not_finite |= {dotted(path): count} if inexact and count else {}
        checkpoint.context.files.check_unchanged()
        return Verified(
            len(tensors), checkpoint.contents.checksummed, not_finite, checkpoint.contents.caveats
        )


def spelled_key(files: list[str], key: Path, storage_options: StorageOptions) -> Path | None:
    """A key from the command line, with numbers where the files have them."""
    for f in files if any(str(part).isdecimal() for part in key) else ():
        with open_checkpoint(f, storage_options=storage_options) as checkpoint:
            if checkpoint.has(path := checkpoint.spelled(key)):
                return path
    return key or None


def differing_values(
    a: str, b: str, key: Path | None, rules: Rules, storage_options: StorageOptions
) -> dict[str, Difference]:
    """For the tensors that `diff` pairs up. NaN equals NaN."""
    found: dict[str, Difference] = {}
    with open_checkpoint(a, storage_options=storage_options) as first:
        supply = CheckpointSupply(first)
        supply.reader.verify(blobs_in(first.select(key if key and first.has(key) else ())))
        with open_checkpoint(b, storage_options=storage_options) as second:
            other = CheckpointSupply(second)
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
                found |= {name: difference} if difference.differing else {}
    return found


def _pairs(ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[tuple[str, Ref, Ref]]:
    for name in ours:
        x, y = ours[name], theirs.get(name)
        if isinstance(x, tuple) and isinstance(y, tuple):  # a quantized layer's weight and bias
            yield from _pairs(*({f"{name}.{i}": item for i, item in enumerate(side)} for side in (x, y)))
        elif isinstance(x, Ref) and isinstance(y, Ref) and x.shape == y.shape:
            yield name, x, y


def _numbers(*tensors: tuple[CheckpointSupply, Any]) -> Iterator[tuple[Tensor, ...]]:
    """Matching pieces of each tensor, in dtypes that have the usual operators."""
    values = []
    for supply, ref in tensors:
        supply.checkpoint.context.budget.check(math.prod(ref.shape), "a tensor")
        supply.reader.verify(blobs_in(ref))
        try:
            values.append(ref if isinstance(ref, pieces.STORED) else _dense(supply.realise(ref)))
        except Unusable:  # saved from meta
            return
    for parts in pieces.in_pieces(*values):
        yield tuple(map(_computable, parts))


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return tensor.values()
    return tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()


def _computable(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    if "float4" in str(tensor.dtype) or "bits" in str(tensor.dtype):  # these have no values to torch
        return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    return tensor.double() if tensor.is_floating_point() else tensor.long()
