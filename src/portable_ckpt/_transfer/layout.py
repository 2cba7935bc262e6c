"""A file whose every byte has its place before any is written, and the way to its bytes on any device."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import _compat
from .._devices import CPU
from .._storage.atomic_folder import Naming
from .._storage.checksums import combine, crc32
from .._storage.threads import run_all, thread_count
from .._tree import Lazy
from . import pieces
from .lazy import Gathered
from .memory import as_buffer
from .reading import Reader
from .staging import SLOT, Staging

_CHUNK = 4 << 20  # one thread's share at a time
_SERIAL_COPY = 32_767  # elements; for more, `copy_` uses OpenMP, which can hang after a fork
_QUICK_COPY = 256 << 10  # not worth letting go of the interpreter lock

Part = bytes | memoryview | Tensor


@dataclass(slots=True, eq=False)
class Record:
    """A header and its payload. A tensor is written in row-major order, from any device."""

    payload: Part | Lazy
    nbytes: int
    header: bytes = b""
    crc_at: int | None = None  # where the header has room for the payload's CRC-32, if it is wanted
    crc: int = 0

    def seal(self, crc: int) -> bytes:
        """Note the payload's checksum, and return the finished header."""
        if self.crc_at is None:
            return self.header
        self.crc = crc
        return self.header[: self.crc_at] + crc.to_bytes(4, "little") + self.header[self.crc_at + 4 :]


@dataclass(eq=False)
class Layout:
    """A whole file: records back to back, then a trailer that may depend on their checksums."""

    records: Sequence[Record]
    trailer: Callable[[], bytes] = field(default=bytes)
    reader: Reader = field(default_factory=Reader)  # for the payloads that are lazy

    @property
    def nbytes(self) -> int:
        return sum(len(record.header) + record.nbytes for record in self.records)

    @property
    def tensors(self) -> list[Record]:
        return [record for record in self.records if isinstance(record.payload, Tensor)]

    @property
    def gathered(self) -> list[Gathered]:
        return [record.payload for record in self.records if isinstance(record.payload, Gathered)]

    @property
    def devices(self) -> set[torch.device]:
        return {record.payload.device for record in self.records if isinstance(record.payload, Tensor)}


@dataclass(eq=False)
class FolderLayout:
    """This rank's files of a folder, each made of some layouts back to back."""

    files: dict[str, list[Layout]]
    naming: Naming


def parts(payload: Part | Lazy, stage: Staging, reader: Reader) -> Iterator[tuple[Part, int]]:
    """Cut a payload into parts that `fetch` takes, each with its size."""
    if isinstance(payload, Lazy):
        for piece in reader.rows(payload):
            stage.catch_up(piece.device)  # the work that makes it has only just been queued
            yield from parts(piece, stage, reader)
    elif isinstance(payload, Tensor) and (not _is_flat(payload, stage) or may_change(payload)):
        for (part,) in pieces.split(payload, limit=SLOT):
            yield part, part.nbytes
    else:
        whole = fetch(payload, stage)
        for at in range(0, len(whole), _CHUNK):
            yield whole[at : at + _CHUNK], min(_CHUNK, len(whole) - at)


def fetch(part: Part, stage: Staging) -> memoryview:
    """A part's bytes on the host. They are valid until this thread fetches again."""
    if not isinstance(part, Tensor):
        return memoryview(part)
    if _is_flat(part, stage):
        data = as_buffer(part, part.nbytes)
        return memoryview(bytearray(data)) if may_change(part) else data
    if not part.numel():
        return memoryview(b"")
    if stage.serves(part.device) and _compat.has_memory(part):
        return stage.download(part)
    flat = torch.empty(part.shape, dtype=part.dtype, device="cpu")
    limit = _SERIAL_COPY * part.dtype.itemsize if part.is_cpu else part.nbytes
    for target, source in pieces.split(flat, part, limit=limit):
        target.copy_(source)
    return as_buffer(flat, flat.nbytes)


def may_change(payload: Part | Lazy) -> bool:
    """Other processes may be training what is in shared memory, and a checksum must be of the bytes written."""
    if not isinstance(payload, Tensor) or not payload.is_cpu or not _compat.has_memory(payload):
        return False
    return bool(payload.untyped_storage().is_shared())


def _is_flat(tensor: Tensor, stage: Staging) -> bool:
    """Whether its bytes can be read where they lie. Tests have the CPU stand in for an accelerator."""
    return tensor.is_cpu and tensor.is_contiguous() and not stage.serves(CPU)


def checksum_of(payload: Part | Lazy) -> int:
    """The CRC-32 that a payload would have in a file."""
    with Staging([payload.device] if isinstance(payload, Tensor) else []) as stage:
        return combine((crc32(fetch(part, stage)), size) for part, size in parts(payload, stage, Reader()))


def detach(layout: Layout, memory: memoryview) -> None:
    """Copy the layout's tensors into `memory`, and make it refer to the copies."""
    tasks, position = [], 0

    def copy(task: tuple[Part, memoryview]) -> None:
        part, target = task
        data = fetch(part, stage)
        if len(data) < _QUICK_COPY:
            target[:] = data
        else:  # unlike `copy_`, this is safe after a fork, and unlike assignment it frees the interpreter lock
            ctypes.memmove(_address(target), _address(data), len(data))

    with Staging(layout.devices) as stage:
        for record in layout.tensors:
            start = position
            for part, size in parts(record.payload, stage, layout.reader):
                tasks.append((part, memory[position : position + size]))
                position += size
            record.payload = memory[start:position]
        run_all(copy, tasks, thread_count(position))


def _address(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
