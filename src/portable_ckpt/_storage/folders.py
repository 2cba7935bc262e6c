"""Reading the files that a checkpoint names within its own folder."""

from __future__ import annotations

import os
import stat
from pathlib import Path, PureWindowsPath

from .._core.errors import FormatError, quoted, unreadable_here
from .opening import is_url


def contained(folder: str, name: str) -> str:
    """The path of a regular file that lies in `folder`, or that the hub's cache keeps for it."""
    spelled = PureWindowsPath(name)  # this class knows both kinds of separator, and drives
    if (
        spelled.anchor
        or ".." in spelled.parts
        or not name.isprintable()
        or not spelled.parts
        or len(name) > 255
    ):
        raise FormatError(f"it names {quoted(name)}, which is outside its folder. That is never followed.")
    if is_url(folder):
        return f"{folder.rstrip('/')}/{name}"
    home = Path(os.path.realpath(folder))
    path = home / name
    if not Path(os.path.realpath(path)).is_relative_to(home) and not _in_hub_cache(home, path):
        raise unreadable_here(
            f"{quoted(name)} is a link that leads outside its folder. Copy the file in instead."
        )
    try:
        regular = stat.S_ISREG(os.stat(path).st_mode)
    except (NotADirectoryError, UnicodeError):
        regular = False
    if not regular:
        raise FormatError(f"it names {quoted(name)}, which is not a regular file.")
    return str(path)


def _in_hub_cache(home: Path, link: Path) -> bool:
    """In the hub's cache, `MODEL/snapshots/REVISION/file` links to `MODEL/blobs/HASH`, or to a shared store."""
    target = Path(os.path.realpath(link))
    snapshots = [parent for parent in home.parents if parent.name == "snapshots"]
    return any(
        target.is_relative_to(root / "blobs") for s in snapshots for root in (s.parent, s.parent.parent)
    )
