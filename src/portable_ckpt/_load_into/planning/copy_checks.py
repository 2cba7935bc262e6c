"""One copy from a checkpoint into a live tensor, and the reasons to refuse it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor

from ..._core import compat
from ..._core.errors import quoted
from ..._core.tree import is_dense
from ..._transfer import casts
from ..._transfer.fitting import collapsed, localised
from ..._transfer.lazy import Values
from ..._transfer.memory import view_storage, with_bits
from ..._transfer.reading import Reader
from ..._transfer.views import has_span, overlapping, span_of, view_key


@dataclass(slots=True)
class Copy:
    """Values of a checkpoint, and the live tensor that they are for."""

    key: str
    target: Tensor
    values: Values


def kind_problem(target: Tensor, values: Values) -> str | None:
    """Why `copy_` would fail whatever the values are."""
    layout, quantized = torch.strided, False
    if isinstance(values, Tensor):
        layout, quantized = values.layout, values.is_quantized
    if compat.is_dtensor(values) and not compat.is_dtensor(target):
        return "is only one rank's shard in the checkpoint"
    if layout != target.layout:
        return f"is {layout} in the file and {target.layout} in the model".replace("torch.", "")
    if (quantized or target.is_quantized) and values.dtype != target.dtype:
        return f"is {values.dtype} in the file and {target.dtype} in the model".replace("torch.", "")
    unbacked = compat.has_memory(target) and not target.is_meta and compat.is_unbacked(target)
    return "has no memory in the model, or has had it freed" if unbacked else None


def cast_problems(copies: Sequence[Copy], reader: Reader, device: torch.device | None) -> list[str | None]:
    """What casting to each target's dtype would destroy, in this rank's part. `device` is where they are moving."""
    wanted = [(localised(c.target, c.values)[1], c.target.dtype, device or c.target.device) for c in copies]
    return casts.cast_problems(wanted, reader)


def sharing_problems(copies: Sequence[Copy], reader: Reader) -> dict[str, str]:
    """The keys whose values contradict others that land in the same memory."""
    groups = overlapping(copies, attrgetter("target"))
    grouped = {id(copy) for group in groups for copy in group}
    # One tensor may overlap itself, as after `expand`.
    strided = (
        copy for copy in copies if copy.target.layout is torch.strided and not copy.target.is_contiguous()
    )
    groups += ([copy] for copy in strided if id(copy) not in grouped)
    problems = {}
    for group in groups:
        target = group[0].target
        firsts: dict[Hashable, Copy] = {}
        for copy in group:
            first = firsts.setdefault(view_key(copy.target), copy)
            if first is not copy:
                ours, theirs = (localised(each.target, each.values)[1] for each in (first, copy))
                if not _equal(ours, theirs, copy.target.dtype, reader):
                    problems[copy.key] = (
                        f"is tied to {quoted(first.key)} in the model, but differs from it in the file"
                    )
        if has_span(target) and (len(firsts) > 1 or not is_dense(target.shape, target.stride())):
            problems |= _simulate(list(firsts.values()), reader)
    return problems


def _equal(a: Values, b: Values, dtype: torch.dtype, reader: Reader) -> bool:
    if view_key(a) == view_key(b):
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor) and (a.layout is not torch.strided or a.is_quantized):
        return torch.equal(*(x.dequantize() if x.is_quantized else x.to_dense() for x in (a, b)))
    return all(torch.equal(_bits(x, dtype), _bits(y, dtype)) for x, y in reader.pieces(a, b))


def _bits(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Comparing bytes makes NaN equal to itself, and needs no operator for the dtype."""
    return (
        torch.empty(tensor.shape, dtype=dtype, device="cpu")
        .copy_(tensor.detach())
        .flatten()
        .view(torch.uint8)
    )


def _simulate(copies: list[Copy], reader: Reader) -> dict[str, str]:
    """For targets that may touch an element twice: copy into scratch memory, and see whose values are lost."""
    _, starts, ends = zip(*(span_of(copy.target) for copy in copies))
    base = min(starts) // 16 * 16
    scratch = torch.UntypedStorage(max(ends) - base)
    views = []
    for copy, start in zip(copies, starts):
        target = copy.target
        offset = (start - base) // target.itemsize
        view = view_storage(scratch, target.dtype, offset, tuple(target.shape), target.stride())
        views.append(with_bits(view, conj=target.is_conj(), neg=target.is_neg()))
        for part, piece in reader.pieces(*collapsed(views[-1], copy.values)):
            part.copy_(piece.detach())
    problems = {}
    for copy, view in zip(copies, views):
        if not _equal(view, copy.values, view.dtype, reader):
            other = next((other.key for other in reversed(copies) if other is not copy), None)
            problems[copy.key] = (
                f"shares memory with {quoted(other)} in the model, but disagrees with it in the file"
                if other
                else "repeats its values in the model (as after expand), but not in the file"
            )
    return problems
