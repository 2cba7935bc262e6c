"""A file's weights under the model's names and in the model's shapes, as far as the caller's rules say how.

The functions that concatenate, split and adapt tensors give lazy results.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import compat
from .._core.errors import listing, quoted, summarised
from .._core.tree import Lazy, Shape
from .._matching.comparison import Comparison
from .._matching.keys import Alignment, Cut, Join
from .._matching.patterns import fold
from .._matching.rules import How, Rules, strip
from .._state.model_keys import shape_of
from .._transfer.casts import cast_problem
from .._transfer.lazy import Computed, Values, computed, concatenate
from .._transfer.pieces import localised
from .._transfer.reading import Reader
from .._transfer.views import view_key


class RenamedWeights:
    """One set of weights after `rename` and `ignore`, and once `adapt` has been called, after that too.

    Args:
        shapes: The model's. Without a model there are none, and a rule that needs them is refused.

    Attributes:
        entries: The tensors and other values, by their new names.
        names: The new name of each key that stays one tensor.
        made_from: For each other new name, the keys that it comes from.
        changed: What was done to each entry whose values are no longer as they were saved.
        padded: The entries that are filled up with zeros, as there was no model to keep the rest of.
        problems: For each name that a rule cannot make, why. It is not among the entries, unless two keys clash.
    """

    def __init__(
        self,
        table: Mapping[str, Any],
        alignment: Alignment,
        rules: Rules,
        shapes: Mapping[str, Shape | None],
        reader: Reader,
    ) -> None:
        self._table, self._rules, self._shapes, self._reader = table, rules, shapes, reader
        self.names = alignment.names
        self.entries = {name: table[key] for key, name in self.names.items()}
        self.made_from: dict[str, tuple[str, ...]] = {name: x.keys for name, x in alignment.derived.items()}
        self.changed: dict[str, str] = {}
        self.padded: set[str] = set()
        self.problems = {
            name: f"is what rename makes of both {quoted(first)} and {quoted(second)}"
            for name, (first, second, *_) in alignment.clashes.items()
        }
        for name, source in alignment.derived.items():
            try:
                self.entries[name] = self._derive(name, source)
                self.changed[name] = "concatenated" if isinstance(source, Join) else "split off"
            except Unfit as error:
                self.problems.setdefault(name, str(error))

    @property
    def notes(self) -> list[str]:
        by_change = defaultdict(list)
        for name, change in self.changed.items():
            by_change[change].append(name)
        return [f"{change}: {', '.join(fold(names, 3))}" for change, names in by_change.items()]

    def start_comparison(self, kind: str) -> Comparison:
        """A comparison of these weights with the model, which so far lists both sides and the rules that failed."""
        comparison = Comparison(
            kind,
            file={name: shape_of(node) for name, node in self.entries.items()},
            model={name: shape for name, shape in self._shapes.items() if not self._rules.ignores(name)},
            changes=self.notes,
            total=len(self._shapes),
            names=self.names,
            made_from=self.made_from,
        )
        for name, problem in self.problems.items():
            comparison.refuse(name, problem, "Correct the rule.")
        return comparison

    def origins(self) -> dict[str, tuple[tuple[str, ...], str]]:
        """For each name, the keys that it comes from, and what was done to them."""
        keys: dict[str, tuple[str, ...]] = {name: (key,) for key, name in self.names.items()}
        return {name: (each, self.changed.get(name, "")) for name, each in (keys | self.made_from).items()}

    def _derive(self, name: str, source: Join | Cut) -> Values:
        tensors = [dense(self._table[key]) for key in source.keys]
        if isinstance(source, Join) and source.absent:
            raise Unfit(f"cannot be concatenated, as the file lacks {listing(source.absent)}")
        if name.endswith(".num_batches_tracked"):  # one count serves every channel
            return tensors[0]
        if isinstance(source, Join):
            return joined(tensors, self._shape_before_adapting(name))
        parts = [part if part in self._shapes else strip(part) for part in source.names]
        shapes = list(map(self._shape_before_adapting, parts))
        if len(unknown := [part for part, shape in zip(parts, shapes) if shape is None]) > 1:
            raise Unfit(
                f"cannot be split off without sizes for {listing(unknown)}. {self._why_no_shape(unknown[0])}"
            )
        return cut(tensors[0], shapes, source.part)

    def _why_no_shape(self, name: str) -> str:
        if not self._shapes:
            return "Only a model has them: give this rule to load_into, and save the result"
        return (
            "The layer is lazy: run it once first" if name in self._shapes else "The model has no such keys"
        )

    def _shape_before_adapting(self, name: str) -> Shape | None:
        shape = self._shapes.get(name)
        turned = shape is not None and len(shape) == 2 and self._rules.how_to_adapt(name) == "transpose"
        return shape[::-1] if shape and turned else shape

    def move(
        self, moved: Mapping[str, str], made: Mapping[str, tuple[Sequence[str], Values]], how: str
    ) -> None:
        """Give some entries other names, and put `made` in the place of those that each is made of."""
        origins = self.origins()
        used = {source for sources, _ in made.values() for source in sources}
        self.entries = {
            moved.get(name, name): node for name, node in self.entries.items() if name not in used
        }
        self.names = {key: moved.get(name, name) for key, name in self.names.items() if name not in used}
        self.made_from = {moved.get(name, name): x for name, x in self.made_from.items() if name not in used}
        self.changed = {moved.get(name, name): x for name, x in self.changed.items() if name not in used}
        for name, (sources, values) in made.items():
            self.entries[name], self.changed[name] = values, how
            self.made_from[name] = tuple(key for source in sources for key in origins[source][0])
        ignored = set(filter(self._rules.ignores, (*moved.values(), *made)))
        self.names = {key: name for key, name in self.names.items() if name not in ignored}
        for table in (self.entries, self.made_from, self.changed):
            for name in ignored:
                table.pop(name, None)

    def adapt(self, targets: Mapping[str, Tensor]) -> None:
        """`targets` are the model's live tensors. A rule for one name of a tied tensor serves its others too."""
        if not self._rules.adapt:
            return
        present = [name for name in self.entries if name in self._shapes or not self._shapes]
        hows = {name: how for name in present if (how := self._rules.how_to_adapt(name))}
        by_tie = {
            (view_key(targets[name]), shape_of(self.entries[name])): how
            for name, how in hows.items()
            if name in targets
        }
        done: dict[Hashable, tuple[Values, str]] = {}
        for name in present:
            node, target, wanted = self.entries[name], targets.get(name), self._shapes.get(name)
            tie = None if target is None else view_key(target)
            how = hows.get(name) or by_tie.get((tie, shape_of(node)))
            is_lazy = name in self._shapes and wanted is None  # it takes any shape
            if how is None or shape_of(node) is None or (is_lazy and how in ("overlap", "reshape")):
                continue
            try:
                values = dense(node)
                if (same := (view_key(values), id(how) if callable(how) else how, wanted, tie)) not in done:
                    done[same] = self._adapted(name, values, how, target)
            except Unfit as error:
                self.problems.setdefault(name, str(error))
                del self.entries[name]
                continue
            result, change = done[same]
            if change:
                self.entries[name] = result
                self.changed[name] = " and ".join(filter(None, [self.changed.get(name), change]))

    def _adapted(self, name: str, values: Values, how: How, target: Tensor | None) -> tuple[Values, str]:
        """The new values, and the words for what was done, if anything."""
        wanted = self._shapes.get(name)
        if how == "transpose":
            result = transposed(values, wanted)
            return result, "" if result is values else "transposed"
        if wanted is None:
            raise Unfit(f"cannot be adapted in that way without sizes. {self._why_no_shape(name)}")
        if callable(how):
            return by_function(how, values, wanted, self._reader), "adapted by a function"
        if tuple(values.shape) == wanted:
            return values, ""
        if how == "reshape":
            return reshaped(values, wanted), "reshaped"
        common = corner(values, wanted)
        if tuple(common.shape) == wanted:
            return common, "cut down to the overlap"
        if target is None:  # two files are being compared
            self.padded.add(name)
            return laid_over(
                common, torch.empty(wanted, dtype=common.dtype, device="meta")
            ), "filled in the overlap"
        if problem := cast_problem(common, target.dtype, self._reader):
            raise Unfit(problem)
        rest = "was on meta, so starts at zero" if target.is_meta else "keeps its values"
        return laid_over(common, target), f"filled in the overlap, and the rest {rest}"


