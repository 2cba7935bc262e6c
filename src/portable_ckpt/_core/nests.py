"""The one walk over nests: dicts, lists and tuples of anything, which may share parts and have cycles."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .tree import SCALARS, KeyPath

LEFT_OUT: Any = object()  # as a new value in a dict, removes its key

_NESTS = (dict, list, tuple)
_STANDARD = (dict, list, OrderedDict, defaultdict)


def is_nest(value: object) -> bool:
    return isinstance(value, _NESTS)


def members(value: object) -> Iterable[tuple[Any, Any]]:
    """The keys or positions of a nest, each with its value. Anything else has none."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, (list, tuple)) else ()


def walk_nest(
    root: Any, enter: Callable[[Any], bool] = is_nest, *, scalars: bool = False
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each value with its path, parents first. A shared container is entered once.

    Numbers, text and other scalars are skipped unless `scalars` is set. `enter` is asked about a value only
    after that value has been yielded.
    """
    return ((path, value) for _, path, value in _walk(root, enter, scalars))


def _walk(root: Any, enter: Callable[[Any], bool], scalars: bool) -> Iterator[tuple[Any, KeyPath, Any]]:
    """As `walk_nest`, with each value's container first."""
    yield None, (), root
    entered = {id(root)}
    stack: list[tuple[Any, KeyPath, Iterator[Any]]] = [(root, (), iter(members(root)))] if enter(root) else []
    while stack:
        parent, at, rest = stack[-1]
        for key, value in rest:
            if scalars or type(value) not in SCALARS:
                yield parent, (path := (*at, key)), value
                if id(value) not in entered and enter(value):
                    entered.add(id(value))
                    stack.append((value, path, iter(members(value))))
                    break
        else:
            stack.pop()


def map_nest(
    change: Callable[[KeyPath, Any], Any],
    root: Any,
    *,
    enter: Callable[[Any], bool] = is_nest,
    scalars: bool = False,
    plain: bool = False,
) -> Any:
    """A nest with `change(path, value)` in place of each value that `walk_nest` yields.

    A container is entered only if `change` returns it as it is. `root` is never modified: the containers
    that lead to a changed value are copied, with their sharing and cycles, and the others are reused.
    `plain` is as in `rebuilt`.
    """
    changes: dict[int, dict[Any, Any]] = defaultdict(dict)  # by the id of a container, its new values
    uses: dict[int, list[tuple[Any, Any]]] = defaultdict(list)  # by the same: each parent, and its key there
    stale: dict[int, Any] = {}  # the containers to copy
    kept = True

    def enters(value: Any) -> bool:
        return kept and enter(value)

    for parent, path, value in _walk(root, enters, scalars):
        kept = (new := change(path, value)) is value
        if parent is None and not kept:
            return new
        if not kept:
            changes[id(parent)][path[-1]], stale[id(parent)] = new, parent
        elif parent is not None and isinstance(value, _NESTS):
            uses[id(value)].append((parent, path[-1]))

    if not stale:
        return root
    if list(stale) == [id(root)] and id(root) not in uses:  # only its own members have changed
        return rebuilt(root, changes[id(root)], plain=plain)

    inner: dict[int, dict[Any, Any]] = defaultdict(dict)  # by the id of a container, its stale children
    unvisited = list(stale.values())
    while unvisited:
        child = unvisited.pop()
        for parent, key in uses[id(child)]:
            inner[id(parent)][key] = child
            if id(parent) not in stale:
                stale[id(parent)] = parent
                unvisited.append(parent)

    # Dicts and lists are copied first and filled last, so that a cycle can lead back to them.
    copies = {at: rebuilt(old, {}, plain=plain) for at, old in stale.items() if not isinstance(old, tuple)}
    for at, old in stale.items():
        if not isinstance(old, tuple):
            _assign(copies[at], _new_values(old, changes, inner, copies))
    return _copy_of(root, changes, inner, copies)


def _new_values(old: Any, changes: Any, inner: Any, copies: dict[int, Any]) -> dict[Any, Any]:
    children = {key: _copy_of(child, changes, inner, copies) for key, child in inner[id(old)].items()}
    return {**changes[id(old)], **children}


def _copy_of(old: Any, changes: Any, inner: Any, copies: dict[int, Any]) -> Any:
    if id(old) not in copies:  # a tuple, which can be made only after its members
        copies[id(old)] = rebuilt(old, _new_values(old, changes, inner, copies))
    return copies[id(old)]


def rebuilt(container: Any, changes: Mapping[Any, Any], *, plain: bool = False) -> Any:
    """A shallow copy of a container, `_metadata` included, with some values replaced.

    With `plain`, an unknown subclass of dict or list, which may be read-only, becomes a plain one.
    """
    if isinstance(container, tuple):
        values = [changes.get(position, value) for position, value in enumerate(container)]
        return type(container)(*values) if hasattr(container, "_fields") else type(container)(values)
    if plain and type(container) not in _STANDARD:
        result = {**container} if isinstance(container, dict) else [*container]
    else:
        result = copy.copy(container)
    _assign(result, changes)
    return result


def _assign(container: Any, changes: Mapping[Any, Any]) -> None:
    for key, value in changes.items():
        if value is LEFT_OUT:
            del container[key]
        else:
            container[key] = value
