"""Looking at the values in files, for the command line, a piece of a tensor at a time."""

from __future__ import annotations

from dataclasses import dataclass

from .._building.values import ValueLoader
from .._core.tree import CompositeRef, KeyPath, blobs_in
from .._formats.checkpoint import names_of, open_checkpoint
from .._storage.progress import ProgressOption, reporting
from .._storage.remote import StorageOptions
from .values import numbers


@dataclass
class Verified:
    """What `verify` found in a sound file."""

    tensors: int
    checksummed: bool
    not_finite: dict[str, int]  # how many values of each tensor
    notes: list[str]


def verify(f: str, *, finite: bool, progress: ProgressOption, storage_options: StorageOptions) -> Verified:
    with open_checkpoint(f, whole=True, embedded=True, storage_options=storage_options) as checkpoint:
        loader, tensors = ValueLoader(checkpoint), checkpoint.tensors()
        blobs = blobs_in(checkpoint.root) | set(checkpoint.contents.members)
        with reporting(progress, "verifying") as counter, loader.reader.reporting(counter):
            counter.expect(sum(blob.nbytes for blob in loader.reader.unverified(blobs)))
            loader.reader.verify(blobs)
        not_finite: dict[str, int] = {}
        for path, name in names_of(tensors).items():
            ref = tensors[path]
            inexact = finite and (ref.dtype.is_floating_point or ref.dtype.is_complex)
            if inexact or isinstance(ref, CompositeRef):  # assembling one checks its structure
                count = sum(int((~piece.isfinite()).sum()) for (piece,) in numbers((loader, ref)))
                if inexact and count:
                    not_finite[name] = count
        return Verified(len(tensors), checkpoint.contents.checksummed, not_finite, checkpoint.contents.notes)


def spelled_key(files: list[str], key: KeyPath, storage_options: StorageOptions) -> KeyPath | None:
    """A key from the command line, with numbers where the files have them."""
    if any(str(part).isdecimal() for part in key):
        for f in files:
            with open_checkpoint(f, entries=[key], storage_options=storage_options) as checkpoint:
                if checkpoint.has(path := checkpoint.spelled(key)):
                    return path
    return key or None
