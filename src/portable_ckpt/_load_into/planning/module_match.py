"""Matching a set of weights to a module: what is copied where, what is excused, and what does not fit."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from torch import Tensor

from ..._building.arranging import RenamedWeights
from ..._building.values import Live, Unusable, ValueLoader
from ..._building.weight_sets import Weights
from ..._core import compat
from ..._core.errors import listing, printable
from ..._core.tree import Frozen, Lazy, Ref, WrapperRef
from ..._libraries import library_rules
from ..._libraries.key_rules import LibraryKeyRules
from ..._matching import keys
from ..._matching.comparison import Comparison, Mismatch
from ..._matching.folding import fold
from ..._matching.rules import Rules, prefixes
from ..._state.model_keys import ModelKeys, shape_of
from ..._transfer import fingerprints
from ..._transfer.fitting import fit_scalar
from ..._transfer.views import view_key
from ..own_code.reach import LiveTarget
from ..own_code.trial import HookedModule
from . import copy_checks, harmless_keys, subclasses
from .copy_checks import Copy

_CONVERT_FIRST = "Quantize or convert the model as the saved one was, and load again."
_BASE_NOTES = {
    (True, True): "and the same in the model",
    (True, False): "and the same in the model but for rounding",
    (None, True): "and not compared, as it had or has no plain values",
    (None, False): "and not compared, as the model has another dtype",
}


class ModuleMatch:
    """Which of one set of weights goes where in one module, worked out without changing the module.

    Attributes:
        arranged: The weights, after the caller's rules and those of the model's library.
        names: The model's name for each key of the file that is neither ignored, split nor joined.
        plain_copies: The copies that need none of the model's code.
        hooked_modules: The modules that load through code of their own.
        hooked_copies: The copies which that code was seen to make, or is expected to if it has not run.
        kept: For each frozen parameter, a copy onto itself. It is never made, but no other copy may contradict it.
        wrappers: What the file has for each tensor subclass that is filled part by part.
        inner_copies: The copies into such parts, as they are before any move.
        on_meta: The tensors that had no values, by name.
        left_on_meta: The names of those that are ignored.
        sees_others: Whether some of its code can see other objects of the target.
        side_data: What lay among the weights, but is not the model's.
    """

    def __init__(
        self, model_keys: ModelKeys, weights: Weights, rules: Rules, loader: ValueLoader, live: LiveTarget
    ) -> None:
        self.path, self.weights, self.rules = weights.path, weights, rules
        self.loader, self.live = loader, live
        self.model_keys, self.on_meta = model_keys, model_keys.on_meta()
        known = model_keys.shapes.keys() | model_keys.transient.keys()
        alignment = keys.align(weights.table, known, model_keys.wrapped_keys, rules)
        self.arranged = arranged = RenamedWeights(
            weights.table, alignment, rules, model_keys.shapes, loader.reader
        )
        self._declared: list[LibraryKeyRules] = []
        for declared in library_rules.declarations(model_keys, lambda: arranged.entries):
            arranged.move(declared.moved, declared.made, f"converted as {declared.library} does")
            self._declared.append(declared)
        arranged.adapt(model_keys.tensors)
        self.names = arranged.names
        self.hooked_modules: list[HookedModule] = []
        self.sees_others = False
        self._take_plain: set[type] = set()  # the subclasses that a plain tensor can be copied into
        self.match()

    def match(self) -> None:
        """Compare afresh. A hooked module whose code has run already is not tried again."""
        model_keys = self.model_keys
        self.comparison = c = Comparison(type(model_keys.root).__name__, total=len(model_keys.shapes))
        c.names, c.made_from = self.names, self.arranged.made_from
        self.plain_copies: list[Copy] = []
        self.hooked_copies: list[Copy] = []
        self.kept: list[Copy] = []
        self.wrappers: dict[str, Any] = {}
        self.inner_copies: list[Copy] = []
        self.left_on_meta: list[str] = []
        self.side_data: dict[str, Any] = {}
        self._excused: dict[str, list[str]] = defaultdict(list)

        entries = dict(self.arranged.entries)
        c.file = {name: shape_of(node) for name, node in entries.items()}
        c.model = {name: shape for name, shape in model_keys.shapes.items() if not self.rules.ignores(name)}
        for name, problem in self.arranged.problems.items():
            self.refuse(name, problem)
            c.firm[name] = "Correct the rule."
        frozen = {name: entries.pop(name) for name, node in list(entries.items()) if type(node) is Frozen}
        self._check_base(frozen, entries)
        for name, tensor in model_keys.plain.items():
            if name in entries:
                self._admit(self.plain_copies, name, tensor, entries.pop(name))
            elif name in c.model:
                c.missing.append(name)
        self.hooked_modules = self._match_hooked_modules(entries)
        c.unexpected += entries
        c.missing = [name for name in c.missing if name not in self.arranged.problems and name not in frozen]
        self._excuse_unexpected()
        lacking = [name for name in model_keys.shapes if name not in c.file or name not in c.model]
        copies = (
            (*self.kept, *self.plain_copies, *self.hooked_copies)
            if lacking or c.missing or self.on_meta
            else ()
        )
        views = {view_key(copy.target) for copy in copies} | {
            view_key(model_keys.tensors[name]) for name in self.wrappers
        }
        # These get new values though the file has no such key: through a tie, or the model's own code.
        filled = {
            name
            for name in {*lacking, *c.missing}
            if name in model_keys.tensors and view_key(model_keys.tensors[name]) in views
        }
        self._excuse_missing(filled)
        self._check_meta(views)
        self._sum_up(lacking, filled)

    def _sum_up(self, lacking: list[str], filled: set[str]) -> None:
        c = self.comparison
        ignored = [name for name in lacking if name not in c.model]
        c.ignored = {name: self.model_keys.shapes[name] for name in ignored if name not in filled}
        if tied := [name for name in ignored if name in filled]:
            c.notes.append(f"ignored, but changed by being tied to a loaded tensor: {listing(tied, 3)}")
        failed = {*c.unexpected, *c.mismatched, *(name for names in self._excused.values() for name in names)}
        unfilled = {*c.missing, *c.mismatched}
        taken = [name for name in c.file if name not in failed]
        # A module's own code may also fill tensors by itself, unseen.
        at_least = min(len(taken), sum(name not in unfilled for name in c.model))
        c.matched = max(at_least, sum(name in c.model for name in taken) + len(filled - unfilled))
        c.renamed = {key: name for key, name in self.names.items() if key != name and name not in failed}
        for declared in self._declared:
            c.other_heads |= declared.other_heads
            for name in c.mismatched.keys() & {*declared.moved.values(), *declared.made}:
                if (
                    c.mismatched[name].cause == "shape"
                    and name in self.model_keys.plain
                    and name not in self.on_meta
                ):
                    c.unasked.add(name)
            if moved := [name for name in declared.moved.values() if name in c.file]:
                c.notes.append(f"renamed as {declared.library} does: {', '.join(fold(moved, 3))}")
        c.changes = self.arranged.notes
        c.notes += [f"{why}: {', '.join(fold(names, 3))}" for why, names in self._excused.items()]

    def refuse(self, name: str, cause: str, model: Any = None, value: Any = None) -> None:
        c = self.comparison
        ours = c.file.get(name) if value is None else shape_of(value)
        c.mismatched.setdefault(
            name, Mismatch(ours, c.model.get(name) if model is None else shape_of(model), cause)
        )

    def _admit(self, copies: list[Copy], name: str, target: Tensor, node: Any) -> None:
        """Plan one copy, or record why it cannot be made."""
        if subclasses.is_wrapper(target) and (isinstance(node, WrapperRef) or subclasses.is_wrapper(node)):
            return self._admit_parts(name, target, node, is_plain=copies is self.plain_copies)
        memory = compat.own_part(target)
        if isinstance(node, WrapperRef) and node.subclass and compat.has_memory(memory):
            self.comparison.firm[name] = _CONVERT_FIRST
            return self.refuse(
                name, f"is a {printable(node.subclass.name)} in the file, and a plain tensor in the model"
            )
        try:
            values = node if _has_values(node) else self.loader.materialise(node)
        except Unusable as error:
            return self.refuse(name, str(error))
        if not isinstance(values, (Tensor, Lazy)) or shape_of(values) is None:
            return self.refuse(name, f"is a {type(values).__name__} in the file, not a tensor")
        if (fitted := fit_scalar(target, values)) is not values:
            self.comparison.notes.append(f"{name} has shape (1,) in the file, and is a scalar in the model")
        if shape_of(fitted) != shape_of(target):
            return self.refuse(name, "shape", target, values)
        if problem := copy_checks.kind_problem(target, fitted):
            return self.refuse(name, problem)
        if (
            copies is self.plain_copies
            and compat.has_dispatch(memory)
            and type(memory) not in self._take_plain
        ):
            try:
                subclasses.check_takes_plain(target, fitted.dtype)
            except Unusable as error:
                self.comparison.firm[name] = (
                    "Load into the model first, and quantize or convert it afterwards."
                )
                return self.refuse(name, str(error))
            self._take_plain.add(type(memory))
        return copies.append(Copy(name, target, fitted))

    def _admit_parts(self, name: str, target: Tensor, node: Any, *, is_plain: bool) -> None:
        try:
            copies = subclasses.inner_copies(name, target, node)
        except Unusable as error:
            self.comparison.firm[name] = _CONVERT_FIRST
            return self.refuse(name, str(error))
        if is_plain:
            self.wrappers[name] = node
        self.inner_copies += copies
        return None

    def _check_base(self, frozen: Mapping[str, Frozen], entries: dict[str, Any]) -> None:
        """The model must have the values that the file leaves out. Its own code gets them among the `entries`."""
        c, by_outcome = self.comparison, defaultdict(list)
        for name, saved in frozen.items():
            if (tensor := self.model_keys.tensors.get(name)) is None:
                c.unexpected.append(name)
                continue
            is_packed = tensor.dtype != saved.dtype and not (
                tensor.is_floating_point() and saved.dtype.is_floating_point
            )
            if compat.holds_no_data(tensor):
                self.refuse(name, "was frozen and left out of the file, and has no values in the model")
            elif shape_of(tensor) != saved.shape and not is_packed:  # quantizing may change a shape
                self.refuse(name, "shape")
            elif (outcome := fingerprints.is_same(saved, tensor)) is False:
                self.refuse(
                    name, "was frozen and left out of the file, and had other values: this is another base"
                )
            else:
                by_outcome[_BASE_NOTES[outcome, tensor.dtype == saved.dtype]].append(name)
                if name not in self.model_keys.plain:
                    entries[name] = tensor.detach()
                elif compat.has_memory(tensor) or compat.is_dtensor(tensor):
                    self.kept.append(Copy(name, tensor, tensor.detach()))
                continue
            c.firm[name] = "Load the base that it was trained on first."
        c.notes += [
            f"frozen, so not in the file, {how}: {', '.join(fold(names, 3))}"
            for how, names in by_outcome.items()
        ]

    def _match_hooked_modules(self, entries: dict[str, Any]) -> list[HookedModule]:
        """Give each module with loading code of its own its share of `entries`, and try that code."""
        model_keys, c = self.model_keys, self.comparison
        if not model_keys.hooked_modules:
            return []
        shares, expected = (
            _share_out(entries, model_keys.hooked_modules),
            _share_out(dict(model_keys.shapes), model_keys.hooked_modules),
        )
        metadata, earlier = self._metadata(), {hooked.prefix: hooked for hooked in self.hooked_modules}
        hooked_modules = []
        for prefix, module in model_keys.hooked_modules.items():
            share = {name: node for name, node in shares[prefix].items() if self._usable(name, node)}
            absent = [name for name in expected[prefix] if name not in shares[prefix]]
            if (hooked := earlier.get(prefix)) is None:
                ignored = {name for name in expected[prefix] if name not in c.model}
                hooked = HookedModule(
                    module, prefix, share, metadata, expected[prefix], ignored, model_keys.overridden
                )
                self._rehearse(hooked, absent)
            if self._record(hooked, [name for name in absent if name in c.model], list(shares[prefix])):
                hooked_modules.append(hooked)
        return hooked_modules

    def _rehearse(self, hooked: HookedModule, absent: list[str]) -> None:
        model_keys = self.model_keys
        # Code such as a quantized layer's fails on any absent key, so ignored ones keep their values.
        if kept := [name for name in absent if name in hooked.ignored and name not in model_keys.tensors]:
            current = model_keys.current_state(hooked.module)
            hooked.entries |= {name: Live(current[name[len(hooked.prefix) :]]) for name in kept}
        if self.weights.from_module and not absent:
            hooked.metadata = model_keys.current_versions(hooked.prefix)
        # A copy would show the code those objects as they are now, or would share them.
        if self.live.others_seen_from(model_keys.model, hooked.module):
            self.sees_others = True
            return
        hooked.rehearse(self.loader, self.live)
        if (
            hooked.trial
            and hooked.trial.outcome.errors
            and not absent
            and hooked.prefix[:-1] not in hooked.metadata
        ):
            # No versions in the file, as in safetensors, but exactly today's keys.
            hooked.metadata = model_keys.current_versions(hooked.prefix)
            hooked.rehearse(self.loader, self.live)

    def _usable(self, name: str, node: Any) -> bool:
        c = self.comparison
        try:
            if not _has_values(node):
                self.loader.materialise(node)
        except Unusable as error:
            if name in c.model:
                self.refuse(name, str(error))
            else:
                c.unexpected.append(name)
            return False
        if name in self.model_keys.packed and c.file[name] != c.model[name]:
            self.refuse(name, "shape")
        return True

    def _record(self, hooked: HookedModule, absent: list[str], given: list[str]) -> bool:
        """Note what a hooked module's code did. Returns whether the hooked module is to be loaded."""
        if hooked.trial is None:
            self._compare_by_keys(hooked, absent)
            return True
        c, outcome = self.comparison, hooked.trial.outcome
        if outcome.errors:
            c.missing += [name for name in absent if name not in c.mismatched]
            if not any(name in c.mismatched for name in given):
                for name in given:
                    self.refuse(
                        name, f"is refused by {type(hooked.module).__name__}'s own code: {outcome.errors[0]}"
                    )
            return False
        c.missing += [
            n for n in dict.fromkeys(outcome.missing) if not (n in c.mismatched or self.rules.ignores(n))
        ]
        c.unexpected += [name for name in dict.fromkeys(outcome.unexpected) if not self.rules.ignores(name)]
        for name, target, value in hooked.trial.copies:
            self._admit(self.hooked_copies, name, target, value)
        foreign = [name for name in given if name not in self.model_keys.shapes]
        bridged = {*foreign, *absent} - {*outcome.missing, *outcome.unexpected}
        if bridged:
            c.notes.append(f"accepted by the model's own loading code: {', '.join(fold(sorted(bridged), 3))}")
        return True

    def _compare_by_keys(self, hooked: HookedModule, absent: list[str]) -> None:
        """For a hooked module whose code has not run: what torch's own code would find."""
        c, tensors = self.comparison, self.model_keys.tensors
        for name, node in hooked.entries.items():
            if name in tensors and shape_of(tensors[name]) is not None:
                self._admit(self.hooked_copies, name, tensors[name], node)
            elif name not in self.model_keys.shapes:
                c.unexpected.append(name)
        c.missing += absent
        c.notes.append(
            f"{type(hooked.module).__name__}'s own loading code cannot be tried on a copy, and may accept or "
            "refuse more than is shown"
        )

    def _metadata(self) -> dict[str, Any]:
        metadata = {}
        with contextlib.suppress(Unusable):
            metadata = self.loader.materialise(self.weights.metadata)
        if not isinstance(metadata, dict):
            return {}
        aligned = keys.align_metadata(
            metadata, self.names, (place.prefix[:-1] for place in self.model_keys.places)
        )
        # A flag that an earlier `load_state_dict(assign=True)` left in a mapping would untie weights.
        return {
            path: {k: v for k, v in entry.items() if k != compat.ASSIGN_FLAG}
            for path, entry in aligned.items()
        }

    def _excuse_unexpected(self) -> None:
        c, model_keys, remaining = self.comparison, self.model_keys, []
        origins = {name: key for key, name in self.names.items()} if c.unexpected else {}
        for name in c.unexpected:
            node = self.arranged.entries.get(name)
            buffer = model_keys.transient.get(name) if name in self.on_meta else None
            if buffer is not None and c.file.get(name) == shape_of(buffer):
                self._admit(self.plain_copies, name, buffer, node)
            elif name in model_keys.transient and harmless_keys.differs(
                node, model_keys.transient[name], self.loader.reader
            ):
                self.refuse(name, "is a non-persistent buffer in the model, and has other values in the file")
                c.firm[name] = (
                    "Build the model with the saved one's settings, or ignore the key to keep its own values."
                )
            elif why := harmless_keys.for_unexpected(name, model_keys, self._declared):
                self._excused[why].append(name)
            elif name in origins and _is_side_data(origins[name], node):
                self.side_data[origins[name]] = node
                del c.file[name]
            else:
                remaining.append(name)
        c.unexpected = remaining

    def _excuse_missing(self, filled: set[str]) -> None:
        c, remaining = self.comparison, []
        modules_in_file = {name.rpartition(".")[0] for name in c.file} if c.missing else set()
        for name in c.missing:
            declared = [] if name in self.on_meta else self._declared  # it has no value to keep
            if (
                why := harmless_keys.TIED
                if name in filled
                else harmless_keys.for_missing(name, modules_in_file, declared)
            ):
                self._excused[why].append(name)
            else:
                remaining.append(name)
        c.missing = remaining

    def _check_meta(self, filled: set[Hashable]) -> None:
        """A tensor on meta has no values to keep, so it must be filled, or be left there on purpose."""
        c, model_keys = self.comparison, self.model_keys
        missing = set(c.missing)
        for name, tensor in self.on_meta.items():
            if view_key(tensor) in filled:
                continue
            if name in c.mismatched:
                c.empty.append(name)
            elif self.rules.ignores(name):
                self.left_on_meta.append(name)
            elif name in missing:
                c.required = True
                c.empty.append(name)
            elif name not in model_keys.tensors:
                self.refuse(name, "is on meta, and no checkpoint holds it: build it on a real device", tensor)
                c.empty.append(name)
            elif name not in c.file:  # a counter, or a key that a hook excused
                self._excused["not in the file, and was on meta, so starts at zero"].append(name)
        if self.left_on_meta:
            c.notes.append(f"ignored, so still on meta: {', '.join(fold(self.left_on_meta, 3))}")
        if c.required:
            c.notes.append(
                "the model is on meta, so what is missing would have no values, even with strict=False"
            )


def _has_values(node: Any) -> bool:
    """Whether a node is a tensor that can be copied from as it is."""
    return isinstance(node, Lazy) or (isinstance(node, Tensor) and not compat.holds_no_data(node))


def _share_out(entries: dict[str, Any], hooked_modules: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Take from `entries` those that lie under each hooked module's prefix."""
    shares: dict[str, dict[str, Any]] = {prefix: {} for prefix in hooked_modules}
    for name in list(entries):
        owners = [prefix for prefix in prefixes(name) if prefix in shares]
        if owners:
            shares[owners[-1]][name] = entries.pop(name)
    return shares


def _is_side_data(key: str, node: Any) -> bool:
    """Such as the epoch in `{**model.state_dict(), "epoch": 3}`."""
    return "." not in key and key != compat.EXTRA_STATE and not isinstance(node, (Ref, Tensor))
