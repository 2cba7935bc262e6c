"""One file for each rank, as verl saves FSDP: `model_world_size_N_rank_R.pt`, and the like for the rest of the run.

Each is a plain `torch.save` of that rank's state dict. A pickled `DTensor` has its placements, and the rank's
coordinates in its mesh. A pickled `ShardedTensor` has the offsets of its shards.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from ..._core.errors import FormatError, damaged, dotted, listing, quoted
from ..._core.limits import exceeded
from ..._core.tree import KeyPath, Lazy, Shape, TensorRef, Tile, TiledRef, WrapperRef, blobs_in
from ..._transfer.pieces import part_of_blob
from ..folder import Folder
from ..opened import Contents, Kind, ReadState
from ..pickling.torch_values import index, require, sizes
from ..signatures import PER_RANK_FILE
from ..tiling import check_cover, joined_subclass, unjoinable

_DEEPEST = 100
_SAMPLE = 4096

Shards = list[tuple[Shape, Any]]  # each with its offsets


def matches(folder: Folder) -> bool:
    return any(name.startswith("model") and PER_RANK_FILE.fullmatch(name) for name in folder)


def open_folder(folder: Folder) -> Contents:
    found = {(match[1], int(match[2])) for name in folder if (match := PER_RANK_FILE.fullmatch(name))}
    counts = sorted(count for kind, count in found if kind == "model")
    if len(counts) > 1 or not counts[0]:
        raise FormatError(
            f"it has the files of runs on {listing(counts)} ranks. Move all but one run's away."
        )

    def files(kind: str) -> list[str]:
        return [f"{kind}_world_size_{counts[0]}_rank_{rank}.pt" for rank in range(counts[0])]

    contents = joined(folder, files("model"))
    if ("optim", counts[0]) in found:
        contents.beside["optimizer"] = partial(joined, folder, files("optim"))
    if ("extra_state", counts[0]) in found:
        contents.beside["scheduler"] = partial(_extra, folder, files("extra_state")[:1], "lr_scheduler")
        contents.beside["rng"] = partial(_extra, folder, files("extra_state"), "rng")
    return contents


def _extra(folder: Folder, names: list[str], key: str) -> Contents:
    parts = [folder.part(name) for name in names]
    for name, part in zip(names, parts):
        require(isinstance(part.root, dict) and key in part.root, f"its file {quoted(name)} has no {key}")
    values = [part.root[key] for part in parts]
    root = {"ranks": dict(enumerate(values))} if key == "rng" else values[0]
    return Contents(Kind.TORCH_ZIP, root, checksummed=all(part.checksummed for part in parts))


def joined(folder: Folder, names: Sequence[str]) -> Contents:
    """The whole of what these files, one for each rank, hold between them."""
    with folder.context.only_names_of(lambda: root):
        parts, joiner = [folder.part(name) for name in names], _Joiner(folder.context, names)
        try:
            root = joiner.join([part.root for part in parts], ())
        except FormatError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise damaged("its files do not describe their shards as torch does") from error
    if joiner.differing and not joiner.tilings:
        raise FormatError(
            f"{quoted(names[0])} and its like differ in {listing(joiner.differing, 3)}, and do not say where each "
            "rank's part belongs. Load them with the code that saved them, and save that with group=."
        )
    contents = Contents(Kind.PER_RANK, root, checksummed=all(part.checksummed for part in parts))
    contents.members = [blob for part in parts for blob in blobs_in(part.root)]
    if joiner.differing:
        contents.caveats.append(f"where ranks differ, the first one's is taken: {listing(joiner.differing)}")
    return contents


class _Joiner:
    """Makes one tree of the trees of all ranks.

    Attributes:
        differing: The tensors that are not sharded, and yet not the same on every rank.
        tilings: The tiles of each sharded tensor, by where they lie. Tensors that share them are tied.
    """

    def __init__(self, context: ReadState, files: Sequence[str]) -> None:
        self._context, self._files = context, files
        self.differing: list[str] = []
        self.tilings: dict[Hashable, tuple[Tile, ...]] = {}

    def join(self, nodes: list[Any], path: KeyPath) -> Any:
        first, name = nodes[0], dotted(path)
        self._context.count(len(nodes))
        if len(path) > _DEEPEST:
            raise exceeded(self._context.limits, "depth", "it is nested too deeply")
        for file, node in zip(self._files, nodes):
            if _outline(node) != _outline(first):
                raise FormatError(
                    f"{quoted(file)} and {quoted(self._files[0])} differ in {quoted(name) if path else 'their keys'}. "
                    "They are of different saves, or the stages of a pipeline, which cannot be joined."
                )
        if type(first) in (dict, OrderedDict):
            whole = type(first)(
                (key, self.join([node[key] for node in nodes], (*path, key))) for key in first
            )
            if type(first) is OrderedDict:
                vars(whole).update(vars(first))
            return whole
        if type(first) in (list, tuple):
            return type(first)(self.join(list(each), (*path, at)) for at, each in enumerate(zip(*nodes)))
        if _class_of(first) == "DTensor":
            return self._tensor(name, first, _dtensor_shards(name, nodes))
        if _class_of(first) == "ShardedTensor":
            shards = (_fields(shard.state) for node in nodes for shard in node.attributes[0])
            places = [
                (sizes(_fields(each["metadata"].state)["shard_offsets"]), each["tensor"]) for each in shards
            ]
            return self._tensor(name, first, places)
        if isinstance(first, Lazy) and len(set(map(_checksums, nodes))) > 1:
            self.differing.append(name)
        return first

    def _tensor(self, name: str, described: WrapperRef, shards: Shards) -> Any:
        unique: dict[Shape, Any] = {}
        for offsets, part in shards:
            if math.prod(part.shape) and _checksums(unique.setdefault(offsets, part)) != _checksums(part):
                self.differing += [name] if name not in self.differing[-1:] else []
        tiles = tuple(Tile.of(offsets, part) for offsets, part in unique.items())
        check_cover(
            name, described.shape, tiles, self._context, ", as when a rank's file is missing or a copy"
        )
        parts = list(unique.values())
        if parts and all(type(part) is WrapperRef for part in parts):
            if (whole := joined_subclass(described.shape, list(unique.items()))) is None:
                raise unjoinable(name, parts[0])
            return whole
        require(
            all(type(part) is TensorRef and part.dtype == described.dtype for part in parts),
            f"a shard of {quoted(name)} has no values, or another dtype",
        )
        where = tuple((offsets, part.view_key()) for offsets, part in unique.items())
        return TiledRef(described.dtype, described.shape, tiles=self.tilings.setdefault(where, tiles))


def _class_of(node: Any) -> str | None:
    is_torchs = type(node) is WrapperRef and node.subclass and node.subclass.module.startswith("torch.")
    return str(node.subclass.name) if is_torchs else None


def _outline(node: Any) -> Any:
    """What must be the same on every rank."""
    if type(node) in (dict, OrderedDict):
        return node.keys()
    if type(node) is WrapperRef:
        return node.subclass, node.shape, node.dtype
    return (type(node), len(node)) if type(node) in (list, tuple) else isinstance(node, Lazy)


def _checksums(tensor: Any) -> Hashable:
    """Equal for equal tensors. Where no checksum is of just this tensor, its first bytes stand in for one."""
    if isinstance(tensor, TensorRef) and (tensor.blob.crc is None or tensor.nbytes != tensor.blob.nbytes):
        span = part_of_blob(tensor)
        return tensor.shape, span.source.read(span.offset, min(span.nbytes, _SAMPLE))
    return tensor.shape, frozenset(blob.crc for blob in blobs_in(tensor))


def _fields(state: Any) -> Any:
    """An object's attributes, whether its class has slots or not."""
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else state


