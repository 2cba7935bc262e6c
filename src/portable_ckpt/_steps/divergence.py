"""Finding the values that show that training has diverged: in live objects, in their copy, or in a file."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import compat
from .._core.errors import dotted
from .._core.nests import is_nest, members, walk_nest
from .._core.tree import KeyPath, Lazy, Ref
from .._formats.checkpoint import Checkpoint
from .._formats.pickling.pickled_modules import is_module
from .._state import wrappers
from .._storage.threads import in_this_thread
from .._transfer import pieces
from .._transfer.layout import Record
from .._transfer.lazy import Gathered, LiveCast

_Table = tuple[KeyPath, Any, Mapping[Any, Any]]  # a container's path, the container, and its members


class Role(enum.Enum):
    """What a tensor is, which decides the values that it must not hold."""

    PARAMETER = enum.auto()  # must be finite, but for a mask of -inf that it has always had
    FROZEN = enum.auto()  # a parameter too, but it may have always held +inf as well
    BUFFER = enum.auto()  # may hold infinity, and NaN if it always has
    STATISTIC = enum.auto()  # an optimizer's state, or a norm's running statistics: must not hold NaN


class Watched(NamedTuple):
    """A tensor whose values can show divergence."""

    position: int
    path: KeyPath
    role: Role


class Flaw(NamedTuple):
    """A tensor that holds a value which its role does not allow."""

    position: int
    key: str
    may_be_meant: bool  # it does not count if the tensor has been so since it was first saved


def roles_in(modules: Mapping[KeyPath, nn.Module]) -> dict[KeyPath, Role]:
    """The role of each parameter and buffer of some modules."""
    return {
        (*path, key): _own_role(key, tensor)
        for path, module in modules.items()
        for key, tensor in _own(module)
    }


def watched_now(
    root: Any, objects: Mapping[KeyPath, Any], roles: dict[KeyPath, Role]
) -> list[tuple[Any, Watched]]:
    """The tensors to watch in a captured nest. `objects` are those whose states it holds.

    `roles` is added to whenever a module has new keys, as walking the modules at every save would take too long.
    """
    modules = {path: obj for path, obj in objects.items() if isinstance(obj, nn.Module)}
    tables = [_table_for(root)]
    for path, value in walk_nest(root):
        if is_nest(value):
            tables.append((path, value, value if isinstance(value, dict) else dict(members(value))))
        elif isinstance(value, nn.Module):  # it is pickled whole
            tables.append((path, value, dict(_own(value))))
            modules[path] = value
    for at, _, entries in tables:
        if at in modules and any((*at, key) not in roles for key in entries):
            roles |= {(*at, key): _role_by_name(key) for key in entries} | roles_in({at: modules[at]})
    return _watched(tables, modules, roles)


def watched_in(checkpoint: Checkpoint, roles: Mapping[KeyPath, Role]) -> list[tuple[Any, Watched]]:
    """The tensors to watch in a file, which does not say which are parameters. `roles` are those known here."""
    manifest = checkpoint.contents.manifest
    trained = (path for groups in manifest.optimizers.values() for group in groups for path in group if path)
    return _watched(
        [_table_for(checkpoint.root), *checkpoint.descend()],
        manifest.modules,
        dict.fromkeys(trained, Role.PARAMETER) | dict(roles),
    )


def _table_for(root: Any) -> _Table:
    """A state may be a single tensor, which no container holds."""
    return (), None, {"the tensor": root} if isinstance(root, (Tensor, Ref)) else {}


def _own(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for place in wrappers.places(wrappers.peel(module)):
        for name, tensor, _ in compat.own_tensors(place.module):
            yield place.prefix + name, tensor


def _own_role(key: str, tensor: Tensor) -> Role:
    if isinstance(tensor, nn.Parameter):
        return Role.PARAMETER if tensor.requires_grad else Role.FROZEN
    return _buffer_role(key)


def _role_by_name(key: str) -> Role:
    return Role.FROZEN if key.endswith(("weight", "bias")) else _buffer_role(key)


def _buffer_role(key: str) -> Role:
    return Role.STATISTIC if key.endswith(("running_mean", "running_var")) else Role.BUFFER


def _watched(
    tables: Iterable[_Table], modules: Collection[KeyPath], roles: Mapping[KeyPath, Role]
) -> list[tuple[Any, Watched]]:
    """Weights and optimizers' state. Other tensors, such as a loss, count only if there is nothing else."""
    found, others, optimizer_states = [], [], set[KeyPath]()
    for at, container, entries in tables:
        if "param_groups" in entries:
            optimizer_states.add((*at, "state"))
        is_state = bool(optimizer_states) and any(at[:end] in optimizer_states for end in range(len(at) + 1))
        is_weights = at in modules or _is_state_dict(container, entries, by_keys=not modules)
        for key, tensor in entries.items():
            if not isinstance(tensor, (Tensor, Ref)) or not (
                tensor.dtype.is_floating_point or tensor.dtype.is_complex
            ):
                continue
            path = (*at, key)
            if is_state:
                found.append((tensor, path, Role.STATISTIC))
            elif (is_weights or path in roles) and not str(key).endswith(compat.EXTRA_STATE):
                found.append((tensor, path, roles.get(path) or _role_by_name(str(key))))
            elif tensor.requires_grad and getattr(tensor, "is_leaf", True):
                found.append((tensor, path, Role.PARAMETER))
            else:
                others.append((tensor, path, _role_by_name(str(key))))
    return [
        (tensor, Watched(position, path, role))
        for position, (tensor, path, role) in enumerate(found or others)
    ]


