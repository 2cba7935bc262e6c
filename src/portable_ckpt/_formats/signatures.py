"""Telling formats apart by their first bytes or their members, and telling the files that are parts of a checkpoint.

Every load asks this, so it lies apart from the code that opens each format, which is imported when it is needed.
"""

from __future__ import annotations

import pickle
import posixpath
import re
from collections.abc import Collection

from .._core.tree import Source

STREAM_MAGIC = 0x1950A86A20F9469CFC6C  # the first value in torch's format before 1.6
# Pickle's protocols 0 and 1 have no signature, but start with a container or a class.
_TEXT_PICKLE = re.compile(rb"\(*([dl]p\d|[}\]]q|c[\w.]+\n[\w.]+\n)")

# The files of a sharded folder.
METADATA = ".metadata"
OUTLINE_SUFFIX = ".outline.pt"
CHUNKS_SUFFIX = ".distcp"
TORCHS_FILE = re.compile(r"__(\d{1,9})(_\d+\.distcp|\.metadata)")
OUR_FILE = re.compile(r"([0-9a-f]{12})(_\d+\.distcp|\.outline\.pt)")  # the id makes names unique to one save

# One rank's file, as torch writes it for Hugging Face, and as verl does.
SAFETENSORS_SHARD = re.compile(r"shard-\d+-model-(\d{1,5})-of-(\d{1,5})\.safetensors")
PER_RANK_FILE = re.compile(r"(model|optim|extra_state)_world_size_(\d{1,6})_rank_\d+\.pt")


def is_safetensors(source: Source) -> bool:
    head = source.read(0, 1024)
    return head[5:8] == b"\0\0\0" and head[8:].lstrip()[:2] in (b"{", b'{"', b"{}", b"{ ", b"{\n")


def is_torch_stream(source: Source) -> bool:
    head = source.read(0, 32)
    return pickle.encode_long(STREAM_MAGIC) in head[:24] or str(STREAM_MAGIC).encode() in head


def is_pickle(source: Source) -> bool:
    head = source.read(0, 1024)
    binary = len(head) > 1 and head[0] == 0x80 and 2 <= head[1] <= 5
    return binary or (_TEXT_PICKLE.match(head) is not None and source.read(source.size - 1, 1) == b".")


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def is_torch_tar(members: Collection[str]) -> bool:
    return all(name in members for name in ("storages", "tensors", "pickle"))


def is_exported(members: Collection[str]) -> bool:
    """Whether an archive is of `torch.export`."""
    return "serialized_exported_program.json" in members or any(
        name.partition("/")[2] == "archive_format" for name in members
    )


def is_of_sharded_folder(name: str) -> bool:
    return name.endswith(CHUNKS_SUFFIX) or is_only_of_sharded_folder(name)


def is_only_of_sharded_folder(name: str) -> bool:
    """Whether torch or `save` chose this name. Anyone may give a whole checkpoint the suffix of chunks."""
    return bool(name == METADATA or OUR_FILE.fullmatch(name) or TORCHS_FILE.fullmatch(name))


def is_safetensors_shard(name: str) -> bool:
    return SAFETENSORS_SHARD.fullmatch(name) is not None


def is_per_rank_file(name: str) -> bool:
    return (found := PER_RANK_FILE.fullmatch(name)) is not None and int(found[2]) > 1


def is_zero_partition(name: str) -> bool:
    return "zero_pp_rank_" in name and name.endswith("_states.pt")


def is_one_ranks(name: str) -> bool:
    return is_safetensors_shard(name) or is_per_rank_file(name) or is_zero_partition(name)


def is_index(source: Source) -> bool:
    """Whether a file is Hugging Face's index of shards."""
    is_json = source.read(0, 64).removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    # A safetensors file may start with that byte too, as a part of its header's length.
    return is_json and b"\0" not in source.read(0, 8) and b'"weight_map"' in source.read(0, 1 << 26)


def is_junk(name: str) -> bool:
    """What macOS adds to an archive."""
    return name.startswith("__MACOSX/") or posixpath.basename(name).startswith(("._", ".DS_Store"))
