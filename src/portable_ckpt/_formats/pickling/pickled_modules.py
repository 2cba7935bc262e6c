"""Reading a pickled module as its unwrapped state dict, without its class."""

from __future__ import annotations

import struct
from collections import OrderedDict
from typing import Any

import torch

from ..._core import compat
from ..._core.errors import FormatError, damaged, listing, printable
from ..._core.limits import exceeded
from ..._core.nests import walk_nest
from ..._core.tree import Blob, CompositeRef, Instance, Ref, TensorRef, walk
from ..._storage.sources import BytesSource
from ..opened import ReadState

_PARALLEL_MARKS = ("device_ids", "avg_fn")  # attributes of the wrappers whose child is called `module`
_SCRIPT_DTYPES = {12: torch.qint8, 5: torch.float16}  # TorchScript stores a dtype as its number


class Unrecoverable(FormatError):
    """A part of the module keeps its weights in a form that only its own code understands."""


def attributes_of(node: Any) -> dict[Any, Any] | None:
    state = node.state if isinstance(node, Instance) else None
    if state is None and isinstance(node, Instance) and node.class_name.startswith("torch.fx.") and node.args:
        state = node.args[0]  # a GraphModule is rebuilt by a function
    if type(state) is tuple and len(state) == 2:  # a class with slots as well
        state = state[0]
    if isinstance(state, dict) and all(isinstance(state.get(name), dict) for name in compat.MEMBER_TABLES):
        return state
    return None


def _compiled(node: Any) -> bool:
    return isinstance(node, Instance) and node.class_name.endswith(".OptimizedModule") and bool(node.args)


def is_module(node: Any) -> bool:
    return attributes_of(node) is not None or _compiled(node)


def wrapper_segment(node: Instance) -> str | None:
    attributes = attributes_of(node)
    if attributes is None:
        return compat.COMPILE_SEGMENT if _compiled(node) else None
    names = attributes[compat.MEMBER_TABLES[2]]
    if compat.PARALLEL_SEGMENT in names and any(mark in attributes for mark in _PARALLEL_MARKS):
        return compat.PARALLEL_SEGMENT
    return next((segment for segment in compat.PRIVATE_SEGMENTS if segment in names), None)


def state_dict_of(root: Instance, context: ReadState, caveats: list[str]) -> OrderedDict[str, Any]:
    """Adds to `caveats` if the state dict may lack some of the module's weights."""
    state: OrderedDict[str, Any] = OrderedDict()
    seen: set[int] = set()
    visited: dict[str, dict[Any, Any]] = {}  # each module's attributes, by its first prefix
    repeats_left = context.limits.objects // 50  # a shared child appears under each of its names
    stack: list[tuple[str, Any, int]] = [("", root, 0)]
    while stack:
        prefix, node, depth = stack.pop()
        if depth > context.limits.depth:
            raise damaged("a module contains itself")
        attributes = attributes_of(node)
        if attributes is None and _compiled(node):
            stack.append((prefix, node.args[0], depth + 1))
            continue
        own = None if attributes is None else _quantized_entries(node, attributes)
        if isinstance(node, Instance) and (entries := _quantized_from_tuple(node)):
            state.update((prefix + name, value) for name, value in entries.items())
            continue
        if attributes is None or own is None:
            raise _unrecoverable(node, prefix[:-1])
        parameters, buffers, modules = (attributes[name] for name in compat.MEMBER_TABLES)
        size = 1 + len(parameters) + len(buffers) + len(modules)
        if id(node) in seen:
            repeats_left -= size
        else:
            visited[prefix] = attributes
        seen.add(id(node))
        if repeats_left < 0:
            raise exceeded(context.limits, "objects", "a module's shared children expand to too many keys")
        names = [*parameters, *buffers, *modules]
        if not all(type(name) is str for name in names):
            raise damaged("a member of a module has no name")
        context.budget.spend(size * len(prefix) + sum(map(len, names)), "a module's keys")

        transient = attributes.get(compat.NON_PERSISTENT)
        transient = transient if isinstance(transient, (set, frozenset)) else ()
        persistent = [pair for pair in buffers.items() if pair[0] not in transient]
        state.update((prefix + name, t) for name, t in [*parameters.items(), *persistent] if t is not None)
        state.update((prefix + name, value) for name, value in own.items())
        segment = wrapper_segment(node)
        for name, child in reversed(modules.items()):
            if child is not None:
                stack.append((prefix if name == segment else f"{prefix}{name}.", child, depth + 1))
    if hidden := _hidden_weights(visited, seen):
        caveats.append(
            f"weights that a module keeps outside its parameters, buffers and children are left out: "
            f"{listing(hidden, 3)}. Only its own code can read them, with weights_only=False"
        )
    return state


