"""Which layer of a model is which layer of a file, given where the file's keys go."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from .._matching.rules import prefixes, strip


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def innermost(layers: Collection[str]) -> set[str]:
    """Those of some layers within which none of the others lies."""
    return set(layers) - {prefix[:-1] for path in layers if path for prefix in prefixes(path)}


def spelled(key: str, layers: Collection[str]) -> str:
    """A key of the file, without wrappers unless it lies in one of the file's recorded layers as it is."""
    return key if layer_of(key) in layers else strip(key)


def paired(
    file: Collection[str],
    model: Collection[str],
    origins: Mapping[str, Collection[str]],
    renamed: Callable[[str], str],
) -> dict[str, str]:
    """The model's layer for each layer of the file that has one. Each side lists the paths of all its layers.

    Args:
        origins: For each name of the model that is loaded, the file's keys that it comes from.
        renamed: The caller's `rename`, which may also name layers without weights.
    """
    # By a layer's path, the file's keys that are loaded below it.
    olds: dict[str, set[str]] = defaultdict(set)
    news: dict[str, set[str]] = defaultdict(set)
    for name, keys in origins.items():
        for prefix in prefixes(name):
            news[prefix[:-1]].update(keys)
        for key in keys:
            for prefix in prefixes(spelled(key, file)):
                olds[prefix[:-1]].add(key)
    # Two layers are the same if they hold the same weights. A layer and its only child both do: take the innermost.
    chains: dict[frozenset[str], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, held in enumerate((olds, news)):
        for path in sorted(held, key=len, reverse=True):
            chains[frozenset(held[path])][side].append(path)
    found: dict[str, str] = {}
    for in_file, in_model in chains.values():
        # A tensor that was split among several layers pairs none of them.
        if all(in_model[0].startswith(path) for path in in_model):
            found |= dict(zip(in_file, in_model))
    found = {old: new for old, new in found.items() if old in file and new in model}
    if not origins:
        found[""] = ""

    # A layer without weights is known only by its name. In a list, that holds only if no layer has moved.
    file_children, model_children = _children(file), _children(model)
    taken = {*found.values(), *news}
    renumbered = {layer_of(old) for old, new in found.items() if _last(old) != _last(new)}
    for old in sorted((path for path in file if path and path not in olds), key=len):
        parent, new = layer_of(old), layer_of(renamed(f"{old}.class"))
        home = found.get(parent, parent if not parent or parent not in olds else None)
        if new == old and home is not None:
            is_same_list = parent not in renumbered and file_children[parent] == model_children[home]
            new = f"{home}.{_last(old)}".lstrip(".") if is_same_list or not _last(old).isdecimal() else ""
        if new and new in model and new not in taken:
            found[old] = new
            taken.add(new)
    return found


def _last(path: str) -> str:
    return path.rpartition(".")[2]


def _children(paths: Collection[str]) -> dict[str, set[str]]:
    children = defaultdict(set)
    for path in filter(None, paths):
        children[layer_of(path)].add(_last(path))
    return children
