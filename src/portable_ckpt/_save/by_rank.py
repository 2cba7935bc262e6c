"""State that differs between ranks: finding it, and storing it for each rank.

The first rank's values stay in their places, for any reader. The other ranks' values are stored beside them.
"""

from __future__ import annotations

import functools
import io
import operator
import pickle
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from .._core import compat
from .._core.errors import CheckpointError, dotted, quoted
from .._core.nests import is_nest, map_nest, members, walk_nest
from .._core.tree import SCALARS, KeyPath, Lazy
from .._devices import rank_and_size
from .._formats.draft import Draft
from .._formats.manifest import Manifest, Savers
from .._formats.pickling import pickler
from .._formats.torch.torch_zip_writer import zip_of
from .._ranks import BY_RANK, digest
from .._state import wrappers
from .._state.capture import Capture
from .._state.randomness import Generator, RandomState
from .._storage.progress import Progress
from .._transfer.detaching import StagingMemory, detached
from .._transfer.layout import checksums_of
from .._transfer.lazy import Gathered
from .._transfer.writing import write_to_stream

_STREAMS = (DataLoader, Dataset, Sampler, Generator)  # each rank usually has its own


def note_lone_rank(manifest: Manifest, capture: Capture) -> None:
    """For a save without `group=`: record whose streams these are, so that a load on another rank can warn."""
    rank, size = rank_and_size()
    if size > 1 and (paths := [path for path, obj in capture.stateful.items() if isinstance(obj, _STREAMS)]):
        manifest.savers = Savers((rank,), size)
        manifest.by_rank = dict.fromkeys(paths, manifest.savers)


def with_own_states(draft: Draft, capture: Capture) -> Draft:
    """Collective. On the first rank, the draft with every rank's values wherever they differ."""
    if draft.ranks.size == 1:
        return draft
    listed = {
        path: obj for path, obj in capture.stateful.items() if isinstance(obj, (RandomState, DataLoader))
    }
    if listed:
        draft = _with_listed(draft, listed)
    with draft.ranks.together(slow=True):
        sharded = (path for path, value in walk_nest(capture.root) if compat.is_dtensor(value))
        gathered = (path for path, value in walk_nest(draft.root) if isinstance(value, Gathered))
        common = {*listed, *sharded, *gathered, *_broadcast_buffers(capture, draft.ranks.members)}
        parts = _Parts(draft, common, capture.stateful)
    draft = replace(draft, digests=parts.tensor_digests)
    if not draft.ranks.odd_one_out(digest(*parts.digests.values())):
        return draft
    differing = draft.ranks.from_first(_differing(draft.ranks.collect(parts.digests)))
    return _with_differences(draft, differing, parts, capture.stateful) if differing else draft


def _with_listed(draft: Draft, objects: Mapping[KeyPath, Any]) -> Draft:
    """Random state and data loaders always differ, and their entries list the ranks."""
    ranks, states = draft.ranks, [_at(draft.root, path) for path in objects]
    with ranks.together():
        own = pickle.dumps(states)
    everyone, merged = ranks.collect(own), {}
    with ranks.together():
        if everyone:
            for obj, state, *values in zip(objects.values(), states, *map(pickle.loads, everyone)):
                if isinstance(obj, RandomState):
                    merged[id(state)] = {
                        "ranks": dict(sorted(pair for each in values for pair in each["ranks"].items()))
                    }
                else:
                    merged[id(state)] = {BY_RANK: dict(zip(ranks.members, values))}
    return replace(draft, root=map_nest(lambda _, value: merged.get(id(value), value), draft.root))


def _broadcast_buffers(capture: Capture, ranks: Collection[int]) -> Iterator[KeyPath]:
    """The buffers that DDP overwrites with the first rank's before each forward, such as BatchNorm's statistics."""
    for path, module in capture.modules.items():
        places = list(wrappers.places(module))
        synced = {id(buffer) for place in places for buffer in compat.synced_buffers(place.module, ranks)}
        for place in places:
            for name, tensor, _ in compat.own_tensors(place.module):
                if id(tensor) in synced:
                    yield (*path, place.prefix + name)


