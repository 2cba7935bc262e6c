"""Checking blobs and moving their bytes to where they belong, in parallel."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import _compat
from .._errors import FormatError
from .._tree import Blob, Source, TensorRef, is_dense
from . import pieces
from .checksums import combine, crc32
from .memory import allocate, as_buffer
from .parallel import run_all, thread_count
from .progress import Progress

_CHUNK = 8 << 20  # one thread's share at a time
_STEP = 256 << 10  # checksummed right after it is read, while it is still in the core's cache
_SMALL = 64 << 10  # below this, threads would mostly wait for the interpreter lock

_Task = tuple[int, Callable[[], None]]  # its size in bytes, and the work


class ChecksumError(FormatError):
    """Raised with the blob alone; whoever has the tree adds the tensor's name."""

    def __init__(self, blob: Blob) -> None:
        super().__init__("the checksum of a tensor is wrong.")
        self.blob = blob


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
        """Check checksums without keeping the bytes."""
        self._scan(dict.fromkeys(self.unverified(blobs)))

    def load(self, blobs: Iterable[Blob]) -> dict[Blob, torch.UntypedStorage]:
        """Read whole blobs into fresh memory, checking them on the way."""
        blobs = list(blobs)
        for blob in blobs:
            blob.locate()  # proves that the bytes exist, before memory is allocated for them
        storages = {blob: allocate(blob.nbytes) for blob in blobs}
        self._scan({blob: as_buffer(storage, blob.nbytes) for blob, storage in storages.items()})
        return storages

    def fill(self, pairs: Sequence[tuple[Tensor, pieces.Values]]) -> None:
        """Copy values into live tensors of the same shape, with a bounded amount of extra memory."""
        tasks: list[_Task] = []
        converted = []
        for target, values in pairs:
            if isinstance(values, TensorRef) and _same_bytes(target, values):
                tasks += self._direct_reads(target, values)
                torch.autograd.graph.increment_version(target)  # or a pending backward is silently wrong
            else:
                converted.append((target, values))
        self._run(tasks)
        for target, values in converted:
            # Only inference mode may write to an inference tensor. Other tensors still count the change.
            with torch.inference_mode():
                if isinstance(values, TensorRef) and _compat.has_memory(target):
                    for part, piece in pieces.in_pieces(target, values):
                        _assign(part, piece)
                else:
                    _assign(target, pieces.read(values))
            self.progress.advance(values.nbytes if isinstance(values, TensorRef) else 0)

    def _direct_reads(self, target: Tensor, ref: TensorRef) -> list[_Task]:
        nbytes = ref.nbytes
        buffer = as_buffer(target, nbytes)
        source, start = ref.blob.locate()
        start += ref.offset * ref.dtype.itemsize
        return [
            (min(_CHUNK, nbytes - at), partial(source.read_into, buffer[at : at + _CHUNK], start + at))
            for at in range(0, nbytes, _CHUNK)
        ]

    def _scan(self, buffers: dict[Blob, memoryview | None]) -> None:
        """Read each blob into its buffer, if it has one, and check it, if that is due."""
        sums: dict[Blob, list[tuple[int, int]]] = {blob: [] for blob in self.unverified(buffers)}
        tasks: list[_Task] = []
        for blob in sorted(buffers, key=lambda blob: blob.offset):
            source, start = blob.locate()
            whole, parts = buffers[blob], sums.get(blob)
            for at in range(0, blob.nbytes, _CHUNK):
                nbytes = min(_CHUNK, blob.nbytes - at)
                buffer = None if whole is None else whole[at : at + nbytes]
                if parts is not None:
                    work = partial(self._sum, source, start + at, nbytes, buffer, parts, len(parts))
                    parts.append((0, 0))
                    tasks.append((nbytes, work))
                elif buffer is not None:
                    tasks.append((nbytes, partial(source.read_into, buffer, start + at)))
        self._run(tasks)
        for blob, parts in sums.items():
            if combine(parts) != blob.crc:
                raise ChecksumError(blob)
        self._verified.update(sums)

    def _sum(
        self,
        source: Source,
        start: int,
        nbytes: int,
        buffer: memoryview | None,
        parts: list[tuple[int, int]],
        index: int,
    ) -> None:
        if buffer is None and not hasattr(self._local, "scratch"):
            self._local.scratch = as_buffer(allocate(_STEP), _STEP)
        crc = 0
        for at in range(0, nbytes, _STEP):
            step = self._local.scratch[: nbytes - at] if buffer is None else buffer[at : at + _STEP]
            source.read_into(step, start + at)
            crc = crc32(step, crc)
        parts[index] = (crc, nbytes)

    def _run(self, tasks: list[_Task]) -> None:
        def perform(task: _Task) -> None:
            task[1]()
            self.progress.advance(task[0])

        large = [task for task in tasks if task[0] >= _SMALL]
        run_all(perform, large, thread_count(sum(nbytes for nbytes, _ in large)))
        for task in tasks:
            if task[0] < _SMALL:
                perform(task)


def _assign(target: Tensor, values: Tensor) -> None:
    target.copy_(values.real if values.is_complex() and not target.is_complex() else values)


def _same_bytes(target: Tensor, ref: TensorRef) -> bool:
    """Whether the file's bytes are exactly what the target's memory should hold."""
    return (
        target.dtype == ref.dtype
        and target.is_cpu
        and _compat.has_memory(target)
        and target.shape == ref.shape
        and not (target.is_conj() or target.is_neg() or ref.conj or ref.neg or pieces.needs_swap(ref.blob))
        and all(size == 1 or a == b for size, a, b in zip(ref.shape, ref.strides, target.stride()))
        and (target.is_contiguous() or is_dense(ref.shape, ref.strides))
    )
