"""The weights of a TorchScript archive. Its code is searched for the names of parameters, and never run."""

from __future__ import annotations

import json
import re
from typing import Any

import torch

from ..._core import compat
from ..._core.errors import FormatError, counted, damaged
from ..._core.limits import exceeded
from ..._core.tree import Global, Instance, Ref, StorageRef, walk
from ..opened import Contents, Kind, check_structure
from ..pickling import pickled_modules, torch_values
from .torch_zip import FIRST_SCRIPT_MODEL, PICKLE, SCRIPT_CONSTANTS, Records

_DECLARATION = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]\n)?", re.MULTILINE
)
_DTYPES = {
    "FLOAT": torch.float32, "DOUBLE": torch.float64, "FLOAT16": torch.float16, "BOOL": torch.bool,
    "INT8": torch.int8, "UINT8": torch.uint8, "INT16": torch.int16, "INT32": torch.int32, "INT64": torch.int64,
}  # fmt: skip


def open_script(records: Records) -> Contents:
    first = FIRST_SCRIPT_MODEL in records
    checksummed = records.blob(FIRST_SCRIPT_MODEL if first else PICKLE).crc is not None
    contents = Contents(Kind.TORCHSCRIPT, {}, 0, checksummed, members=records.members.values(), scripts=[()])
    try:
        contents.root, constants, frozen = (_from_json if first else _from_pickle)(records)
        if constants and (frozen or not contents.root):
            raise pickled_modules.Unrecoverable(
                "its weights were folded into its code, as by torch.jit.freeze or optimize_for_mobile, and "
                "have no names. If you trust it, pass weights_only=False to get the TorchScript module."
            )
        if constants:
            contents.caveats.append(
                f"{counted(constants, 'tensor')} that its code holds as constants are left out"
            )
    except pickled_modules.Unrecoverable as error:
        contents.root, contents.refusal = {}, error
    return contents


def _from_pickle(records: Records) -> tuple[Any, int, bool]:
    """The state dict, how many tensors are constants, and whether the module was frozen."""
    root = records.unpickle(PICKLE, {})
    check_structure(root, records.context.limits)
    torch_values.require(isinstance(root, Instance), "it holds no module")
    constants = sum(isinstance(node, Ref) for node in walk(records.unpickle(SCRIPT_CONSTANTS, {})))
    frozen = isinstance(root.state, dict) and "training" not in root.state  # freezing drops the flag
    sources: dict[str, dict[str, tuple[str, str | None]]] = {}

    def declaration(node: Any) -> tuple[str, str | None] | None:
        if (
            not isinstance(node, Instance)
            or not isinstance(node.maker, Global)
            or pickled_modules.is_packed(node)
        ):
            return None
        module = node.maker.module
        if module not in sources and module.partition(".")[0] == "__torch__":
            code = records.read(f"code/{module.replace('.', '/')}.py").decode(errors="replace")
            sources[module] = {found[1]: (found[2], found[3]) for found in _DECLARATION.finditer(code)}
        return sources.get(module, {}).get(node.maker.name)

    # Give each module the tables that a pickled eager module has, and read it as one.
    for node in list(walk(root)):
        if (declared := declaration(node)) and isinstance(node.state, dict):
            attributes, names = node.state, set(re.findall(r'"([^"]*)"', declared[0]))
            # Before 1.5 buffers were not declared: they were the other tensors.
            buffers = (
                attributes.keys() - names
                if declared[1] is None
                else set(re.findall(r'"([^"]*)"', declared[1]))
            )
            values = {name: value for name, value in attributes.items() if isinstance(value, Ref)}
            tables = (
                {name: value for name, value in values.items() if name in names},
                {name: value for name, value in values.items() if name in buffers},
                {name: value for name, value in attributes.items() if declaration(value)},
            )
            if not (names | buffers) <= attributes.keys():
                continue  # its own `__setstate__` restores them
            node.state = attributes | dict(zip(compat.MEMBER_TABLES, tables))
    state = pickled_modules.state_dict_of(root, records.context, [])
    for ref in state.values():
        if isinstance(ref, Ref):
            ref.requires_grad = False
    return state, constants, frozen


def _from_json(records: Records) -> tuple[Any, int, bool]:
    state: dict[str, Ref] = {}
    used: set[int] = set()
    text = records.read(FIRST_SCRIPT_MODEL)
    records.context.count(text.count(b"{"))
    try:
        model = json.loads(text)
        table = [_describe(entry, records) for entry in model.get("tensors", ())]
        attributes = records.unpickle("attributes.pkl", {}) if "attributes.pkl" in records else ()
        stack = [("", model["mainModule"])]
        while stack:
            prefix, module = stack.pop()
            if "getStateAttributeId" in module:
                raise pickled_modules.Unrecoverable(
                    "a module restores its weights by its own code. If you trust the file, pass weights_only=False."
                )
            members = {entry["name"]: int(entry["tensorId"]) for entry in module.get("parameters", ())}
            for entry in module.get("attributes", ()):  # buffers, from 1.1
                if entry["type"] == "Tensor":
                    reference = attributes[int(entry["id"])]
                    members[entry["name"]] = reference.args[0] if reference.args else reference.state
            records.context.budget.spend(len(prefix) * (len(members) + 1), "a module's keys")
            state |= {prefix + name: table[index] for name, index in members.items() if name != "training"}
            stack += [
                (f"{prefix}{child['name']}.", child) for child in reversed(module.get("submodules", ()))
            ]
            used.update(members.values())
    except FormatError:
        raise
    except RecursionError as error:
        raise exceeded(records.context.limits, "depth", "it is nested too deeply") from error
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise damaged(f"its {FIRST_SCRIPT_MODEL} is malformed") from error
    return state, len(table) - len(used), False


def _describe(entry: Any, records: Records) -> Ref:
    if entry["dataType"] not in _DTYPES or entry.get("isQuantized"):
        raise pickled_modules.Unrecoverable("it holds quantized tensors of a form that torch has dropped.")
    dtype, blob = _DTYPES[entry["dataType"]], records.blob(entry["data"]["key"])
    blob.device = torch_values.device_tag(entry.get("device", "cpu"))
    shape, strides = ([int(size) for size in entry.get(name, ())] for name in ("dims", "strides"))
    return torch_values.view(
        StorageRef(blob, dtype, blob.nbytes // dtype.itemsize), int(entry.get("offset", 0)), shape, strides
    )
