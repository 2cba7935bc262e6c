"""Laying out a sharded folder: flat, for torch's format, and with our outline, which keeps the nesting.

`torch.distributed.checkpoint` plans which rank writes what.
"""

from __future__ import annotations

import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from ..._core import compat
from ..._core.errors import CheckpointError, dotted, quoted
from ..._core.nests import map_nest, members, walk_nest
from ..._core.tree import KeyPath, Lazy, extent
from ..._storage.atomic_folder import Naming, new_save_id
from ..._storage.checksums import crc32
from ..._transfer.layout import FolderLayout, Layout, Record
from ..._transfer.lazy import Gathered, LiveCast, Values, home_of
from ..._transfer.views import MemoryRanges, live_cast, overlapping, view_key
from .. import signatures
from ..draft import Draft, Output
from ..pickling import pickler
from . import dcp
from .torch_zip_writer import zip_of

# How many entries are listed again, for torch's reader, because their container is shared.
_MOST_REPEATS = 100_000


def lay_out(draft: Draft) -> Output:
    """Collective. Gives each rank its file of chunks, and the first rank the outline and the metadata too."""
    ranks, planner = draft.ranks, DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with ranks.together():
        flat = Flat(draft.root)
        values = _own_tensors(flat)
        if ranks.is_first:
            outline, pickled = flat.outline(draft)
            values |= dict.fromkeys(flat.others)  # the planner needs only to know that they are no tensors
        planner.set_up_planner(values, is_coordinator=ranks.is_first)
        offer = planner.create_local_plan(), _fingerprints(flat, ranks.size, draft.digests)

    offers, shares = ranks.collect(offer), []
    with ranks.together():
        if ranks.is_first:
            plans, metadata = planner.create_global_plan(_without_odd_copies(offers, flat))
            save_id = new_save_id()
            shares = [(save_id, plan) for plan in plans]

    save_id, plan = ranks.deal(shares)
    with ranks.together():
        name, chunks, places, start = f"{save_id}_{ranks.rank}{signatures.CHUNKS_SUFFIX}", [], {}, 0
        for item in plan.items:
            key = item.index.fqn
            value = flat.others[key] if key in flat.others else planner.resolve_data(item)
            if key in flat.tensors and isinstance(value, Tensor) and value.dtype != flat.tensors[key].dtype:
                value = live_cast(value, flat.tensors[key].dtype)
            if key in flat.others:
                chunk = pickler.dump(value, draft.protocol, draft.substitute, draft.watched)
            else:
                label = draft.watched.get(id(flat.tensors[key]))
                chunk = pickler.dump(value, watched=label and {id(value): label})
            chunks.append(zip_of(chunk))
            size = chunks[-1].nbytes + len(chunks[-1].trailer())
            places[item.index] = compat.dcp_storage_info(name, start, size)
            start += size
    layout = FolderLayout(
        {name: chunks},
        Naming(save_id, signatures.METADATA, (signatures.CHUNKS_SUFFIX, signatures.OUTLINE_SUFFIX)),
    )

    everywhere = {index: place for each in ranks.collect(places) for index, place in each.items()}
    with ranks.together():
        if ranks.is_first:
            index = pickle.dumps(_completed(metadata, everywhere, flat, save_id), 4)
            whole = pickler.dump(
                {**outline, "metadata_crc32": crc32(index)}, draft.protocol, draft.substitute
            )
            layout.files[save_id + signatures.OUTLINE_SUFFIX] = [outline_zip := zip_of(whole, draft)]
            layout.amend = outline_zip.amend
            layout.files[signatures.METADATA] = [Layout([Record(index, len(index))])]
    return Output(layout, whole.foreign, pickled.separated) if ranks.is_first else Output(layout)


def _own_tensors(flat: Flat) -> dict[str, Any]:
    """The tensors, or parts of tensors, that this rank could write, before any cast."""
    own = {}
    for name, tensor in flat.tensors.items():
        if isinstance(tensor, Tensor):
            own[name] = compat.data_of(tensor)
        elif isinstance(tensor, LiveCast):
            own[name] = tensor.tensor
        elif isinstance(tensor, Gathered) and tensor.local is not None:
            own[name] = tensor.local
    return own


