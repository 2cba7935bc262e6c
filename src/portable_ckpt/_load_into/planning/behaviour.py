"""Holding a module against what its checkpoint says of the saved one: its settings, and its outputs on an example."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ..._behaviour import layer_paths, settings
from ..._behaviour.settings import Changes
from ..._building.weight_sets import Weights
from ..._core import compat
from ..._formats.checkpoint import Checkpoint
from ..._formats.manifest import Settings
from ..._formats.pickling.pickled_modules import is_module
from ..._matching.comparison import Comparison
from ..._matching.rules import Rules, prefixes
from .module_match import MatchInput


def saved_settings(checkpoint: Checkpoint, weights: Weights) -> Settings:
    """The settings that a file has for one set of weights: in our record, or in a pickled module."""
    if weights.from_module and is_module(node := checkpoint.select(weights.path)):
        from ..._behaviour.foreign_settings import of_pickled

        return of_pickled(node, checkpoint)
    return checkpoint.contents.manifest.settings.get(weights.path, {})


def paired_layers(
    file: Collection[str], model: Collection[str], c: Comparison, rules: Rules
) -> dict[str, str]:
    """The model's layer for each of the file's, under the names that a comparison has given to the keys."""
    origins: dict[str, Any] = {name: (key,) for key, name in c.names.items()} | dict(c.made_from)
    loaded = {name: keys for name, keys in origins.items() if name in c.model}
    return layer_paths.paired(file, model, loaded, rules.trial().renamed)


def between(saved: Settings, live: Settings, c: Comparison, rules: Rules) -> Changes:
    if not saved or not live or (saved == live and not rules.rename):
        return {}
    return settings.changed(saved, live, paired_layers(saved, live, c, rules))


def changed_settings(given: MatchInput, c: Comparison) -> Changes:
    """The settings that differ between a live module and its checkpoint, before `ignore` is applied."""
    checkpoint, model_keys = given.loader.checkpoint, given.model_keys
    found: Changes = {}
    if saved := saved_settings(checkpoint, given.weights):
        found = between(saved, settings.settings_of(model_keys.places), c, given.rules)
    if (config := checkpoint.contents.manifest.configs.get(given.weights.path)) is not None:
        from ..._behaviour.foreign_settings import changed_config

        found |= changed_config(config, model_keys.root)
    if found:  # a layer may restore an attribute from a key of that name, or from its extra state
        restored = {
            key.removesuffix(compat.EXTRA_STATE) for key in c.file if key.endswith(compat.EXTRA_STATE)
        }
        found = {
            name: pair
            for name, pair in found.items()
            if name not in c.file and list(prefixes(name))[-1] not in restored
        }
    return found


def not_ignored(changes: Mapping[str, tuple[Any, Any]], rules: Rules, entry: str = "") -> Changes:
    """`entry` is the module's name in a dict target. A setting may be ignored with that name or without it."""
    return {
        name: pair
        for name, pair in changes.items()
        if not (rules.ignores(name) or rules.ignores(f"{entry}.{name}"))
    }
