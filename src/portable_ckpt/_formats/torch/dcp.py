"""A folder of `torch.distributed.checkpoint`: `.metadata`, and files of small torch zips, one for each chunk.

torch's own reader runs code from `.metadata` and from every value that is no tensor, and checks no checksum.
Here both go through our unpickler, and each chunk is opened, and checked, only when it is needed.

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
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from ..._core import nests
from ..._core.errors import FormatError, damaged, listing, quoted
from ..._core.limits import exceeded
from ..._core.tree import Shape, Source, TensorRef, Tile, TiledRef, WrapperRef, walk
from ..._ranks import own_rank_among
from ..._storage.checksums import crc32
from ..._storage.prefetching import read_headers
from ..._storage.sources import RangeSet, Window, cut, stamp_of
from .. import safetensors, signatures
from ..containers import compression
from ..folder import Directory, Folder, missing, reading
from ..opened import Contents, Kind, ReadState, check_structure
from ..pickling import torch_values
from ..pickling.torch_values import index, require
from ..pickling.unpickler import Unpickler
from ..signatures import CHUNKS_SUFFIX, METADATA, OUR_FILE, OUTLINE_SUFFIX, TORCHS_FILE, is_of_sharded_folder
from ..tiling import check_cover, joined_subclass, unjoinable
from ..trainers import huggingface
from . import torch_zip

MARKER = "portable_ckpt.tensor"

_MOST_HELD_OPEN = 64  # more would be too many opens for a shared file system, from every rank of a large run
Place = dict[str, Any]  # torch's record of where a chunk lies

_ZSTD = "stream.zstd/1"
_EMPTY_FRAME = 9  # bytes of zstd
_END = 1536  # bytes, enough for all that a chunk has before its values, or after them


def matches(folder: Folder) -> bool:
    has_chunks = any(name.endswith(CHUNKS_SUFFIX) for name in folder)
    return METADATA in folder or (has_chunks and not huggingface.matches(folder))


def held_open(path: str, directory: Callable[[list[str]], Directory]) -> Directory:
    """A local folder's files of one moment, opened so that a save which replaces them disturbs no reader."""
    index = os.path.join(path, METADATA)
    while os.path.isfile(index):
        before = stamp_of(index)
        files = directory(os.listdir(path))
        parts = [name for name in files if is_of_sharded_folder(name)]
        if len(parts) <= _MOST_HELD_OPEN:
            for name in parts:
                with contextlib.suppress(OSError, FormatError):  # raised again if the file is really needed
                    files[name]
        if stamp_of(index) == before and METADATA in files:
            return files
    return directory([name for name in os.listdir(path) if name != METADATA])


def open_folder(folder: Folder) -> Contents:
    context, files = folder.context, _metadata_files(folder)
    texts = {rank: folder.read(name) for rank, name in files.items()}
    crc, own = crc32(b"".join(texts.values())), own_rank_among(list(files))
    try:
        index = _Index(folder, [texts[rank] for rank in sorted(texts, key=lambda rank: rank != own)])
        names = list(index.chunks.files)
        if not names:  # no chunk names the save. Newer folders have its id in their metadata, too.
            ours = [name for name in folder if OUR_FILE.fullmatch(name)]
            names = [name for name in ours if name[:12].encode() in texts[own]] or ours
        refs = {name: index.tensor(name) for name, item in index.items.items() if item}
        if saves := {found[1] for name in names if (found := OUR_FILE.fullmatch(name))}:
            folder.will_read(name for name in folder if name.startswith(min(saves)))
            outline = index.chunks.file(min(saves) + OUTLINE_SUFFIX)
            return _ours(torch_zip.open_nested(outline, context, ("state",)), refs, crc)
        root: dict[Any, Any] = {}
        for name in index.items:
            value = _as_saved(refs[name]) if name in refs else index.chunks.value(index.places[name, None])
            _place(root, index.paths.get(name, (name,)), value, context)
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise damaged(f"its {METADATA} is malformed") from error
    # Its chunks' checksums are checked, but its metadata has none.
    contents = Contents(Kind.SHARDED, root, index_crc=crc)
    if len(files) > 1:
        contents.remarks.append(f"where several ranks saved one value, that of rank {own} is taken")
    return contents


def _metadata_files(folder: Folder) -> dict[int, str]:
    """With `use_collectives=False` each rank writes one of its own."""
    if METADATA in folder:
        return {0: METADATA}
    found = [match for name in folder if (match := TORCHS_FILE.fullmatch(name))]
    if not any(match[2] == METADATA for match in found):
        raise FormatError(
            f"it holds the chunks of a sharded folder, but not its hidden file {METADATA}. `cp FOLDER/*` leaves "
            "that out: copy the folder itself. Otherwise, its save never finished."
        )
    files = {}
    for rank in range(max(int(match[1]) for match in found) + 1):
        files[rank] = f"__{rank}{METADATA}"
        if files[rank] not in folder:
            raise missing(files[rank])
    return files


