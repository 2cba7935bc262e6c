"""Laying out a sharded folder, with `torch.distributed.checkpoint` planning which rank writes what."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from ..._core import compat
from ..._storage.atomic_folder import Naming, new_save_id
from ..._storage.checksums import crc32
from ..._transfer.layout import FolderLayout, Layout, Record
from ..._transfer.lazy import Gathered, LiveCast
from ..._transfer.views import live_cast
from .. import parts
from ..draft import Draft, Output
from ..pickling import pickler
from .dcp_outline import Flat
from .torch_zip_writer import zip_of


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
        name, chunks, places, start = f"{save_id}_{ranks.rank}{parts.CHUNKS_SUFFIX}", [], {}, 0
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
        {name: chunks}, Naming(save_id, parts.METADATA, (parts.CHUNKS_SUFFIX, parts.OUTLINE_SUFFIX))
    )

    everywhere = {index: place for each in ranks.collect(places) for index, place in each.items()}
    with ranks.together():
        if ranks.is_first:
            index = pickle.dumps(_completed(metadata, everywhere, flat, save_id), 4)
            whole = pickler.dump(
                {**outline, "metadata_crc32": crc32(index)}, draft.protocol, draft.substitute
            )
            layout.files[save_id + parts.OUTLINE_SUFFIX] = [outline_zip := zip_of(whole, draft)]
            layout.amend = outline_zip.amend
            layout.files[parts.METADATA] = [Layout([Record(index, len(index))])]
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