class Unfit(Exception):
    """A rule cannot be carried out. The message goes on from the name of the key."""


def dense(node: Any) -> Values:
    if isinstance(node, Lazy):
        return node
    if isinstance(node, Tensor) and compat.has_dense_values(node):
        return node.detach()
    raise Unfit("cannot be made from what the file has, which is no dense tensor with data")


def _other_sizes(shape: Sequence[int], dim: int) -> Shape:
    return (*shape[:dim], *shape[dim + 1 :])


def _joined_shape(shapes: Sequence[Sequence[int]], dim: int) -> Shape | None:
    if any(len(shape) <= dim or _other_sizes(shape, dim) != _other_sizes(shapes[0], dim) for shape in shapes):
        return None
    return (*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :])


def _listed(shapes: Sequence[Sequence[int]]) -> str:
    return listing([tuple(shape) for shape in shapes])


def joined(parts: Sequence[Values], wanted: Shape | None) -> Lazy:
    """Concatenate along the dimension that gives the wanted shape, or else along the first that can be."""
    shapes = [part.shape for part in parts]
    results = {dim: shape for dim in range(len(shapes[0])) if (shape := _joined_shape(shapes, dim))}
    if not results:
        raise Unfit(f"cannot be concatenated from tensors of the shapes {_listed(shapes)}")
    dim = next((dim for dim, shape in results.items() if shape == wanted), min(results))
    dtypes = {part.dtype: None for part in parts}
    if len(dtypes) > 1 and not dtypes.keys() <= {torch.float16, torch.bfloat16, torch.float32, torch.float64}:
        raise Unfit(f"cannot be concatenated from tensors of {listing(dtypes)}")
    dtype = functools.reduce(torch.promote_types, dtypes)
    if len(dtypes) == 1 and len(lazy := [part for part in parts if isinstance(part, Lazy)]) == len(parts):
        return concatenate(lazy, dim)
    return computed(lambda *tensors: torch.cat(tensors, dim), parts, results[dim], dtype)


