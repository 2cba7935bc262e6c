"""Replacing a folder of files so that a crash, or a rival save, leaves one checkpoint whole.

No portable call replaces a folder. So each save gives its files names that start with its own id, they move
in beside the old ones, and replacing the one file that names the others, the index, is the switch.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .._core.errors import CheckpointError, quoted
from . import atomic, forks, sequential_mounts, system

_ID = re.compile(r"[0-9a-f]{12}(?=[_.])")


def new_save_id() -> str:
    return os.urandom(6).hex()


@dataclass(frozen=True)
class Naming:
    """The names of the files of one save."""

    save_id: str
    index: str  # the file that names the others. Its bytes hold `save_id`.
    suffixes: tuple[str, ...]  # of the other files. A file with any other ending is never touched.


@dataclass(frozen=True)
class StagingFolder:
    """Where the ranks write the files of one save."""

    folder: str
    index: str  # the whole path, for the first rank
    takes_only_whole_files: bool = False

    @contextlib.contextmanager
    def creating(self, path: str, *, sync: bool) -> Iterator[int]:
        """Yield a descriptor to fill. With `sync`, the file is then durable."""
        if self.takes_only_whole_files:
            with sequential_mounts.replacing(path) as descriptor:
                yield descriptor
        else:
            with open(path, "xb", opener=forks.opener) as file:
                yield file.fileno()
                system.settle(file.fileno(), durably=sync)


@contextlib.contextmanager
def replacing(path: str, naming: Naming, *, sync: bool = True) -> Iterator[StagingFolder]:
    """Yield a place for files that become `path` if the block succeeds."""
    target = atomic.prepare_target(path, sync=sync)
    _check_replaceable(target, naming)
    old = atomic.status_to_replace(os.path.join(target, naming.index), path)
    parent = os.path.dirname(target)
    settle = atomic.sync_folder if sync else lambda folder: None
    for folder in (parent, target):
        atomic.remove_leftovers(folder)
    try:
        # Within the target if it exists, as it may be a mount point, or the only folder that we may write to.
        home = target if os.path.isdir(target) else parent
        with atomic.scratch_folder(home, naming.save_id, 0o777 if old is None else 0o700) as scratch:
            if atomic.takes_only_whole_files(scratch):
                yield from _without_renames(target, naming)
                return
            os.mkdir(files := os.path.join(scratch, "files"))
            yield StagingFolder(files, os.path.join(files, naming.index))
            if old is not None:
                for name in os.listdir(files):
                    atomic.inherit_permissions(os.path.join(files, name), old)
            settle(files)
            try:
                if home == target or not _rename(files, target, settle):
                    _merge(files, target, naming, settle)
            except OSError as error:
                if not os.path.exists(os.path.join(files, naming.index)):
                    raise  # the switch may have been made
                raise _kept(files, target, naming, error, path) from error
    finally:
        _remove_stale(target, naming)


def _without_renames(target: str, naming: Naming) -> Iterator[StagingFolder]:
    """The files are written straight into the target, and the index last."""
    os.makedirs(target, exist_ok=True)
    with (
        atomic.scratch_folder(target, naming.save_id, 0o777) as scratch,
        tempfile.TemporaryDirectory() as local,
    ):
        with open(os.path.join(scratch, "mark"), "wb") as mark:  # other hosts see no folder that has no file
            mark.write(b".")
        yield StagingFolder(target, os.path.join(local, naming.index), takes_only_whole_files=True)
        with open(os.path.join(local, naming.index), "rb") as index:
            sequential_mounts.put(index, os.path.join(target, naming.index))


def _check_replaceable(target: str, naming: Naming) -> None:
    if not os.path.lexists(target):
        return
    if os.path.isdir(target):
        names = os.listdir(target)
        # A first save into an empty folder may have been killed, or still be going on.
        ours = (n.endswith(atomic.SUFFIX) or (_ID.match(n) and n.endswith(naming.suffixes)) for n in names)
        if naming.index in names or all(ours):
            return
    raise CheckpointError(
        f"Cannot save {quoted(target)}: it exists, and is no sharded checkpoint. Choose another path, or remove "
        "it. Nothing was written."
    )


def _rename(files: str, target: str, settle: Callable[[str], None]) -> bool:
    """Make a new folder appear whole. Returns False if a rival save has made it first, or no folder can be renamed."""
    try:
        os.rename(files, target)
    except OSError:
        atomic.make_folders(target)
        return False
    settle(os.path.dirname(target))
    return True


def _merge(files: str, target: str, naming: Naming, settle: Callable[[str], None]) -> None:
    # This folder's name tells rival saves that the files moving in are not stale.
    with atomic.scratch_folder(target, naming.save_id, 0o777):
        for batch in ([name for name in os.listdir(files) if name != naming.index], [naming.index]):
            for name in batch:
                atomic.replace(os.path.join(files, name), os.path.join(target, name))
            settle(target)


def _kept(files: str, target: str, naming: Naming, error: OSError, path: str) -> OSError:
    """Bring back the files that have moved in, and keep them all. Returns the error to raise."""
    try:
        if os.path.isdir(target):
            for name in os.listdir(target):
                if name.startswith(naming.save_id):
                    atomic.replace(os.path.join(target, name), os.path.join(files, name))
    except OSError:
        advice = f'To finish the save, move the files of "{files}" into it, {naming.index} last, before the next save'
        return atomic.unplaced(files, advice, error, path)
    home = os.path.dirname(os.path.dirname(files))
    return atomic.keep(files, os.path.join(home, os.path.basename(target)), error, path)


def _remove_stale(target: str, naming: Naming) -> None:
    """Remove the files that the index does not name, and that no live save is about to name.

    This needs no lock if it lists the files, then lists the scratch folders, and then reads the index. A save
    whose scratch folder is gone has made its switch, if it ever will. So an index that is read after that, and
    does not name the save, never will.
    """
    with contextlib.suppress(OSError):
        names = [name for name in os.listdir(target) if name.endswith(naming.suffixes)]
        in_use = b"/".join(os.fsencode(name) for name in os.listdir(target) if name.endswith(atomic.SUFFIX))
        for name in {naming.index, *(name for name in os.listdir(target) if name.startswith(naming.index))}:
            with contextlib.suppress(FileNotFoundError), open(os.path.join(target, name), "rb") as index:
                in_use += index.read()  # one that could not be put in place counts too
        owners = {name: found[0] if (found := _ID.match(name)) else name for name in names}
        stale = {owner for owner in set(owners.values()) if os.fsencode(owner) not in in_use}
        for name in names:
            if owners[name] in stale:
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(target, name))
