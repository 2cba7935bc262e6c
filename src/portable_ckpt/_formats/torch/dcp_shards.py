"""What `torch.distributed.checkpoint` writes for Hugging Face without consolidating it.

Each rank has safetensors files of its own, whose headers say at which offsets its shards lie. Nothing
says how many ranks there were, or how large a tensor is.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict

from ..._core.errors import FormatError, damaged, listing, quoted
from ..._core.tree import Shape, TensorRef, Tile, TiledRef
from ..folder import Folder, reading
from ..opened import Contents, Kind
from ..pickling.torch_values import require, sizes
from ..signatures import SAFETENSORS_SHARD, is_safetensors_shard
from ..tiling import check_cover

_OFFSETS = "DCP_SHARDING_INFO"


def matches(folder: Folder) -> bool:
    return any(map(is_safetensors_shard, folder))


def refuse_as_whole(contents: Contents) -> None:
    """Without `save_distributed`, all ranks write to one name, and the last one's shards pose as the model."""
    if re.search(r'"saved_offsets": \[[0, ]*[1-9]', contents.manifest.metadata.get(_OFFSETS, "")):
        raise FormatError(
            "it holds only one rank's shards, as the others' were overwritten. Save it again, with "
            "HuggingFaceStorageWriter(path, save_distributed=True)."
        )


def open_folder(folder: Folder) -> Contents:
    shards: dict[str, dict[Shape, TensorRef]] = defaultdict(dict)
    for name in filter(is_safetensors_shard, folder):
        part = folder.part(name)
        with reading(name):
            require(part.kind is Kind.SAFETENSORS, "it is no safetensors file")
            try:
                places = json.loads(part.manifest.metadata[_OFFSETS])
                for key, ref in part.root.items():
                    offsets = sizes(places[key]["saved_offsets"])
                    require(len(offsets) == len(ref.shape), f"the offsets of {quoted(key)} are wrong")
                    if ref.nbytes or offsets not in shards[key]:
                        shards[key][offsets] = ref
            except (ValueError, TypeError, LookupError, RecursionError) as error:
                raise damaged("its header does not say where its shards lie") from error
    contents = Contents(Kind.SHARDED, {key: _joined(key, each, folder) for key, each in shards.items()})
    numbers = {
        (int(found[1]), int(found[2])) for name in folder if (found := SAFETENSORS_SHARD.fullmatch(name))
    }
    count = max(count for _, count in numbers)
    if absent := [f"*-model-{n:05}-of-{count:05}" for n in range(1, count + 1) if (n, count) not in numbers]:
        contents.caveats.append(f"no rank's file is there for {listing(absent, 3)}")
    contents.description = "sharded folder of safetensors"
    contents.remarks.append(
        "it does not record its ranks: without the last one's files, tensors are cut short"
    )
    return contents


def _joined(key: str, shards: dict[Shape, TensorRef], folder: Folder) -> TiledRef:
    filled = {offsets: ref for offsets, ref in shards.items() if ref.nbytes}
    kinds = {(ref.dtype, len(ref.shape)) for ref in shards.values()}
    require(len(kinds) == 1, f"the shards of {quoted(key)} are of different tensors")
    ends = (
        [at + size for at, size in zip(offsets, ref.shape)] for offsets, ref in (filled or shards).items()
    )
    shape = tuple(map(max, zip(*ends)))
    tiles = tuple(Tile.of(offsets, ref) for offsets, ref in filled.items())
    check_cover(key, shape, tiles, folder.context, ", as when a rank's file is missing")
    return TiledRef(kinds.pop()[0], shape, tiles=tiles)
