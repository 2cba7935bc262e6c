"""Lazy tensors that are not read from a file as they are, but computed from others or gathered."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .._core.tree import Blob, Lazy, Shape, Tile, TiledRef
from .._devices import CPU

Values = Tensor | Lazy


@dataclass(slots=True, eq=False, kw_only=True)
class Cast(Lazy):
    """Another lazy tensor, in this one's dtype."""

    source: Lazy

    def narrow(self, dim: int, start: int, length: int) -> Cast:
        return replace(self, shape=self._narrowed(dim, length), source=self.source.narrow(dim, start, length))

    def blobs(self) -> Iterable[Blob]:
        return self.source.blobs()

    def view_key(self) -> Hashable:
        return self.source.view_key(), self.dtype


@dataclass(slots=True, eq=False, kw_only=True)
class Computed(Lazy):
    """What a function makes of some whole tensors. It runs at each read, and must not change its arguments."""

    sources: tuple[Values, ...]
    function: Callable[..., Tensor]

    def narrow(self, dim: int, start: int, length: int) -> Computed:
        return computed(lambda whole: whole.narrow(dim, start, length), [self], self._narrowed(dim, length))

    def blobs(self) -> Iterable[Blob]:
        return [blob for source in self.sources if isinstance(source, Lazy) for blob in source.blobs()]

    def view_key(self) -> Hashable:
        return self.function


def computed(
    function: Callable[..., Tensor], sources: Sequence[Values], shape: Shape, dtype: torch.dtype | None = None
) -> Computed:
    # The new `partial` is this tensor's identity, which copies of it share.
    return Computed(
        dtype or sources[0].dtype, tuple(shape), sources=tuple(sources), function=partial(function)
    )


def cast(source: Lazy, dtype: torch.dtype) -> Lazy:
    if dtype == source.dtype:
        return source
    if isinstance(source, Computed):
        return computed(lambda whole: whole.to(dtype), [source], source.shape, dtype)
    return Cast(dtype, source.shape, (), source.requires_grad, source.parameter, source=source)


@dataclass(slots=True, eq=False, kw_only=True)
class LiveCast(Lazy):
    """A live tensor, in this one's dtype. It is cast a piece at a time, on its own device."""

    tensor: Tensor
    tie: Hashable  # the `view_key` of the tensor

    def narrow(self, dim: int, start: int, length: int) -> LiveCast:
        part, tie = self.tensor.narrow(dim, start, length), (self.tie, dim, start, length)
        return replace(self, shape=self._narrowed(dim, length), tensor=part, tie=tie)

    def blobs(self) -> Iterable[Blob]:
        return ()

    def view_key(self) -> Hashable:
        return self.tie, self.dtype


def concatenate(parts: Sequence[Lazy], dim: int) -> TiledRef:
    """As `torch.cat`, for parts of one dtype. Each is read straight into its place."""
    first, tiles, end = parts[0], [], 0
    for part in parts:
        others = [(*each.shape[:dim], *each.shape[dim + 1 :], each.dtype) for each in (first, part)]
        if others[0] != others[1]:
            raise ValueError(f"{part.dtype} {part.shape} cannot be joined to {first.dtype} {first.shape}")
        offsets = tuple(end if axis == dim else 0 for axis in range(len(part.shape)))
        tiles.append(Tile.of(offsets, part))
        end += part.shape[dim]
    return TiledRef(first.dtype, (*first.shape[:dim], end, *first.shape[dim + 1 :]), tiles=tuple(tiles))


@dataclass(slots=True, eq=False, kw_only=True)
class Gathered(Lazy):
    """The description of a tensor that no rank has whole. Every rank must call `gather` to get its values."""

    gather: Callable[[], Tensor]
    local: Tensor | None  # this rank's part, if it has one
    home: torch.device  # where its parts are

    def blobs(self) -> Iterable[Blob]:
        return ()

    def view_key(self) -> Hashable:
        return id(self.gather)


def home_of(tensor: Values) -> torch.device:
    """The device that a file records for a tensor. What comes out of another file is on the CPU."""
    if not isinstance(tensor, Lazy):
        return tensor.device
    if isinstance(tensor, LiveCast):
        return tensor.tensor.device
    return tensor.home if isinstance(tensor, Gathered) else CPU
