"""Reading lazy tensors: checking their blobs, and moving the bytes to where they belong, in parallel."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core import compat
from .._core.errors import Fault, FormatError, changed_while_read
from .._core.limits import Budget
from .._core.tree import Blob, Lazy, TensorRef, TiledRef, is_dense
from .._devices import can_hold
from .._storage import prefetching
from .._storage.checksums import combine
from .._storage.progress import Progress
from .._storage.sources import FileSource
from . import pieces
from .bus import BUFFER
from .lazy import Cast, Computed, Gathered, LiveCast, Values
from .memory import allocate, as_buffer
from .peaks import Peak, is_narrower
from .read_requests import ReadRequest, Runner, with_checks
from .uploads import OnArrival
from .views import view_key

_ROWS = 16 << 20  # what a writer is given at a time
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class ChecksumError(FormatError):
    """A blob has failed its checksum. Whoever has the tree adds the tensor's name."""

    _fault = Fault.DAMAGED

    def __init__(self, blob: Blob) -> None:
        super().__init__("the checksum of a tensor is wrong.")
        self.blob = blob


class Reader:
    """The only way to the values of lazy tensors, for one call.

    Whatever it gives or fills has passed its checksum, fits the file's budget, and came from a file that did
    not change meanwhile. Each blob is checked at most once.
    """

    def __init__(self, budget: Budget | None = None, *, verify: bool = True) -> None:
        self.verifies, self.progress = verify, Progress()
        self._budget = budget
        self._ready: set[Blob] = set()  # fetched, located and, if that is wanted, verified
        self._located: set[Blob] = set()
        self._peaks: dict[Hashable, float] = {}  # by `view_key`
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

    def locate(self, blobs: Iterable[Blob]) -> None:
        """Fetch blobs and find their bytes, which raises if what leads to them is damaged."""
        if not (new := [blob for blob in blobs if blob not in self._located]):
            return
        prefetching.prefetch(blob.span() for blob in new if type(blob.source) is not FileSource)
        self.read_headers(new)
        for blob in new:
            blob.locate()
        self._located.update(new)

    def read_headers(self, blobs: Sequence[Blob]) -> None:
        """Prepare to find the blobs' bytes, without fetching those."""
        if len(blobs) > prefetching.FEW and not _lie_near(blobs):
            prefetching.read_headers([header for blob in blobs if (header := blob.header())])

    def verify(self, blobs: Iterable[Blob]) -> None:
        """Check checksums now, all in one parallel pass, rather than as each tensor is read."""
        if new := [blob for blob in blobs if blob not in self._ready]:
            self.locate(new)
            self._scan(dict.fromkeys(self.unverified(new)))
            self._ready.update(new)

    def leave_to_another_rank(self, blobs: Collection[Blob]) -> None:
        """Take blobs for verified. The caller must learn of that rank's failure before it changes anything."""
        self._ready.update(blobs)
        self._located.update(blobs)  # only a part of each is needed

    def load(self, devices: Mapping[Blob, torch.device]) -> dict[Blob, torch.UntypedStorage]:
        """Read whole blobs into fresh memory, checking them on the way."""
        self.locate(devices)  # which proves that the bytes exist, before memory is allocated for them
        storages = {blob: allocate(blob.nbytes, device) for blob, device in devices.items()}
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
        self._fill(pairs, None)
        _check_unchanged(blobs)

    def fill_new(self, pairs: Sequence[tuple[Tensor, Values]]) -> None:
        """`fill`, for tensors that nobody would miss. Checksums and peaks are taken on the way, so it reads once."""
        self.locate(blob for _, values in pairs if isinstance(values, Lazy) for blob in values.blobs())
        peaks: dict[Hashable, Peak] = {}
        self._fill(pairs, peaks)
        self._peaks |= {key: peak.value for key, peak in peaks.items()}

    def peaks(self, tensors: Sequence[tuple[Lazy, torch.device]]) -> list[float]:
        """The largest magnitude in each tensor, found on a device that `converts` it. It verifies on the way."""
        if not tensors:
            return []
        self.locate(blob for values, _ in tensors for blob in values.blobs())
        peaks: dict[Hashable, Peak] = {}
        runs: dict[Blob, list[ReadRequest]] = defaultdict(list)
        for values, device in tensors:
            self._check_budget(values)
            for stored in _stored(values):
                assert isinstance(stored, TensorRef)
                if (key := stored.view_key()) not in self._peaks and key not in peaks:
                    peaks[key] = peak = Peak()
                    cut = pieces.split(stored, limit=_piece_size(device))
                    runs[stored.blob] += (_run_for(piece, device, peak.note, passes=0) for (piece,) in cut)
        self._perform_and_check(runs)
        self._peaks |= {key: peak.value for key, peak in peaks.items()}
        return [max((self._peaks[view_key(x)] for x in _stored(values)), default=0) for values, _ in tensors]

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

    def _fill(self, pairs: Sequence[tuple[Tensor, Values]], peaks: dict[Hashable, Peak] | None) -> None:
        """With `peaks`, the blobs are checked here, and those of narrowing casts are added to it."""
        runs: dict[Blob, list[ReadRequest]] = defaultdict(list)
        converted, seen = [], set[Hashable]()  # tied weights are read once
        for target, values in _untiled(pairs):
            if isinstance(values, TensorRef) and _same_bytes(target, values):
                (source, start), size = values.blob.locate(), values.dtype.itemsize
                memory, at = target.untyped_storage(), int(target.storage_offset()) * size
                key: Hashable = compat.storage_id(memory), at, target.nbytes
                new = [ReadRequest(source, start + values.offset * size, target.nbytes, memory, at, None)]
                if not target.is_inference():  # or a pending backward is silently wrong
                    torch.autograd.graph.increment_version(target)
            elif compat.has_memory(target) and converts(target.device, values, target.dtype):
                assert isinstance(values, TensorRef)
                key, peak = view_key(target), None
                if peaks is not None and key not in seen and is_narrower(target.dtype, values.dtype):
                    peak = peaks.setdefault(values.view_key(), Peak())
                cut = pieces.split(target.detach(), values, limit=_piece_size(target.device))
                new = [_run_for(piece, target.device, partial(_copy, part, peak)) for part, piece in cut]
            else:
                converted.append((target, values))
                continue
            if key in seen:
                self.progress.advance(values.nbytes)
            else:
                runs[values.blob] += new
                seen.add(key)
        if peaks is None:
            self._runner.perform([run for each in runs.values() for run in each], self.progress)
        else:
            others = [blob for _, values in converted if isinstance(values, Lazy) for blob in values.blobs()]
            self._perform_and_check({blob: [] for blob in others} | runs)
        for target, values in converted:
            in_pieces = (
                isinstance(values, Lazy) and not isinstance(values, Computed) and compat.has_memory(target)
            )
            # Only inference mode may write to an inference tensor. Other tensors still count the change.
            with torch.inference_mode():
                for part, piece in pieces.split(target, values) if in_pieces else [(target, values)]:
                    _assign(_unverified(part), _unverified(piece))
            if isinstance(values, Lazy):
                self.progress.advance(values.nbytes)

    def _perform_and_check(self, runs: Mapping[Blob, list[ReadRequest]]) -> None:
        """Perform each blob's runs, and check it in the same pass, if that is due."""
        chains = {blob: with_checks(blob, runs[blob]) for blob in self.unverified(runs)}
        blobs = sorted(runs, key=lambda blob: blob.offset)
        every = dict.fromkeys(run for blob in blobs for run in (*chains.get(blob, ()), *runs[blob]))
        self._runner.perform(list(every), self.progress)
        _check_unchanged(blobs)
        for blob, chain in chains.items():
            if combine((run.crc or 0, run.nbytes) for run in chain) != blob.crc:
                raise ChecksumError(blob)
        self._ready.update(chains)

    def _scan(self, memories: Mapping[Blob, torch.UntypedStorage | None]) -> None:
        """Read each blob into its memory, and check it, if that is due."""
        if not memories:
            return
        due = set(self.unverified(memories))
        blobs = sorted(memories, key=lambda blob: blob.offset)
        runs = [
            ReadRequest(*blob.locate(), blob.nbytes, memories[blob], 0, 0 if blob in due else None)
            for blob in blobs
        ]
        self._runner.perform(runs, self.progress)
        _check_unchanged(blobs)
        for blob, run in zip(blobs, runs):
            if run.crc is not None and run.crc != blob.crc:
                raise ChecksumError(blob)


