"""Hugging Face's transformers: what `from_pretrained` would make of a file's keys, in versions 4 and 5."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._state.model_keys import ModelKeys, shape_of
from .._transfer.lazy import Values, computed
from .library_rules import LibraryKeyRules

RELEASES = "transformers 4.49 or a later 4.x, or 5.1 or later"


class _Place(NamedTuple):
    """Where the library sends one key."""

    name: str
    converter: Any = None  # if its values are changed too, or joined with others
    pattern: str = ""  # which of the converter's sources it is


def owns(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return isinstance(module, getattr(modeling, "PreTrainedModel", ()))


def declare(model: Any, prefix: str, entries: Mapping[str, Any], model_keys: ModelKeys) -> LibraryKeyRules:
    file = {key.removeprefix(prefix): node for key, node in entries.items()}
    shapes = {
        key.removeprefix(prefix): shape for key, shape in model_keys.shapes.items() if key.startswith(prefix)
    }
    known = {*shapes, *(key.removeprefix(prefix) for key in model_keys.transient if key.startswith(prefix))}
    places = dict(
        (_places_in_4 if hasattr(model, "_fix_state_dict_key_on_load") else _places_in_5)(model, file, known)
    )

    moving = {
        key for key, place in places.items() if place.name in known and (key not in known or place.converter)
    }
    moving -= {key for key in moving if key in shapes and shape_of(file[key]) == shapes[key]}
    # A key that has a place gives it up only if the library moves it, and another in.
    movable = {key for key, place in places.items() if place.name != key and place.name in known}
    while pushed := {places[key].name for key in moving} & movable - moving:
        moving |= pushed
    moved: dict[str, str] = {}
    groups: dict[str, list[str]] = defaultdict(list)
    taken = file.keys() - moving
    for key, place in places.items():
        if key in moving and place.converter and place.name not in taken:
            groups[place.name].append(key)
        elif key in moving and place.name not in taken:
            moved[key] = place.name
            taken.add(place.name)
    made = {
        name: (keys, values)
        for first, keys in groups.items()
        for name, values in _converted(model, first, [(key, places[key], file[key]) for key in keys]).items()
    }

    used = {*moved, *(key for keys in groups.values() for key in keys)}
    unused = [key for key in file if key not in used and key not in known]
    unfilled = shapes.keys() - taken - made.keys()
    surplus = _surplus_patterns(model, known)
    return LibraryKeyRules(
        "transformers",
        {prefix + key: prefix + name for key, name in moved.items()},
        {prefix + name: ([prefix + key for key in keys], values) for name, (keys, values) in made.items()},
        {prefix + key for key in unused if _any_in(surplus, key) or _any_in(surplus, places[key].name)},
        {prefix + key for key in unfilled if _any_in(model._keys_to_ignore_on_load_missing or (), key)},
        {prefix + key for key in _other_heads(model, unused, unfilled - _ties(model))},
    )


def _places_in_5(model: Any, keys: Iterable[str], known: Collection[str]) -> Iterator[tuple[str, _Place]]:
    loading = importlib.import_module("transformers.core_model_loading")
    mapping = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = dict.fromkeys(known, True)
    for key in sorted(keys, key=loading.dot_natural_key):  # experts are stacked in this order
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in known:
            name, pattern = _with_base(model, key, known) or name, None
        yield key, _Place(name, by_pattern.get(pattern), pattern)


def _places_in_4(model: Any, keys: Iterable[str], known: Collection[str]) -> Iterator[tuple[str, _Place]]:
    for key in keys:
        name, _ = model._fix_state_dict_key_on_load(key)
        for old, new in getattr(model, "_checkpoint_conversion_mapping", {}).items():
            name, count = re.subn(old, new, name)
            if count:
                break
        yield key, _Place(_with_base(model, name, known) or name)


def _with_base(model: Any, key: str, known: Collection[str]) -> str | None:
    """A base model's keys have a prefix in the classes that put a head on it."""
    base = model.base_model_prefix + "."
    return next((name for name in (key, key.removeprefix(base), base + key) if name in known), None)


def _converted(model: Any, first: str, sources: list[tuple[str, _Place, Any]]) -> dict[str, Values]:
    """The library's conversion runs on meta now, for the names and shapes, and on the values when they are read."""

    def convert(*tensors: Tensor) -> dict[str, Tensor]:
        converter = copy.deepcopy(sources[0][1].converter)
        for (key, place, _), tensor in zip(sources, tensors):
            converter.add_tensor(first, key, place.pattern, tensor)
        results = converter.convert(first, model=model, config=model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def one(name: str, *tensors: Tensor) -> Tensor:
        return convert(*tensors)[name]

    values = [node for _, _, node in sources]
    results = convert(*(torch.empty(node.shape, dtype=node.dtype, device="meta") for node in values))
    return {
        name: computed(functools.partial(one, name), values, x.shape, x.dtype) for name, x in results.items()
    }


def _surplus_patterns(model: Any, known: Iterable[str]) -> list[str]:
    """Old files hold these buffers in every layer, or under other names."""
    buffers = {"rotary_emb.inv_freq": r"rotary_emb\.inv_freq", "position_ids": r"(^|\.)position_ids$"}
    old = (pattern for ending, pattern in buffers.items() if any(key.endswith(ending) for key in known))
    return [*(model._keys_to_ignore_on_load_unexpected or ()), *old]


def _any_in(patterns: Iterable[str], key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns)


def _other_heads(model: Any, unused: Collection[str], unfilled: Collection[str]) -> Iterator[str]:
    """The file's keys for heads of the library's other classes, if all that the model lacks is such a head too."""
    base = "" if model.base_model is model else model.base_model_prefix + "."
    parts = _part_names(type(model)) if unused and unfilled else frozenset()

    def is_known(key: str) -> bool:
        return "." in key and parts.issuperset(key.split(".")[:-1])

    def head(key: str) -> str:
        return key.removeprefix(base).partition(".")[0]

    if all(is_known(key) and (head(key) == "pooler" or not key.startswith(base)) for key in unfilled):
        ours = set(map(head, unfilled))
        yield from (key for key in unused if is_known(key) and head(key) not in ours)


def _ties(model: nn.Module) -> set[str]:
    """The later names of tied parameters."""
    return dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()


def _part_names(model_class: type) -> frozenset[str]:
    """The attributes that the constructors in an architecture's source file use, such as `qa_outputs`."""
    homes = {
        cls.__module__ for cls in model_class.__mro__ if cls.__module__.startswith("transformers.models.")
    }
    classes = (cls for home in homes for cls in vars(sys.modules[home]).values() if inspect.isclass(cls))
    constructors = (inspect.unwrap(vars(cls)["__init__"]) for cls in classes if "__init__" in vars(cls))
    codes = (constructor.__code__ for constructor in constructors if inspect.isfunction(constructor))
    return frozenset(name for code in codes for name in code.co_names) | frozenset("0123456789")
