"""A folder of `torch.distributed.checkpoint`: `.metadata`, and files of small torch zips, one for each chunk.

torch's own reader runs code from `.metadata` and from every value that is no tensor, and checks no checksum.
Here both go through our unpickler, and each chunk's zip is opened, and checked, only when it is needed.

The format flattens nesting and loses integer keys, so our own folders add an outline: an ordinary checkpoint
of the whole object, with a marker in place of each tensor, and with the details of those that are more than
values, such as parameters.
"""

from __future__ import annotations

import contextlib
import functools
import io
import math
import os
import re
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ... import _nests
from ..._errors import FormatError, damaged, quoted
from ..._limits import exceeded
from ..._storage.checksums import crc32
from ..._storage.sources import Window, stamp_of
from ..._tree import Instance, Source, TensorRef, Tile, TiledRef, walk
from ..containers import zip_index
from ..containers.directory import Directory
from ..opened import Contents, Context, Kind, Members, check_structure
from ..pickling import torch_values
from ..pickling.unpickler import Unpickler
from . import torch_zip

METADATA = ".metadata"
MARKER = "portable_ckpt.tensor"
OUTLINE_SUFFIX = ".outline.pt"
CHUNKS_SUFFIX = ".distcp"
_TORCHS_FILE = re.compile(r"__\d+_\d+\.distcp")
OUR_FILE = re.compile(r"([0-9a-f]{12})(_\d+\.distcp|\.outline\.pt)")  # the id makes names unique to one save


_MOST_HELD_OPEN = 64  # more would be too many opens for a shared file system, from every rank of a large run


def matches(members: Members) -> bool:
    return METADATA in members or any(name.endswith(CHUNKS_SUFFIX) and "/" not in name for name in members)


def is_part(name: str) -> bool:
    """Whether a file's name is that of a part of a sharded folder."""
    return name.endswith(CHUNKS_SUFFIX) or name == METADATA or OUR_FILE.fullmatch(name) is not None


def refuse_lone_part(path: str) -> None:
    """A file of chunks would pass for its first chunk, and the outline for a checkpoint of markers."""
    name = os.path.basename(path)
    if name == METADATA or OUR_FILE.fullmatch(name) or _TORCHS_FILE.fullmatch(name):
        raise FormatError("it is only one file of a sharded folder. Pass the folder.")


def held_open(path: str, context: Context) -> Members:
    """A local folder's files of one moment, opened so that a save which replaces them disturbs no reader."""
    index = os.path.join(path, METADATA)
    while os.path.isfile(index):
        before = stamp_of(index)
        folder = Directory(path, os.listdir(path), context)
        parts = [name for name in folder if is_part(name)]
        for name in parts if len(parts) <= _MOST_HELD_OPEN else ():
            with contextlib.suppress(OSError, FormatError):  # raised again if the file is really needed
                folder[name]
        if stamp_of(index) == before and METADATA in folder:
            return folder
    return Directory(path, [name for name in os.listdir(path) if name != METADATA], context)


def open_folder(members: Members, context: Context) -> Contents:
    if METADATA not in members:
        raise FormatError(
            f"it holds the chunks of a sharded folder, but not its hidden file {METADATA}. `cp FOLDER/*` leaves "
            "that out: copy the folder itself. Otherwise, its save never finished."
        )

    @functools.cache
    def file(name: str) -> Source:
        try:
            return Window(*members[name].locate(), members[name].nbytes)
        except (KeyError, FileNotFoundError):
            raise FormatError(
                f"its file {quoted(name)} is missing, or the folder was replaced while it was read."
            ) from None

    def stored(info: dict[str, Any]) -> Contents:
        if info.get("transform_descriptors"):
            raise FormatError(
                "it was written through an extension, such as compression, that is not supported."
            )
        source, start, size = (
            file(info["relative_path"]),
            torch_values.index(info["offset"]),
            torch_values.index(info["length"]),
        )
        torch_values.require(
            start + size <= source.size, f"its file {quoted(info['relative_path'])} is too short"
        )
        return torch_zip.open_nested(Window(source, start, size), context)

    data = zip_index.read_whole(members[METADATA], METADATA, context)
    known = dict(context.names)
    metadata = Unpickler(io.BytesIO(data), len(data), context).load()
    context.names = known  # the format's own classes say nothing about the checkpoint
    check_structure(metadata, context.limits)
    try:
        places = {_index(key.state): info.state for key, info in metadata.state["storage_data"].items()}
        items = metadata.state["state_dict_metadata"]
        tilings: dict[Hashable, tuple[Tile, ...]] = {}
        refs = {
            name: _tiled(name, item, places, stored, tilings, context)
            for name, item in items.items()
            if item.state
        }
        names = [info["relative_path"] for info in places.values()]
        if not names:  # no chunk names the save. Newer folders have its id in their metadata, too.
            ours = [name for name in members if OUR_FILE.fullmatch(name)]
            names = [name for name in ours if name[:12].encode() in data] or ours
        saves = {found[1] for name in names if (found := OUR_FILE.fullmatch(name))}
        if saves:
            return _ours(
                torch_zip.open_nested(file(min(saves) + OUTLINE_SUFFIX), context, ("state",)),
                refs,
                crc32(data),
            )
        paths = metadata.state.get("planner_data") or {}
        root: dict[Any, Any] = {}
        for name in items:
            _place(
                root,
                paths.get(name, (name,)),
                refs[name] if name in refs else stored(places[name, None]).root,
                context,
            )
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise damaged(f"its {METADATA} is malformed") from error
    # Its chunks' checksums are checked, but its metadata has none.
    return Contents(Kind.SHARDED, root, index_crc=crc32(data))


