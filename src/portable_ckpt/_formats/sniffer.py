"""Telling a file's format from its content."""

from __future__ import annotations

from .._errors import FormatError
from .._tree import Source
from . import torch_stream, torch_zip, zip_index
from .contents import Contents, Context


def open_source(source: Source, context: Context) -> Contents:
    head = source.read(0, 1024)
    if head.startswith(zip_index.LOCAL_MAGIC):
        members, end = zip_index.read_directory(source, context)
        if (top := torch_zip.top_folder(members)) is not None:
            return torch_zip.open_records(torch_zip.Records(members, top, context), end)
    if torch_stream.matches(head):
        return torch_stream.open_stream(source, context)
    raise FormatError("it is no checkpoint. Check that it is the right file.")
