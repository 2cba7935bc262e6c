"""Loading a tensor subclass, such as a quantized weight, into one of the same class. Nothing of the file's is built."""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._building.values import Unusable
from ..._core import compat
from ..._core.errors import dotted, listing, printable
from ..._core.limits import Limits
from ..._core.nests import members, walk_nest
from ..._core.tree import SCALARS, Global, Instance, KeyPath, Lazy, WrapperRef, walk
from ..._formats.opened import ReadState
from ..._formats.pickling.unpickler import Unpickler
from ..._formats.tiling import shard_of_subclass
from ..._storage.opening import Files

_INCIDENTAL = {"_is_param"}  # whether it is a parameter is the model's business


def is_wrapper(value: Any) -> bool:
    """Whether it is a live subclass whose values are in other tensors, or a `DTensor` with shards of one."""
    part = compat.own_part(value)
    return isinstance(part, Tensor) and compat.has_dispatch(part)


def takes_plain(target: Tensor, dtype: torch.dtype) -> bool:
    """Some subclasses quantize what is copied into them, and others fail. A copy of this one is tried."""
    part = compat.own_part(target).detach()
    try:
        twin = copy.deepcopy(part)
    except Exception:
        return True
    try:
        twin.copy_(torch.ones(part.shape, dtype=dtype, device="cpu"))
    except Exception:
        return False
    return True


def scheme_of(node: Any) -> str:
    """The class of a saved tensor and the layout of its parts, in which another block size shows."""
    if not isinstance(node, WrapperRef) and not is_wrapper(node):
        return "a plain tensor"
    saved = isinstance(node, WrapperRef)
    inner = walk(node.attributes) if saved else (part for _, part in walk_nest(compat.pickled_state(node)))
    parts = {
        f"{x.dtype} {tuple(x.shape)}".removeprefix("torch.") for x in inner if isinstance(x, (Lazy, Tensor))
    }
    name = node.subclass.name if saved and node.subclass else type(node).__qualname__
    return f"a {printable(name)} of {listing(sorted(parts), 8)}"


def own_shard(target: Tensor, saved: WrapperRef | Tensor) -> WrapperRef | Tensor:
    """This rank's part of a saved subclass, for a target that is a `DTensor`. Raises `Unusable`."""
    if tuple(saved.shape) != tuple(target.shape):
        raise _differs(("shape",), tuple(saved.shape), tuple(target.shape))
    if isinstance(saved, Tensor):
        if compat.is_dtensor(saved) and compat.sharding_of(saved) == compat.sharding_of(target):
            return compat.local_part(saved)
        raise Unusable("is a live subclass that is not sharded as in the model: pass its file instead")
    offsets, shape = compat.local_offsets(target), tuple(compat.local_part(target).shape)
    if offsets is None or (shard := shard_of_subclass(saved, offsets, shape)) is None:
        raise Unusable(
            f"is a subclass that cannot be cut into shards of the shape {shape}: load it on the number of ranks "
            "that saved it, or before sharding"
        )
    return shard


def inner_pairs(target: Tensor, saved: WrapperRef | Tensor) -> list[tuple[KeyPath, Tensor, Lazy | Tensor]]:
    """Each inner tensor of the target, with its path and its values. Raises `Unusable` if anything else differs."""
    if compat.is_dtensor(target):
        target, saved = compat.local_part(target), own_shard(target, saved)
    return list(_pairs(target, saved, ()))


def _pairs(target: Tensor, saved: WrapperRef | Tensor, at: KeyPath) -> Iterator[Any]:
    kind = (
        saved.subclass.name if isinstance(saved, WrapperRef) and saved.subclass else type(saved).__qualname__
    )
    for what, theirs, ours in (
        ("class", kind, type(target).__qualname__),
        ("shape", tuple(saved.shape), tuple(target.shape)),
        ("dtype", saved.dtype, target.dtype),
    ):
        if theirs != ours:
            raise _differs((*at, what), theirs, ours)
    state = saved.attributes if isinstance(saved, WrapperRef) else compat.pickled_state(saved)
    own = {id(part) for _, part in walk_nest([getattr(target, name) for name in _names_of_parts(target)])}
    yield from _within(compat.pickled_state(target), state, at, own)


def _names_of_parts(target: Tensor) -> list[str]:
    flattened = target.__tensor_flatten__()[0] if hasattr(target, "__tensor_flatten__") else []
    return [*vars(target), *flattened]


def _within(live: Any, saved: Any, at: KeyPath, own: set[int]) -> Iterator[Any]:
    if isinstance(live, Tensor):
        if id(live) not in own:
            raise Unusable(
                f"is a subclass that saves a copy of its {printable(dotted(at))}, so it cannot be filled in place"
            )
        if is_wrapper(live) and (isinstance(saved, WrapperRef) or is_wrapper(saved)):
            yield from _pairs(live, saved, at)
        elif not isinstance(saved, (Lazy, Tensor)):
            raise _differs(at, saved, "a tensor")
        elif (described := (saved.dtype, tuple(saved.shape))) != (live.dtype, tuple(live.shape)):
            raise _differs(at, described, (live.dtype, tuple(live.shape)))
        else:
            yield at, live.detach(), saved
    elif type(live) in (dict, list, tuple) and any(isinstance(part, Tensor) for _, part in walk_nest(live)):
        ours, theirs = dict(members(live)), dict(members(saved))
        for key in {**ours, **theirs}:
            if key not in _INCIDENTAL:
                yield from _within(ours.get(key), theirs.get(key), (*at, key), own)
    elif not isinstance(live, torch.device):
        tree = _as_tree(live)
        if not _equal(tree, saved) and not _equal(tree, _as_tree(saved)):
            raise _differs(at, saved, live)


def _as_tree(value: Any) -> Any:
    """A live value as a file would describe it."""
    try:
        data = pickle.dumps(value, 2)
    except Exception:
        return value
    return Unpickler(io.BytesIO(data), len(data), ReadState(Files(), Limits())).load()


def _equal(ours: Any, theirs: Any) -> bool:
    """For trees. It goes no deeper than `ours` does. A class may have moved to another module."""
    if type(ours) is not type(theirs) and not (
        isinstance(ours, (list, tuple)) and isinstance(theirs, (list, tuple))
    ):
        return False
    if isinstance(ours, Global):
        return bool(ours.name == theirs.name)
    if isinstance(ours, Instance):
        parts = ("maker", "args", "kwargs", "state", "elements", "items")
        return all(_equal(getattr(ours, name), getattr(theirs, name)) for name in parts)
    if isinstance(ours, (dict, list, tuple)):
        mine, other = dict(members(ours)), dict(members(theirs))
        return mine.keys() == other.keys() and all(_equal(value, other[key]) for key, value in mine.items())
    return bool(ours == theirs)


def _differs(at: KeyPath, theirs: Any, ours: Any) -> Unusable:
    def shown(value: Any) -> str:
        if isinstance(value, Instance):
            return value.class_name.rpartition(".")[2] + "".join(
                f"({arg!r})" for arg in value.args if type(arg) in SCALARS
            )
        return (
            "a tensor" if isinstance(value, (Tensor, Lazy, WrapperRef)) else str(value).replace("torch.", "")
        )

    theirs, ours = (printable(shown(value), 60) for value in (theirs, ours))
    return Unusable(f"has the {printable(dotted(at))} {theirs} in the file, and {ours} in the model")
