"""Checking blobs and moving their bytes to where they belong, in parallel."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _compat
from .._errors import FormatError
from .._tree import Blob, Source, TensorRef, TiledRef, is_dense
from . import pieces
from .checksums import combine, crc32
from .memory import allocate, as_buffer, as_bytes
from .parallel import run_all, thread_count
from .progress import Progress
from .remote import RemoteSource
from .sources import FileSource, outermost
from .staging import SLOT, Staging, staging

_CHUNK = 8 << 20  # one thread's share at a time
_STEP = 1 << 20  # checksummed while still in the cache; smaller steps contend for the interpreter lock
_SMALL = 64 << 10  # below this, threads would mostly wait for the interpreter lock

_Destination = memoryview | Tensor | None  # host memory, an accelerator's, or nowhere


class ChecksumError(FormatError):
    """Raised with the blob alone; whoever has the tree adds the tensor's name."""

    def __init__(self, blob: Blob) -> None:
        super().__init__("the checksum of a tensor is wrong.")
        self.blob = blob


@dataclass(slots=True)
class _Read:
    source: Source
    start: int
    nbytes: int
    destination: _Destination
    crc: int | None  # None if it is not wanted


def _cut(source: Source, start: int, nbytes: int, destination: _Destination, crc: int | None) -> list[_Read]:
    size = SLOT if isinstance(destination, Tensor) else _CHUNK
    if nbytes <= size:
        return [_Read(source, start, nbytes, destination, crc)] if nbytes else []
    return [
        _Read(
            source,
            start + at,
            min(size, nbytes - at),
            None if destination is None else destination[at : at + size],
            crc,
        )
        for at in range(0, nbytes, size)
    ]


def prefetch(blobs: Iterable[Blob]) -> list[Blob]:
    """Fetch those that are remote, in few and parallel requests."""
    blobs, ranges = list(blobs), defaultdict(list)
    for blob in blobs:
        if type(blob.source) is not FileSource:
            inner, start, end = blob.span()
            source, offset = outermost(inner, start)
            if isinstance(source, RemoteSource):
                ranges[source].append((offset, offset + end - start))
    for source, spans in ranges.items():
        source.prefetch(spans)
    return blobs


