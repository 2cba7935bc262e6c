"""What every format opens into: the file's object tree, with descriptions in place of tensors.

A tree is made of builtin containers and scalars, and of the nodes below. It may share nodes and
have cycles. Nothing in it holds tensor data or refers to a class that the file names.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch

Shape = tuple[int, ...]
KeyPath = tuple[Any, ...]  # the keys and positions that lead from the top of a checkpoint to one entry


class Source(Protocol):
    """Bytes that can be read at any offset, from several threads."""

    size: int

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill the whole buffer, or raise."""

    def read(self, offset: int, nbytes: int) -> bytes:
        """Return that many bytes, or as many as there are."""

    def changed(self) -> bool:
        """Whether what has been read may be a mixture of two versions."""


@dataclass(slots=True, eq=False)
class Blob:
    """Where the bytes of one storage lie."""

    source: Source
    offset: int
    nbytes: int
    crc: int | None = None
    device: str = "cpu"
    big_endian: bool = False

    def locate(self) -> tuple[Source, int]:
        """Find the bytes. Formats override this where finding them takes a read."""
        return self.source, self.offset

    def header(self) -> tuple[Source, int, int] | None:
        """The start and end of what `locate` has yet to read, if anything."""
        return None

    def span(self) -> tuple[Source, int, int]:
        """The start and end of all that `locate` and a read will touch, without touching it."""
        return self.source, self.offset, self.offset + self.nbytes


@dataclass(slots=True, eq=False)
class StorageRef:
    """A storage: `numel` elements of a blob, from element `start`."""

    blob: Blob
    dtype: torch.dtype
    numel: int
    start: int = 0


@dataclass(slots=True, eq=False)
class Ref:
    """The description of a tensor. On its own: of one that was saved on `meta`, with no data."""

    dtype: torch.dtype
    shape: Shape
    strides: Shape = ()
    requires_grad: bool = False
    parameter: bool = False
    attributes: Any = None
    subclass: Global | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(slots=True, eq=False)
class Lazy(Ref):
    """A dense tensor whose values are not in memory yet. Only a `Reader` gives them, and it verifies them."""

    def narrow(self, dim: int, start: int, length: int) -> Lazy:
        """A slice, as by `Tensor.narrow`."""
        raise NotImplementedError

    def blobs(self) -> Iterable[Blob]:
        """The bytes that its values come from."""
        raise NotImplementedError

    def view_key(self) -> Hashable:
        """Equal for lazy tensors that are tied."""
        raise NotImplementedError

    @property
    def device(self) -> str:
        """Where it was when it was saved."""
        return "cpu"

    def _narrowed(self, dim: int, length: int) -> Shape:
        return (*self.shape[:dim], length, *self.shape[dim + 1 :])


@dataclass(slots=True, eq=False, kw_only=True)
class TensorRef(Lazy):
    """A strided tensor, known to lie within its blob."""

    blob: Blob
    offset: int = 0
    conj: bool = False
    neg: bool = False

    def narrow(self, dim: int, start: int, length: int) -> TensorRef:
        return replace(
            self, shape=self._narrowed(dim, length), offset=self.offset + start * self.strides[dim]
        )

    def blobs(self) -> Iterable[Blob]:
        return (self.blob,)

    def view_key(self) -> Hashable:
        return self.blob, self.offset, self.shape, self.strides, self.dtype, self.conj, self.neg

    @property
    def device(self) -> str:
        return self.blob.device


@dataclass(frozen=True, slots=True)
class Tile:
    """One block of a `TiledRef`."""

    offsets: Shape
    sizes: Shape
    open: Callable[[], Lazy]  # finding its bytes may take a read

    @classmethod
    def of(cls, offsets: Shape, values: Lazy) -> Tile:
        return cls(offsets, values.shape, lambda: values)

    def narrow(self, dim: int, start: int, length: int) -> Tile | None:
        """Its share of a slice of the whole, placed within that slice."""
        low, high = max(start, self.offsets[dim]), min(start + length, self.offsets[dim] + self.sizes[dim])
        if low >= high:
            return None
        offsets = (*self.offsets[:dim], low - start, *self.offsets[dim + 1 :])
        sizes = (*self.sizes[:dim], high - low, *self.sizes[dim + 1 :])
        return Tile(offsets, sizes, lambda: self.open().narrow(dim, low - self.offsets[dim], high - low))


@dataclass(slots=True, eq=False, kw_only=True)
class TiledRef(Lazy):
    """A tensor made of blocks that are known to cover it exactly: saved shards, or a concatenation."""

    tiles: tuple[Tile, ...]
    saved_on: str = "cpu"

    def narrow(self, dim: int, start: int, length: int) -> TiledRef:
        tiles = tuple(part for tile in self.tiles if (part := tile.narrow(dim, start, length)))
        return replace(self, shape=self._narrowed(dim, length), tiles=tiles)

    def blobs(self) -> Iterable[Blob]:
        return [blob for tile in self.tiles for blob in tile.open().blobs()]

    def view_key(self) -> Hashable:
        return self.tiles or id(self), self.shape, self.dtype

    @property
    def device(self) -> str:
        return self.saved_on


