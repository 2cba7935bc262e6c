"""Laying out torch's zip format: uncompressed, aligned for mapping, and with no dates."""

from __future__ import annotations

import struct
import sys
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ..._devices import CPU
from ..._transfer.layout import Layout, Record
from .. import manifest
from ..containers import zip_index as zips
from ..draft import Draft, Output
from ..pickling import pickler
from ..pickling.pickler import Pickled
from . import torch_zip

_TOP = b"archive/"
_ZIP64 = zips.OUR_FIELDS[0]
_CRC_AT = 14  # in a member's header


def lay_out(draft: Draft) -> Output:
    pickled = pickler.dump(draft.root, draft.protocol, draft.substitute, draft.watched)
    layout = zip_of(pickled, draft)
    layout.reader = draft.reader
    return Output(layout, pickled.foreign, pickled.separated)


def zip_of(pickled: Pickled, draft: Draft | None = None) -> Layout:
    """The zip of a pickle. With a draft, it holds that draft's manifest and other ranks' states too."""
    devices = {stored.key: str(stored.device) for stored in pickled.storages if stored.device != CPU}
    checked, alignment = (draft.checksums, draft.alignment) if draft else (Draft.checksums, Draft.alignment)
    # `.format_version` is left out: with it, torch may compute offsets from its own writer's padding.
    small = {"data.pkl": pickled.data, "byteorder": sys.byteorder.encode(), "version": b"3\n"}
    if draft is not None:
        described = replace(draft.manifest, devices=devices)
        small[manifest.NAME] = described.encode()
        small |= {f"{torch_zip.RANKS}/{rank}": data for rank, data in draft.own_states.items()}
    members = {name: Record(data, len(data), b"", checked, _CRC_AT) for name, data in small.items()}
    for stored in pickled.storages:
        watched = pickled.watched.get(stored.key, ())
        members[f"data/{stored.key}"] = Record(
            stored.payload, stored.payload.nbytes, b"", checked, _CRC_AT, 0, watched
        )
    names, records = [_TOP + name.encode() for name in members], list(members.values())

    def place() -> None:
        position = 0
        for name, record in zip(names, records):
            record.header = _header(name, record.nbytes, position, alignment)
            position += len(record.header) + record.nbytes

    def amend(**fields: Any) -> None:
        data = replace(described, **fields).encode()
        members[manifest.NAME].payload, members[manifest.NAME].nbytes = data, len(data)
        place()

    place()
    return Layout(records, partial(_directory, names, records), amend=amend if draft else None)


@cache
def _padding(size: int) -> bytes:
    """An extra field of this size, as torch writes it."""
    return struct.pack(f"<2sH{size}x", b"FB", size)


def _header(name: bytes, nbytes: int, position: int, alignment: int) -> bytes:
    size, extra = nbytes, b""
    if nbytes >= zips.OVERFLOW:
        size, extra = zips.OVERFLOW, struct.pack("<HHQQ", 1, 16, nbytes, nbytes)
    extra += _padding(-(position + zips.LOCAL.size + len(name) + len(extra) + 4) % alignment)
    fixed = zips.LOCAL.pack(zips.LOCAL_MAGIC, *zips.OUR_FIELDS[1:], 0, size, size, len(name), len(extra))
    return fixed + name + extra


def _directory(names: list[bytes], records: list[Record]) -> bytes:
    entries, start = [], 0
    for name, record in zip(names, records):
        offset, start = start, start + len(record.header) + record.nbytes
        extra, size = b"", record.nbytes
        if size >= zips.OVERFLOW or offset >= zips.OVERFLOW:
            extra = struct.pack("<HHQQQ", 1, 24, size, size, offset)
            size = offset = zips.OVERFLOW
        fields = (*zips.OUR_FIELDS, record.crc, size, size, len(name), len(extra), 0, 0, 0, 0)
        entries.append(zips.CENTRAL.pack(zips.CENTRAL_MAGIC, *fields, offset) + name + extra)
    directory, count = b"".join(entries), len(records)
    size, short_count = len(directory), min(count, 0xFFFF)
    return b"".join([
        directory,
        zips.END64.pack(zips.END64_MAGIC, zips.END64.size - 12, _ZIP64, _ZIP64, 0, 0, count, count, size, start),
        zips.LOCATOR.pack(zips.LOCATOR_MAGIC, 0, start + size, 1),
        zips.END.pack(
            zips.END_MAGIC, 0, 0, short_count, short_count, min(size, zips.OVERFLOW), min(start, zips.OVERFLOW), 0
        ),
    ])  # fmt: skip
