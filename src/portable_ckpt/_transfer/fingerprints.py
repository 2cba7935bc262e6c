"""Telling one frozen parameter from another without storing it.

A fingerprint has two parts: a checksum of the sums of its values' bits over each row, each column and so on, which any
one changed value changes; and the bits of a few values, which a rank can compare in its own shard. Both are the same
on any device, with any strides or sharding.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _compat
from .._storage.checksums import crc32
from .._tree import Frozen, Shape
from .memory import as_buffer, raw_view

_SAMPLES = 16


@dataclass
class Share:
    """What the part of a parameter that one rank has adds to its fingerprint."""

    offsets: Shape
    samples: dict[int, int]  # by their number
    sums: list[
        Tensor
    ]  # for each dimension, one for each of its indices. They wrap around, and so still add up.


def share_of(tensor: Tensor) -> Share | None:
    """None if its values are not plain memory."""
    sharded = _compat.is_dtensor(tensor)
    part = _compat.local_part(tensor) if sharded else tensor
    if _compat.holds_no_data(part) or not _compat.has_memory(part) or part.is_complex() or part.is_neg():
        return None
    if (offsets := _compat.local_offsets(tensor) if sharded else (0,) * tensor.dim()) is None:
        return None
    if not part.numel():
        return Share((), {}, [])
    bits, places = raw_view(part)[None], {}
    for number, index in enumerate(_sampled(tuple(tensor.shape))):
        own = [at - start for at, start in zip(index, offsets)]
        if all(0 <= at < size for at, size in zip(own, part.shape)):
            places[number] = [0, *own]
    values = bits[tuple(torch.tensor(list(places.values()), device="cpu").T)].tolist() if places else []
    return Share(offsets, dict(zip(places, values)), [each.cpu() for each in _sums(bits[0])])


def _sums(bits: Tensor) -> list[Tensor]:
    if bits.dim() < 2:
        return [bits.clone()] * bits.dim()  # a scalar is its own sample
    return [bits.sum(tuple(range(1, bits.dim())), dtype=bits.dtype), *_sums(bits.sum(0, dtype=bits.dtype))]


def _checksum(shape: Shape, shares: Collection[Share]) -> int:
    checksum = 0
    for dim, size in enumerate(shape):
        if parts := [(share.offsets[dim], share.sums[dim]) for share in shares if share.sums]:
            whole = parts[0][1].new_zeros(size)
            for start, sums in parts:
                whole[start : start + len(sums)] += sums
            checksum = crc32(as_buffer(whole, whole.nbytes), checksum)
    return checksum


def _sampled(shape: Shape) -> list[list[int]]:
    """Indices that are spread by the golden ratio, and so fall into no one row or column."""
    count, indices = torch.Size(shape).numel(), []
    for number in range(min(count, _SAMPLES)):
        flat = number if count <= _SAMPLES else (count * ((number + 1) * 0x9E3779B97F4A7C15 % 2**64)) >> 64
        index = []
        for size in reversed(shape):
            flat, at = divmod(flat, size)
            index.append(at)
        indices.append(index[::-1])
    return indices


def described(tensor: Tensor, position: int, shares: Iterable[Share | None]) -> Frozen:
    """A parameter's description, from every rank's share of it."""
    frozen, shares = Frozen(tensor.dtype, tuple(tensor.shape), position=position), list(shares)
    if all(shares):
        parts = {share.offsets: share for share in reversed(shares) if share}.values()  # each once
        samples = {number: bits for part in parts for number, bits in part.samples.items()}
        frozen.samples = [samples[number] for number in sorted(samples)]
        frozen.checksum = _checksum(frozen.shape, parts)
    return frozen


def is_same(frozen: Frozen, tensor: Tensor) -> bool | None:
    """For a tensor of the same shape. None if they cannot be compared. A shard is compared by its samples alone."""
    if not frozen.samples or frozen.dtype != tensor.dtype or (share := share_of(tensor)) is None:
        return None if tensor.numel() else True
    is_whole = not _compat.is_dtensor(tensor) or _compat.local_part(tensor).shape == tensor.shape
    if is_whole and _checksum(frozen.shape, [share]) != frozen.checksum:
        return False
    return share.samples.items() <= dict(enumerate(frozen.samples)).items()
