"""torch's zip format, since 1.6: a pickle, and one record for each storage, in one top folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from ..._core.errors import FormatError, damaged, listing, quoted, truncated
from ..._core.limits import Limits
from ..._core.torch_settings import default_byte_order
from ..._core.tree import Blob, Instance, KeyPath, Source, StorageRef
from ..._devices import rank_and_size
from ..._storage.opening import Files
from ..._storage.remote import StorageOptions
from ..._storage.sources import Window, as_stream
from .. import manifest, signatures
from ..containers import zip_index
from ..containers.zip_index import read_whole
from ..manifest import NAME, Manifest
from ..opened import Contents, Kind, Members, ReadState
from ..pickling import torch_values
from ..pickling.unpickler import Unpickler

PICKLE = "data.pkl"
SCRIPT_CONSTANTS = "constants.pkl"  # only TorchScript has this
FIRST_SCRIPT_MODEL = "model.json"  # TorchScript from torch 1.0 to 1.2 has this, and no `PICKLE`
RANKS = "portable_ckpt.ranks"  # for each rank but the first, a torch zip of the (path, value) pairs that are its own


class Records:
    """The members of a torch archive, by their names within its top folder."""

    def __init__(self, members: Members, top: str, context: ReadState) -> None:
        self.members, self.top, self.context = members, top, context
        for optional in ("byteorder", manifest.NAME):
            # The directory has no checksum. A record whose name is damaged there must not pass for absent.
            size = len(top + optional)
            if optional not in self:
                for name, blob in members.items():
                    if len(name) == size and not name.startswith((top + "data/", top + "tensors/")):
                        blob.locate()
        order = self.read("byteorder") if "byteorder" in self else default_byte_order().encode()
        if order not in (b"little", b"big"):
            raise damaged("its byte order is neither little nor big")
        self.big_endian = order == b"big"

    def __contains__(self, name: str) -> bool:
        return self.top + name in self.members

    def blob(self, name: str) -> Blob:
        if (blob := self.members.get(self.top + name)) is None:
            raise damaged(f"its record {quoted(name)} is missing")
        return blob

    def read(self, name: str) -> bytes:
        return read_whole(self.blob(name), name, self.context)

    def unpickle(self, name: str, devices: Mapping[str, str]) -> Any:
        folder = name.removesuffix(".pkl")
        old_folder = self.top + "tensors/"
        if name == PICKLE and any(member.startswith(old_folder) for member in self.members):
            folder = "tensors"  # torch 1.4
        storages: dict[str, StorageRef] = {}
        start = f"{self.top}{folder}/"

        def storage(identifier: Any) -> StorageRef:
            kind, cls, key, location, numel = identifier[:5]  # torch 1.4 wrote a sixth, always None
            if kind not in ("storage", b"storage"):
                raise damaged("it refers to something that is no storage")
            key = torch_values.device_tag(key)
            dtype = torch_values.storage_dtype(cls)
            blob = self.members.get(start + key) or self.blob(f"{folder}/{key}")
            if torch_values.index(numel) * dtype.itemsize > blob.nbytes:
                raise damaged(f"its record {quoted(f'{folder}/{key}')} is smaller than its storage")
            known = storages.get(key)
            if known is None or known.dtype is not dtype or known.numel != numel:
                blob.device = devices.get(key) or torch_values.device_tag(location)
                blob.big_endian = self.big_endian
                known = storages[key] = StorageRef(blob, dtype, numel)
            return known

        return Unpickler.load_record(self.read(name), self.context, storage)


def top_folder(members: Members, marker: str = PICKLE) -> str | None:
    """The folder that holds the archive: the only one with the marker, and with a version beside it."""
    tops = [name.removesuffix(marker) for name in members if name.endswith(marker)]
    tops = [
        top
        for top in tops
        if top[-1:] in ("", "/") and (top + "version" in members or top + ".data/version" in members)
    ]
    return tops[0] if len(tops) == 1 else None


def archive_folder(members: Members) -> str | None:
    """The top folder of a checkpoint or of a TorchScript module, if the members hold one."""
    tops = (top_folder(members, marker) for marker in (PICKLE, FIRST_SCRIPT_MODEL))
    return next((top for top in tops if top is not None), None)


def open_archive(members: Members, top: str, context: ReadState) -> Contents:
    records = Records(members, top, context)
    if SCRIPT_CONSTANTS in records or FIRST_SCRIPT_MODEL in records:
        from .torchscript import open_script

        contents = open_script(records)
    else:
        contents = open_records(records)
    if others := [name for name in members if not name.startswith(top) and not signatures.is_junk(name)]:
        contents.caveats.append(f"the files beside the checkpoint in it are left out: {listing(others)}")
    return contents


def incomplete() -> FormatError:
    return FormatError(
        "it looks like a torch zip, but lacks its version record, or holds several. Unzip it to see."
    )


def shortfall(source: Source, context: ReadState) -> FormatError | None:
    """For a zip that lacks its end. Its pickle comes first, and says how much data should follow."""
    header = source.read(0, zip_index.LOCAL.size)
    if len(header) < zip_index.LOCAL.size:
        return None
    sizes: dict[str, int] = {}

    def storage(identifier: Any) -> StorageRef:
        _, cls, key, _, numel = identifier
        dtype = torch_values.storage_dtype(cls)
        sizes[torch_values.device_tag(key)] = nbytes = torch_values.index(numel) * dtype.itemsize
        return StorageRef(Blob(source, 0, nbytes), dtype, numel)

    stream = as_stream(source, len(header) + sum(zip_index.LOCAL.unpack(header)[-2:]))
    try:
        Unpickler(stream, source.size, context).load(storage)
    except FormatError:
        return None
    missing = stream.tell() + sum(sizes.values()) - source.size
    return truncated(missing, at_least=True) if missing > 0 else None


def open_nested(source: Source, context: ReadState, state_at: KeyPath = ()) -> Contents:
    """Open a torch zip that is a part of a checkpoint."""
    members, _ = zip_index.read_directory(source, context)
    if (top := top_folder(members)) is None:
        raise damaged("a part of it is no torch zip")
    return open_records(Records(members, top, context), state_at)


def open_records(records: Records, state_at: KeyPath = ()) -> Contents:
    """`state_at` is where in the pickle the saved object lies."""
    ours = manifest.Manifest.parse(records.read(manifest.NAME)) if manifest.NAME in records else None
    root = records.unpickle(PICKLE, ours.devices if ours else {})
    savers = ours.savers if ours else None
    others = {rank: records.blob(f"{RANKS}/{rank}") for rank in savers.ranks[1:]} if savers else {}
    if ours and savers and savers.includes_this_rank and (blob := others.get(rank_and_size()[0])):
        own = open_nested(Window(*blob.locate(), blob.nbytes), records.context)
        ours.optimizers |= own.manifest.optimizers
        try:
            for path, value in own.root:
                root = _with_value(root, (*state_at, *path), value)
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise damaged("a rank's own state has no place in it") from error
    checksummed = records.blob(PICKLE).crc is not None and (
        ours is not None or not _drop_blank_checksums(records)
    )
    # A load does not read the version, but torch does, so `verify` checks it.
    versions = [records.blob(name) for name in ("version", ".data/version") if name in records]
    contents = Contents(Kind.TORCH_ZIP, root, 0, checksummed, ours or manifest.Manifest())
    contents.members = [*others.values(), *versions]
    is_as_torch_packs = all(
        name.startswith(records.top) and getattr(blob, "method", 0) in (0, 8)
        for name, blob in records.members.items()
    )
    if not is_as_torch_packs:
        contents.description += ", repacked"
    return contents


def _drop_blank_checksums(records: Records) -> bool:
    """Under `skip_data` torch leaves room for the tensors, for another tool to fill, and gives them no checksums."""
    data = [
        blob
        for name, blob in records.members.items()
        if name.startswith(records.top + "data/") and blob.nbytes
    ]
    if not data or any(blob.crc for blob in data):
        return False
    for blob in data:
        blob.crc = None
    return True


def _with_value(node: Any, path: KeyPath, value: Any) -> Any:
    """A tree with another value at a path. Containers are changed in place, so all that share one see it."""
    if not path:
        return value
    if isinstance(node, Instance) and node.items:  # a defaultdict
        _with_value(node.items, path, value)
    elif isinstance(node, Instance):  # a named tuple
        node.args = _with_value(node.args, path, value)
    elif type(node) is tuple:
        return tuple(_with_value(list(node), path, value))
    else:
        node[path[0]] = _with_value(node[path[0]], path[1:], value)
    return node


def own_manifest(path: str, storage_options: StorageOptions) -> Manifest | None:
    """None if it is not just as `save` leaves it. Opening it as a whole then says what it is."""
    with contextlib.suppress(FormatError), Files(storage_options) as files:
        if os.path.isdir(path):
            names = os.listdir(path)
            outlines = [name for name in names if name.endswith(signatures.OUTLINE_SUFFIX)]
            if len(outlines) != 1 or signatures.METADATA not in names:
                return None
            path = os.path.join(path, outlines[0])
        context = ReadState(files, Limits())
        members, _ = zip_index.read_directory(context.open_beside(path), context)
        if (top := top_folder(members)) is not None:
            return Manifest.parse(Records(members, top, context).read(NAME))
    return None