def converts(device: torch.device, values: Values, dtype: torch.dtype) -> bool:
    """Whether a device can be given the file's bytes as they are, piece by piece, and cast or reorder them itself."""
    return (
        values.dtype in _FLOATS
        and dtype in _FLOATS
        and all(isinstance(each, TensorRef) and not pieces.needs_swap(each.blob) for each in _stored(values))
        and (device.type == "cpu" or can_hold(device, values.dtype))
    )


def _stored(values: Values) -> list[Values]:
    if isinstance(values, TiledRef):
        return [stored for tile in values.tiles for stored in _stored(tile.open())]
    return [values]


def _run_for(
    piece: Values, device: torch.device, function: Callable[[Tensor], object], passes: int = 1
) -> ReadRequest:
    """The run that calls a function on a piece of a tensor, once that is on a device."""
    assert isinstance(piece, TensorRef)
    span = pieces.part_of_blob(piece)
    use = OnArrival(device, partial(_call_on, piece, function))
    return ReadRequest(span.source, span.offset, span.nbytes, use, 0, None, passes)


def _piece_size(device: torch.device) -> int:
    return pieces.PIECE if device.type == "cpu" else BUFFER


def _copy(target: Any, peak: Peak | None, piece: Tensor) -> None:
    if peak is not None:
        peak.note(piece)
    for part, values in pieces.serial(target, piece) if piece.is_cpu else [(target, piece)]:
        part.copy_(values)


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


