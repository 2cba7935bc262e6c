"""A file whose every byte has its place before any is written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._core.tree import Lazy, Shape
from .._storage.checksums import combine, crc32
from .._storage.progress import Progress
from .._storage.threads import thread_count
from . import pieces
from .bus import BUFFER
from .downloads import Downloads, Part
from .lazy import Computed, LiveCast
from .reading import Reader

if TYPE_CHECKING:
    from .._storage.atomic_folder import Naming

_ROWS = 16 << 20  # bytes of a lazy tensor that a writer is given at a time

Payload = Part | Lazy | list[memoryview]  # a list is bytes that lie in several places


class WatchedTensor(NamedTuple):
    """Where a tensor lies within a record, for a caller who will look at its values after they are copied."""

    label: Any  # the caller's own
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int


@dataclass(slots=True, eq=False)
class Record:
    """A header and its payload. A tensor is written in row-major order, from any device."""

    payload: Payload
    nbytes: int
    header: bytes = b""
    checked: bool = False  # whether the payload's CRC-32 is wanted
    crc_at: int | None = None  # where the header has room for it
    crc: int = 0
    watched: Sequence[WatchedTensor] = ()

    def seal(self, crc: int) -> bytes:
        """Note the payload's checksum, and return the finished header."""
        self.crc = crc
        if self.crc_at is None:
            return self.header
        return self.header[: self.crc_at] + crc.to_bytes(4, "little") + self.header[self.crc_at + 4 :]


@dataclass(eq=False)
class Layout:
    """A whole file: records back to back, then a trailer. That may depend on their checksums, as may its start."""

    records: Sequence[Record]
    trailer: Callable[[], bytes] = field(default=bytes)
    reader: Reader = field(default_factory=Reader)  # for the payloads that are lazy
    start: Callable[[], bytes] | None = None  # what replaces its first record, once the checksums are known
    # For torch's zip: changes fields of the manifest, before it is written.
    amend: Callable[..., None] | None = None

    @property
    def nbytes(self) -> int:
        return sum(len(record.header) + record.nbytes for record in self.records)


@dataclass(eq=False)
class FolderLayout:
    """This rank's files of a folder, each made of some layouts back to back."""

    files: dict[str, list[Layout]]
    naming: Naming
    amend: Callable[..., None] | None = None  # as in `Layout`, on the first rank

    @property
    def records(self) -> list[Record]:
        return [record for layouts in self.files.values() for layout in layouts for record in layout.records]


def parts(payload: Payload, downloads: Downloads, reader: Reader) -> Iterator[tuple[Part, int]]:
    """Cut a payload into parts for `downloads`, each with its size."""
    wholes: Iterable[Part]
    if isinstance(payload, Lazy):
        wholes = _rows(payload, reader)
    else:
        wholes = payload if isinstance(payload, list) else [payload]
    for whole in wholes:
        for part in downloads.cut(whole):
            yield part, len(part) if isinstance(part, bytes) else part.nbytes


def _rows(tensor: Lazy, reader: Reader) -> Iterator[torch.Tensor]:
    """Pieces of a lazy tensor's values, in row-major order."""
    reader.check_budget(tensor)
    if isinstance(tensor, Computed):
        yield reader.read(tensor).contiguous().resolve_conj().resolve_neg()
    elif isinstance(tensor, LiveCast):
        for live in pieces.rows(tensor, BUFFER // 2):
            yield live.tensor.to(tensor.dtype, memory_format=torch.contiguous_format)
    else:
        reader.verify(tensor.blobs())
        for piece in pieces.rows(tensor, _ROWS):
            memory = torch.empty(piece.shape, dtype=piece.dtype, device="cpu")
            with reader.reporting(Progress()):  # the writer counts these bytes
                reader.fill([(memory, piece)])
            yield memory


class Checksum:
    """The CRC-32 of the bytes that it has been given, in order."""

    value = 0

    def add(self, data: memoryview) -> None:
        self.value = crc32(data, self.value)


def checksums_of(payloads: Sequence[Payload]) -> list[int]:
    """The CRC-32 that each payload would have in a file."""
    downloads, reader = Downloads(), Reader()
    found: list[list[tuple[int, int]]] = []  # for each payload, the checksum and the size of each part

    def note(sums: list[tuple[int, int]], position: int, data: memoryview) -> None:
        sums[position] = crc32(data), len(data)

    for payload in payloads:
        found.append(sums := list[tuple[int, int]]())
        for part, size in parts(payload, downloads, reader):
            downloads.add(partial(note, sums, len(sums)), part)
            sums.append((0, size))
            if isinstance(payload, Lazy):  # the part has just been cast, and such parts should not pile up
                downloads.run()
    downloads.run(thread_count(sum(size for sums in found for _, size in sums)))
    return list(map(combine, found))
