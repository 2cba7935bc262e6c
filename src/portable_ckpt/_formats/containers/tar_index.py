"""Listing a tar's files, with the checks that `tarfile` leaves out."""

from __future__ import annotations

import tarfile
from typing import Any

from ..._core.errors import FormatError, damaged, quoted, truncated
from ..._core.tree import Blob, Source
from ..._storage.sources import as_stream
from ..opened import ReadState

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_HEADER = 1 << 16


class _Headers:
    """A stream for `tarfile`, which would otherwise read a header of any length that the file states."""

    def __init__(self, source: Source) -> None:
        self._stream = as_stream(source)
        self.seek, self.tell = self._stream.seek, self._stream.tell

    def read(self, count: int) -> bytes:
        if not 0 <= count <= _LONGEST_HEADER:
            raise damaged("a header of its tar is too long")
        return self._stream.read(count)


def read_directory(source: Source, context: ReadState) -> tuple[dict[str, Blob], int]:
    """The regular files by name, and where the tar ends."""
    members: dict[str, Blob] = {}
    headers: Any = _Headers(source)
    end = 0
    try:
        with tarfile.open(fileobj=headers, mode="r:") as archive:
            for member in archive:
                context.count(10)
                if member.size < 0 or member.offset_data <= end:
                    raise damaged("its tar runs backwards")
                if member.issparse():
                    raise FormatError(
                        f"its member {quoted(member.name)} is sparse. Unpack it, and load that."
                    )
                size = member.size if member.isreg() else 0
                if member.offset_data + size > source.size:
                    raise truncated(member.offset_data + size - source.size, at_least=True)
                if member.isreg():
                    members[member.name.removeprefix("./")] = Blob(source, member.offset_data, size)
                end = member.offset_data + -(-size // _BLOCK) * _BLOCK
    except FormatError:
        raise
    except (tarfile.TarError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise damaged(f"its tar is malformed or cut short ({type(error).__name__})") from error
    closing = source.read(end, _BLOCK)  # `tarfile` takes a bad or absent header for the end
    if len(closing) < _BLOCK:
        raise truncated()
    if any(closing):
        raise damaged("a header of its tar is wrong")
    return members, min(source.size, -(-(end + 2 * _BLOCK) // tarfile.RECORDSIZE) * tarfile.RECORDSIZE)