def _is_state_dict(container: Any, entries: Mapping[Any, Any], *, by_keys: bool) -> bool:
    """Beside real modules, a plain dict with a module's keys is more likely to hold statistics, such as norms."""
    if (isinstance(container, dict) and hasattr(container, compat.METADATA)) or is_module(container):
        return True
    return by_keys and any(type(key) is str and key.endswith(".weight") for key in entries)


def flaws_in_copy(records: Iterable[Record]) -> list[Flaw]:
    """Examine the records of a layout whose tensors have been copied."""
    flaws: list[Flaw] = []
    with in_this_thread():
        for record in records:
            if not record.watched or not record.nbytes:
                continue
            dtype = record.watched[0].dtype
            buffers: Any = record.payload if isinstance(record.payload, list) else [record.payload]
            flat = [torch.frombuffer(buffer, dtype=dtype) for buffer in buffers]
            if not all(map(_is_surely_finite, flat)):
                whole = flat[0] if len(flat) == 1 else torch.cat(flat)
                for each in record.watched:
                    flaws += _flaws(each.label, [whole.as_strided(each.shape, each.strides, each.offset)])
    return flaws


def flaws_in_file(checkpoint: Checkpoint, roles: Mapping[KeyPath, Role]) -> list[Flaw]:
    flaws: list[Flaw] = []
    for ref, watched in watched_in(checkpoint, roles):
        if isinstance(ref, Lazy):
            flaws += _flaws(watched, (piece for (piece,) in checkpoint.reader.pieces(ref)))
    return flaws


def has_flaws_now(tensors: Iterable[tuple[Any, Watched]]) -> bool:
    """Examine this rank's part of live tensors, on their own devices."""
    for tensor, watched in tensors:
        own = (
            tensor.local
            if isinstance(tensor, Gathered)
            else tensor.tensor
            if isinstance(tensor, LiveCast)
            else tensor
        )
        if own is not None and _flaws(watched, compat.plain_parts(own.detach())):
            return True
    return False


def _is_surely_finite(values: Tensor) -> bool:
    """A sum is the quickest pass over a tensor. It can overflow, so the answer no is not final."""
    if not (values.is_floating_point() or values.is_complex()) or not _has_operators(values.dtype):
        return True
    if values.itemsize >= 4 or values.dtype is torch.bfloat16:
        return bool(values.sum().isfinite())
    return all(_as_real(piece).sum().isfinite() for (piece,) in pieces.split(values))


def _has_operators(dtype: torch.dtype) -> bool:
    """Packed 4-bit floats have none, and no NaN either."""
    return "float4" not in str(dtype)


def _as_real(piece: Tensor) -> Tensor:
    piece = torch.view_as_real(piece.resolve_conj()) if piece.is_complex() else piece
    return piece.float() if piece.itemsize < 4 else piece


def _flaws(watched: Watched, parts: Iterable[Tensor]) -> Sequence[Flaw]:
    """The flaw of one tensor, if it has one."""
    has_nan = has_inf = has_minus_inf = False
    for part in parts:
        for (piece,) in pieces.split(part):
            if not _is_surely_finite(piece):
                low, high = map(float, torch.aminmax(_as_real(piece)))
                has_nan |= math.isnan(low)
                has_inf |= high == math.inf
                has_minus_inf |= low == -math.inf
    role = watched.role
    if role in (Role.PARAMETER, Role.FROZEN):
        is_flawed = has_nan or has_inf or has_minus_inf
        may_be_meant = not has_nan and (role is Role.FROZEN or not has_inf)
    else:
        is_flawed, may_be_meant = has_nan, role is Role.BUFFER
    return [Flaw(watched.position, dotted(watched.path), may_be_meant)] if is_flawed else []