def _fingerprints(flat: Flat, size: int, known: Mapping[int, Any]) -> dict[str, Any]:
    """For each tensor or shard that another rank may have too, something that is equal only if their copies are."""
    found = {}
    if size > 1:
        for name, tensor in flat.tensors.items():
            if id(tensor) in known:
                found[name] = known[id(tensor)]
            elif isinstance(tensor, Tensor):
                found[name] = pickler.fingerprint(compat.data_of(tensor))
            elif isinstance(tensor, LiveCast):
                found[name] = pickler.fingerprint(tensor.tensor)
            elif (
                isinstance(tensor, Gathered)
                and compat.is_dtensor(part := tensor.local)
                and _has_replicas(part, size)
            ):
                found[name] = pickler.fingerprint(compat.local_part(part).detach())
    return found


def _has_replicas(sharded: Any, size: int) -> bool:
    return sharded.device_mesh.size() < size or any(
        placement.is_replicate() for placement in sharded.placements
    )


def _without_odd_copies(offers: Sequence[tuple[SavePlan, Mapping[str, Any]]], flat: Flat) -> list[SavePlan]:
    """The lowest rank that has a chunk says what it holds. Others share the writing only if their copy is equal."""
    lowest: dict[Any, Any] = {}

    def is_equal(item: WriteItem, fingerprints: Mapping[str, Any]) -> bool:
        name = item.index.fqn
        chunk = name, item.index.offset if item.type is WriteItemType.SHARD else None
        return bool(lowest.setdefault(chunk, fingerprints.get(name)) == fingerprints.get(name))

    known = flat.tensors.keys() | flat.others.keys()
    return [
        replace(plan, items=[item for item in plan.items if item.index.fqn in known and is_equal(item, own)])
        for plan, own in offers
    ]


def _completed(metadata: Metadata, places: dict[Any, Any], flat: Flat, save_id: str) -> Metadata:
    """The planner's metadata, with where each chunk lies. All the names of a tied set lead to the same chunks."""
    aliases: dict[str, list[str]] = {}
    for alias, first in flat.aliases.items():
        aliases.setdefault(first, []).append(alias)
    for index, place in list(places.items()):
        places |= {replace(index, fqn=alias): place for alias in aliases.get(index.fqn, ())}
    described: dict[str, Any] = metadata.state_dict_metadata
    for name, tensor in flat.tensors.items():
        described[name].properties.dtype = tensor.dtype
    metadata.state_dict_metadata = {name: described[flat.aliases.get(name, name)] for name in flat.paths}
    metadata.planner_data, metadata.storage_data = flat.paths, places
    metadata.storage_meta = StorageMeta(save_id=save_id)
    compat.stamp_dcp_version(metadata)
    return metadata


