"""Reading lazy tensors: checking their blobs, and moving the bytes to where they belong, in parallel."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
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
from .lazy import Cast, Computed, Values
from .memory import allocate, as_buffer
from .read_requests import Peak, ReadRequest, Runner, is_narrower, with_checks
from .uploads import OnArrival
from .views import view_key

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class ChecksumError(FormatError):
    """A blob has failed its checksum. Whoever has the tree adds the tensor's name."""

    _fault = Fault.DAMAGED

    def __init__(self, blob: Blob) -> None:
        super().__init__("the checksum of a tensor is wrong.")
        self.blob = blob


class Reader:
    """The only way to the values of lazy tensors, for one call.

    `scan` is the one pass over a file's bytes. `verify`, `load` and `fill` say what that pass should do with them.
    `read` and `pieces` give small tensors to compute with.

    Every value has passed its checksum, fits the file's budget, and came from a file that did not change meanwhile.
    Each blob is checked at most once.
    """

    def __init__(self, budget: Budget | None = None, *, verify: bool = True) -> None:
        self.verifies, self.progress = verify, Progress()
        self._budget = budget
        self._ready: set[Blob] = set()  # fetched, located and, if that is wanted, verified
        self._located: set[Blob] = set()
        self._peaks: dict[Hashable, Peak] = {}  # by `view_key`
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

    def scan(self, requests: Mapping[Blob, Sequence[ReadRequest]]) -> None:
        """Carry out each blob's requests, in parallel. The same pass checks each blob that is not verified yet."""
        blobs, due = sorted(requests, key=attrgetter("offset")), set(self.unverified(requests))
        every: list[ReadRequest] = []
        chains = {}
        for blob in blobs:
            every += requests[blob]
            if blob in due:
                chains[blob] = with_checks(blob, requests[blob], every.append)
        self._runner.perform(every, self.progress)
        _check_unchanged(blobs)
        for blob, chain in chains.items():
            crc = chain[0].crc if len(chain) == 1 else combine((x.crc or 0, x.nbytes) for x in chain)
            if crc != blob.crc:
                raise ChecksumError(blob)
        self._ready.update(blobs)

    def verify(self, blobs: Iterable[Blob]) -> None:
        """Check checksums now, all in one pass, and not as each tensor is read."""
        if new := [blob for blob in blobs if blob not in self._ready]:
            self.locate(new)
            self.scan(dict.fromkeys(new, ()))

    def leave_to_another_rank(self, blobs: Collection[Blob]) -> None:
        """Take blobs for verified. The caller must learn of that rank's failure before it changes anything."""
        self._ready.update(blobs)
        self._located.update(blobs)  # only a part of each is needed

    def load(self, devices: Mapping[Blob, torch.device]) -> dict[Blob, torch.UntypedStorage]:
        """Read whole blobs into fresh memory, checking them on the way."""
        self.locate(devices)  # which proves that the bytes exist, before memory is allocated for them
        storages = {blob: allocate(blob.nbytes, device) for blob, device in devices.items()}
        due = set(self.unverified(storages))  # `scan` counts a pass for taking their checksums
        self.scan(
            {
                blob: (ReadRequest(*blob.locate(), blob.nbytes, storage, 0, None, int(blob not in due)),)
                for blob, storage in storages.items()
            }
        )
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
            self.check_budget(values)
        return torch.empty(values.shape, dtype=dtype, device=device)

    def pieces(self, *tensors: Values) -> Iterator[tuple[Tensor, ...]]:
        """Matching pieces of tensors of one shape, small enough to compute with, in any order."""
        with self._reading(tensors):
            for parts in pieces.split(*map(_whole_if_computed, tensors)):
                yield tuple(map(_unverified, parts))

    def fill(self, pairs: Sequence[tuple[Tensor, Values]], *, are_new: bool = False) -> None:
        """Copy values into live tensors of the same shape, with a bounded amount of extra memory.

        The values are verified before any tensor changes. If the tensors `are_new`, so that nobody would miss what
        they hold, the file is read only once: the pass that fills them takes the checksums and the peaks.
        """
        blobs = _blobs_of(values for _, values in pairs)
        (self.locate if are_new else self.verify)(blobs)
        requests: dict[Blob, list[ReadRequest]] = {blob: [] for blob in blobs}
        converted, seen = [], set[Hashable]()  # tied weights are read once
        for target, values in _untiled(pairs):
            if isinstance(values, TensorRef) and _same_bytes(target, values):
                (source, start), size, nbytes = values.blob.locate(), values.dtype.itemsize, target.nbytes
                memory, at = target.untyped_storage(), int(target.storage_offset()) * size
                key: Hashable = compat.storage_id(memory), at, nbytes
                new = [ReadRequest(source, start + values.offset * size, nbytes, memory, at, None)]
                if not target.is_inference():  # or a pending backward is silently wrong
                    torch.autograd.graph.increment_version(target)
            elif compat.has_memory(target) and converts(target.device, values, target.dtype):
                assert isinstance(values, TensorRef)
                key, peak = view_key(target), None
                if are_new and key not in seen and is_narrower(target.dtype, values.dtype):
                    peak = self._peaks.setdefault(values.view_key(), Peak())
                cut = pieces.split(target.detach(), values, limit=_piece_size(target.device))
                new = [_request(piece, target.device, partial(_copy, part, peak)) for part, piece in cut]
            else:
                converted.append((target, values))
                continue
            if key in seen:
                self.progress.advance(values.nbytes)
            else:
                requests[values.blob] += new
                seen.add(key)
        self.scan(requests)
        if converted:
            for target, values in converted:
                _fill_by_pieces(target, values)
                self.progress.advance(values.nbytes if isinstance(values, Lazy) else 0)
            _check_unchanged(blobs)

    def find_peaks(self, tensors: Sequence[tuple[Lazy, torch.device]]) -> list[float]:
        """The largest magnitude in each tensor, found on a device that `converts` it, in the pass that verifies it."""
        self.locate(_blobs_of(values for values, _ in tensors))
        requests: dict[Blob, list[ReadRequest]] = defaultdict(list)
        for values, device in tensors:
            self.check_budget(values)
            for stored in _stored(values):
                assert isinstance(stored, TensorRef)
                if (key := stored.view_key()) not in self._peaks:
                    self._peaks[key] = peak = Peak()
                    cut = pieces.split(stored, limit=_piece_size(device))
                    requests[stored.blob] += (
                        _request(piece, device, peak.note, passes=0) for (piece,) in cut
                    )
        self.scan(requests)
        return [
            max((self._peaks[view_key(x)].value for x in _stored(values)), default=0) for values, _ in tensors
        ]

    @contextlib.contextmanager
    def _reading(self, tensors: Sequence[Values]) -> Iterator[None]:
        """The checks around a read into new memory, whose size only the file vouches for."""
        self.verify(blobs := _blobs_of(tensors))
        for tensor in tensors:
            if isinstance(tensor, Lazy):
                self.check_budget(tensor)
        yield
        _check_unchanged(blobs)

    def check_budget(self, tensor: Lazy) -> None:
        """Refuse a tensor that stands for far more bytes than its file has."""
        if isinstance(tensor, Computed):  # its own size follows from its sources', or from the model's
            for source in tensor.sources:
                if isinstance(source, Lazy):
                    self.check_budget(source)
        elif self._budget is not None:
            self._budget.check(tensor.nbytes, "a tensor")


