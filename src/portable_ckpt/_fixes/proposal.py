"""From a comparison that fails, to the `rename` and `adapt` that might mend it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

from .._core.errors import quoted
from .._matching.comparison import Comparison, Evidence, Hints, Move, Shapes
from .._matching.rules import Named, RenamedKey, Rules, Segments, Side, spell, strip
from .evidence import adaptations, judge, vocabularies
from .guessing import about_pairs
from .layers import Layer, layers_in
from .pairing import Pair, Tree, align, is_sorted
from .rule_writing import RuleWriter

_MOST_RIVALS = 4
# A copy that trails the trained one.
_FOLLOWER = re.compile(r"(?<![a-z])ema|average|momentum|teacher|target|frozen|_k\.")


@dataclass
class Proposal:
    """Rules that have not been tried yet."""

    rename: dict[Side, Side]
    adapt: dict[str, Named]  # by the model's key
    grown: dict[int, int]  # the old and new sizes of vocabularies
    moves: list[Move]
    rivals: list[str]  # other prefixes of the file that would fit as well
    guess: str = ""  # why the rules may be wrong, though all shapes fit


def propose(comparison: Comparison, rules: Rules, hints: Hints) -> Proposal | None:
    """`comparison` was made under `rules`."""
    if not rules.rename and (move := _one_prefix(comparison)):
        return Proposal({move.old: move.new}, {}, {}, [move], [])
    c, origins = comparison, comparison.origins()
    failing = {*c.missing, *c.unexpected, *c.mismatched}
    # Leave out what one side alone has, but the model's own code or its library has dealt with.
    model = {name: shape for name, shape in c.model.items() if name in failing or name in c.file}
    optional = {name: shape for name, shape in (c.ignored | hints.optional).items() if name not in c.file}
    file = {
        name: shape
        for name, shape in c.file.items()
        if name in model or (name in failing and name in origins and name not in c.other_heads)
    }
    ties = {name: hints.file_ties.get(key, key) for name, key in origins.items()}
    sides = _Sides(file, model, optional, ties, hints)
    verdicts, rivals = sides.verdicts()

    found: dict[str, tuple[RenamedKey, Evidence]] = {}
    for pair, evidence in verdicts.items():
        for names, new_names in _keys_of(pair):
            if names != new_names and new_names[0] in model and all(name in origins for name in names):
                keys = tuple(strip(origins[name]) for name in names)
                for part, key in enumerate(keys):
                    found[key] = (
                        RenamedKey(tuple(map(strip, new_names)), keys if len(keys) > 1 else (), part),
                        evidence,
                    )
    adapt = {key: how for key, how in adaptations(verdicts, hints.embeddings).items() if key in model}
    if not (found or adapt) or (proposal := written(found, adapt, c, rules, hints)) is None:
        return None
    guess = about_pairs(verdicts, adapt, hints.embeddings, ordered=sides.ordered)
    if equals := [prefix for prefix in rivals if not _FOLLOWER.search(prefix.lower())]:
        guess = (
            guess or f"the file holds the model twice, and {quoted(equals[0])} may be the one that you want"
        )
    return replace(proposal, grown=vocabularies(verdicts, hints.embeddings), rivals=rivals, guess=guess)


def written(
    found: Mapping[str, tuple[RenamedKey, Evidence]],
    adapt: dict[str, Named],
    c: Comparison,
    rules: Rules,
    hints: Hints,
) -> Proposal | None:
    """Rules that send some keys where they were `found` to belong. `c` was made under `rules`."""
    # What has its place keeps it, unless another key is to have that.
    claimed = {name for destination, _ in found.values() for name in destination.names}
    homeless = {*c.unexpected, *claimed}
    placed = [key for key, name in c.names.items() if name not in homeless]
    placed += (key for name, keys in c.made_from.items() if name in c.model for key in keys)
    trial = rules.trial()
    wanted = {key: _bare(trial.destination(key)) for key in map(strip, placed)}
    wanted |= {key: destination for key, (destination, _) in found.items()}
    writer = RuleWriter(map(strip, hints.keys), wanted, rules.renaming.rules)
    if writer.wrong:
        return None
    moves: dict[Side, Move] = {}
    for key in map(strip, hints.keys):
        if key in found and key in writer.matches:
            rule = writer.matches[key].rule
            move = moves.setdefault(rule.old, Move(rule.old, rule.new))
            move.keys.append(key)
            move.evidence.add(found[key][1])
    return Proposal(writer.rename, adapt, {}, list(moves.values()), [])


def _one_prefix(c: Comparison) -> Move | None:
    """The commonest case needs no alignment: every key and shape is the same, but for a prefix on one side."""
    if len(c.file) != len(c.model) or len(c.file) < 2:
        return None
    ours, theirs = (min(side, key=len).split(".") for side in (c.file, c.model))
    old, new = (
        spell(tuple(a[: max(0, len(a) - len(b))]), whole_key=False)
        for a, b in ((ours, theirs), (theirs, ours))
    )
    renamed = {new + key[len(old) :]: shape for key, shape in c.file.items() if key.startswith(old)}
    return Move(old, new, list(c.file), {"name"}) if old != new and renamed == c.model else None


def _bare(destination: RenamedKey) -> RenamedKey:
    return RenamedKey(
        tuple(map(strip, destination.names)), tuple(map(strip, destination.joined)), destination.part
    )


def _keys_of(pair: Pair) -> Iterator[tuple[list[str], list[str]]]:
    """For each role that both layers have, its keys in the file and in the model."""
    old, new, _ = pair
    for role in old.shapes:
        if role in new.shapes:
            yield [x.keys[role] for x in old.parts or [old]], [x.keys[role] for x in new.parts or [new]]


class _Sides:
    """The layers of a file and of a model."""

    def __init__(
        self, file: Shapes, model: Shapes, optional: Shapes, file_ties: Mapping[str, Hashable], hints: Hints
    ) -> None:
        self._file, self._model = layers_in(file), layers_in(model | optional)
        self._optional = {
            layer for layer in self._model if all(key in optional for key in layer.keys.values())
        }
        self.ordered = hints.ordered and not is_sorted(file) and not (hints.of_two_files and is_sorted(model))
        self._ties = {
            layer: frozenset(ties.get(key, key) for key in layer.keys.values())
            for layers, ties in ((self._file, file_ties), (self._model, hints.model_ties))
            for layer in layers
        }

    def verdicts(self) -> tuple[dict[Pair, Evidence], list[str]]:
        """If the file holds the model twice, as a student and a teacher, take one and name the others."""
        verdicts = self._judged(self._file)
        half = (len(self._model) - len(self._optional)) / 2
        branches = {path: layers for path, layers in _branches(self._file).items() if len(layers) > half}
        if len(verdicts) > half or not 1 < len(branches) <= _MOST_RIVALS:
            return verdicts, []
        tried = {".".join(path) + ".": self._judged(layers) for path, layers in branches.items()}
        ranks = {
            prefix: (len(found), not _FOLLOWER.search(prefix.lower())) for prefix, found in tried.items()
        }
        best, *equals = (prefix for prefix in tried if ranks[prefix] == max(ranks.values()))
        if len(tried[best]) <= half or (equals and not self.ordered):
            return verdicts, []
        return tried[best], [prefix for prefix in tried if prefix != best and len(tried[prefix]) > half]

    def _judged(self, file: list[Layer]) -> dict[Pair, Evidence]:
        pairs = align(file, self._model, ordered=self.ordered, copies=self._copies)
        return judge(pairs, self._optional | self._copies(pairs.file) | self._copies(pairs.model))

    def _copies(self, tree: Tree) -> set[Layer]:
        """The layers without a pair that are tied to one that has a pair, or to an earlier one."""
        first = {self._ties[layer]: layer for layer in tree.layers if layer not in tree.left}
        return {layer for layer in tree.left if first.setdefault(self._ties[layer], layer) is not layer}


def _branches(layers: list[Layer]) -> dict[Segments, list[Layer]]:
    """The layers under each child of the module where their paths first part."""
    branches: dict[Segments, list[Layer]] = {}
    for depth in range(1, 1 + min(8, max((len(layer.path) for layer in layers), default=0))):
        branches = defaultdict(list)
        for layer in layers:
            branches[layer.path[:depth]].append(layer)
        if len(branches) > 1:
            break
    return branches