def _index(state: dict[str, Any]) -> tuple[str, tuple[int, ...] | None]:
    torch_values.require(type(state["fqn"]) is str, "a chunk has no name")
    return state["fqn"], None if state.get("offset") is None else torch_values.sizes(state["offset"])


def _tiled(
    name: str,
    item: Instance,
    places: dict[Any, Any],
    stored: Callable[[Any], Contents],
    tilings: dict[Hashable, tuple[Tile, ...]],
    context: Context,
) -> TiledRef:
    """`tilings` holds the tiles of the earlier tensors, by where they lie. Tensors that share them are tied."""
    properties = item.state["properties"].state
    dtype = properties[0] if isinstance(properties, tuple) else properties["dtype"]
    torch_values.require(type(dtype) is torch.dtype, "a tensor has no dtype")
    shape, tiles, stored_size = torch_values.sizes(item.state["size"]), [], 0

    def chunk(info: dict[str, Any], sizes: tuple[int, ...]) -> TensorRef:
        try:
            ref = stored(info).root
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged(f"its {METADATA} is malformed") from error
        torch_values.require(
            type(ref) is TensorRef and (ref.shape, ref.dtype) == (sizes, dtype),
            f"a chunk of {quoted(name)} is wrong",
        )
        return ref  # type: ignore[no-any-return]

    context.count(len(item.state["chunks"]))
    for described in item.state["chunks"]:
        offsets, sizes = (
            torch_values.sizes(described.state["offsets"]),
            torch_values.sizes(described.state["sizes"]),
        )
        inside = all(start + size <= whole for start, size, whole in zip(offsets, sizes, shape, strict=True))
        if math.prod(sizes):  # uneven sharding leaves some ranks nothing
            torch_values.require(inside, f"a chunk of {quoted(name)} lies outside it")
            stored_size += torch_values.index(places[name, offsets]["length"])
            tiles.append(
                Tile(offsets, sizes, functools.cache(functools.partial(chunk, places[name, offsets], sizes)))
            )
    if sum(math.prod(tile.sizes) for tile in tiles) != math.prod(shape) or _overlap(tiles, context):
        raise damaged(f"the chunks of {quoted(name)} do not cover it exactly")
    context.budget.check(math.prod(shape) * dtype.itemsize - stored_size, "a tensor")
    infos = (places[name, tile.offsets] for tile in tiles)
    where = tuple(
        (t.offsets, t.sizes, info["relative_path"], info["offset"]) for t, info in zip(tiles, infos)
    )
    return TiledRef(dtype, shape, tiles=tilings.setdefault((where, dtype), tuple(tiles)))


def _overlap(tiles: list[Tile], context: Context) -> bool:
    """Sweep along the dimension that is cut most often, comparing only the tiles that reach that far."""
    if len(tiles) < 2 or not tiles[0].offsets:
        return len(tiles) > 1
    dim = max(range(len(tiles[0].offsets)), key=lambda dim: len({tile.offsets[dim] for tile in tiles}))
    active: list[Tile] = []
    for tile in sorted(tiles, key=lambda tile: tile.offsets[dim]):
        active = [other for other in active if other.offsets[dim] + other.sizes[dim] > tile.offsets[dim]]
        context.budget.spend(len(active), "its list of chunks")
        for other in active:
            if all(
                a < b + m and b < a + n
                for a, n, b, m in zip(tile.offsets, tile.sizes, other.offsets, other.sizes)
            ):
                return True
        active.append(tile)
    return False


def _ours(outline: Contents, refs: dict[str, TiledRef], crc: int) -> Contents:
    if outline.root["metadata_crc32"] != crc:
        raise damaged(f"the checksum of its {METADATA} is wrong")
    for name, (parameter, requires_grad, attributes) in outline.root.get("details", {}).items():
        ref = refs[name]
        ref.parameter, ref.requires_grad, ref.attributes = bool(parameter), bool(requires_grad), attributes
    for node in list(walk(outline.root["state"])):
        for key, value in list(_nests.members(node)) if isinstance(node, (dict, list)) else ():
            if type(value) is tuple and len(value) == 3 and value[0] == MARKER:
                node[key] = ref = refs[value[1]]
                ref.saved_on = torch_values.device_tag(value[2])
    return Contents(
        Kind.SHARDED, outline.root["state"], 0, True, outline.manifest, members=outline.members, index_crc=crc
    )


def _place(root: Any, path: Any, value: Any, context: Context) -> None:
    """Undo the flattening: a number in a path is a position in a list."""
    if len(path) > context.limits.depth:
        raise exceeded(context.limits, "depth", "it is nested too deeply")
    node = root
    for depth, key in enumerate(path):
        torch_values.require(type(key) in (str, int), "a path is malformed")
        if type(node) is list:
            context.count(max(0, torch_values.index(key) + 1 - len(node)))
            node += [None] * (key + 1 - len(node))
        if depth == len(path) - 1:
            node[key] = value
        elif (node[key] if type(node) is list else node.get(key)) is None:
            node[key] = [] if type(path[depth + 1]) is int else {}
        node = node[key]