def converts(device: torch.device, values: Values, dtype: torch.dtype) -> bool:
    """Whether a device can be given the file's bytes as they are, piece by piece, and cast or reorder them itself."""
    return (
        values.dtype in _FLOATS
        and dtype in _FLOATS
        and all(isinstance(each, TensorRef) and not pieces.needs_swap(each.blob) for each in _stored(values))
        and (device.type == "cpu" or can_hold(device, values.dtype))
    )


def _blobs_of(tensors: Iterable[Values]) -> list[Blob]:
    return [blob for tensor in tensors if isinstance(tensor, Lazy) for blob in tensor.blobs()]


def _stored(values: Values) -> list[Values]:
    if isinstance(values, TiledRef):
        return [stored for tile in values.tiles for stored in _stored(tile.open())]
    return [values]


def _request(
    piece: Values, device: torch.device, function: Callable[[Tensor], object], passes: int = 1
) -> ReadRequest:
    """The request that calls a function on a piece of a tensor, once that is on a device."""
    assert isinstance(piece, TensorRef)
    span = pieces.part_of_blob(piece)
    use = OnArrival(device, partial(_call_on, piece, function))
    return ReadRequest(span.source, span.offset, span.nbytes, use, 0, None, passes)


def _piece_size(device: torch.device) -> int:
    return pieces.PIECE if device.type == "cpu" else BUFFER


def _copy(target: Any, peak: Peak | None, piece: Tensor) -> None:
    if peak is not None:
        peak.note(piece)
    target.copy_(piece)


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


def _fill_by_pieces(target: Tensor, values: Values) -> None:
    """For values that cannot be read straight into their target. Their blobs are verified already."""
    can_be_cut = isinstance(values, Lazy) and not isinstance(values, Computed) and compat.has_memory(target)
    pairs: Iterable[tuple[Values, ...]] = pieces.split(target, values) if can_be_cut else [(target, values)]
    # Only inference mode may write to an inference tensor. Other tensors still count the change.
    with torch.inference_mode():
        for pair in pairs:
            part, piece = map(_unverified, pair)
            piece = piece.cpu() if compat.is_out_of_reach(piece) else piece
            part.copy_(piece.real if piece.is_complex() and not part.is_complex() else piece)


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
