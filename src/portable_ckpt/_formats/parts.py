"""Telling the files that are only a part of a checkpoint.

Every load asks this, so it lies apart from the code that opens folders.
"""

from __future__ import annotations

import posixpath
import re

from .._core.tree import Source

# The files of a sharded folder.
METADATA = ".metadata"
OUTLINE_SUFFIX = ".outline.pt"
CHUNKS_SUFFIX = ".distcp"
TORCHS_FILE = re.compile(r"__(\d{1,9})(_\d+\.distcp|\.metadata)")
OUR_FILE = re.compile(r"([0-9a-f]{12})(_\d+\.distcp|\.outline\.pt)")  # the id makes names unique to one save

# One rank's file, as torch writes it for Hugging Face, and as verl does.
SAFETENSORS_SHARD = re.compile(r"shard-\d+-model-(\d{1,5})-of-(\d{1,5})\.safetensors")
PER_RANK_FILE = re.compile(r"(model|optim|extra_state)_world_size_(\d{1,6})_rank_\d+\.pt")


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
