"""Why a key that only one side has is harmless, in the words of the report's note."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import compat
from ..._core.tree import Lazy
from ..._libraries.library_rules import LibraryKeyRules
from ..._matching.rules import strip
from ..._state.model_keys import ModelKeys, shape_of
from ..._state.wrappers import AVERAGED_COUNTER
from ..._transfer.reading import Reader
from ..._transfer.views import has_span

_HALVES = torch.float16, torch.bfloat16
_FEW = 8  # so few values may suit a 16-bit type by chance
_NOISE, _MOST_NOISE = 2e-5, 1e-2
_MASKED = -6e4  # an additive mask uses any value below this, such as the lowest of its type
TIED = "not in the file, but tied to a tensor that is"


def for_unexpected(name: str, model_keys: ModelKeys, declared: Sequence[LibraryKeyRules]) -> str | None:
    if name in model_keys.transient:
        return "skipped, being a non-persistent buffer in the model"
    if strip(name).rpartition(".")[2] == AVERAGED_COUNTER:
        return "skipped, being AveragedModel's counter"
    return next((f"skipped, as {each.library} says" for each in declared if name in each.surplus), None)


def differs(saved: Any, buffer: Tensor, reader: Reader) -> bool:
    """Whether the file's values for a non-persistent buffer differ from the model's by more than rounding.

    A value of another shape is a stale mask or table, and does not count.
    """
    if not isinstance(saved, (Tensor, Lazy)) or shape_of(saved) != shape_of(buffer) or not has_span(buffer):
        return False
    if buffer.is_meta or (isinstance(saved, Tensor) and (saved.is_meta or not has_span(saved))):
        return False
    if not buffer.numel():
        return False
    dtypes = [dtype for dtype in (saved.dtype, buffer.dtype) if dtype.is_floating_point or dtype.is_complex]
    wide = torch.complex128 if any(dtype.is_complex for dtype in dtypes) else torch.float64
    for pair in reader.pieces(saved, buffer.detach()):
        theirs, ours = (piece.detach().cpu().to(wide) for piece in pair)
        if not (_agree(theirs, ours, dtypes, max(buffer.shape, default=1)) if dtypes else theirs.equal(ours)):
            return True
    return False


def _agree(theirs: Tensor, ours: Tensor, dtypes: Sequence[torch.dtype], length: int) -> bool:
    """Whether two pieces of a table agree within rounding. `length` is the table's longest dimension."""
    rounding = max(torch.finfo(dtype).eps for dtype in dtypes)
    if not ours.is_complex():
        # Only a tensor that is float16 now explains a value that has become zero or infinite.
        is_in_range = (ours == 0).equal(theirs == 0) and ours.isinf().equal(theirs.isinf())
        is_rounded = ours.half().double().equal(theirs) or theirs.half().double().equal(ours)
        if is_rounded and (is_in_range or torch.half in dtypes):
            return True
        if _is_mask(ours) and _is_mask(theirs):
            return (ours == 0).equal(theirs == 0)
        for half in _HALVES:  # a table may have passed through this type
            if ours.numel() > _FEW and any(x.to(half).double().equal(x) for x in (theirs, ours)):
                rounding = max(rounding, torch.finfo(half).eps)
    # Two machines compute a table of sines differently, and the error grows with the position.
    noise = max(_NOISE, 2 * torch.finfo(torch.float32).eps * length) if ours.abs().max() <= 1 else _NOISE
    scale = float(ours.abs().nan_to_num(0, 0).clamp(max=1).max())
    return torch.allclose(
        theirs, ours, max(rounding, _NOISE), min(noise, _MOST_NOISE) * scale, equal_nan=True
    )


def _is_mask(values: Tensor) -> bool:
    """Whether it is an additive mask: zero in some places, and very low in all the others."""
    is_zero = values == 0
    return bool(is_zero.any() and (is_zero | (values <= _MASKED)).all())


def for_missing(
    name: str, modules_in_file: Collection[str], declared: Sequence[LibraryKeyRules]
) -> str | None:
    module, _, leaf = name.rpartition(".")
    if leaf == AVERAGED_COUNTER:
        return "not in the file, so AveragedModel's counter keeps its value"
    # A counter that is missing along with its whole module is simply missing.
    if leaf == compat.COUNTER and module in modules_in_file:
        return "not in the file, so BatchNorm's counter keeps its value"
    allowing = (each.library for each in declared if name in each.optional)
    return next((f"not in the file, which {library} allows, so left as it is" for library in allowing), None)
