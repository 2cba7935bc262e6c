"""The weights of a `torch.export` archive. Its graph is not read.

From torch 2.9 a JSON table describes them, and each storage is a record of bare bytes. Before, they were a torch zip.
"""

from __future__ import annotations

import json
import re
from typing import Any

from ..._core import compat
from ..._core.errors import FormatError, damaged, listing, quoted
from ..._core.tree import Blob, Ref, StorageRef
from ..._storage.sources import Window
from ..containers.zip_index import read_whole
from ..opened import Contents, Kind, Members, ReadState
from ..pickling import torch_values
from . import torch_zip

_WEIGHTS = re.compile(
    r"([^/]*/data/weights/)([^/]*)(?:(_weights_config\.json)|\.pt)|serialized_state_dict\.\w+"
)
_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16",
    29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu",
    34: "uint32", 35: "uint64",
}  # fmt: skip


def open_archive(members: Members, context: ReadState) -> Contents:
    programs = {}
    for name in members:
        if found := _WEIGHTS.fullmatch(name):
            is_table = found[3] is not None
            weights = (
                _from_table(members, name, found[1], context) if is_table else _nested(members[name], context)
            )
            programs[found[2]] = weights
    if not programs:
        raise FormatError(
            "it is a torch.export archive without a program's weights, as AOTInductor compiles one. Load the "
            "checkpoint that it was exported from."
        )
    root = programs if len(programs) > 1 else next(iter(programs.values()))
    checksummed = all(blob.crc is not None for blob in members.values())
    contents = Contents(Kind.EXPORTED, root, checksummed=checksummed, members=members.values())
    contents.remarks.append("only its state dict is read: not its graph, constants or sample inputs")
    return contents


def _nested(blob: Blob, context: ReadState) -> Any:
    return torch_zip.open_nested(Window(*blob.locate(), blob.nbytes), context).root


def _from_table(members: Members, name: str, folder: str, context: ReadState) -> dict[str, Any]:
    text = read_whole(members[name], name, context)
    context.count(text.count(b"{"))
    state = {}
    try:
        for key, entry in json.loads(text)["config"].items():
            if (blob := members.get(folder + entry["path_name"])) is None:
                raise damaged(f"the record of {quoted(key)} is missing")
            if entry["use_pickle"]:
                state[key] = _nested(blob, context)
            else:
                state[key] = ref = _described(key, entry["tensor_meta"], blob)
                ref.parameter = bool(entry["is_param"])
                ref.requires_grad = ref.parameter and bool(entry["tensor_meta"]["requires_grad"])
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise damaged("its table of weights is malformed") from error
    return state


def _described(key: str, described: Any, blob: Blob) -> Ref:
    if (dtype := compat.DTYPES.get(_DTYPES.get(described["dtype"], ""))) is None:
        raise FormatError(
            f"{quoted(key)} has the dtype {listing([described['dtype']])}, which this torch lacks."
        )
    shape, strides = ([each["as_int"] for each in described[name]] for name in ("sizes", "strides"))
    if not blob.nbytes and all(shape):  # it was exported from fake tensors
        return torch_values.meta(dtype, shape, strides, False)
    device = (described["device"][name] for name in ("type", "index"))
    blob.device = ":".join(str(part) for part in device if part is not None)
    storage = StorageRef(blob, dtype, blob.nbytes // dtype.itemsize)
    return torch_values.view(storage, described["storage_offset"]["as_int"], shape, strides)
