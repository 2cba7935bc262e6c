"""The copies from a checkpoint into live tensors, and the reasons to refuse one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..._building.values import Unusable, ValueLoader
from ..._core import compat
from ..._core.errors import counted, dotted, printable, quoted
from ..._core.tree import Lazy, TensorRef, WrapperRef, is_dense
from ..._matching.comparison import Comparison, Mismatch
from ..._state.model_keys import shape_of
from ..._transfer import casts
from ..._transfer.lazy import Values
from ..._transfer.memory import view_storage, with_bits
from ..._transfer.pieces import collapsed, fit_scalar, localised
from ..._transfer.reading import Reader
from ..._transfer.views import has_span, overlapping, span_of, view_key
from . import subclasses

_CONVERT_FIRST = "Quantize or convert the model as the saved one was, and load again."
_ASSIGN = "Get that tensor with load(f, key=...) and assign it yourself, then ignore its key here."


@dataclass(slots=True)
class Copy:
    """Values of a checkpoint, and the live tensor that they are for."""

    key: str
    target: Tensor
    values: Values
    # For a sharded target: the file's keys that the values come from, for ranks to compare.
    origin: Hashable = None


class Copies:
    """The copies into one module, or into one bare tensor. A copy that cannot be made is refused in `comparison`.

    Attributes:
        plain: The copies that need none of the model's code.
        hooked: The copies that the model's own code was seen to make, or is expected to make if it has not run.
        kept: For each frozen parameter, a copy onto itself. It is never made, but no other copy may contradict it.
        wrappers: By name, each tensor subclass that is filled part by part, with what the file has for it.
        inner: The copies into the parts of subclasses, as those parts are before any move.
    """

    def __init__(self, comparison: Comparison, loader: ValueLoader) -> None:
        self.comparison, self._loader = comparison, loader
        self.plain: list[Copy] = []
        self.hooked: list[Copy] = []
        self.kept: list[Copy] = []
        self.wrappers: dict[str, tuple[Tensor, Any]] = {}
        self.inner: list[Copy] = []
        self._take_plain: set[type] = set()  # the subclasses that a plain tensor can be copied into

    def add(self, name: str, target: Tensor, node: Any, *, by_own_code: bool = False) -> None:
        """Plan the copy of a node of the checkpoint into a tensor, or refuse it."""
        is_usual = type(node) is TensorRef and type(target) is Parameter and node.shape == shape_of(target)
        if is_usual and _kind_problem(target, node) is None:  # which saves a load of many tensors the rest
            (self.hooked if by_own_code else self.plain).append(Copy(name, target, node))
        elif target.is_nested:
            self.comparison.refuse(name, "is a nested tensor in the model, which cannot be filled", _ASSIGN)
        elif subclasses.is_wrapper(target) and (isinstance(node, WrapperRef) or subclasses.is_wrapper(node)):
            try:
                self.inner += _inner_copies(name, target, node)
            except Unusable as error:
                return self.comparison.refuse(name, str(error), _CONVERT_FIRST)
            if not by_own_code:
                self.wrappers[name] = target, node
        elif (values := self._fitting(name, target, node)) is not None:
            if by_own_code:
                self.hooked.append(Copy(name, target, values))
            elif self._takes_plain(name, target, values.dtype):
                self.plain.append(Copy(name, target, values))
        return None

    def _fitting(self, name: str, target: Tensor, node: Any) -> Values | None:
        """The values of a node, or None if they cannot be copied into the target."""
        c = self.comparison
        if isinstance(node, WrapperRef) and node.subclass and compat.has_memory(compat.own_part(target)):
            kind = printable(node.subclass.name)
            c.refuse(name, f"is a {kind} in the file, and a plain tensor in the model", _CONVERT_FIRST)
            return None
        try:
            values = node if has_values(node) else self._loader.materialise(node)
        except Unusable as error:
            c.refuse(name, str(error))
            return None
        if not isinstance(values, (Tensor, Lazy)) or shape_of(values) is None:
            kind = "nested tensor" if getattr(values, "is_nested", False) else type(values).__name__
            c.refuse(name, f"is a {kind} in the file, not a {'plain ' * isinstance(values, Tensor)}tensor")
            return None
        fitted: Values = fit_scalar(target, values) if shape_of(target) == () else values
        if fitted is not values:
            c.notes.append(f"{name or 'it'} has shape (1,) in the file, and is a scalar in the model")
        if shape_of(fitted) != shape_of(target):
            c.mismatched.setdefault(name, Mismatch(shape_of(values), shape_of(target)))
        elif problem := _kind_problem(target, fitted):
            c.refuse(name, problem)
        else:
            return fitted
        return None

    def _takes_plain(self, name: str, target: Tensor, dtype: torch.dtype) -> bool:
        memory = compat.own_part(target)
        if compat.has_dispatch(memory) and type(memory) not in self._take_plain:
            if not subclasses.takes_plain(target, dtype):
                cause = f"is a plain tensor in the file, and a {type(memory).__name__} in the model"
                self.comparison.refuse(
                    name, cause, "Load into the model first, and quantize or convert it afterwards."
                )
                return False
            self._take_plain.add(type(memory))
        return True

    def check_values(self, device: torch.device | None) -> None:
        """Refuse casts that would destroy values, and values that contradict each other in shared memory."""
        c, reader, copies = (
            self.comparison,
            self._loader.reader,
            [*self.kept, *self.inner, *self.plain, *self.hooked],
        )
        cast = [copy for copy in copies if copy.values.dtype != copy.target.dtype]
        wanted = [(localised(x.target, x.values)[1], x.target.dtype, device or x.target.device) for x in cast]
        harmless: Counter[tuple[torch.dtype, torch.dtype]] = Counter()
        refused = set()
        for copy, problem in zip(cast, casts.cast_problems(wanted, reader)):
            if problem:
                c.refuse(
                    copy.key, problem, "Give the model the file's dtype, or convert the values in adapt."
                )
                refused.add(copy.key)
            else:
                harmless[copy.values.dtype, copy.target.dtype] += 1
        for name, problem in sharing_problems([x for x in copies if x.key not in refused], reader).items():
            c.refuse(name, problem, "Untie them in the model, as they were in the model that was saved.")
            c.contradicting.append(name)
            refused.add(name)
        c.matched -= len(refused)
        for (old, new), count in harmless.items():
            c.notes.append(f"cast {counted(count, 'tensor')} from {old} to {new}".replace("torch.", ""))

    def sound(self) -> list[Copy]:
        """The copies into whole tensors that have not been refused."""
        return [x for x in (*self.kept, *self.plain, *self.hooked) if x.key not in self.comparison.mismatched]

    def into_wrappers(self) -> list[Copy]:
        """The copies into the parts that the subclasses have now. A move gives them other parts."""
        return [copy for name, pair in self.wrappers.items() for copy in _inner_copies(name, *pair)]


def has_values(node: Any) -> bool:
    """Whether a node is a tensor that can be copied from as it is."""
    return isinstance(node, Lazy) or (isinstance(node, Tensor) and not compat.holds_no_data(node))


def _inner_copies(name: str, target: Tensor, node: Any) -> list[Copy]:
    pairs = subclasses.inner_pairs(target, node)
    return [Copy(dotted((name, *path) if name else path), part, values) for path, part, values in pairs]


def _kind_problem(target: Tensor, values: Values) -> str | None:
    """Why `copy_` would fail whatever the values are."""
    if compat.has_memory(target):
        if not target.is_meta and compat.is_unbacked(target):
            return "has no memory in the model, or has had it freed"
        if isinstance(values, Lazy):
            return None
    layout, quantized = torch.strided, False
    if isinstance(values, Tensor):
        layout, quantized = values.layout, values.is_quantized
    if compat.is_dtensor(values) and not compat.is_dtensor(target):
        return "is only one rank's shard in the checkpoint"
    if layout != target.layout:
        return f"is {layout} in the file and {target.layout} in the model".replace("torch.", "")
    if (quantized or target.is_quantized) and values.dtype != target.dtype:
        return f"is {values.dtype} in the file and {target.dtype} in the model".replace("torch.", "")
    return None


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
