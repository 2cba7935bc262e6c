"""A zip or tar of other files, as Stable Baselines 3 and SageMaker write: a dict of the checkpoints in it."""

from __future__ import annotations

import posixpath
from collections.abc import Callable

from .._core.errors import FormatError, damaged, listing, quoted, within
from .._core.tree import Blob, Source
from .._storage import atomic
from .._storage.sources import Window
from .._transfer.reading import ChecksumError, Reader
from . import diagnosis, signatures
from .folder import Folder, reading
from .opened import Contents, Kind, Members, ReadState
from .signatures import is_junk
from .torch import dcp, dcp_shards
from .trainers import huggingface, lightning, per_rank

# Names decide nothing but whether skipping a member is worth a word.
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".tar", ".zip", ".tgz", ".tar.gz")


class Unreadable(FormatError):
    """A member that is in a general format, such as a pickle, and may never have been a checkpoint."""


def open_archive(
    kind: str, members: Members, context: ReadState, open_member: Callable[[Source], Contents | None]
) -> Contents:
    """`open_member` gives None for a file that is no checkpoint."""
    if refusal := diagnosis.of_archive(members.keys()):
        raise refusal
    contents = Contents(Kind.ARCHIVE, {}, description=f"{kind} of checkpoints")
    members = {name: blob for name, blob in members.items() if atomic.SUFFIX not in name}  # a killed save's
    unread: list[str] = []
    contents.unread = lambda: unread
    folders = _take_sharded_folders(members, context, contents, unread, open_member)
    found = dict(folders)
    indexes: dict[str, Source] = {}
    for name, blob in members.items():
        source, inner, reason = Window(*blob.locate(), blob.nbytes), None, None
        try:
            inner = open_member(source)
        except Unreadable as error:
            reason = error
        except FormatError as error:
            raise within(error, f"in its member {quoted(name)}") from error.__cause__
        if blob.crc is not None and not (inner and inner.checksummed):
            try:  # only this covers it, or tells that it was a checkpoint before the damage
                Reader().verify([blob])
            except ChecksumError:
                raise damaged(f"the checksum of its member {quoted(name)} is wrong") from None
        if inner is not None and inner.refusal is None:
            inner.checksummed = inner.checksummed or blob.crc is not None
            found[name] = inner
        elif signatures.is_index(source):
            indexes[name] = source
        elif inner or reason or (name.endswith(_CHECKPOINT_SUFFIXES) and not is_junk(name)):
            why = inner.refusal if inner else reason or "it is no checkpoint, or is an archive itself"
            contents.caveats.append(f"its member {quoted(name)} is left out ({why})")
        elif not is_junk(name):
            unread.append(name)
    for name, index in indexes.items():
        found[name] = huggingface.open_index(index, context, _taking(found, posixpath.dirname(name)))
    if not found:
        raise FormatError(
            f"it is a {kind} with no checkpoint directly in it. It holds: {listing(members) or 'nothing'}. "
            f"Unpack it, and load the file that has the weights. {' '.join(contents.caveats[:1])}".strip()
        )
    if len(found) == 1 and folders:  # nothing but one folder, packed up
        (folder,) = found.values()
        folder.description += f", in a {kind}"
        folder.caveats += contents.caveats
        folder.unread = contents.unread
        return folder
    if any(map(signatures.is_zero_partition, found)):
        contents.caveats.append(
            "its DeepSpeed files are not joined: for the exact weights, pass the unpacked folder"
        )
    contents.checksummed = all(inner.checksummed for inner in found.values())
    for name, inner in found.items():
        contents.root[name] = inner.root
        contents.adopt(inner, (name,))
        contents.sole_member = inner if len(found) == 1 else None
    return contents


def _take_sharded_folders(
    members: dict[str, Blob],
    context: ReadState,
    contents: Contents,
    unread: list[str],
    open_member: Callable[[Source], Contents | None],
) -> dict[str, Contents]:
    """Open each sharded folder, by its name, and remove its files from `members`."""

    def recognise(source: Source) -> Contents:
        if (found := open_member(source)) is None:
            raise diagnosis.of_unknown(source)
        return found

    folders: dict[str, dict[str, Blob]] = {
        posixpath.dirname(name): {}
        for name in members
        if _has_shards(posixpath.basename(name)) and not is_junk(name)
    }
    for name in list(members):
        parent, file = posixpath.split(name)
        if parent in folders:
            folders[parent][file] = members.pop(name)
    found = {}
    for name, files in folders.items():
        folder = Folder(files, context, recognise)
        kind = next((each for each in (lightning, dcp_shards, per_rank) if each.matches(folder)), dcp)
        with reading(name or ".", "folder"):
            found[name or "."] = kind.open_folder(folder)
        others = [
            posixpath.join(name, file)
            for file in folder.unread()
            if not (signatures.is_of_sharded_folder(file) or signatures.is_per_rank_file(file))
        ]
        unread += others
        contents.caveats += [
            f"its member {quoted(other)} is left out, being no part of the sharded folder"
            for other in others
            if other.endswith(_CHECKPOINT_SUFFIXES) and not is_junk(other)
        ]
    return found


def _has_shards(file: str) -> bool:
    is_ranks_model = signatures.is_per_rank_file(file) and file.startswith("model")
    return file.endswith(signatures.CHUNKS_SUFFIX) or signatures.is_safetensors_shard(file) or is_ranks_model


def _taking(found: dict[str, Contents], folder: str) -> Callable[[str], Contents]:
    def take(name: str) -> Contents:
        if (shard := found.pop(posixpath.join(folder, name), None)) is None:
            raise FileNotFoundError(name)
        return shard

    return take
