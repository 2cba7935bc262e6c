"""The state dicts of torch's quantized layers, which pickle their weights packed rather than as parameters."""

from __future__ import annotations

import struct
from typing import Any

import torch

from ..._core import compat
from ..._core.tree import Blob, CompositeRef, Instance, Ref, TensorRef
from ..._storage.sources import BytesSource

_SCRIPT_DTYPES = {12: torch.qint8, 5: torch.float16}  # TorchScript stores a dtype as its number


def is_packed(value: Any) -> bool:
    """Whether an attribute is an object of torch's C++ classes, which hold weights that no table lists."""
    return isinstance(value, Instance) and (
        value.class_name == "torch.ScriptObject" or value.class_name.startswith("__torch__.torch.classes.")
    )


def from_tuple(node: Instance) -> dict[str, Any] | None:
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


def own_entries(node: Instance, attributes: dict[Any, Any]) -> dict[str, Any] | None:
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
    return node.state if isinstance(node.state, dict) else from_tuple(node) or {}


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
