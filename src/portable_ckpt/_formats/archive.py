"""A zip or tar of other files, as Stable Baselines 3 and SageMaker write: a dict of the checkpoints in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from .._errors import FormatError, damaged, listing, quoted
from .._storage.reading import ChecksumError, Reader
from .._storage.sources import Window
from .._tree import Blob, Source
from . import diagnosis
from .contents import Contents
from .manifest import Manifest


def open_archive(
    kind: str, members: Mapping[str, Blob], end: int, open_member: Callable[[Source], Contents | None]
) -> Contents:
    """`open_member` gives None for a file that is no checkpoint."""
    if refusal := diagnosis.of_archive(members.keys()):
        raise refusal
    found: dict[str, Contents] = {}
    for name, blob in members.items():
        try:
            inner = open_member(Window(*blob.locate(), blob.nbytes))
            if blob.crc is not None and not (inner and inner.checksummed):
                # Only the archive's checksum covers it, or tells that it was a checkpoint before the damage.
                Reader(verify=True).verify([blob])
        except ChecksumError as error:
            raise damaged(f"the checksum of its member {quoted(name)} is wrong") from error
        except FormatError as error:
            raise FormatError(f"in its member {quoted(name)}: {error}") from error.__cause__
        if inner is not None:
            found[name] = inner
    if not found:
        raise FormatError(
            f"it is a {kind} with no checkpoint directly in it. It holds: {listing(members) or 'nothing'}. "
            "Unpack it, and load the file that has the weights."
        )
    contents = Contents(f"{kind} of checkpoints", {}, end, manifest=Manifest())
    contents.checksummed = all(
        inner.checksummed or members[name].crc is not None for name, inner in found.items()
    )
    for name, inner in found.items():
        if inner.refusal is not None:
            contents.caveats.append(f"its member {quoted(name)} is left out: {inner.refusal}")
            continue
        contents.root[name] = inner.root
        contents.caveats += inner.caveats
        contents.manifest.adopt(inner.manifest, name)
    if not contents.root:
        raise FormatError(contents.caveats[0])
    return contents
