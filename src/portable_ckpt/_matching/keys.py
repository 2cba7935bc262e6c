"""Giving each of a file's keys the name that it has in the model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._core.compat import PRIVATE_SEGMENTS, WRAPPER_SEGMENTS
from .rules import Rules, prefixes, strip


class Join(NamedTuple):
    """Keys whose tensors are concatenated."""

    keys: tuple[str, ...]
    absent: tuple[str, ...]  # those that the rule names too, but that the file lacks


class Cut(NamedTuple):
    """One part of a key whose tensor is split."""

    keys: tuple[str]
    names: tuple[str, ...]  # of all the parts
    part: int


@dataclass
class Alignment:
    """The model's name for each of a file's keys that is not ignored."""

    names: dict[str, str]  # by key; one to one
    derived: dict[str, Join | Cut] = field(default_factory=dict)  # by name
    clashes: dict[str, list[str]] = field(default_factory=dict)  # keys that `rename` made equal


def align(
    keys: Iterable[str], model: Collection[str], wrapped_keys: Mapping[str, str], rules: Rules
) -> Alignment:
    """`model` holds the names without wrappers, and `wrapped_keys` the names that wrappers give some of them."""
    by_name = _by_new_name(keys, rules)
    return _aligned(by_name, _unwrapped(by_name, model, wrapped_keys), rules.ignores)


def as_renamed(keys: Iterable[str], rules: Rules, ignores: Callable[[str], bool]) -> Alignment:
    """For when there is no model."""
    return _aligned(_by_new_name(keys, rules), {}, ignores)


def _aligned(
    by_name: Mapping[str, list[str | Join | Cut]],
    without_wrappers: Mapping[str, str],
    ignores: Callable[[str], bool],
) -> Alignment:
    alignment = Alignment({})
    for name, (source, *rivals) in by_name.items():
        if ignores(name := without_wrappers.get(name, name)):
            continue
        if isinstance(source, str):
            alignment.names[source] = name
        else:
            alignment.derived[name] = source
        if rivals:
            alignment.clashes[name] = [x if isinstance(x, str) else x.keys[0] for x in (source, *rivals)]
    return alignment


def _by_new_name(keys: Iterable[str], rules: Rules) -> dict[str, list[str | Join | Cut]]:
    if not rules.rename:
        return {key: [key] for key in keys}
    by_name: dict[str, list[str | Join | Cut]] = defaultdict(list)
    parts: dict[tuple[str, tuple[str, ...]], dict[int, str]] = defaultdict(dict)
    for key in keys:
        names, joined, part = rules.destination(key)
        if joined and parts[names[0], joined].setdefault(part, key) == key:
            by_name.setdefault(names[0], [])
        elif len(names) == 1:
            by_name[names[0]].append(key)
        else:
            for part, name in enumerate(names):
                by_name[name].append(Cut((key,), names, part))
    for (name, joined), found in parts.items():
        absent = tuple(key for part, key in enumerate(joined) if part not in found)
        by_name[name].append(Join(tuple(found[part] for part in sorted(found)), absent))
    return by_name


def _unwrapped(
    keys: Collection[str], model: Collection[str], wrapped_keys: Mapping[str, str]
) -> dict[str, str]:
    """The model's name for those keys that differ from it in wrapper segments."""
    special = [name for name in model if strip(name) != name]  # under a child that is called `module`
    if not special and all(key in model for key in keys):
        return {}
    file_groups, model_groups = _by_stripped(keys), _by_stripped(model)
    homes = _by_stripped({prefix for name in special for prefix in prefixes(name)})
    names: dict[str, str] = {}
    for stripped, group in file_groups.items():
        candidates = model_groups.get(stripped)
        if len(group) == 1 and not candidates:  # a load hook may know it
            names[group[0]] = _rehomed(group[0], homes)
        elif len(group) == 1 and candidates and len(candidates) == 1:
            names[group[0]] = candidates[0]
        else:
            names |= _pair(group, candidates or [], wrapped_keys)
    return names


def _by_stripped(keys: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = defaultdict(list)
    for key in keys:
        groups[strip(key)].append(key)
    return groups


def _rehomed(key: str, homes: Mapping[str, list[str]]) -> str:
    """The key without wrappers, but with the segments that are real children of the model."""
    stripped = strip(key)
    if homes:
        for prefix in reversed(list(prefixes(stripped))):
            for home in sorted(homes.get(prefix, ()), key=len, reverse=True):
                segments = iter(key.split("."))
                if all(segment in segments for segment in home.split(".")[:-1]):
                    return home + stripped[len(prefix) :]
    return stripped


def _pair(file: list[str], model: list[str], wrapped_keys: Mapping[str, str]) -> dict[str, str]:
    """Pair keys that differ only in wrapper segments. Those left out keep their names."""
    wrapped = {wrapped_keys.get(name, name): name for name in model}
    if set(file) == set(model):
        return {}
    if len(file) == len(model) and set(file) != set(wrapped):
        # A `module` segment that all of a side's keys have is a wrapper. One that only some have is a real child.
        ours, theirs = _distinguished(file), _distinguished(model)
        pairs = {key: theirs.pop(mark) for mark, key in ours.items() if mark in theirs}
        rest = [key for key in file if key not in pairs]
        if len(rest) <= 1 and len(theirs) == len(rest):
            return pairs | dict(zip(rest, theirs.values()))
    return {key: wrapped[key] for key in file} if all(key in wrapped for key in file) else {}


def _distinguished(keys: list[str]) -> dict[tuple[int, ...], str]:
    """Each key by how many more `module` segments than the others it has, at each depth."""
    counts = []
    for key in keys:
        gaps = [0]
        for segment in key.split(".")[:-1]:
            if segment not in WRAPPER_SEGMENTS:
                gaps.append(0)
            elif segment not in PRIVATE_SEGMENTS:
                gaps[-1] += 1
        counts.append(gaps)
    least = [min(column) for column in zip(*counts)]
    return {tuple(n - m for n, m in zip(gaps, least)): key for gaps, key in zip(counts, keys)}


def align_metadata(
    metadata: Mapping[Any, Any], names: Mapping[str, str], paths: Iterable[str]
) -> dict[str, Any]:
    """Each module's entry in a state dict's `_metadata`, by the module's path in the model."""
    saved: dict[str, dict[str, Any]] = defaultdict(dict)
    for path in sorted((path for path in metadata if isinstance(path, str)), key=len):
        # A wrapper's entry comes before its child's, and is replaced by it.
        visible = ".".join(segment for segment in path.split(".") if segment not in PRIVATE_SEGMENTS)
        saved[_stripped_path(path)][visible] = metadata[path]
    origins: dict[str, str] = {}
    for key, name in names.items():
        old, new = strip(key).split(".")[:-1], strip(name).split(".")[:-1]
        while ".".join(new) not in origins:
            origins[".".join(new)] = ".".join(old)
            if not old or not new or old.pop() != new.pop():
                break
    ours: dict[str, list[str]] = defaultdict(list)
    for path in sorted(dict.fromkeys(paths), key=len):
        ours[_stripped_path(path)].append(path)
    aligned: dict[str, Any] = {}
    for stripped, group in ours.items():
        entries = saved.get(origins.get(stripped, stripped), {})
        aligned |= dict(zip(reversed(group), reversed(entries.values())))
    return {path: entry for path, entry in aligned.items() if isinstance(entry, Mapping)}


def _stripped_path(path: str) -> str:
    return strip(path + ".")[:-1] if path else ""
