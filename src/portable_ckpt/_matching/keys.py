"""Giving each of a file's keys the name that it has in the model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._compat import PRIVATE_SEGMENTS, WRAPPER_SEGMENTS
from .rules import Rules, prefixes, strip


@dataclass
class Alignment:
    """The model's name for each of a file's keys."""

    names: dict[str, str]  # for each key of the file that is not ignored; one to one
    clashes: dict[str, list[str]] = field(default_factory=dict)  # keys that `rename` made equal


def align(
    keys: Iterable[str], model: Collection[str], wrapped_keys: Mapping[str, str], rules: Rules
) -> Alignment:
    """`model` holds the names without wrappers, and `wrapped_keys` the names that wrappers give some of them."""
    by_name: dict[str, list[str]] = defaultdict(list)
    for key in keys:
        by_name[rules.renamed(key)].append(key)
    clashes = {
        name: keys for name, keys in by_name.items() if len(keys) > 1 and not rules.ignores(strip(name))
    }
    special = [name for name in model if strip(name) != name]  # under a child that is called `module`
    if not special and all(name in model for name in by_name):
        return Alignment(
            {keys[0]: name for name, keys in by_name.items() if not rules.ignores(name)}, clashes
        )

    file_groups, model_groups = _by_stripped(by_name), _by_stripped(model)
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
    final = ((sources[0], names.get(name, name)) for name, sources in by_name.items())
    return Alignment({key: name for key, name in final if not rules.ignores(name)}, clashes)


def _by_stripped(keys: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = defaultdict(list)
    for key in keys:
        groups[strip(key)].append(key)
    return groups


def _rehomed(key: str, homes: Mapping[str, list[str]]) -> str:
    """The key without wrappers, but with the segments that are real children of the model."""
    stripped = strip(key)
    for prefix in reversed(list(prefixes(stripped))) if homes else ():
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