@dataclass(slots=True, eq=False, kw_only=True)
class CompositeRef(Ref):
    """A tensor that is assembled from parts: a sparse, quantized or nested one."""

    parts: tuple[Any, ...]
    assemble: Callable[..., torch.Tensor]
    layout: torch.layout  # `jagged` for a nested one

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.parts)


@dataclass(slots=True, eq=False, kw_only=True)
class WrapperRef(Ref):
    """A tensor of a subclass that has no memory of its own. Its values are among its `attributes`."""

    offset: int
    layout: torch.layout
    saved_on: str

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.attributes)


class Block(NamedTuple):
    """The part of a frozen parameter that one rank had, and the CRC of its bytes in each of some dtypes."""

    offsets: Shape
    sizes: Shape
    crcs: Mapping[torch.dtype, int]


@dataclass(slots=True, eq=False, kw_only=True)
class Frozen(Ref):
    """A parameter that was left out of a checkpoint, and its fingerprint. With no samples, none could be taken."""

    position: int  # among its module's keys
    samples: Sequence[int] = ()  # the bits of a few values
    checksum: int = 0  # of the sums of all, along each dimension
    blocks: Sequence[Block] = ()


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function that the file names. Only ever a name."""

    module: str
    name: str
    dotted: str = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dotted", f"{self.module}.{self.name}")

    def __str__(self) -> str:
        return self.dotted


@dataclass(slots=True, eq=False, repr=False)
class Instance:
    """The recipe for an object, not carried out."""

    maker: Any  # what the file would call: a Global, or another Instance
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    new: bool = False  # made by `maker.__new__`, not by calling it
    state: Any = None
    elements: list[Any] = field(default_factory=list)
    items: dict[Any, Any] = field(default_factory=dict)
    effects: list[Instance] = field(default_factory=list)  # calls that finish it, such as a state setter

    @property
    def class_name(self) -> str:
        if not isinstance(self.maker, Global):
            return "object"
        if self.maker.dotted == "copyreg._reconstructor" and self.args and isinstance(self.args[0], Global):
            return self.args[0].dotted
        return self.maker.dotted


def extent(shape: Shape, strides: Shape) -> int:
    """How many elements lie between a tensor's first and its last, both included."""
    last = 0
    for size, stride in zip(shape, strides):
        if size == 0:
            return 0
        last += (size - 1) * stride
    return last + 1


def contiguous_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the elements fill their extent exactly once, in any order of dimensions."""
    step = 1
    for stride, size in sorted(zip(strides, shape)):
        if size != 1:
            if stride != step:
                return False
            step *= size
    return True


SCALARS = frozenset({str, int, float, bool, bytes, type(None), complex, torch.Size, torch.dtype})


def children(node: Any) -> Iterable[Any]:
    """Every node that `node` refers to directly."""
    if isinstance(node, Ref):
        parts = node.parts if isinstance(node, CompositeRef) else ()
        return parts if node.attributes is None else (*parts, node.attributes)
    if isinstance(node, dict):
        attributes = vars(node).values() if isinstance(node, OrderedDict) else ()
        return [*node, *node.values(), *attributes]
    if isinstance(node, (list, tuple, set, frozenset)):
        return node
    if isinstance(node, Instance):
        parts = (node.maker, node.args, node.kwargs, node.state, node.elements, node.items, node.effects)
        return [part for part in parts if not isinstance(part, (tuple, list, dict)) or part]
    return ()


def walk(root: Any) -> Iterator[Any]:
    """Each node but the scalars, once, without recursion."""
    seen: set[int] = set()
    stack = [root]
    while stack:
        node = stack.pop()
        if type(node) not in SCALARS and id(node) not in seen:
            seen.add(id(node))
            yield node
            if type(node) is not TensorRef or node.attributes is not None:
                stack.extend(children(node))


def blobs_in(root: Any) -> set[Blob]:
    blobs: set[Blob] = set()
    for node in walk(root):
        if isinstance(node, Lazy):
            blobs.update(node.blobs())
        elif isinstance(node, StorageRef):
            blobs.add(node.blob)
    return blobs


def stored_bytes(root: Any) -> int:
    """The size of the tensor data, counting what is shared once, and reading nothing."""
    nodes = list(walk(root))
    blobs = {node.blob for node in nodes if isinstance(node, (TensorRef, StorageRef))}
    tiled = {node.view_key(): node.nbytes for node in nodes if isinstance(node, TiledRef)}
    return sum(blob.nbytes for blob in blobs) + sum(tiled.values())
