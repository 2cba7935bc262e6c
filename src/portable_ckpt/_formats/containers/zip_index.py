"""Reading a zip's directory.

`zipfile` takes the last archive of a stream that holds two, decompresses without a bound, and does not
say where a member's bytes lie.
"""

from __future__ import annotations

import bz2
import lzma
import struct
from dataclasses import dataclass
from typing import Any

from ..._core.errors import Fault, FormatError, damaged, quoted, truncated
from ..._core.limits import exceeded
from ..._core.tree import Blob, Source
from ..._storage.checksums import crc32
from ..._storage.sources import Window
from ..opened import ReadState
from .compression import Decompression, Inflater

LOCAL = struct.Struct("<4sHHHHHIIIHH")
CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
END = struct.Struct("<4sHHHHIIH")
END64 = struct.Struct("<4sQHHIIQQQQ")
LOCATOR = struct.Struct("<4sIQI")
LOCAL_MAGIC, CENTRAL_MAGIC, END_MAGIC = b"PK\x03\x04", b"PK\x01\x02", b"PK\x05\x06"
END64_MAGIC, LOCATOR_MAGIC = b"PK\x06\x06", b"PK\x06\x07"
OVERFLOW = 0xFFFFFFFF  # the real value is in a zip64 field

# What our writer puts in each member's entry: the versions, the flags, the method, the time and the date.
OUR_FIELDS = (45, 45, 0, 0, 0, 0x21)  # 4.5 has 64-bit sizes, and 1 January 1980 is the earliest date
ALIGNMENT = 64

_STORED, _DEFLATED, _BZIP2, _LZMA = 0, 8, 12, 14
_SCAN = 1 << 20


class NoDirectory(FormatError):
    """The zip has no end. What came before may tell how much is missing."""

    _fault = Fault.DAMAGED


@dataclass(slots=True, eq=False, kw_only=True)
class Member(Blob):
    """A member of a zip. Its `offset` is that of its header, which is read only if `found` is not known otherwise."""

    name: bytes
    method: int
    packed_size: int
    context: ReadState
    found: tuple[Source, int] | None = None

    def header(self) -> tuple[Source, int, int] | None:
        return None if self.found else (self.source, self.offset, self.offset + LOCAL.size + len(self.name))

    def span(self) -> tuple[Source, int, int]:
        # The header's padding is unknown until it is read; torch aligns to 64 bytes.
        return self.source, self.offset, self.offset + LOCAL.size + len(self.name) + 128 + self.packed_size

    def locate(self) -> tuple[Source, int]:
        if self.found is None:
            header = self.source.read(self.offset, LOCAL.size + len(self.name))
            if header[:4] != LOCAL_MAGIC or header[LOCAL.size :] != self.name:
                raise damaged(f"the header of its member {self.label} is wrong")
            start = self.offset + LOCAL.size + sum(LOCAL.unpack_from(header)[-2:])
            if start + self.packed_size > self.source.size:
                raise damaged(f"its member {self.label} reaches past its end")
            self.found = (self.source, start) if self.method == _STORED else (self._unpack(start), 0)
        return self.found

    @property
    def label(self) -> str:
        return quoted(self.name.decode(errors="replace"))

    def _unpack(self, start: int) -> Source:
        packed = Window(self.source, start, self.packed_size)
        decompressor: Any
        position = 0
        if self.method == _DEFLATED:
            decompressor = Inflater(-15)
        elif self.method == _BZIP2:
            decompressor = bz2.BZ2Decompressor()
        elif self.method == _LZMA:
            decompressor, position = lzma.LZMADecompressor(lzma.FORMAT_ALONE, memlimit=1 << 28), 9
            try:
                decompressor.decompress(packed.read(4, 5) + self.nbytes.to_bytes(8, "little"))
            except lzma.LZMAError as error:
                raise damaged(f"its member {self.label} is not valid LZMA") from error
        else:
            raise FormatError(
                f"its member {self.label} is compressed by method {self.method}, which is not supported. "
                "Unzip it, and load the folder."
            )
        data = self.context.files.spool.add(
            Decompression(decompressor, packed, position, self.context.budget)
        )
        if data.size != self.nbytes:
            raise damaged(f"its member {self.label} is not of the size that it states")
        return data


def read_whole(blob: Blob, what: str, context: ReadState) -> bytes:
    """The bytes of a small record, such as a pickle, checked if it has a checksum."""
    if blob.nbytes > context.limits.pickle_bytes:
        raise exceeded(context.limits, "pickle_bytes", f"its record {quoted(what)} is too large")
    source, start = blob.locate()
    data = source.read(start, blob.nbytes)
    if len(data) != blob.nbytes or (blob.crc is not None and crc32(data) != blob.crc):
        raise damaged(f"the checksum of its record {quoted(what)} is wrong")
    return data


