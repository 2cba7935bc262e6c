"""State that each rank has its own of: finding what differs, and storing it once for each rank.

That is the state of anything but a module or an optimizer. Those are the first rank's, unless they are sharded.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .._errors import CheckpointError, dotted, quoted
from .._formats.pickling import pickler
from .._nests import is_nest, map_nest, members, walk_nest
from .._ranks import BY_RANK, Ranks
from .._state.randomness import RandomState
from .._tree import KeyPath, Lazy


def with_each_ranks_own(root: Any, stateful: Mapping[KeyPath, Any], ranks: Ranks) -> Any:
    """Collective. On the first rank, the nest with every rank's value wherever they differ."""
    objects = {path: obj for path, obj in stateful.items() if not isinstance(obj, (nn.Module, Optimizer))}
    if ranks.size == 1 or not objects:
        return root
    with ranks.together():
        states = _States(root, stateful)
        digests = dict(each for path in objects for each in states.digests(path))
    everyone, differing = ranks.collect(digests), []
    with ranks.together():
        if ranks.is_first:
            loaders = {path for path, obj in objects.items() if isinstance(obj, DataLoader)}
            differing = _differing(everyone, loaders)
    differing = ranks.from_first(differing)
    with ranks.together():
        own = [states.own(path) for path in differing]
    if not (everyone := ranks.collect(own)):
        return root
    new = {}
    for path, *values in zip(differing, *everyone):
        if isinstance(objects.get(path), RandomState):  # its state is by rank already
            new[path] = {"ranks": dict(sorted(pair for state in values for pair in state["ranks"].items()))}
        else:
            new[path] = {BY_RANK: dict(zip(ranks.members, values))}
    on_the_way = {id(_at(root, path[:depth])) for path in new for depth in range(len(path))}
    return map_nest(
        lambda path, old: new.get(path, old), root, enter=lambda v: id(v) in on_the_way, scalars=True
    )


def _at(root: Any, path: KeyPath) -> Any:
    for key in path:
        root = root[key]
    return root


class _States:
    """This rank's states, cut into parts that can each be stored once or for every rank.

    A container of tensors is cut into its members, so that one buffer which differs does not multiply them all.
    """

    def __init__(self, root: Any, stateful: Mapping[KeyPath, Any]) -> None:
        self._root, self._stateful = root, stateful
        self._holders = {path[:depth] for path in stateful for depth in range(len(path))}
        self._seen: set[int] = set()

    def _is_common(self, path: KeyPath, value: Any) -> bool:
        """Whether it holds something that can be stored only once: a sharded tensor, or another object's state."""
        return path in self._holders or any(isinstance(item, Lazy) for _, item in walk_nest(value))

    def digests(self, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
        """For each part, parents first, something that is equal on two ranks only if the part is."""
        value = _at(self._root, path)
        if isinstance(value, Lazy) or id(value) in self._seen:
            yield path, None
            return
        plain = type(value) in (dict, OrderedDict, list, tuple)
        with_tensors = plain and any(isinstance(item, Tensor) for _, item in walk_nest(value))
        if not with_tensors and not (is_nest(value) and self._is_common(path, value)):
            yield path, pickler.fingerprint({dotted(path): value})  # under its name, for an error to use
            return
        self._seen.add(id(value))
        yield path, [key for key, _ in members(value)]
        for key, _ in members(value):
            if (*path, key) not in self._stateful:
                yield from self.digests((*path, key))

    def own(self, path: KeyPath) -> Any:
        """A part, to be sent to the first rank."""
        if self._is_common(path, value := _at(self._root, path)):
            raise CheckpointError(
                f"{quoted(dotted(path))} has other keys on other ranks, beside state that they share. Give every "
                "rank the same keys there."
            )
        return map_nest(lambda _, item: item.detach().cpu() if _is_on_device(item) else item, value)


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _differing(digests: Sequence[Mapping[KeyPath, Any]], always: set[KeyPath]) -> list[KeyPath]:
    """The outermost parts that are not the same on every rank."""
    found: dict[KeyPath, None] = {}
    for path, digest in digests[0].items():
        inside = any(path[:depth] in found for depth in range(len(path)))
        if not inside and (path in always or any(other.get(path) != digest for other in digests)):
            found[path] = None
    return list(found)