class Reader:
    """Reads for one call, and checks each blob's checksum at most once."""

    def __init__(self, *, verify: bool, progress: Progress | None = None) -> None:
        self.verifies = verify
        self.progress = progress or Progress()
        self._verified: set[Blob] = set()
        self._local = threading.local()

    @contextlib.contextmanager
    def reporting(self, progress: Progress) -> Iterator[None]:
        before, self.progress = self.progress, progress
        try:
            yield
        finally:
            self.progress = before

    def unverified(self, blobs: Iterable[Blob]) -> list[Blob]:
        if not self.verifies:
            return []
        return [blob for blob in blobs if blob.crc is not None and blob not in self._verified]

    def verify(self, blobs: Iterable[Blob]) -> None:
        """Check checksums without keeping the bytes. Remote ones are fetched, whether checked or not."""
        blobs = prefetch(blobs)
        if due := self.unverified(blobs):
            self._scan(dict.fromkeys(due), Staging(()))

    def load(self, devices: Mapping[Blob, torch.device]) -> dict[Blob, torch.UntypedStorage]:
        """Read whole blobs into fresh memory, checking them on the way."""
        for blob in prefetch(devices):
            blob.locate()  # proves that the bytes exist, before memory is allocated for them
        storages = {blob: allocate(blob.nbytes, device) for blob, device in devices.items()}
        with staging(devices.values()) as stage:
            destinations: dict[Blob, _Destination] = {
                blob: as_bytes(storage, 0, blob.nbytes)
                if stage.serves(devices[blob])
                else as_buffer(storage, blob.nbytes)
                for blob, storage in storages.items()
            }
            self._scan(destinations, stage)
        return storages

    def fill(self, pairs: Sequence[tuple[Tensor, pieces.Values]]) -> None:
        """Copy values into live tensors of the same shape, with a bounded amount of extra memory."""
        direct: list[tuple[Tensor, TensorRef]] = []
        converted = []
        for target, values in _untiled(pairs):
            if isinstance(values, TensorRef) and _same_bytes(target, values):
                direct.append((target, values))
            else:
                converted.append((target, values))
        with staging(target.device for target, _ in direct) as stage:
            reads = []
            for target, ref in direct:
                nbytes, size = target.nbytes, ref.dtype.itemsize
                destination: _Destination
                if stage.serves(target.device):
                    destination = as_bytes(
                        target.untyped_storage(), int(target.storage_offset()) * size, nbytes
                    )
                else:
                    destination = as_buffer(target, nbytes)
                source, start = ref.blob.locate()
                reads += _cut(source, start + ref.offset * size, nbytes, destination, None)
                if not target.is_inference():  # or a pending backward is silently wrong
                    torch.autograd.graph.increment_version(target)
            self._run(reads, stage)
        for target, values in converted:
            # Only inference mode may write to an inference tensor. Other tensors still count the change.
            with torch.inference_mode():
                if isinstance(values, TensorRef) and _compat.has_memory(target):
                    for part, piece in pieces.in_pieces(target, values):
                        _assign(part, piece)
                else:
                    _assign(target, pieces.read(values))
            self.progress.advance(values.nbytes if isinstance(values, TensorRef) else 0)

    def _scan(self, destinations: Mapping[Blob, _Destination], stage: Staging) -> None:
        """Read each blob to its destination, and check it, if that is due."""
        due = set(self.unverified(destinations))
        reads = {
            blob: _cut(*blob.locate(), blob.nbytes, destinations[blob], 0 if blob in due else None)
            for blob in sorted(destinations, key=lambda blob: blob.offset)
        }
        self._run([read for parts in reads.values() for read in parts], stage)
        for blob, parts in reads.items():
            if blob in due and combine([(read.crc or 0, read.nbytes) for read in parts]) != blob.crc:
                raise ChecksumError(blob)
        self._verified |= due

    def _run(self, reads: list[_Read], stage: Staging) -> None:
        def perform(read: _Read) -> None:
            if isinstance(read.destination, Tensor):
                with stage.upload(read.destination) as buffer:
                    self._read(read, buffer)
            else:
                self._read(read, read.destination)
            self.progress.advance(read.nbytes)

        if large := [read for read in reads if read.nbytes >= _SMALL]:
            run_all(perform, large, thread_count(sum(read.nbytes for read in large)))
        for read in reads:
            if read.nbytes < _SMALL:
                perform(read)

    def _read(self, read: _Read, buffer: memoryview | None) -> None:
        if read.crc is None and buffer is not None:
            read.source.read_into(buffer, read.start)
            return
        if buffer is None and not hasattr(self._local, "scratch"):
            self._local.scratch = as_buffer(allocate(_STEP), _STEP)
        crc = 0
        for at in range(0, read.nbytes, _STEP):
            step = self._local.scratch[: read.nbytes - at] if buffer is None else buffer[at : at + _STEP]
            read.source.read_into(step, read.start + at)
            crc = crc32(step, crc)
        read.crc = crc


def _untiled(pairs: Iterable[tuple[Tensor, pieces.Values]]) -> Iterator[tuple[Tensor, pieces.Values]]:
    for target, values in pairs:
        if isinstance(values, TiledRef) and _compat.has_memory(target):
            yield from pieces.by_tile(target, values)
        else:
            yield target, values


def _assign(target: Tensor, values: Tensor) -> None:
    target.copy_(values.real if values.is_complex() and not target.is_complex() else values)


def _same_bytes(target: Tensor, ref: TensorRef) -> bool:
    """Whether the file's bytes are exactly what the target's memory should hold."""
    return (
        target.dtype is ref.dtype
        and _compat.has_memory(target)
        and target.shape == ref.shape
        and not (target.is_conj() or target.is_neg() or ref.conj or ref.neg or pieces.needs_swap(ref.blob))
        and (
            (strides := target.stride()) == ref.strides
            or all(size == 1 or a == b for size, a, b in zip(ref.shape, ref.strides, strides))
        )
        and (target.is_contiguous() or is_dense(ref.shape, ref.strides))
    )
