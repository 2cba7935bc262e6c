"""Changing a draft on its way to a file: leaving keys out, renaming them, and casting weights."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._building.arranging import RenamedWeights
from ..._core import compat
from ..._core.errors import CheckpointError, dotted, quoted
from ..._core.nests import LEFT_OUT, map_nest
from ..._core.tree import KeyPath, Lazy
from ..._formats.draft import Draft
from ..._formats.manifest import Manifest
from ..._matching import keys
from ..._matching.fix import option_name
from ..._matching.rules import Rules, prefixes, strip
from ..._save.casting import Caster


class Rewrite:
    """A draft with the caller's rules applied. No value is computed until the file is written.

    Args:
        weights: The path of each dict of weights, and whether to take wrappers out of its keys. Only these are
            renamed and cast. With none, the tensors that have no name are cast.

    Attributes:
        draft: The new draft.
        ignored: The paths that were left out.
        unwrapped: The dicts whose keys lost wrappers.
        caster: What has cast its tensors.
        notes: What was concatenated or adapted.
        outdated: What the manifest said of each module that is no longer true, and so is left out.
    """

    def __init__(
        self, draft: Draft, weights: Mapping[KeyPath, bool], rules: Rules, dtype: torch.dtype | None
    ) -> None:
        self._weights, self._rules, self._reader = weights, rules, draft.reader
        self._frozen = draft.manifest.frozen
        self.ignored: list[KeyPath] = []
        self.unwrapped: list[KeyPath] = []
        self.caster = Caster(dtype, draft.reader)
        self.notes: list[str] = []
        # The ids of the new dicts of weights that have other values or fewer keys.
        self._altered: set[int] = set()
        self._renamed: set[int] = set()  # of those that have other names
        self._done: dict[int, Any] = {}  # by the id of a dict, what it has become
        self._names: dict[KeyPath, dict[str, str]] = {}  # for each dict of weights, the new name of each key
        self._tables: dict[KeyPath, Any] = {}  # each new dict of weights
        kept = map_nest(self._unless_ignored, draft.root, scalars=True) if rules.ignore else draft.root
        root = map_nest(self._rewritten, kept)
        manifest = draft.manifest.with_paths(self._new_path)
        for path, names in self._names.items():
            # A `module` that is still in a key is a real child. Record that, or the next conversion drops it.
            if any(strip(name) != name for name in names.values()):
                manifest.modules.setdefault(path, "Module")
        self.outdated = self._drop_outdated(manifest)
        self.draft = replace(draft, root=root, manifest=manifest)

    def _drop_outdated(self, manifest: Manifest) -> list[tuple[KeyPath, str]]:
        """Settings go by the names of layers. An example's outputs also need every weight as it was."""
        dropped = []
        for what, records, outdating in (
            ("settings", manifest.settings, self._renamed),
            ("example", manifest.examples, self._renamed | self._altered),
        ):
            for path in list(records):
                if path not in self._tables:  # the module itself is left out, or has no weights
                    del records[path]
                elif id(self._tables[path]) in outdating:
                    del records[path]
                    dropped.append((path, what))
        return dropped

    def _unless_ignored(self, path: KeyPath, value: Any) -> Any:
        # A weight is judged later, by its new name.
        if (
            path
            and type(path[-1]) is str
            and path[:-1] not in self._weights
            and self._rules.ignores(dotted(path))
        ):
            self.ignored.append(path)
            return LEFT_OUT
        return value

    def _rewritten(self, path: KeyPath, value: Any) -> Any:
        if path in self._weights:
            if id(value) not in self._done:
                self._done[id(value)] = self._table(path, value)
            table, self._names[path] = self._done[id(value)]
            self._tables[path] = table
            return table
        if not self._weights and isinstance(value, Lazy) and all(type(key) is int for key in path):
            return self.caster.cast(dotted(path), value)
        return value

    def _table(self, path: KeyPath, old: Mapping[Any, Any]) -> tuple[dict[Any, Any], dict[str, str]]:
        """One dict of weights, and the new name of each of its keys."""
        texts = [key for key in old if type(key) is str]
        bare = {strip(key) for key in texts}
        unwraps = self._weights[path] and len(bare) == len(texts) and bare != set(texts)
        if unwraps:
            self.unwrapped.append(path)
        weights = {
            key: x
            for key, x in old.items()
            if type(key) is str and ("." in key or isinstance(x, (Tensor, Lazy)))
        }
        spelled = {key: strip(key) if unwraps else key for key in weights}
        arranged = self._arranged(path, {spelled[key]: value for key, value in weights.items()})
        made = defaultdict(list)  # by the first key that each comes from
        for name, (sources, _) in arranged.origins().items():
            made[sources[0]].append(name)
        table: dict[Any, Any] = OrderedDict()
        names = {}
        for key, value in old.items():
            new_names = made[spelled[key]] if key in weights else [key]
            for name in new_names:
                if name == "" and key in weights:
                    raise CheckpointError(f"{option_name('rename')} leaves nothing of {quoted(key)}.")
                if name in table:
                    raise CheckpointError(f"{option_name('rename')} makes {quoted(name)} of two keys.")
                if key not in weights and type(key) is str and self._is_ignored(path, key):
                    continue
                new = arranged.entries[name] if key in weights else value
                table[name] = self.caster.cast(name, new) if isinstance(new, Lazy) else new
                if type(key) is str and name not in arranged.changed:
                    names[key] = name
        self.notes += arranged.notes
        if arranged.made_from or any(strip(key) != strip(name) for key, name in names.items()):
            self._renamed.add(id(table))
        if len(names) < len(texts) or any(table[name] is not old[key] for key, name in names.items()):
            self._altered.add(id(table))
        if (versions := getattr(old, compat.METADATA, None)) is not None:
            modules = {prefix[:-1] for name in names.values() for prefix in prefixes(name)}
            setattr(table, compat.METADATA, keys.align_metadata(versions, names, sorted(modules)))
        return table, names

    def _arranged(self, path: KeyPath, weights: dict[str, Any]) -> RenamedWeights:
        alignment = keys.as_renamed(weights, self._rules, lambda name: self._is_ignored(path, name))
        arranged = RenamedWeights(weights, alignment, self._rules, {}, self._reader)
        arranged.adapt({})
        for name in alignment.clashes:
            raise CheckpointError(f"{option_name('rename')} makes {quoted(name)} of two keys.")
        for name, problem in arranged.problems.items():
            raise CheckpointError(f"{quoted(name)} {problem}.")
        return arranged

    def _is_ignored(self, path: KeyPath, name: str) -> bool:
        if ignored := self._rules.ignores(name) or self._rules.ignores(dotted((*path, name))):
            self.ignored.append((*path, name))
        return ignored

    def _frozen_name(self, path: KeyPath) -> str | None:
        """A parameter that was left out follows the rules too."""
        name = self._rules.renamed(path[-1])
        return None if self._is_ignored(path[:-1], name) else name

    def _new_path(self, path: KeyPath) -> KeyPath | None:
        """Where an entry or a parameter that the manifest names is now."""
        if not path or path[:-1] not in self._names:
            return path
        name = self._frozen_name(path) if path in self._frozen else self._names[path[:-1]].get(path[-1])
        return None if name is None else (*path[:-1], name)
