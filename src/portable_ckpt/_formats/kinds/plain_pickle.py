"""A plain `pickle.dump` of tensors or numpy arrays. Each storage in it is a small file in torch's stream format."""

from __future__ import annotations

import re
from typing import Any

from ..._errors import FormatError, damaged
from ..._storage.sources import BytesSource, as_stream
from ..._tree import Source, StorageRef
from ..opened import Contents, Context, Kind
from ..pickling import torch_values
from ..pickling.allowed import CONSTRUCTORS, EMBEDDED_STORAGE, Eager
from ..pickling.stdlib_values import raw_bytes
from ..pickling.unpickler import Unpickler
from . import torch_stream

# Protocols 0 and 1 have no signature, but start with a container or a class.
_TEXT_START = re.compile(rb"\(*([dl]p\d|[}\]]q|c[\w.]+\n[\w.]+\n)")


def matches(source: Source) -> bool:
    head = source.read(0, 1024)
    binary = len(head) > 1 and head[0] == 0x80 and 2 <= head[1] <= 5
    return binary or (_TEXT_START.match(head) is not None and source.read(source.size - 1, 1) == b".")


def open_pickle(source: Source, context: Context) -> Contents:
    def storage(data: Any) -> Any:
        found = torch_stream.open_stream(BytesSource(raw_bytes(data)), context).root
        torch_values.require(type(found) is StorageRef, "an embedded storage is something else")
        return found

    stream = as_stream(source)
    unpickler = Unpickler(stream, source.size, context)
    unpickler.constructors = {**CONSTRUCTORS, EMBEDDED_STORAGE: Eager(storage, raw=True)}
    try:
        root = unpickler.load()
    except FormatError:
        if any(name.module.startswith("joblib") for name in context.names):
            raise FormatError("it was written by joblib. If you trust it, use joblib.load.") from None
        raise
    if type(root) is int and stream.tell() < source.size:  # torch's stream format starts with a number
        raise damaged("its header is wrong")
    return Contents(Kind.PICKLE, root, stream.tell())
