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
from .._storage.checksums import combine, crc32
from .._storage.progress import Progress
from .._storage.remote import RemoteSource
from .._storage.sources import FileSource, outermost
from .._storage.threads import run_all, thread_count
from .._tree import Blob, Source, TensorRef, TiledRef, is_dense
from . import pieces
from .memory import allocate, as_buffer, as_bytes
from .staging import SLOT, Staging, staging

_CHUNK = 8 << 20  # one thread's share at a time
_STEP = 1 << 20  # checksummed while still in the cache; smaller steps contend for the interpreter lock
_SMALL = 64 << 10  # below this, threads would mostly wait for the interpreter lock


class ChecksumError(FormatError):
    """Raised with the blob alone; whoever has the tree adds the tensor's name."""

    def __init__(self, blob: Blob) -> None:
        super().__init__("the checksum of a tensor is wrong.")
        self.blob = blob


@dataclass(slots=True, eq=False)
class _Read:
    source: Source
    start: int
    nbytes: int
    memory: torch.UntypedStorage | None  # on any device; None if the bytes are only checked
    at: int  # within `memory`
    crc: int | None  # None if it is not wanted

    def chunks(self) -> list[_Read]:
        if self.nbytes <= _CHUNK:
            return [self]
        return [
            _Read(
                self.source,
                self.start + at,
                min(_CHUNK, self.nbytes - at),
                self.memory,
                self.at + at,
                self.crc,
            )
            for at in range(0, self.nbytes, _CHUNK)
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
        """Check checksums without keeping the bytes. Every blob is fetched and located, checked or not."""
        blobs = _located(blobs)
        if due := self.unverified(blobs):
            self._scan(dict.fromkeys(due), ())

    def load(self, devices: Mapping[Blob, torch.device]) -> dict[Blob, torch.UntypedStorage]:
        """Read whole blobs into fresh memory, checking them on the way."""
        # Locating proves that the bytes exist, before memory is allocated for them.
        storages = {blob: allocate(blob.nbytes, devices[blob]) for blob in _located(devices)}
        self._scan(storages, devices.values())
        return storages

    def fill(self, pairs: Sequence[tuple[Tensor, pieces.Values]]) -> None:
        """Copy values into live tensors of the same shape, with a bounded amount of extra memory."""
        reads: dict[tuple[object, ...], _Read] = {}  # tied weights are read once
        devices, converted = set(), []
        for target, values in _untiled(pairs):
            if not isinstance(values, TensorRef) or not _same_bytes(target, values):
                converted.append((target, values))
                continue
            (source, start), size = values.blob.locate(), values.dtype.itemsize
            memory, at = target.untyped_storage(), int(target.storage_offset()) * size
            read = _Read(source, start + values.offset * size, target.nbytes, memory, at, None)
            if reads.setdefault((_compat.storage_id(memory), at, read.nbytes), read) is not read:
                self.progress.advance(read.nbytes)
            devices.add(target.device)
            if not target.is_inference():  # or a pending backward is silently wrong
                torch.autograd.graph.increment_version(target)
        self._run(list(reads.values()), devices)
        for target, values in converted:
            # Only inference mode may write to an inference tensor. Other tensors still count the change.
            with torch.inference_mode():
                if isinstance(values, TensorRef) and _compat.has_memory(target):
                    for part, piece in pieces.in_pieces(target, values):
                        _assign(part, piece)
                else:
                    _assign(target, pieces.read(values))
            self.progress.advance(values.nbytes if isinstance(values, TensorRef) else 0)

    def _scan(
        self, memories: Mapping[Blob, torch.UntypedStorage | None], devices: Iterable[torch.device]
    ) -> None:
        """Read each blob into its memory, and check it, if that is due."""
        due = set(self.unverified(memories))
        blobs = sorted(memories, key=lambda blob: blob.offset)
        reads = [
            _Read(*blob.locate(), blob.nbytes, memories[blob], 0, 0 if blob in due else None)
            for blob in blobs
        ]
        self._run(reads, devices)
        for blob, read in zip(blobs, reads):
            if read.crc is not None and read.crc != blob.crc:
                raise ChecksumError(blob)
        self._verified |= due

    def _run(self, reads: list[_Read], devices: Iterable[torch.device]) -> None:
        def perform(batch: list[_Read]) -> None:
            for read in batch:
                self._transfer(read, stage)
                self.progress.advance(read.nbytes)

        large = {read: read.chunks() for read in reads if read.nbytes >= _SMALL}
        small = [read for read in reads if 0 < read.nbytes < _SMALL]
        threads = thread_count(sum(read.nbytes for read in large))
        batches = _in_turns([[chunk] for chunks in large.values() for chunk in chunks], threads)
        with staging(devices) as stage:
            run_all(perform, [*batches, small], threads)
        for read, chunks in large.items():
            if read.crc is not None:
                read.crc = combine([(chunk.crc or 0, chunk.nbytes) for chunk in chunks])

    def _transfer(self, read: _Read, stage: Staging) -> None:
        if read.memory is None:
            if not hasattr(self._local, "scratch"):
                self._local.scratch = as_buffer(allocate(_STEP), _STEP)
            for done in range(0, read.nbytes, _STEP):
                _read(read, done, self._local.scratch[: read.nbytes - done])
        elif stage.serves(read.memory.device):
            for done in range(0, read.nbytes, SLOT):
                with stage.upload(
                    as_bytes(read.memory, read.at + done, min(SLOT, read.nbytes - done))
                ) as buffer:
                    _read(read, done, buffer)
        else:
            whole = as_buffer(read.memory, read.at + read.nbytes)[read.at :]
            step = _CHUNK if read.crc is None else _STEP
            for done in range(0, read.nbytes, step):
                _read(read, done, whole[done : done + step])


def _read(read: _Read, done: int, buffer: memoryview) -> None:
    read.source.read_into(buffer, read.start + done)
    if read.crc is not None:
        read.crc = crc32(buffer, read.crc)


def _located(blobs: Iterable[Blob]) -> list[Blob]:
    """Find the blobs' bytes, which raises if what leads to them is damaged."""
    blobs = prefetch(blobs)
    for blob in blobs:
        blob.locate()
    return blobs


def _in_turns(batches: list[list[_Read]], threads: int) -> list[list[_Read]]:
    """Advance through a few stretches of the file in turn.

    Threads on neighbouring chunks would each restart the system's readahead, which costs a cold load a fifth.
    """
    stretch = -(-len(batches) // (2 * threads)) if threads > 1 else 1
    return [batch for turn in range(stretch) for batch in batches[turn::stretch]]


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
