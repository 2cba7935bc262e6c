"""Laying out torch's zip format: uncompressed, aligned for mapping, and with no dates."""

from __future__ import annotations

import struct
import sys
from dataclasses import replace
from functools import partial

from torch import Tensor

from .._storage.writing import Layout, Pending, Record
from . import manifest
from . import zip_index as zips
from .pickler import Pickled

_TOP = b"archive/"
_ALIGNMENT = 64
_ZIP64 = 45  # the version of the zip specification that has 64-bit sizes
_EPOCH = 0x21  # 1 January 1980, the earliest date that a zip can hold


def lay_out(pickled: Pickled, record: manifest.Manifest | None) -> Layout:
    devices = {stored.key: str(stored.device) for stored in pickled.storages if stored.device.type != "cpu"}
    # `.format_version` is left out: with it, torch may compute offsets from its own writer's padding.
    payloads: dict[str, bytes | Tensor | Pending] = {
        "data.pkl": pickled.data,
        "byteorder": sys.byteorder.encode(),
        "version": b"3\n",
        **({} if record is None else {manifest.NAME: replace(record, devices=devices).encode()}),
        **{f"data/{stored.key}": stored.payload for stored in pickled.storages},
    }
    members: list[tuple[bytes, int, Record]] = []
    position = 0
    for short_name, payload in payloads.items():
        name = _TOP + short_name.encode()
        nbytes = len(payload) if isinstance(payload, bytes) else payload.nbytes
        extra = struct.pack("<HHQQ", 1, 16, nbytes, nbytes) if nbytes >= zips.OVERFLOW else b""
        padding = -(position + zips.LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
        extra += struct.pack(f"<2sH{padding}x", b"FB", padding)
        header_size = zips.LOCAL.size + len(name) + len(extra)
        members.append(
            (name, position, Record(payload, nbytes, header_size, partial(_header, name, extra, nbytes)))
        )
        position += header_size + nbytes
    return Layout([record for _, _, record in members], partial(_directory, members, position))


def _header(name: bytes, extra: bytes, nbytes: int, crc: int) -> bytes:
    size = min(nbytes, zips.OVERFLOW)
    fields = (_ZIP64, 0, 0, 0, _EPOCH, crc, size, size, len(name), len(extra))
    return zips.LOCAL.pack(zips.LOCAL_MAGIC, *fields) + name + extra


def _directory(members: list[tuple[bytes, int, Record]], start: int) -> bytes:
    entries = []
    for name, offset, record in members:
        extra, size = b"", record.nbytes
        if size >= zips.OVERFLOW or offset >= zips.OVERFLOW:
            extra = struct.pack("<HHQQQ", 1, 24, size, size, offset)
            size = offset = zips.OVERFLOW
        fields = (_ZIP64, _ZIP64, 0, 0, 0, _EPOCH, record.crc, size, size, len(name), len(extra), 0, 0, 0, 0)
        entries.append(zips.CENTRAL.pack(zips.CENTRAL_MAGIC, *fields, offset) + name + extra)
    directory, count = b"".join(entries), len(members)
    size, short_count = len(directory), min(count, 0xFFFF)
    return b"".join([
        directory,
        zips.END64.pack(zips.END64_MAGIC, zips.END64.size - 12, _ZIP64, _ZIP64, 0, 0, count, count, size, start),
        zips.LOCATOR.pack(zips.LOCATOR_MAGIC, 0, start + size, 1),
        zips.END.pack(
            zips.END_MAGIC, 0, 0, short_count, short_count, min(size, zips.OVERFLOW), min(start, zips.OVERFLOW), 0
        ),
    ])  # fmt: skip