def _with_differences(
    draft: Draft, differing: Sequence[KeyPath], parts: _Parts, objects: Collection[KeyPath]
) -> Draft:
    ranks, stream, copy = draft.ranks, io.BytesIO(), None
    with ranks.together(slow=True):
        values = [(path, parts.own(path)) for path in differing]
        if not ranks.is_first:
            # This rank's optimizers may list other parameters than the first rank's do.
            names = {path: groups for path, groups in draft.manifest.optimizers.items() if path in differing}
            own = Draft(values, Manifest(optimizers=names))
            copy = zip_of(pickler.dump(values, draft.protocol, draft.substitute, draft.watched), own)
            detached(None, lambda: copy, StagingMemory())
            write_to_stream(copy, stream, Progress())
    own_states = dict(zip(ranks.members[1:], ranks.collect(stream.getvalue())[1:]))
    savers = Savers(tuple(ranks.members), rank_and_size()[1])
    by_rank = dict.fromkeys((_owner(path, objects) for path in differing), savers)
    manifest = replace(draft.manifest, savers=savers, by_rank=by_rank)
    return replace(draft, manifest=manifest, own_states=own_states, own_copy=copy)


def _owner(path: KeyPath, objects: Collection[KeyPath]) -> KeyPath:
    """The path of the innermost object whose state holds a part. A plain value stands for itself."""
    return next((path[:end] for end in range(len(path), -1, -1) if path[:end] in objects), path)


def _at(root: Any, path: KeyPath) -> Any:
    return functools.reduce(operator.getitem, path, root)


class _Parts:
    """This rank's state, cut into parts that can each be stored once or for every rank.

    A container of tensors is cut into its members, so that one buffer which differs does not multiply them all.

    Args:
        common: The values that are stored once, whatever each rank has in their place.
        objects: Where the states of objects lie.

    Attributes:
        digests: For each part, parents first, something that is equal on two ranks only if the part is.
        tensor_digests: The same for the plain tensors, by their ids.
    """

    def __init__(self, draft: Draft, common: Collection[KeyPath], objects: Collection[KeyPath]) -> None:
        self._draft, self._common = draft, common
        self._holders = {path[:depth] for path in (*common, *objects) for depth in range(len(path))}
        self._entered: set[int] = set()
        self._tensors: dict[KeyPath, Tensor] = {}
        self.digests: dict[KeyPath, Any] = {}
        self._add((), draft.root)
        distinct = {id(tensor): tensor for tensor in self._tensors.values()}
        checksums = checksums_of([tensor.detach() for tensor in distinct.values()])
        self.tensor_digests = {
            at: (str(tensor.dtype), tuple(tensor.shape), checksum)
            for (at, tensor), checksum in zip(distinct.items(), checksums)
        }
        self.digests |= {path: self.tensor_digests[id(tensor)] for path, tensor in self._tensors.items()}

    def _add(self, path: KeyPath, value: Any) -> None:
        draft = self._draft
        if path in self._common:
            return
        if _is_plain_tensor(value):
            self._tensors[path], self.digests[path] = value, None
        elif is_nest(value) and (id(value) in self._entered or path in self._holders or _is_divisible(value)):
            self.digests[path] = [repr(key) for key, _ in members(value)], draft.manifest.optimizers.get(path)
            if id(value) not in self._entered:
                # A load changes a dict or a list in place, for all its paths.
                if not isinstance(value, tuple):
                    self._entered.add(id(value))
                for key, item in members(value):
                    self._add((*path, key), item)
        else:  # under its name, for an error to use
            fingerprint = pickler.fingerprint({dotted(path): value}, draft.protocol, draft.substitute)
            self.digests[path] = fingerprint, draft.manifest.optimizers.get(path)

    def own(self, path: KeyPath) -> Any:
        value = _at(self._draft.root, path)
        if path in self._holders or any(isinstance(item, Gathered) for _, item in walk_nest(value)):
            raise CheckpointError(
                f"{quoted(dotted(path) or 'The state')} has other keys on other ranks, beside state that they share. "
                "Give every rank the same keys there."
            )
        return value


def _is_plain_tensor(value: Any) -> bool:
    if type(value) not in (Tensor, nn.Parameter) or vars(value):
        return False
    return compat.has_memory(value) and not (compat.holds_no_data(value) or value.is_conj() or value.is_neg())


def _is_divisible(container: Any) -> bool:
    """Whether it holds tensors or modules, and its members have paths that every rank spells alike."""
    plain = type(container) in (dict, OrderedDict, list, tuple) and all(
        type(key) in SCALARS for key, _ in members(container)
    )
    return plain and any(isinstance(item, (Tensor, Lazy, nn.Module)) for _, item in walk_nest(container))


def _differing(digests: Sequence[Mapping[KeyPath, Any]]) -> list[KeyPath]:
    """The outermost parts that are not the same on every rank."""
    found: dict[KeyPath, None] = {}
    if digests:
        for path, first in digests[0].items():
            inside = any(path[:depth] in found for depth in range(len(path)))
            if not inside and any(other.get(path) != first for other in digests):
                found[path] = None
    return list(found)