class _Index:
    """What the metadata says, of all ranks together. Where several have one chunk, the first text's counts.

    Attributes:
        items: By name, the description of each tensor, and nothing for each other value.
        places: Where each chunk lies, by its name and its offsets.
        paths: Where each name belongs in the nest.
    """

    def __init__(self, folder: Folder, texts: Iterable[bytes]) -> None:
        self._context = context = folder.context
        self.items: dict[str, Any] = {}
        self.places: dict[tuple[str, Shape | None], Place] = {}
        self.paths: dict[str, Any] = {}
        self._described: dict[str, dict[Shape, Shape]] = defaultdict(dict)  # each chunk's offsets and sizes
        # By where they lie. Tensors that share them are tied.
        self._tilings: dict[Hashable, tuple[Tile, ...]] = {}
        self._hint = ""
        everywhere: list[Place] = []
        for count, text in enumerate(texts, 1):
            with context.only_names_of(lambda: None):
                metadata = Unpickler(io.BytesIO(text), len(text), context).load()
            check_structure(metadata, context.limits)
            places = {_key(key.state): info.state for key, info in metadata.state["storage_data"].items()}
            everywhere += places.values()
            self._add(metadata.state["state_dict_metadata"], places)
            self.paths = (metadata.state.get("planner_data") or {}) | self.paths
            if METADATA not in folder:
                self._hint = f", as when the files of rank {count} are missing"
        self.chunks = Chunks(folder, everywhere)

    def _add(self, items: dict[str, Any], places: dict[Any, Place]) -> None:
        for name, item in items.items():
            first = self.items.setdefault(name, item.state)
            if not item.state and not first:
                self.places.setdefault((name, None), places[name, None])
            elif item.state and first and item.state["size"] == first["size"]:
                self._context.count(len(item.state["chunks"]))
                for chunk in item.state["chunks"]:
                    offsets, sizes = (torch_values.sizes(chunk.state[each]) for each in ("offsets", "sizes"))
                    if math.prod(sizes):  # uneven sharding leaves some ranks nothing
                        self._described[name].setdefault(offsets, sizes)
                        self.places.setdefault((name, offsets), places[name, offsets])

    def tensor(self, name: str) -> TiledRef:
        properties = self.items[name]["properties"].state
        dtype = properties[0] if isinstance(properties, tuple) else properties["dtype"]
        torch_values.require(type(dtype) is torch.dtype, "a tensor has no dtype")
        shape, described = torch_values.sizes(self.items[name]["size"]), self._described[name]
        places = {offsets: self.places[name, offsets] for offsets in described}
        tiles = [
            Tile(offsets, sizes, _Chunk(self.chunks, name, places[offsets], sizes, dtype))
            for offsets, sizes in described.items()
        ]
        check_cover(name, shape, tiles, self._context, self._hint)
        stored_size = sum(torch_values.index(place["length"]) for place in places.values())
        self._context.budget.check(math.prod(shape) * dtype.itemsize - stored_size, "a tensor")
        # All the tensors of a safetensors file have one offset, so there only their names tell them apart.
        is_bare = stored_size == math.prod(shape) * dtype.itemsize
        where = tuple(
            (at, described[at], each["relative_path"], each["offset"]) for at, each in places.items()
        )
        tied = self._tilings.setdefault((where, dtype, name if is_bare else None), tuple(tiles))
        return TiledRef(dtype, shape, tiles=tied)


def _key(state: dict[str, Any]) -> tuple[str, Shape | None]:
    torch_values.require(type(state["fqn"]) is str, "a chunk has no name")
    return state["fqn"], None if state.get("offset") is None else torch_values.sizes(state["offset"])


class _Chunk:
    """One block of a tensor, opened when it is first needed. Calling it gives its values."""

    def __init__(self, chunks: Chunks, name: str, place: Place, sizes: Shape, dtype: torch.dtype) -> None:
        self._chunks, self._name, self._place, self._sizes, self._dtype = chunks, name, place, sizes, dtype

    @functools.cached_property
    def saved(self) -> TensorRef | WrapperRef:
        try:
            ref = self._chunks.tensor(self._name, self._place, self._sizes, self._dtype.itemsize)
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged(f"its {METADATA} is malformed") from error
        # A subclass may stand for values of another dtype than that of the whole.
        is_right = type(ref) is WrapperRef or (type(ref) is TensorRef and ref.dtype == self._dtype)
        torch_values.require(
            is_right and ref.shape == self._sizes, f"a chunk of {quoted(self._name)} is wrong"
        )
        return ref  # type: ignore[no-any-return]

    def __call__(self) -> TensorRef:
        if isinstance(self.saved, WrapperRef):
            raise unjoinable(self._name, self.saved)
        return self.saved


