"""Matching a set of weights to a module: what is copied where, what is excused, and what does not fit."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .. import _compat
from .._building.values import CheckpointSupply, Live
from .._errors import listing, quoted
from .._matching import keys
from .._matching.comparison import Comparison, Mismatch
from .._matching.folding import fold
from .._matching.rules import Rules, prefixes, strip
from .._state.inventory import Inventory, shape_of
from .._state.wrappers import AVERAGED_COUNTER
from .._transfer.pieces import STORED
from .._tree import Ref
from . import copy_checks
from .copy_checks import Copy, Unusable
from .find_weights import Weights
from .rehearsal import trial
from .rehearsal.tensor_watch import ReachesOutside

_COUNTERS = {"num_batches_tracked": "BatchNorm's counter", AVERAGED_COUNTER: "AveragedModel's counter"}


class ModuleMatch:
    """
    Attributes:
        names: The model's name for each key of the file that is not ignored.
        stock: The copies that need none of the model's code.
        units: The modules that load through code of their own.
        rehearsed: The copies which that code was seen to make.
        stay_on_meta: The ids of the tensors that are on `meta` and ignored.
        side_data: What lay among the weights, but is not the model's.
    """

    def __init__(
        self, inventory: Inventory, weights: Weights, rules: Rules, supply: CheckpointSupply
    ) -> None:
        self.path, self.weights, self.rules, self.supply = weights.path, weights, rules, supply
        try:
            self._match(
                Inventory(inventory.model, as_one_unit=True) if inventory.units_are_entangled() else inventory
            )
        except ReachesOutside:
            self._match(Inventory(inventory.model, as_one_unit=True), in_place=True)

    def _match(self, inventory: Inventory, *, in_place: bool = False) -> None:
        self.inventory = inventory
        table, rules = self.weights.table, self.rules
        known = inventory.shapes.keys() | inventory.transient.keys()
        alignment = keys.align(table, known, inventory.keyed, rules)
        self.names = alignment.names
        entries = {name: table[key] for key, name in self.names.items()}
        self.comparison = c = Comparison(type(inventory.root).__name__)
        c.file = {name: shape_of(node) for name, node in entries.items()}
        c.model = {name: shape for name, shape in inventory.shapes.items() if not rules.ignores(name)}
        for name, sources in alignment.clashes.items():
            self.refuse(name, f"is what rename makes of both {quoted(sources[0])} and {quoted(sources[1])}")
        self.stock: list[Copy] = []
        self.rehearsed: list[Copy] = []
        self._excused: dict[str, list[str]] = defaultdict(list)
        self.side_data: dict[str, Any] = {}

        for name, tensor in inventory.stock.items():
            if name in entries:
                self._admit(self.stock, name, tensor, entries.pop(name))
            elif name in c.model:
                c.missing.append(name)
        self.units = self._rehearse(entries, in_place)
        c.unexpected += entries
        self._excuse_unexpected()
        self._excuse_missing()
        self._check_meta()

        failed = {*c.unexpected, *c.mismatched, *(name for names in self._excused.values() for name in names)}
        unfilled = {*c.missing, *c.mismatched}
        c.matched = min(
            sum(name not in failed for name in c.file), sum(name not in unfilled for name in c.model)
        )
        c.renamed = {key: name for key, name in self.names.items() if key != name and name not in failed}
        c.notes += [f"{why}: {', '.join(fold(names, 3))}" for why, names in self._excused.items()]

    def refuse(self, name: str, cause: str, model: Any = None, value: Any = None) -> None:
        c = self.comparison
        ours = c.file.get(name) if value is None else shape_of(value)
        c.mismatched.setdefault(
            name, Mismatch(ours, c.model.get(name) if model is None else shape_of(model), cause)
        )

    def _admit(self, copies: list[Copy], name: str, target: Tensor, node: Any) -> None:
        """Plan one copy, or record why it cannot be made."""
        try:
            streamed = isinstance(node, STORED) or (isinstance(node, Tensor) and not node.is_meta)
            values = node if streamed else self.supply.realise(node)
        except Unusable as error:
            return self.refuse(name, str(error))
        if not isinstance(values, (Tensor, *STORED)) or shape_of(values) is None:
            return self.refuse(name, f"is a {type(values).__name__} in the file, not a tensor")
        if (fitted := copy_checks.fit_scalar(target, values)) is not values:
            self.comparison.notes.append(f"{name} has shape (1,) in the file, and is a scalar in the model")
        if shape_of(fitted) != shape_of(target):
            return self.refuse(name, "shape", target, values)
        if problem := copy_checks.kind_problem(target, fitted):
            return self.refuse(name, problem)
        return copies.append(Copy(name, target, fitted))

    def _rehearse(self, entries: dict[str, Any], in_place: bool) -> list[trial.Unit]:
        """Give each module with loading code of its own its share of `entries`, and try that code."""
        inventory, c = self.inventory, self.comparison
        if not inventory.units:
            return []
        shares, expected = (
            _share_out(entries, inventory.units),
            _share_out(dict(inventory.shapes), inventory.units),
        )
        metadata = self._metadata()
        live = trial.live_objects(inventory.model)
        units = []
        for prefix, module in inventory.units.items():
            share = {name: node for name, node in shares[prefix].items() if self._usable(name, node)}
            absent = [name for name in expected[prefix] if name not in shares[prefix]]
            # Code such as a quantized layer's fails on any absent key, so ignored ones keep their values.
            if kept := [name for name in absent if name not in c.model and name not in inventory.tensors]:
                current = inventory.current_state(module)
                share |= {name: Live(current[name[len(prefix) :]]) for name in kept}
            ignored = {name for name in expected[prefix] if name not in c.model}
            unit = trial.Unit(
                module, prefix, share, metadata, expected[prefix], ignored, inventory.overridden
            )
            if self.weights.from_module and not absent:
                unit.metadata = inventory.current_versions(prefix)
            unit.rehearse(self.supply, live, in_place=in_place)
            if unit.outcome.errors and not absent and prefix[:-1] not in unit.metadata:
                # No versions in the file, as in safetensors, but exactly today's keys.
                unit.metadata = inventory.current_versions(prefix)
                unit.rehearse(self.supply, live, in_place=in_place)
            if self._record(unit, [name for name in absent if name in c.model], list(shares[prefix])):
                units.append(unit)
        return units

    def _usable(self, name: str, node: Any) -> bool:
        c = self.comparison
        try:
            if not isinstance(node, (Tensor, *STORED)) or (isinstance(node, Tensor) and node.is_meta):
                self.supply.realise(node)
        except Unusable as error:
            self.refuse(name, str(error)) if name in c.model else c.unexpected.append(name)
            return False
        if name in self.inventory.packed and c.file[name] != c.model[name]:
            self.refuse(name, "shape")
        return True

    def _record(self, unit: trial.Unit, absent: list[str], given: list[str]) -> bool:
        """Note what a rehearsal found. Returns whether the unit is to be loaded."""
        c, outcome = self.comparison, unit.outcome
        if outcome.errors:
            c.missing += [name for name in absent if name not in c.mismatched]
            if not any(name in c.mismatched for name in given):
                for name in given:
                    self.refuse(
                        name, f"is refused by {type(unit.module).__name__}'s own code: {outcome.errors[0]}"
                    )
            return False
        c.missing += [
            n for n in dict.fromkeys(outcome.missing) if not (n in c.mismatched or self.rules.ignores(n))
        ]
        c.unexpected += [name for name in dict.fromkeys(outcome.unexpected) if not self.rules.ignores(name)]
        for name, target, value in unit.copies:
            if not (isinstance(value, Tensor) and value.is_meta):  # computed from the module's own values
                self._admit(self.rehearsed, name, target, value)
        unit.copies.clear()
        foreign = [name for name in given if name not in self.inventory.shapes]
        bridged = {*foreign, *absent} - {*outcome.missing, *outcome.unexpected}
        if bridged:
            c.notes.append(f"accepted by the model's own loading code: {', '.join(fold(sorted(bridged), 3))}")
        return True

    def _metadata(self) -> dict[str, Any]:
        metadata = {}
        with contextlib.suppress(Unusable):
            metadata = self.supply.realise(self.weights.metadata)
        if not isinstance(metadata, dict):
            return {}
        aligned = keys.align_metadata(
            metadata, self.names, (place.prefix[:-1] for place in self.inventory.places)
        )
        # A flag that an earlier `load_state_dict(assign=True)` left in a mapping would untie weights.
        return {
            path: {k: v for k, v in entry.items() if k != _compat.ASSIGN_FLAG}
            for path, entry in aligned.items()
        }

    def _excuse_unexpected(self) -> None:
        c, inventory, remaining = self.comparison, self.inventory, []
        origins = {name: key for key, name in self.names.items()} if c.unexpected else {}
        for name in c.unexpected:
            node = self.weights.table.get(origins.get(name, ""))
            if name in inventory.transient:
                buffer = inventory.transient[name]
                if buffer.is_meta and c.file.get(name) == shape_of(buffer):
                    self._admit(self.stock, name, buffer, node)
                else:
                    self._excused["skipped, being a non-persistent buffer in the model"].append(name)
            elif strip(name).rpartition(".")[2] == AVERAGED_COUNTER:
                self._excused[f"skipped, being {_COUNTERS[AVERAGED_COUNTER]}"].append(name)
            elif name in origins and _is_side_data(origins[name], node):
                self.side_data[origins[name]] = node
                del c.file[name]
            else:
                remaining.append(name)
        c.unexpected = remaining

    def _excuse_missing(self) -> None:
        c, tensors, remaining = self.comparison, self.inventory.tensors, []
        ignored = [name for name in tensors if name not in c.model]
        self._modules_in_file = {name.rpartition(".")[0] for name in c.file} if c.missing else set()
        self._filled: set[Any] = set()
        if c.missing or ignored or any(tensor.is_meta for tensor in tensors.values()):
            self._filled = {copy_checks.identity(copy.target) for copy in (*self.stock, *self.rehearsed)}
        for name in c.missing:
            if name in tensors and copy_checks.identity(tensors[name]) in self._filled:
                self._excused["not in the file, but tied to a tensor that is"].append(name)
            elif (leaf := name.rpartition(".")[2]) in _COUNTERS and self._has_siblings(name):
                self._excused[f"not in the file, so {_COUNTERS[leaf]} keeps its value"].append(name)
            else:
                remaining.append(name)
        c.missing = remaining
        if tied := [name for name in ignored if copy_checks.identity(tensors[name]) in self._filled]:
            c.notes.append(f"ignored, but changed by being tied to a loaded tensor: {listing(tied, 3)}")

    def _has_siblings(self, name: str) -> bool:
        """A counter that is missing along with its whole module is simply missing."""
        return name.endswith(AVERAGED_COUNTER) or name.rpartition(".")[0] in self._modules_in_file

    def _check_meta(self) -> None:
        """A tensor on meta has no values to keep, so it must be filled, or be left there on purpose."""
        c, inventory = self.comparison, self.inventory
        self.stay_on_meta: set[int] = set()
        missing, left = set(c.missing), []
        filled = self._filled or {
            copy_checks.identity(copy.target) for copy in self.stock if copy.target.is_meta
        }
        for name, tensor in inventory.on_meta().items():
            if copy_checks.identity(tensor) in filled or name in c.mismatched:
                continue
            if self.rules.ignores(name):
                self.stay_on_meta.add(id(tensor))
                left.append(name)
            elif name in missing:
                c.required = True
            elif name not in inventory.tensors:
                self.refuse(name, "is on meta, and no checkpoint holds it: build it on a real device", tensor)
            elif name not in c.file:  # a counter, or a key that a hook excused
                self._excused["not in the file, and was on meta, so starts at zero"].append(name)
        if left:
            c.notes.append(f"ignored, so still on meta: {', '.join(fold(left, 3))}")
        if c.required:
            c.notes.append(
                "the model is on meta, so what is missing would have no values, even with strict=False"
            )


def _share_out(entries: dict[str, Any], units: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Take from `entries` those that lie under each unit's prefix."""
    shares: dict[str, dict[str, Any]] = {prefix: {} for prefix in units}
    for name in list(entries):
        owners = [prefix for prefix in prefixes(name) if prefix in shares]
        if owners:
            shares[owners[-1]][name] = entries.pop(name)
    return shares


def _is_side_data(key: str, node: Any) -> bool:
    """Such as the epoch in `{**model.state_dict(), "epoch": 3}`."""
    return "." not in key and key != _compat.EXTRA_STATE and not isinstance(node, (Ref, Tensor))
