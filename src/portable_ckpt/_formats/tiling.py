"""Making one tensor of the shards that several ranks saved, once they are known to cover it exactly."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from .._core.errors import FormatError, damaged, quoted
from .._core.tree import Lazy, Shape, TensorRef, Tile, TiledRef, WrapperRef, contiguous_strides
from .._transfer.lazy import concatenate
from .opened import ReadState
from .pickling.torch_values import require

# The subclasses of torchao that FSDP2 can shard, and the inner tensors that it cuts. Each rank has all of the others.
_CUT_BY_ROWS = {
    **dict.fromkeys(("OptimState8bit", "OptimState4bit", "OptimStateFp8"), ("codes", "scale")),
    "NF4Tensor": ("quantized_data", "quantized_scalers", "quantization_factor"),
}


def check_cover(name: str, shape: Shape, tiles: Sequence[Tile], context: ReadState, hint: str = "") -> None:
    """`hint` says what may be missing. No tile may be empty."""
    for tile in tiles:
        places = zip(tile.offsets, tile.sizes, shape, strict=True)
        require(
            all(start + size <= whole for start, size, whole in places),
            f"a chunk of {quoted(name)} lies outside it",
        )
    if sum(math.prod(tile.sizes) for tile in tiles) != math.prod(shape) or _overlap(tiles, context):
        raise damaged(f"the chunks of {quoted(name)} do not cover it exactly{hint}")


def _overlap(tiles: Sequence[Tile], context: ReadState) -> bool:
    """Sweep along the dimension that is cut most often, comparing only the tiles that reach that far."""
    if len(tiles) < 2 or not tiles[0].offsets:
        return len(tiles) > 1
    dim = max(range(len(tiles[0].offsets)), key=lambda dim: len({tile.offsets[dim] for tile in tiles}))
    active: list[Tile] = []
    for tile in sorted(tiles, key=lambda tile: tile.offsets[dim]):
        active = [other for other in active if other.offsets[dim] + other.sizes[dim] > tile.offsets[dim]]
        context.budget.spend(len(active), "its list of chunks")
        for other in active:
            if all(
                a < b + m and b < a + n
                for a, n, b, m in zip(tile.offsets, tile.sizes, other.offsets, other.sizes)
            ):
                return True
        active.append(tile)
    return False


def joined_subclass(shape: Shape, shards: Sequence[tuple[Shape, WrapperRef]]) -> WrapperRef | None:
    """One tensor of a subclass from its shards and their offsets, or None if only its class knows how."""
    parts = [part for _, part in sorted(shards, key=lambda shard: shard[0])]
    first = parts[0]
    if len(parts) == 1:
        return first
    cut = _CUT_BY_ROWS.get(first.subclass.name if first.subclass else "")
    if cut is None or any(part.shape[1:] != shape[1:] or part.subclass != first.subclass for part in parts):
        return None
    inner = {name: [part.attributes[name] for part in parts] for name in cut}
    are_tensors = all(type(each) is TensorRef for found in inner.values() for each in found)
    require(are_tensors, "a part of a tensor is no tensor")
    return _resized(first, shape, {name: concatenate(found, 0) for name, found in inner.items()})


def shard_of_subclass(whole: WrapperRef, offsets: Shape, shape: Shape) -> WrapperRef | None:
    """The other way round. It is None also if the shard would start or end inside a block of values."""
    if shape == whole.shape:
        return whole
    cut = _CUT_BY_ROWS.get(whole.subclass.name if whole.subclass else "")
    if cut is None or shape[1:] != whole.shape[1:] or not isinstance(whole.attributes, dict):
        return None
    inner = {}
    for name in cut:
        if not isinstance(part := whole.attributes.get(name), Lazy) or not part.shape:
            return None
        (start, before), (length, after) = (
            divmod(rows * part.shape[0], whole.shape[0]) for rows in (offsets[0], shape[0])
        )
        if before or after:
            return None
        inner[name] = concatenate([part.narrow(0, start, length)], 0)  # so that it is no view of the whole
    return _resized(whole, shape, inner)


def _resized(tensor: WrapperRef, shape: Shape, inner: dict[str, TiledRef]) -> WrapperRef:
    attributes = {
        name: type(value)(shape)
        if isinstance(value, (tuple, list)) and tuple(value) == tensor.shape
        else value
        for name, value in tensor.attributes.items()
    }
    return replace(tensor, shape=shape, strides=contiguous_strides(shape), attributes=attributes | inner)


def unjoinable(name: str, shard: WrapperRef) -> FormatError:
    return FormatError(
        f"{quoted(name)} is in shards of the class {quoted(shard.subclass)}, which only that class can join. Load "
        "it with the code that saved it, and save it again with save(..., group=...)."
    )
