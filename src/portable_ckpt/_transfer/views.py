"""Which memory a tensor lies in, and so which tensors are tied or overlap."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from .._core import compat
from .._core.tree import Lazy, TensorRef, extent
from .lazy import Cast, LiveCast

T = TypeVar("T")


# The bytes from a tensor's first element to its last: what the addresses are in (a device, or else one
# storage), their start, and their end.
Span = tuple[Hashable, int, int]


def view_key(tensor: Tensor | Lazy) -> Hashable:
    """Equal for tensors that are tied: the same object, or the same memory seen in the same way."""
    if isinstance(tensor, Lazy):
        return tensor.view_key()
    if compat.is_dtensor(tensor):
        # An empty shard has no address, yet its rank must find the same ties as the other ranks.
        part = compat.local_part(tensor)
        where = view_key(part) if part.numel() else (_storage_of(part), part.storage_offset())
        return where, tensor.shape, tensor.stride(), tensor.dtype, compat.sharding_of(tensor)
    if not has_span(tensor):
        return id(tensor)
    return *_start(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def ties_in(table: Mapping[str, object]) -> dict[str, Hashable]:
    """The `view_key` of each tensor of a table."""
    return {name: view_key(value) for name, value in table.items() if isinstance(value, (Tensor, Lazy))}


def live_cast(tensor: Tensor, dtype: torch.dtype) -> LiveCast:
    flags = tensor.requires_grad, isinstance(tensor, Parameter)
    return LiveCast(dtype, tuple(tensor.shape), (), *flags, tensor=tensor.detach(), tie=view_key(tensor))


def storage_key(tensor: Tensor | Lazy) -> Hashable:
    """Equal for tensors that lie on one storage, in memory or in a file."""
    if isinstance(tensor, Tensor):
        return _storage_of(tensor) if has_span(tensor) else id(tensor)
    if isinstance(tensor, Cast):
        return storage_key(tensor.source)
    if isinstance(tensor, LiveCast):
        return storage_key(tensor.tensor)
    return tensor.blob if isinstance(tensor, TensorRef) and tensor.nbytes else tensor.view_key()


def has_span(tensor: Tensor) -> bool:
    """Whether the tensor is some plain memory, as opposed to none, or several parts."""
    return compat.has_memory(tensor) and not compat.is_lazy(tensor) and tensor.numel() > 0


def span_of(tensor: Tensor) -> Span:
    space, start = _start(tensor)
    if tensor.is_contiguous():
        return space, start, start + tensor.nbytes
    return space, start, start + extent(tensor.shape, tensor.stride()) * tensor.itemsize


def _start(tensor: Tensor) -> tuple[Hashable, int]:
    # Two storages can lie on the same memory, through numpy or DLPack. On other devices, such as `meta`
    # and MPS, `data_ptr` is no address.
    if tensor.is_cpu:
        return "cpu", tensor.data_ptr()
    if tensor.is_cuda:
        return tensor.get_device(), tensor.data_ptr()
    return _storage_of(tensor), int(tensor.storage_offset()) * tensor.itemsize


def _storage_of(tensor: Tensor) -> Hashable:
    return "storage", compat.storage_id(tensor.untyped_storage())


def spans_in(tensor: Tensor) -> Iterator[Span]:
    """All the memory of a tensor of any kind: sharded, sparse, quantized or a subclass."""
    if has_span(tensor) or (not is_lazy(tensor) and tensor.is_quantized):
        yield span_of(tensor)
    elif not is_lazy(tensor) and not compat.has_memory(tensor):
        for part in compat.inner_tensors(tensor):
            yield from spans_in(part)


def overlapping(items: Iterable[T], tensor_of: Callable[[T], Tensor]) -> list[list[T]]:
    """The groups of two or more items whose tensors overlap, directly or through others, each in its order."""
    items = list(items)
    spans = (span_of(x) if has_span(x) else ((view_key(x),), 0, 1) for x in map(tensor_of, items))
    return [[items[position] for position in group] for group in overlapping_spans(spans)]


def overlapping_spans(every: Iterable[Span]) -> list[list[int]]:
    """The same for spans, by their positions."""
    spaces: dict[Hashable, list[tuple[int, int, int]]] = defaultdict(list)
    for position, (space, start, end) in enumerate(every):
        spaces[space].append((start, end, position))
    groups: list[list[int]] = []
    for spans in spaces.values():
        reach = -1
        for start, end, position in sorted(spans):
            if start >= reach:
                groups.append([position])
            else:
                groups[-1].append(position)
            if end > reach:
                reach = end
    return [sorted(group) for group in groups if len(group) > 1]


class MemoryRanges:
    """The memory of some tensors, to ask whether another tensor touches any of it."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._edges: dict[Hashable, list[int]] = defaultdict(list)  # starts and ends in turn, in order
        spans = (span for tensor in tensors for span in spans_in(tensor))
        for space, start, end in sorted(spans, key=lambda span: span[1]):
            edges = self._edges[space]
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], end)
            else:
                edges += start, end

    def touches(self, tensor: Tensor) -> bool:
        for space, start, end in spans_in(tensor):
            edges = self._edges.get(space, [])
            after = bisect.bisect_right(edges, start)
            if after % 2 or (after < len(edges) and edges[after] < end):
                return True
        return False
