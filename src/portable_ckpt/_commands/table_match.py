"""Matching the weights of two checkpoints, as `load_into` matches a checkpoint's to a model."""

from __future__ import annotations

from typing import Any

from .._building.arranging import RenamedWeights
from .._building.weight_sets import Weights
from .._fixes.advising import advise
from .._formats.checkpoint import Checkpoint, as_tensor
from .._load_into.planning import subclasses
from .._matching import keys
from .._matching.comparison import Advice, Hints
from .._matching.rules import Rules, strip
from .._state.model_keys import shape_of
from .._transfer.views import ties_in


def _tensors(found: Weights) -> dict[str, Any]:
    """A table without the side data that lies among its tensors."""
    table = {key: node for key, node in found.table.items() if "." in key or as_tensor(node) is not None}
    return table or found.table


class TableMatch:
    """Two sets of weights, of which the first takes the model's part. The second lies in `file`.

    Attributes:
        ours: The first one's values that are not ignored, by their names without wrappers.
        theirs: The second one's, under the same names.
        padded: Those of them that were filled up to the first one's shape.
    """

    def __init__(self, a: Weights, b: Weights, rules: Rules, file: Checkpoint) -> None:
        self._a, self._b, self._rules, self._file = a, b, rules, file
        whole, table = _tensors(a), _tensors(b)
        bare = {strip(key): key for key in whole}
        wrapped_keys = bare if len(bare) == len(whole) else {}
        whole = {name: whole[key] for name, key in wrapped_keys.items()} or whole
        shapes = {name: shape_of(node) for name, node in whole.items()}
        with file.naming_errors():
            alignment = keys.align(table, whole, wrapped_keys, rules)
            arranged = RenamedWeights(table, alignment, rules, shapes, file.reader)
            arranged.adapt({})
        self.ours = {name: node for name, node in whole.items() if not rules.ignores(name)}
        self.theirs, self.padded = arranged.entries, arranged.padded
        self.comparison = c = arranged.start_comparison("")
        c.ignored = {name: shape for name, shape in shapes.items() if name not in self.ours}
        c.missing = [name for name in self.ours if name not in self.theirs and name not in c.mismatched]
        c.unexpected = [name for name in self.theirs if name not in self.ours]
        c.renamed = {key: name for key, name in arranged.names.items() if key != name and name in self.ours}
        self._compare_common()

    def _compare_common(self) -> None:
        c, ours, theirs = self.comparison, self.ours, self.theirs
        both = [name for name in theirs if name in ours]
        for name in both:
            if c.file[name] != c.model[name]:
                c.refuse(name, "shape")
            elif (one := subclasses.scheme_of(ours[name])) != (other := subclasses.scheme_of(theirs[name])):
                c.refuse(
                    name,
                    f"is {one} in the first, and {other} in the second",
                    "Quantize or convert both alike.",
                )
        c.matched = sum(name not in c.mismatched for name in both)
        dtypes = ((getattr(ours[name], "dtype", None), getattr(theirs[name], "dtype", None)) for name in both)
        for first, second in dict.fromkeys(pair for pair in dtypes if pair[0] != pair[1]):
            c.notes.append(
                f"some tensors are {first} in the first and {second} in the second".replace("torch.", "")
            )

    def advise(self, *, ordered: bool) -> Advice:
        if self.comparison.ok:
            return Advice(self.comparison)
        table = _tensors(self._b)
        hints = Hints(table, ordered, ties_in(table), ties_in(self.ours), of_two_files=True)
        return advise(
            self.comparison,
            self._rules,
            lambda other: TableMatch(self._a, self._b, other, self._file).comparison,
            hints,
        )