def _unrecoverable(node: Any, path: str) -> Unrecoverable:
    name = node.class_name if isinstance(node, Instance) else type(node).__name__
    is_quantized = any(isinstance(part, Instance) and ".quantized." in part.class_name for part in walk(node))
    cause = "are quantized and packed, and " if is_quantized else ""
    return Unrecoverable(
        f"the weights of its module {printable(path) or 'at the root'}, a {printable(name)}, {cause}cannot be "
        "recovered without running its code. If you trust the file, use load(f, weights_only=False)."
    )


def _hidden_weights(modules: dict[str, dict[Any, Any]], children: set[int]) -> list[str]:
    """The attributes in which `__getstate__` may have put children: whole, as a state dict, or as bytes."""
    attributes = {
        f"{prefix}{name}": value
        for prefix, table in modules.items()
        for name, value in table.items()
        if type(name) is str and name not in compat.MEMBER_TABLES
    }

    def holds_weights(value: Any) -> bool:
        if type(value) is bytes:
            return b"_rebuild_" in value
        if type(value) is OrderedDict:
            return bool(value) and compat.METADATA in vars(value)
        tables = None if id(value) in children else attributes_of(value)
        return tables is not None and any(tables[name] for name in compat.MEMBER_TABLES)

    values = walk_nest(attributes, scalars=True)
    return list(dict.fromkeys(path[0] for path, value in values if path and holds_weights(value)))


def is_packed(value: Any) -> bool:
    """Whether an attribute is an object of torch's C++ classes, which hold weights that no table lists."""
    return isinstance(value, Instance) and (
        value.class_name == "torch.ScriptObject" or value.class_name.startswith("__torch__.torch.classes.")
    )


def _quantized_from_tuple(node: Instance) -> dict[str, Any] | None:
    """The entries of a layer whose whole state is one tuple."""
    state = node.state
    if node.class_name.endswith(".LinearPackedParams") and type(state) is tuple and len(state) in (3, 4):
        # Until torch 1.5: the weight, the bias, whether it is training and, from 1.5, the dtype.
        dtype = _dtype(state[3]) if len(state) == 4 else torch.qint8
        if isinstance(state[0], Ref) and (state[1] is None or isinstance(state[1], Ref)) and dtype:
            return {"dtype": dtype, "_packed_params": state[:2]}
    return _convolution(node)


def _dtype(value: Any) -> torch.dtype | None:
    return _SCRIPT_DTYPES.get(value) if type(value) is int else value if type(value) is torch.dtype else None


def _convolution(node: Instance) -> dict[str, Any] | None:
    """A convolution's state is a tuple, in which the weight is followed by bias, scale and zero point."""
    if ".quantized." in node.class_name and "Conv" in node.class_name and type(node.state) is tuple:
        for at, weight in enumerate(node.state[:16]):
            if isinstance(weight, CompositeRef) and len(node.state) >= at + 4:
                bias, scale, zero = node.state[at + 1 : at + 4]
                if (scalars := _scalars(scale, zero)) and (bias is None or isinstance(bias, Ref)):
                    return {"weight": weight, "bias": bias, **scalars}
    return None


def _quantized_entries(node: Instance, attributes: dict[Any, Any]) -> dict[str, Any] | None:
    """What a layer adds to its parameters and buffers, or None if it holds weights that cannot be unpacked."""
    packed = [name for name, value in attributes.items() if is_packed(value)]
    if packed == ["_packed_params"] and node.class_name.endswith(".LinearPackedParams"):
        holder, dtype = attributes["_packed_params"], _dtype(attributes.get("dtype"))
        state = holder.state
        if holder.class_name == "torch.ScriptObject" and type(state) is tuple and state:
            state = state[0]  # beside the name of its class
        if type(state) is tuple and len(state) == 2 and isinstance(state[0], Ref) and dtype:
            return {"dtype": dtype, "_packed_params": state}
    if packed:
        return None
    if "_packed_params" in attributes[compat.MEMBER_TABLES[2]] and "dtype" in _inner(attributes):  # a Linear
        return _scalars(attributes.get("scale"), attributes.get("zero_point")) or None  # tracing drops them
    return {}


def _inner(attributes: dict[Any, Any]) -> Any:
    node = attributes[compat.MEMBER_TABLES[2]]["_packed_params"]
    if not isinstance(node, Instance):
        return {}
    return node.state if isinstance(node.state, dict) else _quantized_from_tuple(node) or {}


def _scalars(scale: Any, zero: Any) -> dict[str, Any]:
    if type(scale) is not float or type(zero) is not int or not abs(scale) < 1e38 or abs(zero) >= 1 << 63:
        return {}
    return {
        name: TensorRef(dtype, (), (), blob=Blob(BytesSource(data), 0, len(data)))
        for name, dtype, data in (
            ("scale", torch.float32, struct.pack("<f", scale)),
            ("zero_point", torch.int64, struct.pack("<q", zero)),
        )
    }