def _dtensor_shards(name: str, nodes: list[WrapperRef]) -> Shards:
    local, placements = [], None
    for node in nodes:
        fields = _fields(node.attributes)
        spec = _fields(fields["_spec"].state)
        placements = placements or spec["placements"]
        coordinates = spec["mesh"].state["_coordinate_on_dim"]
        if coordinates is not None:  # or else this rank is not in the mesh
            local.append((sizes(coordinates), fields["_local_tensor"]))
    counts = [max(axis) + 1 for axis in zip(*(coordinates for coordinates, _ in local))]
    local = [(coordinates, part) for coordinates, part in local if math.prod(part.shape)]
    starts = []  # for each dimension, where each shard starts
    for dim in range(len(nodes[0].shape)):
        axes = _axes_that_cut(name, dim, len(nodes[0].shape), placements, counts)
        positions = [tuple(coordinates[axis] for axis in axes) for coordinates, _ in local]
        lengths, start_of, end = dict(zip(positions, (part.shape[dim] for _, part in local))), {}, 0
        for position in sorted(lengths):
            start_of[position], end = end, end + lengths[position]
        starts.append([start_of[position] for position in positions])
    return [(tuple(each[at] for each in starts), part) for at, (_, part) in enumerate(local)]


def _axes_that_cut(name: str, dim: int, dims: int, placements: Any, counts: list[int]) -> list[int]:
    """The axes of the mesh along which a dimension is cut, the coarsest cut first."""
    axes: list[int] = []
    for axis, placement in reversed(list(enumerate(placements))):
        kind, fields = placement.class_name.rpartition(".")[2], _fields(placement.state)
        if kind == "Replicate" or (
            kind in ("Shard", "_StridedShard") and fields["dim"] not in (dim, dim - dims)
        ):
            continue
        if kind == "Shard":
            axes.insert(0, axis)
        elif kind == "_StridedShard" and index(fields["split_factor"]) == math.prod(counts[a] for a in axes):
            axes.append(axis)  # FSDP2 cuts what tensor parallelism has cut already
        else:
            raise FormatError(
                f"{quoted(name)} is placed as {listing([kind])}, so that a rank's part is no block of the whole. "
                "Load it with the code that saved it, and save that with group=."
            )
    return axes
