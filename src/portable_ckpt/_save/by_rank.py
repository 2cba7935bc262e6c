"""State that each rank has its own of: finding what differs, and storing it for each rank.

That is the state of anything but a module or an optimizer, which are the first rank's unless they are sharded.
The first rank's values stay in their places, for any reader. The other ranks' go beside them.
"""

from __future__ import annotations

import functools
import io
import operator
import pickle
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .._errors import CheckpointError, dotted, quoted
from .._formats.draft import Draft
from .._formats.kinds.torch_zip_writer import zip_of
from .._formats.pickling import pickler
from .._nests import is_nest, map_nest, members, walk_nest
from .._ranks import BY_RANK
from .._state.randomness import RandomState
from .._storage.progress import Progress
from .._transfer.writing import write_to_stream
from .._tree import SCALARS, KeyPath, Lazy


def with_own_states(draft: Draft, stateful: Mapping[KeyPath, Any]) -> Draft:
    """Collective. On the first rank, the draft with every rank's values wherever they differ."""
    objects = {path: obj for path, obj in stateful.items() if not isinstance(obj, (nn.Module, Optimizer))}
    if draft.ranks.size == 1:
        return draft
    if listed := {path: obj for path, obj in objects.items() if isinstance(obj, (RandomState, DataLoader))}:
        draft = _with_listed(draft, listed)
    if others := [path for path in objects if not any(path[:end] in listed for end in range(len(path) + 1))]:
        draft = _with_differences(draft, others, stateful)
    return draft


def _with_listed(draft: Draft, objects: Mapping[KeyPath, Any]) -> Draft:
    """Random state and data loaders always differ, and their entries list the ranks."""
    ranks, states = draft.ranks, [_at(draft.root, path) for path in objects]
    with ranks.together():
        own = pickle.dumps(states)
    everyone, merged = ranks.collect(own), {}
    with ranks.together():
        for obj, state, *values in (
            zip(objects.values(), states, *map(pickle.loads, everyone)) if everyone else ()
        ):
            if isinstance(obj, RandomState):
                merged[id(state)] = {
                    "ranks": dict(sorted(pair for each in values for pair in each["ranks"].items()))
                }
            else:
                merged[id(state)] = {BY_RANK: dict(zip(ranks.members, values))}
    return replace(draft, root=map_nest(lambda _, value: merged.get(id(value), value), draft.root))


def _with_differences(draft: Draft, objects: Sequence[KeyPath], stateful: Mapping[KeyPath, Any]) -> Draft:
    ranks, states = draft.ranks, _States(draft, stateful)
    with ranks.together():
        digests = dict(each for path in objects for each in states.digests(path, set()))
    differing = ranks.from_first(_differing(ranks.collect(digests)))
    if not differing:
        return draft
    with ranks.together():
        parts, stream = [(path, states.own(path)) for path in differing], io.BytesIO()
        if not ranks.is_first:
            write_to_stream(zip_of(pickler.dump(parts, draft.protocol, draft.substitute)), stream, Progress())
    own_states = dict(zip(ranks.members[1:], ranks.collect(stream.getvalue())[1:]))
    above = {path[:end] for path in differing for end in range(len(path) + 1)}
    by_rank = {path: ranks.size for path in objects if path in above}
    return replace(
        draft, manifest=replace(draft.manifest, ranks=ranks.members, by_rank=by_rank), own_states=own_states
    )


def _at(root: Any, path: KeyPath) -> Any:
    return functools.reduce(operator.getitem, path, root)


class _States:
    """This rank's states, cut into parts that can each be stored once or for every rank.

    A container of tensors is cut into its members, so that one buffer which differs does not multiply them all.
    """

    def __init__(self, draft: Draft, stateful: Mapping[KeyPath, Any]) -> None:
        self._draft, self._stateful = draft, stateful
        self._holders = {path[:depth] for path in stateful for depth in range(len(path))}

    def _is_common(self, path: KeyPath, value: Any) -> bool:
        """Whether it holds something that can be stored only once: a sharded tensor, or another object's state."""
        return path in self._holders or any(isinstance(item, Lazy) for _, item in walk_nest(value))

    def digests(self, path: KeyPath, entered: set[int]) -> Iterator[tuple[KeyPath, Any]]:
        """For each part, parents first, something that is equal on two ranks only if the part is."""
        value = _at(self._draft.root, path)
        common = self._is_common(path, value)
        if id(value) not in entered and is_nest(value) and (common or _is_plain_with_tensors(value)):
            entered.add(id(value))
            yield path, [repr(key) for key, _ in members(value)]
            for key, _ in members(value):
                if (*path, key) not in self._stateful:
                    yield from self.digests((*path, key), entered)
        elif not common:  # under its name, for an error to use
            yield (
                path,
                pickler.fingerprint({dotted(path): value}, self._draft.protocol, self._draft.substitute),
            )

    def own(self, path: KeyPath) -> Any:
        if self._is_common(path, value := _at(self._draft.root, path)):
            raise CheckpointError(
                f"{quoted(dotted(path))} has other keys on other ranks, beside state that they share. Give every "
                "rank the same keys there."
            )
        return value


def _is_plain_with_tensors(value: Any) -> bool:
    plain = type(value) in (dict, OrderedDict, list, tuple) and all(
        type(key) in SCALARS for key, _ in members(value)
    )
    return plain and any(isinstance(item, Tensor) for _, item in walk_nest(value))


def _differing(digests: Sequence[Mapping[KeyPath, Any]]) -> list[KeyPath]:
    """The outermost parts that are not the same on every rank."""
    found: dict[KeyPath, None] = {}
    for path, digest in digests[0].items() if digests else ():
        inside = any(path[:depth] in found for depth in range(len(path)))
        if not inside and any(other.get(path) != digest for other in digests):
            found[path] = None
    return list(found)
