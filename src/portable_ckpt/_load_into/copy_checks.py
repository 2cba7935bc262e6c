"""One copy from a checkpoint into a live tensor, and the reasons to refuse it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _compat
from .._errors import CheckpointError, quoted
from .._transfer import pieces
from .._transfer.reading import Reader
from .._tree import Ref, TensorRef, extent, is_dense


class Unusable(Exception):
    """A value of the checkpoint cannot be handed to a target. The message says why."""


class Supply(Protocol):
    """Where a checkpoint's values come from."""

    reader: Reader

    def realise(self, node: Any) -> Any:
        """A real, verified object on the CPU that nothing else refers to, or raise `Unusable`."""


@dataclass(slots=True)
class Copy:
    key: str
    target: Tensor
    values: pieces.Values


def fit_scalar(target: Tensor, values: Any) -> Any:
    """Before torch 0.4 there were no scalars, so files hold them with shape (1,)."""
    if isinstance(values, (Tensor, TensorRef)) and target.dim() == 0 and tuple(values.shape) == (1,):
        return replace(values, shape=(), strides=()) if isinstance(values, Ref) else values[0]
    return values


def localised(target: Tensor, values: pieces.Values) -> tuple[Tensor, pieces.Values]:
    """For a sharded target, this rank's part of it and of the values."""
    if not _compat.is_dtensor(target):
        return target, values
    part = _compat.local_part(target)
    if _compat.is_dtensor(values):
        if (values.device_mesh, values.placements) != (target.device_mesh, target.placements):  # type: ignore[union-attr,attr-defined]
            raise CheckpointError(
                "A mapping of DTensors loads only into the same sharding. Save it with group=."
            )
        return part, _compat.local_part(values)  # type: ignore[arg-type]
    if not part.numel():
        return part, torch.empty(part.shape, dtype=values.dtype, device="cpu")
    for dim, (start, size) in enumerate(zip(_compat.local_offsets(target), part.shape)):
        values = values if size == values.shape[dim] else values.narrow(dim, start, size)
    return part, values


def collapsed(target: Tensor, values: pieces.Values) -> tuple[Tensor, pieces.Values]:
    """The pair that is really copied: a shard's own part, and an expanded target without its repeats."""
    target, values = localised(target, values)
    if _compat.has_memory(target) and 0 in target.stride() and target.numel():
        for dim, stride in enumerate(target.stride()):
            if stride == 0:
                target, values = target.detach().narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    return target, values


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are tied: the same object, or the same view of the same memory."""
    memory = memory_id(tensor)
    if memory == id(tensor):
        return (memory,)
    return memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def memory_id(tensor: Tensor) -> int:
    """Equal for tensors that lie on one storage, or that have none and are one object."""
    if torch.nn.parameter.is_lazy(tensor) or not _compat.has_memory(tensor) or not tensor.numel():
        return id(tensor)
    return _compat.storage_id(tensor.untyped_storage())


def kind_problem(target: Tensor, values: pieces.Values) -> str | None:
    """Why `copy_` would fail whatever the values are."""
    layout, quantized = torch.strided, False
    if isinstance(values, Tensor):
        layout, quantized = values.layout, values.is_quantized
    if _compat.is_dtensor(values) and not _compat.is_dtensor(target):
        return "is only one rank's shard in the checkpoint"
    if layout != target.layout:
        return f"is {layout} in the file and {target.layout} in the model".replace("torch.", "")
    if (quantized or target.is_quantized) and values.dtype != target.dtype:
        return f"is {values.dtype} in the file and {target.dtype} in the model".replace("torch.", "")
    return "has had its memory freed in the model" if _compat.is_freed(target) else None


def cast_problem(copy: Copy) -> str | None:
    """What casting to the target's dtype would destroy. Rounding between floating types is expected."""
    old, new = copy.values.dtype, copy.target.dtype
    names = f"{old} in the file, {new} in the model".replace("torch.", "")
    _, values = localised(copy.target, copy.values)
    if isinstance(values, Tensor) and values.layout is not torch.strided:
        values = values.coalesce().values() if values.is_sparse else values.values()
    try:
        torch.zeros(1, dtype=old, device="cpu").real.to(new)
        rounds = _is_inexact(old) and _is_inexact(new) and (new.is_complex or not old.is_complex)
        if rounds and torch.finfo(new).max >= torch.finfo(old).max:
            return None
        for (piece,) in pieces.in_pieces(values):
            if harm := _harm(piece.detach(), new):
                return f"{harm} ({names})"
    except CheckpointError:
        raise
    except (RuntimeError, TypeError):
        return f"cannot be cast ({names})"
    return None


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _harm(piece: Tensor, new: torch.dtype) -> str | None:
    if piece.is_complex():
        piece = piece.resolve_conj()
        if not new.is_complex and bool((piece.imag != 0).any()):
            return "would lose an imaginary part"
        piece = torch.view_as_real(piece) if new.is_complex else piece.real
    new = new.to_real() if new.is_complex else new
    if piece.dtype.itemsize == 1 and piece.is_floating_point():  # float8 has few operators
        piece = piece.float()
    if piece.is_floating_point() and new.is_floating_point:
        largest = torch.finfo(new).max
        if not piece.numel() or max(abs(float(bound)) for bound in torch.aminmax(piece)) <= largest:
            return None
        # Rounding down to the largest value is fine, but some float8 types saturate from any distance.
        limit = largest * (1 + torch.finfo(new).eps / 2)
        beyond = piece.double().abs() > limit
        cast = piece.to(new).double()
        overflows = torch.where(piece.isfinite(), beyond | ~cast.isfinite(), piece.isinf() & ~cast.isinf())
        return f"holds {float(piece[overflows][0]):g}, which would overflow" if overflows.any() else None
    cast = piece.to(new)
    changed = (cast.to(piece.dtype) != piece) | (cast.double() != piece.double())
    return f"holds {piece[changed][0].item()!r}, which would change" if changed.any() else None