class Flat:
    """Every value of a nest, under a name of its own.

    Attributes:
        paths: For each name, the path by which torch's reader puts the nest together again.
        tensors: The dense tensors, each tied set once, under its first name.
        aliases: For each later name of a tied set, or of one other object, its first.
        others: The values that are no dense tensors.
    """

    def __init__(self, root: Any) -> None:
        if not isinstance(root, dict):
            raise CheckpointError(
                f"a sharded folder holds a dict or a module's state, not a {type(root).__name__}. Put it in a dict."
            )
        self.paths: dict[str, KeyPath] = {}
        self.tensors: dict[str, Values] = {}
        self.aliases: dict[str, str] = {}
        self.others: dict[str, Any] = {}
        self._named: dict[int, tuple[str, Values]] = {}  # by id, each tensor object and its first name
        firsts: dict[Hashable, str] = {}
        for path, value in _leaves(root):
            name = self._name(path)
            if dense := _is_dense(value):
                self._named.setdefault(id(value), (name, value))
            if (first := firsts.setdefault(view_key(value) if dense else id(value), name)) != name:
                self.aliases[name] = first
            else:
                (self.tensors if dense else self.others)[name] = value

    def _name(self, path: KeyPath) -> str:
        """The dotted path. If that is taken, as `1` takes the name of `"1"`, a number is added."""
        name = dotted(path)
        while name in self.paths:
            suffix = f"~{len(self.paths)}"
            name += suffix
            if type(path[-1]) is str:
                path = (*path[:-1], path[-1] + suffix)
        self.paths[name] = path
        return name

    def outline(self, draft: Draft) -> tuple[dict[str, Any], pickler.Pickled]:
        """The outline and its pickle.

        Chunks cannot share a part of their memory, with each other or with a tensor in a tuple or an object.
        A tensor that does stays in the outline, and its chunk serves torch's reader alone.
        """
        live = [tensor for _, tensor in self._named.values() if isinstance(tensor, Tensor)]
        staying = {id(tensor) for tensor in live if type(tensor) not in (Tensor, nn.Parameter)}
        for group in overlapping(live, lambda tensor: tensor):
            if len(set(map(view_key, group))) > 1:
                staying.update(map(id, group))
        while True:  # a tensor that stays may bring others into the outline, in its attributes
            outline = self._with_markers(draft.root, staying)
            # Its entries are pickled as the root, so that an error names them as the caller does.
            pickled = pickler.dump(outline["state"], draft.protocol, draft.substitute)
            records = [*pickled.storages, *pickler.dump(outline.get("details")).storages]
            inside = MemoryRanges(each.payload for each in records if isinstance(each.payload, Tensor))
            sharing = {id(tensor) for tensor in live if id(tensor) not in staying and inside.touches(tensor)}
            if not sharing:
                return outline, pickled
            staying |= sharing

    def _with_markers(self, root: Any, staying: set[int]) -> dict[str, Any]:
        details: dict[str, tuple[bool, bool, Any]] = {}

        def marker(_: KeyPath, value: Any) -> Any:
            if id(value) not in self._named or id(value) in staying:
                return value
            name = self._named[id(value)][0]
            if any(own := _details(value)):
                details[name] = own
            elif name in self.aliases and not any(_details(self.tensors[self.aliases[name]])):
                name = self.aliases[name]
            return dcp.MARKER, name, str(home_of(value))

        state = map_nest(marker, root, enter=_takes_markers)
        for path, value in walk_nest(state):
            if isinstance(value, Lazy):
                raise CheckpointError(
                    f"{quoted(dotted(path))} is a sharded tensor in a tuple or a dict of its own kind, which this "
                    "format cannot hold. Use a list or a plain dict."
                )
        return {"state": state, "details": details} if details else {"state": state}


def _is_dense(value: Any) -> bool:
    """Whether a value becomes chunks. An expanded tensor does not, as chunks would store every repeat."""
    if not isinstance(value, Tensor):
        return isinstance(value, Lazy)
    if not compat.has_dense_values(value):
        return False
    return value.numel() <= extent(value.shape, value.stride())


def _details(tensor: Values) -> tuple[bool, bool, Any]:
    """Whether it is a parameter, whether it requires a gradient, and its attributes."""
    if isinstance(tensor, Lazy):
        return tensor.parameter, tensor.requires_grad, None
    return isinstance(tensor, nn.Parameter), tensor.requires_grad, dict(vars(tensor)) or None


def _takes_markers(value: Any) -> bool:
    """Whether a container is set and pickled as the standard ones are, so that a marker can be found again."""
    if not isinstance(value, dict):
        return type(value) is list
    standard = next(cls for cls in (OrderedDict, defaultdict, dict) if isinstance(value, cls))
    methods = ("__setitem__", "__reduce__", "__reduce_ex__")
    return all(getattr(type(value), name) is getattr(standard, name) for name in methods)


def _leaves(root: dict[Any, Any]) -> Iterator[tuple[KeyPath, Any]]:
    """The values under the paths that torch's own flattening gives them, in which a dict's keys are text."""
    entered, repeats_left = {id(root)}, _MOST_REPEATS
    stack: list[tuple[Any, KeyPath, Iterator[Any]]] = [(root, (), iter(root.items()))]
    while stack:
        parent, at, rest = stack[-1]
        for key, value in rest:
            path = (*at, str(key) if isinstance(parent, dict) else key)
            if not _is_flattened(value):
                yield path, value
                continue
            if id(value) in entered:
                repeats_left -= len(value) * len(path)
                if repeats_left < 0 or any(value is outer for outer, _, _ in stack):
                    continue
            entered.add(id(value))
            stack.append((value, path, iter(members(value))))
            break
        else:
            stack.pop()


def _is_flattened(value: Any) -> bool:
    """Any dict is, and so is a list that leads to a dict or a tensor."""
    if type(value) is not list:
        return isinstance(value, dict)
    inside = walk_nest(value, lambda item: type(item) is list)
    return any(isinstance(item, (dict, Tensor, Lazy)) for _, item in inside)