def _as_saved(ref: TiledRef) -> TiledRef | WrapperRef:
    """The metadata describes a tensor subclass as a plain tensor. Only a chunk tells the two apart."""
    chunks: list[Any] = [tile.open for tile in ref.tiles]
    # Each is raised again if the tensor is really needed.
    with contextlib.suppress(FormatError, OSError, ImportError):
        if chunks and isinstance(chunks[own_rank_among(range(len(chunks)))].saved, WrapperRef):
            shards = [(tile.offsets, chunk.saved) for tile, chunk in zip(ref.tiles, chunks)]
            return joined_subclass(ref.shape, shards) or ref
    return ref


def _ours(outline: Contents, refs: dict[str, TiledRef], crc: int) -> Contents:
    if outline.root["metadata_crc32"] != crc:
        raise damaged(f"the checksum of its {METADATA} is wrong")
    for name, (parameter, requires_grad, attributes) in outline.root.get("details", {}).items():
        ref = refs[name]
        ref.parameter, ref.requires_grad, ref.attributes = bool(parameter), bool(requires_grad), attributes
    for node in list(walk(outline.root["state"])):
        if isinstance(node, (dict, list)):
            for key, value in list(nests.members(node)):
                if type(value) is tuple and len(value) == 3 and value[0] == MARKER:
                    node[key] = ref = refs[value[1]]
                    ref.saved_on = torch_values.device_tag(value[2])
    return Contents(
        Kind.SHARDED, outline.root["state"], 0, True, outline.manifest, members=outline.members, index_crc=crc
    )


def _place(root: Any, path: Any, value: Any, context: ReadState) -> None:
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


class Chunks:
    """Opens the chunks of one folder. `places` are those of all of them."""

    def __init__(self, folder: Folder, places: Iterable[Place]) -> None:
        self._folder = folder
        self._last: dict[str, int] = {}  # in each file, the offset of the last chunk
        self._unopened: dict[str, list[Place]] = defaultdict(list)  # by file, until one of them is opened
        for place in places:
            name = place["relative_path"]
            require(type(name) is str, "a chunk has no file")
            self._last[name] = max(self._last.get(name, 0), index(place["offset"]))
            self._unopened[name].append(place)
        folder.will_read(self._last)
        self._safetensors = functools.cache(self._safetensors_in)

    @property
    def files(self) -> Iterable[str]:
        return self._last

    def file(self, name: str) -> Source:
        with reading(name):
            return self._folder.source(name)

    def value(self, place: Place) -> Any:
        source, start, size = self.file(place["relative_path"]), place["offset"], index(place["length"])
        require(start + size <= source.size, f"its file {quoted(place['relative_path'])} is too short")
        chunk: Source = Window(source, start, size)
        for extension in place.get("transform_descriptors") or ():
            if extension != _ZSTD:
                raise FormatError(
                    f"it was written through the extension {listing([extension])}, which only the code that "
                    "saved it can undo. Load it there, and save it again without that."
                )
            chunk = compression.decompress_zstd(chunk, self._folder.context)
        return torch_zip.open_nested(chunk, self._folder.context).root

    def tensor(self, name: str, place: Place, sizes: tuple[int, ...], itemsize: int) -> Any:
        if place["relative_path"] in self._unopened:
            self._read_ends(place["relative_path"])
        is_bare = place["length"] == math.prod(sizes) * itemsize
        if is_bare and (tensors := self._safetensors(place["relative_path"])) is not None:
            return tensors[name]
        return self.value(place)

    def _read_ends(self, name: str) -> None:
        """Opening a chunk takes a few small reads at each of its ends."""
        source, ends = self.file(name), RangeSet()
        for place in self._unopened.pop(name):
            start, end = place["offset"], min(source.size, place["offset"] + index(place["length"]))
            ends.add(start, min(end, start + _END))
            ends.add(max(start, end - _END), end)
        read_headers([(source, *each) for each in cut(ends, 64 * _END)])

    def _safetensors_in(self, name: str) -> Any:
        """Such a file has all its tensors after its other values. Compression leaves an empty frame for each."""
        source = self.file(name)
        for start in (self._last[name], self._last[name] + _EMPTY_FRAME):
            if signatures.is_safetensors(rest := Window(source, start, max(0, source.size - start))):
                with reading(name):
                    return safetensors.open_safetensors(rest, self._folder.context).root
        return None
