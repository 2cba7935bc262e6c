"""Taking out of a file all that can be had without running its code, as a draft with lazy tensors."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ..._building.values import Unusable, ValueLoader
from ..._building.weight_sets import Weights, outermost_sets
from ..._core import compat
from ..._core.errors import CheckpointError, dotted, listing, quoted
from ..._core.nests import LEFT_OUT, walk_nest
from ..._core.tree import SCALARS, Instance, KeyPath, Lazy, Ref, WrapperRef
from ..._formats.checkpoint import Checkpoint, as_key, as_tensor
from ..._formats.draft import Draft
from ..._formats.pickling import pickled_modules
from ..._matching.fix import option
from ..._matching.rules import Rules

_DEEPEST = 100  # containers below this are built whole, without Python's recursion


class Extraction:
    """The entry `start` of a checkpoint. With `only_weights`, just its one set of weights and the way to it.

    Attributes:
        draft: Plain data, with lazy tensors. Its paths begin below `start`.
        weights: The path there of each dict of weights, and whether its keys may hold wrappers.
        left_out: What could not be taken, by its name in the file, each with why.
        notes: What was taken as something else than it was.
        unbuilt: The path below `start` of each tensor subclass that is left out, as its class is not trusted.
    """

    def __init__(self, checkpoint: Checkpoint, start: KeyPath, rules: Rules, *, only_weights: bool) -> None:
        self._checkpoint, self._start, self._loader = checkpoint, start, ValueLoader(checkpoint)
        self.left_out = {
            f"__metadata__.{x}": "the metadata of one member" for x in checkpoint.contents.labels
        }
        self.notes: list[str] = []
        self.unbuilt: list[KeyPath] = []
        self._done: dict[int, Any] = {}  # by the id of a node, what it has become
        self._tensors: dict[Hashable, Lazy] = {}
        self._wrapped: dict[int, bool] = {}  # by the id of each new dict of weights
        tables = outermost_sets(checkpoint, start)
        if only_weights:
            tables = [_only(tables, start, rules, checkpoint.label)]
        self._tables = {id(checkpoint.select(table.path)): table for table in tables}
        self._on_the_way = {table.path[:depth] for table in tables for depth in range(len(table.path))}
        self._as_tensors = only_weights
        self._unshares = bool(rules.ignore)  # a pattern may name only one of the paths to a shared container
        for path, savers in checkpoint.contents.manifest.within(start).by_rank.items():
            if len(savers.ranks) > 1:
                name = dotted((*start, *path)) or "the values"
                self.left_out[f"{name} of other ranks"] = "only the first rank's state is taken"

        taken = tables[0].path if only_weights else start
        self._note_outside(taken)
        root = self._take(checkpoint.select(taken), taken)
        if root is LEFT_OUT:
            raise CheckpointError(
                f"{checkpoint.label} holds nothing that can be converted without running its code."
            )
        for key in reversed(taken[len(start) :]):
            root = {key: root}
        manifest = checkpoint.contents.manifest.within(start)
        if checkpoint.contents.manifest.version is None:
            # In another tool's safetensors this names the framework that wrote them.
            manifest.metadata = {name: text for name, text in manifest.metadata.items() if name != "format"}
        self.draft = Draft(root, manifest, reader=checkpoint.reader)
        inside = walk_nest(root, lambda value: type(value) in (dict, list, tuple))
        self.weights = {
            path: self._wrapped[id(value)] for path, value in inside if id(value) in self._wrapped
        }

    def _note_outside(self, path: KeyPath) -> None:
        for depth, key in enumerate(path):
            for other in self._checkpoint.entries(self._checkpoint.select(path[:depth])) or ():
                is_inside = path[: depth + 1] in self._checkpoint.parts and str(other).startswith(f"{key}.")
                if other != key and not is_inside:
                    self.left_out[dotted((*path[:depth], other))] = f"outside {quoted(dotted(path))}"

    def _take(self, node: Any, path: KeyPath) -> Any:
        if type(node) in SCALARS:
            return node
        if isinstance(node, Lazy):
            return self._tensor(path, node)
        if id(node) in self._done:
            value = self._done[id(node)]
        else:
            self._done[id(node)] = LEFT_OUT  # marked first, so that a cycle back to this node is left out
            value = self._done[id(node)] = self._container(node, path)
            if self._unshares and type(value) in (dict, OrderedDict, list, tuple):
                self._checkpoint.context.count(len(self._done.pop(id(node))))
        if value is LEFT_OUT:
            self.left_out.setdefault(dotted(path), "it contains itself, or is left out elsewhere")
        return value

    def _tensor(self, path: KeyPath, ref: Ref) -> Any:
        """One object for each set of tied tensors. Those that are not dense are read now."""
        if not isinstance(ref, Lazy):
            return self._loader.materialise(ref)
        if ref.subclass is not None or ref.attributes is not None:
            self.left_out[dotted((*path, "__dict__"))] = "the class and attributes of a tensor"
            ref = replace(ref, subclass=None, attributes=None)
        return self._tensors.setdefault((ref.view_key(), ref.parameter, ref.requires_grad), ref)

    def _container(self, node: Any, path: KeyPath) -> Any:
        entries = None
        with contextlib.suppress(pickled_modules.Unrecoverable):
            entries = self._checkpoint.entries(node)
        plain = type(node) in (dict, OrderedDict, list, tuple) and all(
            type(k) in SCALARS for k in entries or ()
        )
        has_weights = id(node) in self._tables or path in self._on_the_way
        if entries is None or len(path) > _DEEPEST or not (plain or has_weights):
            try:
                return self._loader.materialise(node, lambda ref: self._tensor(path, ref))
            except Unusable as error:
                if isinstance(node, WrapperRef):
                    self.unbuilt.append(path[len(self._start) :])
                self.left_out[dotted(path)] = f"it {error.cause}"
                return LEFT_OUT
        as_list = type(node) in (list, tuple) or (isinstance(node, Instance) and bool(node.elements))
        if isinstance(node, Instance):
            became = (
                "its state dict" if pickled_modules.is_module(node) else "a list" if as_list else "a dict"
            )
            self.notes.append(
                f"{dotted(path) or 'the top level'} was a {node.class_name}, and is now {became}"
            )
        if id(node) in self._tables:
            return self._table(self._tables[id(node)], node, path)
        values = {key: self._take(child, (*path, key)) for key, child in self._named(entries, path).items()}
        if as_list:
            items = [None if value is LEFT_OUT else value for value in values.values()]
            return tuple(items) if type(node) is tuple else items
        return {key: value for key, value in values.items() if value is not LEFT_OUT}

    def _named(self, entries: Any, path: KeyPath) -> dict[Any, Any]:
        """The entries with real keys."""
        named = {}
        for key, child in entries.items():
            try:
                named[self._loader.materialise(key)] = child
            except Unusable as error:
                self.left_out[dotted((*path, "?"))] = f"its key {error.cause}"
        return named

    def _table(self, found: Weights, node: Any, path: KeyPath) -> dict[Any, Any]:
        """A dict of weights. Its numpy arrays become tensors, unless they lie among other side data."""
        entries = self._named(self._checkpoint.entries(node), path)
        tensors = {key: tensor for key, child in entries.items() if (tensor := as_tensor(child)) is not None}
        others = {
            key: self._take(child, (*path, key)) for key, child in entries.items() if key not in tensors
        }
        only_tensors = self._as_tensors or all(value is LEFT_OUT for value in others.values())
        is_module = pickled_modules.is_module(node)
        table: dict[Any, Any] = OrderedDict()
        for key, child in entries.items():
            if isinstance(tensor := tensors.get(key), Lazy) and is_module:  # a state dict holds plain tensors
                child = replace(tensor, parameter=False, requires_grad=False, attributes=None)
            elif tensor is not None and (only_tensors or "." in str(key)):
                child = tensor
            if (value := others[key] if key in others else self._take(child, (*path, key))) is not LEFT_OUT:
                table[key] = value
        if isinstance(found.metadata, dict):
            with contextlib.suppress(Unusable):
                setattr(table, compat.METADATA, self._loader.materialise(found.metadata))
        manifest = self._checkpoint.contents.manifest
        is_averaged = any(kind == "AveragedModel" for _, kind in manifest.wrappers.get(found.path, ()))
        self._wrapped[id(table)] = is_averaged or not (is_module or found.path in manifest.modules)
        return table


def _only(tables: list[Weights], start: KeyPath, rules: Rules, label: str) -> Weights:
    def is_ignored(path: KeyPath) -> bool:
        return any(
            rules.ignores(dotted(path[len(start) : end])) for end in range(len(start) + 1, len(path) + 1)
        )

    kept = [table for table in tables if not is_ignored(table.path)]
    if len(kept) != 1:
        options = [option("key", as_key(table.path)) for table in kept]
        advice = f"Choose one: {listing(options)}." if kept else "It has none."
        where = f"the entry {quoted(dotted(start))} of {label}" if start else label
        raise CheckpointError(f"safetensors holds one set of weights, and {where} has not just one. {advice}")
    return kept[0]
