"""A Hugging Face model's folder, and its index, `*.index.json`, with the shards beside it."""

from __future__ import annotations

import contextlib
import json
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable

from ..._core import compat
from ..._core.errors import FormatError, damaged, listing, quoted
from ..._core.limits import exceeded
from ..._core.tree import Source
from ..folder import Folder, reading
from ..opened import Contents, Kind, ReadState
from ..signatures import is_index
from ..torch import dcp_shards

# In the order in which transformers, diffusers and peft look for them.
WEIGHT_FILES = [
    f"{name}{index}"
    for stem, pickled in (
        ("model", "pytorch_model"),
        *[(s, s) for s in ("diffusion_pytorch_model", "adapter_model")],
    )
    for name in (f"{stem}.safetensors", f"{pickled}.bin")
    for index in ("", ".index.json")
]
_CONFIG = "config.json"
_VARIANT = re.compile(
    r"(diffusion_pytorch_model|pytorch_model|model)\.(\w+\.(safetensors|bin)|(safetensors|bin)\.index\.\w+\.json)"
)


def variants(names: Iterable[str]) -> list[str]:
    """The weights in other precisions, such as `model.fp16.safetensors`."""
    found = [name for name in names if _VARIANT.fullmatch(name)]
    return [name for name in found if "safetensors" in name] or found


def weights_file(names: Iterable[str]) -> str | None:
    """The one file that stands for a folder."""
    names = list(names)
    known = [name for name in WEIGHT_FILES if name in names][:1]
    indexes = [name for name in names if name.endswith(".index.json")]
    return next((found[0] for found in (known, indexes, variants(names)) if len(found) == 1), None)


def matches(folder: Folder) -> bool:
    return weights_file(folder) is not None


def open_folder(folder: Folder) -> Contents:
    contents = _open_weights(folder)
    if _CONFIG in folder:
        with contextlib.suppress(FormatError, OSError):  # the weights load without it
            contents.manifest.configs[()] = folder.json(_CONFIG)
    return contents


def _open_weights(folder: Folder) -> Contents:
    with reading(name := weights_file(folder) or ""):
        if not is_index(source := folder.source(name)):
            return folder.recognise(source)
    return open_index(source, folder.context, lambda shard: folder.recognise(folder.source(shard)))


def open_index(source: Source, context: ReadState, open_shard: Callable[[str], Contents]) -> Contents:
    if source.size > context.limits.pickle_bytes:
        raise exceeded(context.limits, "pickle_bytes", "its index is too large")
    try:
        homes = json.loads(source.read(0, source.size))["weight_map"]
        names = list(dict.fromkeys(homes.values()))
        if not all(isinstance(name, str) for name in names):
            raise TypeError
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise damaged("its index is not valid JSON with a weight_map") from error

    shards: dict[str, Contents] = {}
    for name in names:
        with reading(name, "shard"):
            shards[name] = open_shard(name)
            dcp_shards.refuse_as_whole(shards[name])
        if not isinstance(shards[name].root, dict):
            raise damaged(f"its shard {quoted(name)} is no dict of tensors")

    # transformers takes only the files' names from the index, which may be stale.
    state = OrderedDict(
        (key, shards[name].root[key]) for key, name in homes.items() if key in shards[name].root
    )
    for shard in shards.values():
        state.update((key, value) for key, value in shard.root.items() if key not in state)
        if isinstance(versions := getattr(shard.root, compat.METADATA, None), dict):
            vars(state).setdefault(compat.METADATA, {}).update(versions)
    kinds = " and ".join(dict.fromkeys(shard.description for shard in shards.values())) or "no"
    checksummed = all(shard.checksummed for shard in shards.values())
    contents = Contents(Kind.INDEX, state, source.size, checksummed, description=f"index of {kinds} shards")
    if absent := [key for key in homes if key not in state]:
        contents.caveats.append(f"its index lists {listing(absent, 3)}, which no shard holds")
    for shard in shards.values():
        contents.adopt(shard, ())
    return contents
