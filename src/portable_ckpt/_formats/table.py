"""The formats: how to tell each one, how to open it and, for some, how to write it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from .._errors import CheckpointError
from .._storage.opening import is_url, path_of
from .draft import Draft, Output
from .kinds import (
    dcp,
    dcp_shards,
    diffusers,
    exported,
    huggingface,
    lightning,
    per_rank,
    plain_pickle,
    safetensors,
    torch_archive,
    torch_stream,
    torch_tar,
    torch_zip_writer,
    trainer,
    zero,
)
from .opened import Contents, Kind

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


def _lay_out_folder(draft: Draft) -> Output:
    from .kinds import dcp_writer  # imports torch.distributed.checkpoint, which is slow

    return dcp_writer.lay_out(draft)


TORCH_ZIP = Format("members", torch_archive.matches, torch_archive.open_archive, torch_zip_writer.lay_out)
_SHARDED = Format("folder", dcp.matches, dcp.open_folder, _lay_out_folder)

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
    Format("folder", lightning.matches, lightning.open_folder),
    _SHARDED,
    Format("folder", trainer.matches, trainer.open_folder),
    Format("folder", huggingface.matches_folder, huggingface.open_folder),
    Format("folder", dcp_shards.matches, dcp_shards.open_folder),
    Format("folder", zero.matches, zero.open_folder),
    Format("folder", per_rank.matches, per_rank.open_folder),
    Format("folder", diffusers.matches, diffusers.open_folder),
]


def format_of(found: Any, reads: Reads) -> Format | None:
    """The format of a source, of some members or of a folder."""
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
    return _SHARDED
