"""The names under which a checkpoint's entries are printed, and finding an entry by such a name."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from .._core import compat
from .._core.errors import CheckpointError, dotted, listing, quoted
from .._core.tree import SCALARS, KeyPath
from .._formats.checkpoint import Checkpoint, as_tensor
from .._matching.fix import option
from .._matching.rules import prefixes, strip

# By the path of an optimizer's `state`, a name for each of its numbers.
Labels = Mapping[KeyPath, Mapping[Any, str]]


def names_of(*tables: Collection[KeyPath]) -> dict[KeyPath, str]:
    """A name for each path: its dotted form, unless two paths of one table share that, as `"a.b"` and `a`, `b` do."""
    clashes = {name for paths in tables for name, count in Counter(map(dotted, paths)).items() if count > 1}
    return {
        path: _bracketed(path) if (name := dotted(path)) in clashes else name
        for paths in tables
        for path in paths
    }


def _bracketed(path: KeyPath) -> str:
    return "".join(f"[{key!r}]" for key in path)


# --- Optimizer state by the names of its parameters


def parameter_labels(checkpoint: Checkpoint, rename: Callable[[str], str] = str) -> Labels:
    """For each optimizer whose parameters have names in the file: in our record, or in torch's `param_names`."""
    labels = {}
    for path, _, entries in checkpoint.descend():
        groups = entries.get("param_groups")
        if "state" in entries and isinstance(groups, list) and all(map(is_group, groups)):
            recorded = checkpoint.contents.manifest.optimizers.get(path, [])
            names = dict(_parameter_names(groups, recorded, rename))
            if names and len(set(names.values())) == len(names):
                # A sharded folder of torch's makes the numbers text.
                labels[(*path, "state")] = names | {str(number): name for number, name in names.items()}
    return labels


def is_group(group: Any) -> bool:
    """Whether a node has the form of an optimizer's parameter group."""
    if not isinstance(group, Mapping) or not isinstance(group.get("params"), list):
        return False
    names = group.get("param_names", [])
    return isinstance(names, list) and not any(
        isinstance(number, (list, dict, set)) for number in group["params"]
    )


def _parameter_names(
    groups: list[Any], recorded: list[list[KeyPath | None]], rename: Callable[[str], str]
) -> Iterator[tuple[Any, str]]:
    """A name starts with its module's entry only if the optimizer trains several modules."""
    has_several = len({path[:-1] for paths in recorded for path in paths if path}) > 1
    for index, group in enumerate(groups):
        ours, torchs = (
            dict(enumerate(recorded[index] if index < len(recorded) else ())),
            group.get("param_names", []),
        )
        for position, number in enumerate(group["params"]):
            if path := ours.get(position):
                name = rename(dotted(path))
                yield number, name if has_several else name.removeprefix(f"{dotted(path[:-1])}.")
            elif position < len(torchs) and type(torchs[position]) is str:
                yield number, rename(strip(torchs[position]))


def labelled(path: KeyPath, labels: Labels) -> KeyPath:
    """The path with a parameter's name in place of its number."""
    for depth, key in enumerate(path):
        if depth and path[depth - 1] == "state" and (name := labels.get(path[:depth], {}).get(key)):
            return (*path[:depth], name, *path[depth + 1 :])
    return path


def named_tensors(checkpoint: Checkpoint) -> dict[str, Any]:
    """Every tensor, by the name that is printed for it."""
    labels = parameter_labels(checkpoint)
    tensors = {labelled(path, labels): tensor for path, tensor in checkpoint.tensors().items()}
    return {name: tensors[path] for path, name in names_of(tensors).items()}


# --- Finding an entry


def find_entry(checkpoint: Checkpoint, words: KeyPath) -> KeyPath:
    """The path that a caller's `key` means. Raises if it means none, or several."""
    path = look_for(checkpoint, words)
    checkpoint.select(path)
    return path


def look_for(checkpoint: Checkpoint, words: KeyPath) -> KeyPath:
    """As `find_entry`, but a word that means nothing stays in the path as it is."""
    path: KeyPath = ()
    for word in words:
        is_name = isinstance(word, str) and checkpoint.has(path) and not checkpoint.has((*path, word))
        path = (_named(checkpoint, path, word) if is_name else None) or (*path, word)
    return path


def _named(checkpoint: Checkpoint, start: KeyPath, name: str) -> KeyPath | None:
    found: dict[int, dict[KeyPath, None]] = {}
    for rank, path in _readings(checkpoint, start, name):
        found.setdefault(rank, {})[path] = None
    if not found:
        return None
    path, *others = found[min(found)]
    if others:
        options = listing([option("key", each) for each in (path, *others)], 4)
        raise CheckpointError(
            f"{quoted(name)} could mean {len(others) + 1:,} entries of {checkpoint.label}. Choose one: {options}."
        )
    if not checkpoint.has(path):
        checkpoint.parts[path] = _part(checkpoint, path)
    return path


def _readings(checkpoint: Checkpoint, start: KeyPath, name: str) -> Iterator[tuple[int, KeyPath]]:
    """Each path that a name may mean, with a rank. Only those of the lowest rank count.

    A path as it is spelled comes first, then one without wrappers and with parameters' names, and then a key of a
    state dict without the path to that. Within each, a whole entry comes before a part of a state dict.
    """
    labels, last_segment = parameter_labels(checkpoint), name.rpartition(".")[2]
    for at, _, entries in checkpoint.descend(start):
        for key, node in entries.items():
            if type(key) not in SCALARS and type(key) is not tuple:
                continue
            is_weight = type(key) is str and as_tensor(node) is not None
            parts = list(prefixes(key))[1:] if is_weight and f"{last_segment}." in key else []
            for last in (key, *parts):
                is_part, path = last is not key, (*at, last)
                below = labelled(path, labels)[len(start) :]
                spellings = [
                    [dotted(path[len(start) :])],
                    [dotted(below), strip(dotted(below)), _bracketed(below)],
                    [last, strip(last)] if is_weight else [],
                ]
                for rank, names in enumerate(spellings):
                    if (f"{name}." if is_part else name) in names:
                        yield 2 * rank + is_part, (*at, last[:-1] if is_part else last)


def _part(checkpoint: Checkpoint, path: KeyPath) -> OrderedDict[str, Any]:
    """The state dict of one layer of a saved module: the keys that start with its name, without that."""
    node, prefix = checkpoint.select(path[:-1]), f"{path[-1]}."

    def below(table: Mapping[Any, Any]) -> OrderedDict[str, Any]:
        keys = (key for key in table if type(key) is str and f"{key}.".startswith(prefix))
        return OrderedDict((key[len(prefix) :], table[key]) for key in keys)

    part = below(checkpoint.entries(node) or {})
    if isinstance(versions := getattr(node, compat.METADATA, None), Mapping):
        setattr(part, compat.METADATA, below(versions))
    manifest = checkpoint.contents.manifest
    if path[:-1] in manifest.settings:
        manifest.settings[path] = below(manifest.settings[path[:-1]])
    frozen = {at[-1]: each for at, each in manifest.frozen.items() if at and at[:-1] == path[:-1]}
    manifest.frozen |= {(*path, key): each for key, each in below(frozen).items()}
    return part