def cut(whole: Values, shapes: Sequence[Shape | None], part: int) -> Values:
    """One part of a tensor that is the concatenation of tensors of these shapes. One may be unknown: it is the rest."""
    known = [shape for shape in shapes if shape is not None]
    for dim, size in enumerate(whole.shape):
        rest = size - sum(sum(shape[dim : dim + 1]) for shape in known)
        parts = [(*whole.shape[:dim], rest, *whole.shape[dim + 1 :]) if x is None else x for x in shapes]
        if (rest > 0 or len(known) == len(shapes)) and _joined_shape(parts, dim) == tuple(whole.shape):
            return whole.narrow(dim, sum(shape[dim] for shape in parts[:part]), parts[part][dim])
    raise Unfit(f"cannot be split off: {tuple(whole.shape)} in the file is not made up of {_listed(known)}")


def transposed(values: Values, wanted: Shape | None) -> Values:
    """A matrix is transposed even if it is square. With more dimensions, the shapes must tell which two."""
    shape = tuple(values.shape)
    if len(shape) < 2:
        return values
    swaps = {
        (a, b): tuple(shape[{a: b, b: a}.get(dim, dim)] for dim in range(len(shape)))
        for a, b in itertools.combinations(range(len(shape)), 2)
    }
    fitting = [dims for dims, result in swaps.items() if len(shape) == 2 or result == wanted]
    if len(fitting) != 1:
        raise Unfit(f"is {shape}, and the shapes do not tell which two dimensions to swap: pass a function")
    return computed(lambda whole: whole.transpose(*fitting[0]).clone(), [values], swaps[fitting[0]])


def reshaped(values: Values, wanted: Shape) -> Lazy:
    if math.prod(values.shape) != math.prod(wanted):
        raise Unfit(f"cannot be reshaped from {tuple(values.shape)} to {wanted}: the sizes differ")
    return computed(lambda whole: whole.reshape(wanted).clone(), [values], wanted)


def corner(values: Values, wanted: Shape) -> Values:
    """The part that a tensor has in common with one of another shape."""
    if len(values.shape) != len(wanted):
        raise Unfit(
            f"has no overlap: {tuple(values.shape)} and {wanted} differ in their number of dimensions"
        )
    for dim, size in enumerate(wanted):
        values = values.narrow(dim, 0, size) if size < values.shape[dim] else values
    return values


def laid_over(values: Values, target: Tensor) -> Lazy:
    """The target's values at the time of reading, with `values` in their corner. On meta, the rest is zero."""
    was_empty, shape = target.is_meta, tuple(target.shape)

    def combine(new: Tensor) -> Tensor:
        whole = torch.zeros(shape, dtype=target.dtype, device="cpu")
        if not was_empty:
            old, place = localised(target, whole)  # a rank needs only its own part of the rest
            assert isinstance(place, Tensor)
            place.copy_(old.detach())
        whole[tuple(map(slice, new.shape))] = new
        return whole

    return computed(combine, [values], shape, target.dtype)


def by_function(function: Callable[..., Any], values: Values, wanted: Shape, reader: Reader) -> Computed:
    """The caller's function is tried now, and its result dropped, so that only one tensor is ever held."""

    def apply(tensor: Tensor) -> Any:
        own = tensor if isinstance(values, Lazy) and tensor.is_contiguous() else tensor.to("cpu", copy=True)
        with torch.no_grad():
            return function(own, torch.Size(wanted))

    given = reader.read(values)
    try:
        with torch.random.fork_rng(devices=[]):
            result = apply(given)
    except Exception as error:
        raise Unfit(f"made adapt's function raise {summarised(error)}") from error
    if not isinstance(result, Tensor) or not compat.has_memory(result) or result.is_meta:
        raise Unfit(
            f"made adapt's function return a {type(result).__name__} that is no dense tensor with data"
        )
    if tuple(result.shape) != wanted:
        raise Unfit(f"is {tuple(result.shape)} after adapt's function, and {wanted} in the model")
    return computed(functools.partial(_as_tried, apply, wanted, result.dtype), [values], wanted, result.dtype)


def _as_tried(apply: Callable[[Tensor], Any], shape: Shape, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    result = apply(tensor)
    if not isinstance(result, Tensor) or (result.shape, result.dtype) != (shape, dtype):
        raise RuntimeError("adapt's function gave another kind of result than when it was tried")
    return result.detach().cpu()
