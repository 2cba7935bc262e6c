"""Reading lazy tensors: checking their blobs, and moving the bytes to where they belong, in parallel."""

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
from .._limits import Budget
from .._storage.checksums import combine, crc32
from .._storage.progress import Progress
from .._storage.remote import RemoteSource
from .._storage.sources import CHANGED, FileSource, outermost
from .._storage.threads import run_all, thread_count
from .._tree import Blob, Lazy, Source, TensorRef, TiledRef, is_dense
from . import pieces
from .lazy import Cast, Computed, Gathered, Values
from .memory import allocate, as_buffer, as_bytes
from .staging import SLOT, Staging

_CHUNK = 8 << 20  # one thread's share at a time
_ROWS = 16 << 20  # what a writer is given at a time
_STEP = 1 << 20  # checksummed while still in the cache; smaller steps contend for the interpreter lock
_SMALL = 64 << 10  # below this, threads would mostly wait for the interpreter lock


class ChecksumError(FormatError):
    """A blob has failed its checksum. Whoever has the tree adds the tensor's name."""

    def __init__(self, blob: Blob) -> None:
        super().__init__("the checksum of a tensor is wrong.")
        self.blob = blob


@dataclass(slots=True, eq=False)
class _Read:
    """One run of bytes to read, and where to."""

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
    """The only way to the values of lazy tensors, for one call.

    Whatever it gives or fills has passed its checksum, fits the file's budget, and came from a file that did
    not change meanwhile. Each blob is checked at most once.
    """

    def __init__(self, budget: Budget | None = None, *, verify: bool = True) -> None:
        self.verifies, self.progress = verify, Progress()
        self._budget = budget
        self._ready: set[Blob] = set()  # fetched, located and, if that is wanted, verified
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
        return [blob for blob in blobs if blob.crc is not None and blob not in self._ready]

    def verify(self, blobs: Iterable[Blob]) -> None:
        """Check checksums now, all in one parallel pass, rather than as each tensor is read."""
        if new := [blob for blob in blobs if blob not in self._ready]:
            self._scan(dict.fromkeys(self.unverified(_located(new))), ())
            self._ready.update(new)

    def leave_to_another_rank(self, blobs: Iterable[Blob]) -> None:
        """Take blobs for verified. The caller must learn of that rank's failure before it changes anything."""
        self._ready.update(blobs)

    def load(self, devices: Mapping[Blob, torch.device]) -> dict[Blob, torch.UntypedStorage]:
        """Read whole blobs into fresh memory, checking them on the way."""
        # Locating proves that the bytes exist, before memory is allocated for them.
        storages = {blob: allocate(blob.nbytes, devices[blob]) for blob in _located(devices)}
        self._scan(storages, devices.values())
        self._ready.update(storages)
        return storages

    def read(self, values: Values) -> Tensor:
        """A lazy tensor's values, in fresh memory on the CPU. A live tensor is returned as it is."""
        if isinstance(values, Tensor):
            return values
        with self._reading([values]):
            return _unverified(values)

    def empty_for(self, values: Values, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A new tensor that `fill` can put the values in."""
        if isinstance(values, Lazy) and device.type != "meta":
            self.verify(values.blobs())  # which proves that the bytes exist
            self._check_budget(values)
        return torch.empty(values.shape, dtype=dtype, device=device)

    def pieces(self, *tensors: Values) -> Iterator[tuple[Tensor, ...]]:
        """Matching pieces of tensors of one shape, small enough to compute with, in any order."""
        with self._reading(tensors):
            for parts in pieces.split(*map(_whole_if_computed, tensors)):
                yield tuple(map(_unverified, parts))

    def rows(self, tensor: Lazy) -> Iterator[Tensor]:
        """Pieces of a tensor in row-major order."""
        if isinstance(tensor, Gathered):
            yield tensor.take()
            return
        self.verify(tensor.blobs())
        self._check_budget(tensor)
        if isinstance(tensor, Computed):
            yield self.read(tensor).contiguous().resolve_conj().resolve_neg()
            return
        for piece in pieces.rows(tensor, _ROWS):
            memory = torch.empty(piece.shape, dtype=piece.dtype, device="cpu")
            with self.reporting(Progress()):  # the writer counts these bytes
                self.fill([(memory, piece)])
            yield memory

    def fill(self, pairs: Sequence[tuple[Tensor, Values]]) -> None:
        """Copy values into live tensors of the same shape, with a bounded amount of extra memory."""
        blobs = self._verified([values for _, values in pairs])
        self._fill(pairs)
        _check_unchanged(blobs)

    def _verified(self, tensors: Iterable[Values]) -> list[Blob]:
        """The blobs of these tensors. Those that `verify` has seen before cost only a look-up."""
        blobs = [blob for tensor in tensors if isinstance(tensor, Lazy) for blob in tensor.blobs()]
        self.verify(blobs)
        return blobs

    @contextlib.contextmanager
    def _reading(self, tensors: Sequence[Values]) -> Iterator[None]:
        """The checks around a read into new memory, whose size only the file vouches for."""
        blobs = self._verified(tensors)
        for tensor in tensors:
            if isinstance(tensor, Lazy):
                self._check_budget(tensor)
        yield
        _check_unchanged(blobs)

    def _check_budget(self, tensor: Lazy) -> None:
        """Refuse a tensor that stands for far more bytes than its file has."""
        if isinstance(tensor, Computed):  # its own size follows from its sources', or from the model's
            for source in tensor.sources:
                if isinstance(source, Lazy):
                    self._check_budget(source)
        elif self._budget is not None:
            self._budget.check(tensor.nbytes, "a tensor")

    def _fill(self, pairs: Sequence[tuple[Tensor, Values]]) -> None:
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
            in_pieces = (
                isinstance(values, Lazy) and not isinstance(values, Computed) and _compat.has_memory(target)
            )
            # Only inference mode may write to an inference tensor. Other tensors still count the change.
            with torch.inference_mode():
                for part, piece in pieces.split(target, values) if in_pieces else [(target, values)]:
                    _assign(_unverified(part), _unverified(piece))
            if isinstance(values, Lazy):
                self.progress.advance(values.nbytes)

    def _scan(
        self, memories: Mapping[Blob, torch.UntypedStorage | None], devices: Iterable[torch.device]
    ) -> None:
        """Read each blob into its memory, and check it, if that is due."""
        if not memories:
            return
        due = set(self.unverified(memories))
        blobs = sorted(memories, key=lambda blob: blob.offset)
        reads = [
            _Read(*blob.locate(), blob.nbytes, memories[blob], 0, 0 if blob in due else None)
            for blob in blobs
        ]
        self._run(reads, devices)
        _check_unchanged(blobs)
        for blob, read in zip(blobs, reads):
            if read.crc is not None and read.crc != blob.crc:
                raise ChecksumError(blob)

    def _run(self, reads: list[_Read], devices: Iterable[torch.device]) -> None:
        if not reads:
            return

        def perform(batch: list[_Read]) -> None:
            for read in batch:
                self._transfer(read, stage)
                self.progress.advance(read.nbytes)

        large = {read: read.chunks() for read in reads if read.nbytes >= _SMALL}
        small = [read for read in reads if 0 < read.nbytes < _SMALL]
        threads = thread_count(sum(read.nbytes for read in large))
        batches = _in_turns([[chunk] for chunks in large.values() for chunk in chunks], threads)
        with Staging(devices) as stage:
            run_all(perform, [*batches, small], threads)
        for read, chunks in large.items():
            if read.crc is not None:
                read.crc = combine([(chunk.crc or 0, chunk.nbytes) for chunk in chunks])

    def _transfer(self, read: _Read, stage: Staging) -> None:
        if read.memory is None and read.nbytes < _SMALL:
            read.crc = crc32(read.source.read(read.start, read.nbytes))
        elif read.memory is None:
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


def _unverified(values: Values) -> Tensor:
    """Read just the bytes that a tensor spans, for a caller that has verified its blobs."""
    if isinstance(values, Tensor):
        return values
    if isinstance(values, Computed):
        return values.function(*map(_unverified, values.sources))
    if isinstance(values, Cast):
        return _unverified(values.source).to(values.dtype)
    if isinstance(values, TiledRef):
        whole = torch.empty(values.shape, dtype=values.dtype, device="cpu")
        for part, tile in pieces.by_tile(whole, values):
            part.copy_(_unverified(tile))
        return whole
    assert isinstance(values, TensorRef)
    span = pieces.part_of_blob(values)
    storage = allocate(span.nbytes)
    if span.nbytes:
        span.source.read_into(as_buffer(storage, span.nbytes), span.offset)
        if pieces.needs_swap(values.blob):
            storage.byteswap(values.dtype)
    return pieces.view_as(values, storage, 0)


def _whole_if_computed(values: Values) -> Values:
    """A computed tensor is made once, and not again for each piece."""
    return _unverified(values) if isinstance(values, Computed) else values


def _check_unchanged(blobs: Iterable[Blob]) -> None:
    if any(source.changed() for source in {blob.source for blob in blobs}):
        raise FormatError(CHANGED)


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


def _untiled(pairs: Iterable[tuple[Tensor, Values]]) -> Iterator[tuple[Tensor, Values]]:
    for target, values in pairs:
        if isinstance(values, TiledRef) and _compat.has_memory(target):
            yield from _untiled(pieces.by_tile(target, values))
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