def sharing_problems(copies: Iterable[Copy]) -> dict[str, str]:
    """The keys whose values contradict others that land in the same memory."""
    groups: dict[Any, list[Copy]] = defaultdict(list)
    for copy in copies:
        groups[memory_id(copy.target)].append(copy)
    problems = {}
    for group in groups.values():
        if len(group) == 1 and group[0].target.layout is torch.strided and group[0].target.is_contiguous():
            continue
        firsts: dict[Any, Copy] = {}
        for copy in group:
            first = firsts.setdefault(identity(copy.target), copy)
            if first is copy:
                continue
            (_, ours), (_, theirs) = (
                localised(first.target, first.values),
                localised(copy.target, copy.values),
            )
            if not _equal(ours, theirs, copy.target.dtype):
                problems[copy.key] = (
                    f"is tied to {quoted(first.key)} in the model, but differs from it in the file"
                )
        if _compat.has_memory(group[0].target) and group[0].target.numel():
            for overlapping in _overlaps(list(firsts.values())):
                problems |= _simulate(overlapping)
    return problems


def _equal(a: pieces.Values, b: pieces.Values, dtype: torch.dtype) -> bool:
    if a is b:
        return True
    if isinstance(a, TensorRef) and isinstance(b, TensorRef):
        if (a.blob, a.offset, a.strides, a.dtype, a.conj, a.neg) == (
            b.blob,
            b.offset,
            b.strides,
            b.dtype,
            b.conj,
            b.neg,
        ):
            return True
    elif isinstance(a, Tensor) and isinstance(b, Tensor):
        if identity(a) == identity(b):
            return True
        if a.layout is not torch.strided or a.is_quantized:
            return torch.equal(*(x.dequantize() if x.is_quantized else x.to_dense() for x in (a, b)))
    return all(torch.equal(_bits(x, dtype), _bits(y, dtype)) for x, y in pieces.in_pieces(a, b))


def _bits(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Comparing bytes makes NaN equal to itself, and needs no operator for the dtype."""
    return (
        torch.empty(tensor.shape, dtype=dtype, device="cpu")
        .copy_(tensor.detach())
        .flatten()
        .view(torch.uint8)
    )


def _span(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.dtype.itemsize
    return start, start + extent(tuple(tensor.shape), tensor.stride()) * tensor.dtype.itemsize


def _overlaps(copies: list[Copy]) -> list[list[Copy]]:
    """Among different views of one storage, the runs that may touch an element twice."""
    runs: list[list[Copy]] = []
    reach = 0
    for copy in sorted(copies, key=lambda copy: _span(copy.target)):
        start, end = _span(copy.target)
        if start >= reach:
            runs.append([])
        runs[-1].append(copy)
        reach = max(reach, end)
    return [
        run
        for run in runs
        if len(run) > 1 or not is_dense(tuple(run[0].target.shape), run[0].target.stride())
    ]


def _simulate(copies: list[Copy]) -> dict[str, str]:
    """Make the copies in scratch memory, and see whose values did not survive."""
    start = min(_span(copy.target)[0] for copy in copies) // 16 * 16
    scratch = torch.UntypedStorage(max(_span(copy.target)[1] for copy in copies) - start)
    views = []
    for copy in copies:
        target = copy.target
        view = torch.empty(0, dtype=target.dtype, device="cpu")
        view.set_(scratch, (_span(target)[0] - start) // target.dtype.itemsize, target.shape, target.stride())
        views.append(view.conj() if target.is_conj() else view)
        for part, piece in pieces.in_pieces(*collapsed(views[-1], copy.values)):
            part.copy_(piece.detach())
    problems = {}
    for copy, view in zip(copies, views):
        if not _equal(view, copy.values, view.dtype):
            other = next((other.key for other in reversed(copies) if other is not copy), None)
            problems[copy.key] = (
                f"shares memory with {quoted(other)} in the model, but disagrees with it in the file"
                if other
                else "repeats its values in the model (as after expand), but not in the file"
            )
    return problems
