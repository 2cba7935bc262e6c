"""The formats: how to tell each one, how to open it and, for some, how to write it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._errors import CheckpointError
from .._storage.opening import is_url, path_of
from .draft import Draft, Output
from .kinds import dcp, plain_pickle, safetensors, torch_archive, torch_stream, torch_tar, torch_zip_writer
from .opened import Contents, Context, Kind


@dataclass(frozen=True)
class Format:
    """One row of the table. `matches` and `open` take a file's `Source`, or for `of_members`, `Members`."""

    kind: Kind
    matches: Callable[[Any], bool]
    open: Callable[[Any, Context], Contents]
    of_members: bool = False  # it is several files: in a zip, a tar or a folder
    lay_out: Callable[[Draft], Output] | None = None
    suffixes: tuple[str, ...] = ()  # the endings of a path that ask for it to be written
    flat: bool = False  # it holds one dict of dense tensors, and nothing else
    folder: bool = False  # it is written as a folder, by all ranks, and `lay_out` is collective


def _lay_out_folder(draft: Draft) -> Output:
    from .kinds import dcp_writer  # imports torch.distributed.checkpoint, which is slow

    return dcp_writer.lay_out(draft)


_TORCH_ZIP = Format(
    Kind.TORCH_ZIP,
    torch_archive.matches,
    torch_archive.open_archive,
    of_members=True,
    lay_out=torch_zip_writer.lay_out,
)
_SHARDED = Format(
    Kind.SHARDED, dcp.matches, dcp.open_folder, of_members=True, lay_out=_lay_out_folder, folder=True
)

# In the order in which they are tried. safetensors starts with a length, which may look like any signature.
FORMATS = [
    Format(
        Kind.SAFETENSORS,
        safetensors.matches,
        safetensors.open_safetensors,
        lay_out=safetensors.lay_out,
        suffixes=(".safetensors",),
        flat=True,
    ),
    Format(Kind.TORCH_STREAM, torch_stream.matches, torch_stream.open_stream),
    Format(Kind.PICKLE, plain_pickle.matches, plain_pickle.open_pickle),
    Format(Kind.TORCH_TAR, torch_tar.matches, torch_tar.open_tar, of_members=True),
    _TORCH_ZIP,
    _SHARDED,
]


def format_of(found: Any, *, members: bool) -> Format | None:
    """The format of a source or of some members, told from their content."""
    return next((each for each in FORMATS if each.of_members == members and each.matches(found)), None)


def format_for(f: Any, *, sharded: bool = False) -> Format:
    """The format to write at a destination."""
    path = path_of(f) or ""
    name = (path.partition("?")[0] if is_url(path) else path).rstrip("/").lower()
    asked = next((each for each in FORMATS if name.endswith(each.suffixes)), None)
    if not sharded:
        return asked or _TORCH_ZIP
    if not path or is_url(path):
        raise CheckpointError("sharded=True writes a folder, so it needs a path that every rank can reach.")
    if asked is not None:
        raise CheckpointError(
            f"its name asks for one {asked.kind.value} file, and sharded=True for a folder. Choose one of them."
        )
    return _SHARDED
