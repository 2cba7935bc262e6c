"""Telling one frozen parameter from another without storing it.

A fingerprint has three parts, which are the same on any device and with any strides:

- The CRC of the bytes of each rank's block, also as they would be in each narrower floating type.
- The bits of a few values, which a rank can compare in any shard, and in any floating type.
- A checksum of the sums of the values' bits over each row, each column and so on. It is the same with any sharding,
  and the device takes it quickly. Files of earlier releases have no CRCs.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .._core import compat
from .._core.tree import Block, Frozen, Shape
from .._storage.checksums import crc32
from .layout import checksums_of
from .memory import as_buffer, raw_view
from .pieces import sampled_indices
from .views import live_cast

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass
class Share:
    """What the part of a parameter that one rank has adds to its fingerprint."""

    offsets: Shape
    samples: dict[int, int]  # by their number
    # For each dimension, one for each of its indices. They wrap around, and so still add up.
    sums: list[Tensor]
    sizes: Shape = ()
    crcs: Mapping[torch.dtype, int] = field(default_factory=dict)  # first that of its own dtype

    @property
    def crc(self) -> int:
        return next(iter(self.crcs.values()), 0)


def share_of(tensor: Tensor) -> Share | None:
    """The share without its CRCs. None if its values are not plain memory."""
    sharded, part = compat.is_dtensor(tensor), compat.own_part(tensor)
    if not compat.has_dense_values(part) or part.is_complex() or part.is_neg():
        return None
    if (offsets := compat.local_offsets(tensor) if sharded else (0,) * tensor.dim()) is None:
        return None
    if not part.numel():
        return Share((), {}, [])
    bits, places = raw_view(part)[None], {}
    for number, index in enumerate(sampled_indices(tuple(tensor.shape))):
        own = [at - start for at, start in zip(index, offsets)]
        if all(0 <= at < size for at, size in zip(own, part.shape)):
            places[number] = [0, *own]
    values = bits[tuple(torch.tensor(list(places.values()), device="cpu").T)].tolist() if places else []
    return Share(
        offsets, dict(zip(places, values)), [each.cpu() for each in _sums(bits[0])], tuple(part.shape)
    )


def with_crcs(share: Share, tensor: Tensor) -> Share:
    part = compat.own_part(tensor).detach()
    narrower = [dtype for dtype in _FLOATS if part.dtype in _FLOATS and dtype.itemsize < part.itemsize]
    crcs = checksums_of([part, *(live_cast(part, dtype) for dtype in narrower)])
    return replace(share, crcs=dict(zip([part.dtype, *narrower], crcs)))


def checksums(tensor: Tensor) -> tuple[int, ...] | None:
    """The CRC of each part of this rank's values, for a tensor of any kind. None if it has no values."""
    if compat.holds_no_data(tensor):
        return None
    parts = compat.plain_parts(compat.own_part(tensor).detach())
    return None if any(map(compat.holds_no_data, parts)) else tuple(checksums_of(parts))


def stamp_of(tensor: Tensor, share: Share | None) -> Hashable:
    """Differs after a change, and needs no pass on the host. A change through `.data` shows in the sums alone."""
    parts = [] if compat.holds_no_data(tensor) else compat.plain_parts(compat.own_part(tensor))
    if not all(map(compat.has_memory, parts)):
        return object()
    memory = tuple((compat.storage_id(x.untyped_storage()), x.dtype, compat.version_of(x)) for x in parts)
    return memory, share and (tuple(share.samples.items()), _checksum(tuple(tensor.shape), [share]))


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


def described(tensor: Tensor, position: int, shares: Iterable[Share | None]) -> Frozen:
    """A parameter's description, from every rank's share of it."""
    frozen, shares = Frozen(tensor.dtype, tuple(tensor.shape), position=position), list(shares)
    if all(shares):
        parts = {share.offsets: share for share in reversed(shares) if share}.values()  # each once
        samples = {number: bits for part in parts for number, bits in part.samples.items()}
        frozen.samples = [samples[number] for number in sorted(samples)]
        frozen.checksum = _checksum(frozen.shape, parts)
        frozen.blocks = sorted(
            Block(part.offsets, part.sizes, part.crcs) for part in parts if part.samples or part.sums
        )
    return frozen


def is_same(frozen: Frozen, tensor: Tensor) -> bool | None:
    """Whether a tensor of the same shape has these values, but for rounding. None if they cannot be compared."""
    is_comparable = frozen.dtype == tensor.dtype or (frozen.dtype in _FLOATS and tensor.dtype in _FLOATS)
    if not frozen.samples or not is_comparable or (share := share_of(tensor)) is None:
        return None if tensor.numel() else True
    if frozen.dtype != tensor.dtype:
        agrees = _samples_are_close(frozen, share, tensor.dtype)
    else:
        agrees = share.samples.items() <= dict(enumerate(frozen.samples)).items()
        agrees &= share.sizes != frozen.shape or _checksum(frozen.shape, [share]) == frozen.checksum
    return agrees and all(
        _block_agrees(block, frozen.dtype, share, compat.own_part(tensor)) for block in frozen.blocks
    )


def _samples_are_close(frozen: Frozen, share: Share, dtype: torch.dtype) -> bool:
    if not share.samples.keys() <= set(range(len(frozen.samples))):
        return False
    saved = _values([frozen.samples[number] for number in share.samples], frozen.dtype)
    types = torch.finfo(dtype), torch.finfo(frozen.dtype)
    rtol, atol = max(each.eps for each in types), max(each.eps * each.smallest_normal for each in types)
    return torch.allclose(_values(list(share.samples.values()), dtype), saved, rtol, atol, equal_nan=True)


def _values(bits: list[int], dtype: torch.dtype) -> Tensor:
    values = torch.empty(len(bits), dtype=dtype, device="cpu")
    raw_view(values).copy_(torch.tensor(bits, dtype=torch.int64, device="cpu"))
    return values.double()


def _block_agrees(block: Block, saved: torch.dtype, share: Share, part: Tensor) -> bool:
    """True also if this rank lacks a part of the block, or the two dtypes round differently, as two halves do."""
    starts = [start - own for start, own in zip(block.offsets, share.offsets)]
    ends = map(sum, zip(starts, block.sizes))
    if (
        not part.numel()
        or min(starts, default=0) < 0
        or any(end > size for end, size in zip(ends, part.shape))
    ):
        return True
    values = part.detach()[tuple(slice(start, start + size) for start, size in zip(starts, block.sizes))]
    if part.dtype in block.crcs:
        return checksums_of([values]) == [block.crcs[part.dtype]]
    if part.itemsize > saved.itemsize and saved in block.crcs:
        return checksums_of([live_cast(values, saved)]) == [block.crcs[saved]]
    return True