def _lie_near(blobs: Sequence[Blob]) -> bool:
    """A shortcut for the usual case, of one local file."""
    source = blobs[0].source
    if type(source) is not FileSource or any(blob.source is not source for blob in blobs):
        return False
    return source.requests_in_flight(sorted(blob.offset for blob in blobs)) == 1


def _check_unchanged(blobs: Iterable[Blob]) -> None:
    if any(source.changed() for source in {blob.source for blob in blobs}):
        raise changed_while_read()


def _untiled(pairs: Iterable[tuple[Tensor, Values]]) -> Iterator[tuple[Tensor, Values]]:
    for target, values in pairs:
        if isinstance(values, TiledRef) and compat.has_memory(target):
            yield from _untiled(pieces.by_tile(target, values))
        else:
            yield target, values


def _assign(target: Tensor, values: Tensor) -> None:
    values = values.cpu() if compat.is_out_of_reach(values) else values
    target.copy_(values.real if values.is_complex() and not target.is_complex() else values)


def _same_bytes(target: Tensor, ref: TensorRef) -> bool:
    """Whether the file's bytes are exactly what the target's memory should hold."""
    return (
        target.dtype is ref.dtype
        and compat.has_memory(target)
        and target.shape == ref.shape
        and not (target.is_conj() or target.is_neg() or ref.conj or ref.neg or pieces.needs_swap(ref.blob))
        and (
            (strides := target.stride()) == ref.strides
            or all(size == 1 or a == b for size, a, b in zip(ref.shape, ref.strides, strides))
        )
        and (target.is_contiguous() or is_dense(ref.shape, ref.strides))
    )
