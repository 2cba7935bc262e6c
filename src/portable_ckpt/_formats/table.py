"""The formats: how to tell each one, how to open it and, for some, how to write it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from .._core.errors import CheckpointError
from .._storage.opening import is_url, path_of
from . import safetensors
from .draft import Draft, Output
from .opened import Contents, Kind
from .torch import exported, plain_pickle, torch_archive, torch_stream, torch_tar, torch_zip_writer

Reads = Literal["file", "members", "folder"]


@dataclass(frozen=True)
class Format:
    """One row of the table.

    `matches` and `open` take a file's `Source`, the `Members` of a zip or a tar, or a `Folder`, as `reads` says.
    For the first two, `open` takes the `Context` as well.
    """

    reads: Reads
    matches: Callable[[Any], bool]
    open: Callable[..., Contents]
    lay_out: Callable[[Draft], Output] | None = None
    suffixes: tuple[str, ...] = ()  # the endings of a path that ask for it to be written
    flat: bool = False  # it holds one dict of dense tensors, and nothing else

    @property
    def folder(self) -> bool:
        """Whether it is written as a folder, by all ranks, so that `lay_out` is collective."""
        return self.reads == "folder"

    @property
    def written_as(self) -> str:
        return (
            Kind.SHARDED.value
            if self.folder
            else self.suffixes[0][1:]
            if self.suffixes
            else Kind.TORCH_ZIP.value
        )


TORCH_ZIP = Format("members", torch_archive.matches, torch_archive.open_archive, torch_zip_writer.lay_out)


# The formats of files; `detect_folder` has those of folders.
# In the order in which they are tried. safetensors starts with a length, which may look like any signature.
FORMATS = [
    Format(
        "file",
        safetensors.matches,
        safetensors.open_safetensors,
        safetensors.lay_out,
        (".safetensors",),
        flat=True,
    ),
    Format("file", torch_stream.matches, torch_stream.open_stream),
    Format("file", plain_pickle.matches, plain_pickle.open_pickle),
    Format("members", torch_tar.matches, torch_tar.open_tar),
    TORCH_ZIP,
    Format("members", exported.matches, exported.open_archive),
]


def format_of(found: Any, reads: Reads) -> Format | None:
    """The format of a source, or of some members."""
    return next((each for each in FORMATS if each.reads == reads and each.matches(found)), None)


def format_for(f: Any, *, sharded: bool = False) -> Format:
    """The format to write at a destination."""
    path = path_of(f) or ""
    name = (path.partition("?")[0] if is_url(path) else path).rstrip("/").lower()
    asked = next((each for each in FORMATS if name.endswith(each.suffixes)), None)
    if not sharded:
        return asked or TORCH_ZIP
    if not path or is_url(path):
        raise CheckpointError("sharded=True writes a folder, so it needs a path that every rank can reach.")
    if asked is not None:
        raise CheckpointError(
            f"its name asks for one {asked.written_as} file, and sharded=True for a folder. Choose one of them."
        )
    from .detect_folder import SHARDED  # it imports every format of folder

    return SHARDED
