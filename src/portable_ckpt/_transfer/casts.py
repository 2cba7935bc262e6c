"""What a cast would destroy. Rounding between floating types is expected, and is no harm."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.errors import CheckpointError
from .._core.tree import Lazy
from .._devices import CPU
from .bus import SMALL
from .lazy import Values
from .read_requests import is_narrower
from .reading import Reader, converts

_NEGLIGIBLE = 1e-20  # its root is far below the eps that an optimizer adds to it


def cast_problems(
    casts: Sequence[tuple[Values, torch.dtype, torch.device]], reader: Reader
) -> list[str | None]:
    """`cast_problem` for each of some values, with their new dtype and the device that will cast them.

    One pass finds the largest value of each. Only what seems too large is looked at closely.
    """
    narrowed = {
        # A small tensor is not worth a trip to an accelerator.
        at: (values, device if values.nbytes >= SMALL and device.type != "meta" else CPU)
        for at, (values, new, device) in enumerate(casts)
        if isinstance(values, Lazy) and converts(device, values, new) and is_narrower(new, values.dtype)
    }
    peaks = reader.find_peaks(list(narrowed.values())) if narrowed else []
    fitting = {at for at, peak in zip(narrowed, peaks) if peak <= torch.finfo(casts[at][1]).max}
    return [
        None if at in fitting else cast_problem(values, new, reader)
        for at, (values, new, _) in enumerate(casts)
    ]


def cast_problem(
    values: Values, new: torch.dtype, reader: Reader, *, where: str = "in the model"
) -> str | None:
    """Why the values do not survive a cast to `new`, which is the dtype `where`."""
    old = values.dtype
    if old == new:
        return None
    names = f"{old} in the file, {new} {where}".replace("torch.", "")
    if isinstance(values, Tensor) and values.layout is not torch.strided:
        values = values.coalesce().values() if values.is_sparse else values.values()
    try:
        torch.zeros(1, dtype=old, device="cpu").real.to(new)
        rounds = _is_inexact(old) and _is_inexact(new) and (new.is_complex or not old.is_complex)
        if rounds and not is_narrower(new, old):
            return None
        for (piece,) in reader.pieces(values):
            if harm := _harm(piece.detach(), new):
                return f"{harm} ({names})"
    except CheckpointError:
        raise
    except (RuntimeError, TypeError):
        return f"cannot be cast ({names})"
    return None


def underflow_problem(values: Values, new: torch.dtype, reader: Reader) -> str | None:
    """Why a mean of squares does not survive a cast to `new`: a value that matters would become zero."""
    if not (values.dtype.is_floating_point and new.is_floating_point) or torch.finfo(new).tiny < _NEGLIGIBLE:
        return None
    for (piece,) in reader.pieces(values):
        wiped = piece.detach().double()[piece.detach().to(new).double() == 0]
        if wiped.numel() and (largest := float(wiped.abs().max())) > _NEGLIGIBLE:
            names = f"{values.dtype} in the file, {new} in the model".replace("torch.", "")
            return f"holds {largest:g}, which would become zero ({names})"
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
