"""Reading lazy tensors: checking their blobs, and moving the bytes to where they belong, in parallel."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import _compat
from .._devices import can_hold
from .._errors import FormatError
from .._limits import Budget
from .._storage.progress import Progress
from .._storage.remote import RemoteSource
from .._storage.sources import CHANGED, FileSource, outermost
from .._tree import Blob, Lazy, TensorRef, TiledRef, is_dense
from . import pieces
from .bus import BUFFER
from .lazy import Cast, Computed, Gathered, LiveCast, Values
from .memory import allocate, as_buffer
from .runs import Run, Runner
from .uploads import Use

_ROWS = 16 << 20  # what a writer is given at a time
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class ChecksumError(FormatError):
    """A blob has failed its checksum. Whoever has the tree adds the tensor's name."""

    def __init__(self, blob: Blob) -> None:
        super().__init__("the checksum of a tensor is wrong.")
        self.blob = blob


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
        self._runner = Runner()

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
            self._scan(dict.fromkeys(self.unverified(_located(new))))
            self._ready.update(new)

    def leave_to_another_rank(self, blobs: Iterable[Blob]) -> None:
        """Take blobs for verified. The caller must learn of that rank's failure before it changes anything."""
        self._ready.update(blobs)

    def load(self, devices: Mapping[Blob, torch.device]) -> dict[Blob, torch.UntypedStorage]:
        """Read whole blobs into fresh memory, checking them on the way."""
        # Locating proves that the bytes exist, before memory is allocated for them.
        storages = {blob: allocate(blob.nbytes, devices[blob]) for blob in _located(devices)}
        self._scan(storages)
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
        if isinstance(tensor, LiveCast):
            parts = (piece.tensor for piece in pieces.rows(tensor, BUFFER // 2))
            yield from (part.to(tensor.dtype, memory_format=torch.contiguous_format) for part in parts)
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

    def visit(self, visits: Sequence[tuple[Values, torch.device, Callable[[Tensor], object]]]) -> None:
        """Call each function on the pieces of its tensor, on an accelerator that `converts` it, and wait for that."""
        blobs = self._verified([values for values, _, _ in visits])
        runs = [
            _run_for(piece, device, function)
            for values, device, function in visits
            for stored in _stored(values)
            for (piece,) in pieces.split(stored, limit=BUFFER)
        ]
        self._runner.perform(runs, Progress())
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
        runs: dict[object, Run] = {}  # tied weights are read once
        converted = []
        for target, values in _untiled(pairs):
            if isinstance(values, TensorRef) and _same_bytes(target, values):
                (source, start), size = values.blob.locate(), values.dtype.itemsize
                memory, at = target.untyped_storage(), int(target.storage_offset()) * size
                run = Run(source, start + values.offset * size, target.nbytes, memory, at, None)
                if runs.setdefault((_compat.storage_id(memory), at, run.nbytes), run) is not run:
                    self.progress.advance(run.nbytes)
                if not target.is_inference():  # or a pending backward is silently wrong
                    torch.autograd.graph.increment_version(target)
            elif _compat.has_memory(target) and converts(target.device, values, target.dtype):
                for part, piece in pieces.split(target.detach(), values, limit=BUFFER):
                    assert isinstance(part, Tensor)
                    run = _run_for(piece, target.device, part.copy_)
                    runs[run] = run
            else:
                converted.append((target, values))
        self._runner.perform(list(runs.values()), self.progress)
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

    def _scan(self, memories: Mapping[Blob, torch.UntypedStorage | None]) -> None:
        """Read each blob into its memory, and check it, if that is due."""
        if not memories:
            return
        due = set(self.unverified(memories))
        blobs = sorted(memories, key=lambda blob: blob.offset)
        runs = [
            Run(*blob.locate(), blob.nbytes, memories[blob], 0, 0 if blob in due else None) for blob in blobs
        ]
        self._runner.perform(runs, self.progress)
        _check_unchanged(blobs)
        for blob, run in zip(blobs, runs):
            if run.crc is not None and run.crc != blob.crc:
                raise ChecksumError(blob)


def converts(device: torch.device, values: Values, dtype: torch.dtype) -> bool:
    """Whether an accelerator can be sent the file's bytes as they are, and cast or reorder them itself."""
    return (
        device.type != "cpu"
        and values.dtype in _FLOATS
        and dtype in _FLOATS
        and all(isinstance(each, TensorRef) and not pieces.needs_swap(each.blob) for each in _stored(values))
        and can_hold(device, values.dtype)
    )


def _stored(values: Values) -> list[Values]:
    if isinstance(values, TiledRef):
        return [stored for tile in values.tiles for stored in _stored(tile.open())]
    return [values]


def _run_for(piece: Values, device: torch.device, function: Callable[[Tensor], object]) -> Run:
    """The run that calls a function on a piece of a tensor, once that is on a device."""
    assert isinstance(piece, TensorRef)
    span = pieces.part_of_blob(piece)
    return Run(
        span.source, span.offset, span.nbytes, Use(device, partial(_call_on, piece, function)), 0, None
    )


def _call_on(piece: TensorRef, function: Callable[[Tensor], object], data: Tensor) -> None:
    function(
        pieces.view_as(piece, data.untyped_storage(), int(data.storage_offset()) // piece.dtype.itemsize)
    )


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


def _untiled(pairs: Iterable[tuple[Tensor, Values]]) -> Iterator[tuple[Tensor, Values]]:
    for target, values in pairs:
        if isinstance(values, TiledRef) and _compat.has_memory(target):
            yield from _untiled(pieces.by_tile(target, values))
        else:
            yield target, values


def _assign(target: Tensor, values: Tensor) -> None:
    values = values.cpu() if _compat.is_out_of_reach(values) else values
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