def read_directory(source: Source, context: ReadState) -> tuple[dict[str, Blob], int]:
    """The members by name, and where the zip ends."""
    start, size, count, end = _find_end(source)
    context.count(count)
    if size > context.limits.pickle_bytes:
        raise exceeded(context.limits, "pickle_bytes", "its directory is too large")
    directory = source.read(start, size)
    members: dict[str, Blob] = {}
    position = total = found = 0
    ours: list[Member] = []  # those whose entries are as our writer makes them
    try:
        while position < size:
            entry = CENTRAL.unpack_from(directory, position)
            magic, _, _, flags, method, _, _, crc, packed, nbytes, name_size, extra, comment = entry[:13]
            offset, position = entry[16], position + CENTRAL.size + name_size
            name = directory[position - name_size : position]
            if OVERFLOW in (nbytes, packed, offset):
                nbytes, packed, offset = _widen(
                    directory[position : position + extra], nbytes, packed, offset
                )
            position += extra + comment
            total, found = total + packed + LOCAL.size, found + 1
            if magic != CENTRAL_MAGIC or offset + packed > start or (method == _STORED and packed != nbytes):
                raise damaged("its zip directory is wrong")
            if flags & 1:
                raise FormatError("it is an encrypted zip. Unzip it with its password, and load the result.")
            key = name.decode(errors="replace").replace("\\", "/")
            if key in members:
                raise damaged(f"it has two members named {quoted(key)}")
            member = Member(
                source, offset, nbytes, crc, name=name, method=method, packed_size=packed, context=context
            )
            if entry[1:7] == OUR_FIELDS:
                ours.append(member)
            if nbytes or not key.endswith("/"):
                members[key] = member
    except struct.error as error:
        raise damaged("its zip directory is cut short") from error
    if context.skips_headers and len(ours) == found:
        _place_storages(ours, start)
    if (found - count) % 0x10000:  # some writers let the count wrap around
        raise damaged("its zip directory has lost entries")
    if total > start:  # overlapping members would let a small file fill any amount of memory
        raise damaged("its members overlap")
    if not any(member.crc for member in members.values()):  # written with checksums switched off
        for each in members.values():
            each.crc = None
    return members, end


def _place_storages(members: list[Member], directory: int) -> None:
    """Note where each storage's bytes start, if with our writer's padding every member ends just where the next starts.

    Only a storage with a checksum is placed so, as that checksum will confirm the place.
    """
    unpadded = (x.offset + LOCAL.size + len(x.name) + (4 if x.nbytes < OVERFLOW else 24) for x in members)
    starts = [position + -position % ALIGNMENT for position in unpadded]
    ends = [start + member.nbytes for start, member in zip(starts, members)]
    if ends == [*(member.offset for member in members[1:]), directory]:
        for start, member in zip(starts, members):
            if member.crc and member.name.startswith(b"archive/data/"):
                member.found = member.source, start


def _widen(extra: bytes, *values: int) -> list[int]:
    position = 0
    while (field := struct.unpack_from("<HH", extra, position))[0] != 1:
        position += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{values.count(OVERFLOW)}Q", extra, position + 4))
    return [next(wide) if value == OVERFLOW else value for value in values]


def _find_end(source: Source) -> tuple[int, int, int, int]:
    """The directory's start, size and count, and the end, of the zip that begins the source."""
    # Most zips have no comment, so their last record is at the very end.
    if source.size >= END.size and source.read(source.size - END.size, 4) == END_MAGIC:
        found = _end_at(source, source.size - END.size)
        if found:
            return found
    tail_start = max(0, source.size - END.size - 0xFFFF)
    last = source.read(tail_start, source.size).rfind(END_MAGIC)
    if last >= 0 and (found := _end_at(source, tail_start + last)):
        return found
    # Something follows the zip, perhaps another checkpoint. Only our own end agrees with its position.
    for start in range(0, source.size, _SCAN):
        block, at = source.read(start, _SCAN + 3), -1
        while (at := block.find(END_MAGIC, at + 1)) >= 0:
            if found := _end_at(source, start + at):
                return found
    if last >= 0 and tail_start + last + END.size == source.size:
        raise damaged("its zip directory is not where it says, as after a text-mode transfer")
    raise NoDirectory(*truncated().args)


def _end_at(source: Source, position: int) -> tuple[int, int, int, int] | None:
    record = source.read(position, END.size)
    if len(record) < END.size:
        return None
    *_, count, size, start, comment = END.unpack(record)
    end = min(source.size, position + END.size + comment)
    wide_at = position - LOCATOR.size - END64.size
    if wide_at >= 0 and (wide := source.read(wide_at, END64.size + 4)).endswith(LOCATOR_MAGIC):
        *_, count, size, start = END64.unpack_from(wide)
        position = wide_at
    return (start, size, min(count, size), end) if start + size == position else None
