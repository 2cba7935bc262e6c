"""Checked constructors that describe tensors, for the calls by which torch pickles them."""

from __future__ import annotations

import math
from dataclasses import fields, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..._core import compat
from ..._core.errors import damaged
from ..._core.tree import (
    Blob,
    CompositeRef,
    Global,
    Instance,
    Ref,
    Shape,
    StorageRef,
    TensorRef,
    WrapperRef,
    extent,
)
from ..._storage.sources import BytesSource

_MAX_DIMENSIONS = 64
_MAX_INDEX = (1 << 63) - 1
_STORAGE_DTYPES = {name: dtype for dtype, name in compat.STORAGE_CLASSES.items()}
_STORAGE_DTYPES |= {"UntypedStorage": torch.uint8, "_UntypedStorage": torch.uint8}
_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def require(condition: object, cause: str) -> None:
    if not condition:
        raise damaged(cause)


def index(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= _MAX_INDEX:
        raise damaged("a size or an offset is not a natural number")
    return value


def sizes(values: Any) -> Shape:
    if not isinstance(values, (tuple, list)) or len(values) > _MAX_DIMENSIONS:
        raise damaged("a tensor's shape is not a short list of numbers")
    for value in values:
        if type(value) is not int or not 0 <= value <= _MAX_INDEX:
            raise damaged("a tensor's shape or strides are not natural numbers")
    return tuple(values)


def storage_dtype(cls: Any) -> torch.dtype:
    if type(cls) is not Global or cls.name not in _STORAGE_DTYPES:
        raise damaged("a storage is of no known kind")
    return _STORAGE_DTYPES[cls.name]


def legacy_dtype(cls: Any) -> torch.dtype:
    dtype: torch.dtype = compat.LEGACY_TENSOR_CLASSES[cls.dotted if isinstance(cls, Global) else ""].dtype
    return dtype


def device_tag(location: Any) -> str:
    if type(location) is str:
        return location
    require(type(location) is bytes, "a storage's device is not a name")
    return str(location, "latin-1")


def view(storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any = None) -> TensorRef:
    """The one place where a tensor's geometry is checked against its storage."""
    if type(storage) is not StorageRef:
        raise damaged("a tensor has no storage")
    if dtype is None:
        dtype = storage.dtype
    else:
        require(type(dtype) is torch.dtype, "a tensor has no dtype")
        require(not storage.start or dtype is storage.dtype, "a part of a storage is seen as another dtype")
    offset, shape, strides = index(offset), sizes(shape), sizes(strides)
    span = _span(shape, strides)
    needed = -(-span // _PER_BYTE.get(dtype, 1)) + offset
    if span and needed * dtype.itemsize > storage.numel * storage.dtype.itemsize:
        raise damaged("a tensor reaches outside its storage")
    return TensorRef(dtype, shape, strides, blob=storage.blob, offset=storage.start + offset)


@lru_cache(maxsize=256)  # a model has few shapes
def _span(shape: Shape, strides: Shape) -> int:
    require(len(shape) == len(strides), "a tensor's shape and strides differ in length")
    require(math.prod(filter(None, shape)) <= _MAX_INDEX >> 4, "a tensor's shape is impossibly large")
    return extent(shape, strides)


def tensor_v2(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    bits: Any = None,
    dtype: Any = None,
) -> TensorRef:
    ref = view(storage, offset, shape, strides, dtype)
    require(ref.dtype not in compat.QUANTIZED, "a quantized tensor has no scale")
    ref.requires_grad = bool(requires_grad)
    if bits:
        ref.conj, ref.neg = bool(bits.get("conj")), bool(bits.get("neg"))
    return ref


def tensor_v3(
    storage: Any, offset: Any, shape: Any, strides: Any, grad: Any, hooks: Any, dtype: Any, bits: Any = None
) -> TensorRef:
    if isinstance(dtype, Global):
        raise damaged(f"this torch has no dtype {dtype.name[:40]!r}, or the name is wrong")
    return tensor_v2(storage, offset, shape, strides, grad, hooks, bits, dtype)


def meta(dtype: Any, shape: Any, strides: Any, requires_grad: Any) -> Ref:
    require(type(dtype) is torch.dtype, "a tensor has no dtype")
    return Ref(dtype, sizes(shape), sizes(strides), bool(requires_grad))


def from_cpu_tensor(data: Any, dtype: Any, device: Any, requires_grad: Any) -> Any:
    """How backends without storages, such as XLA, pickle a tensor."""
    if not isinstance(data, TensorRef) or data.dtype is not dtype:
        return NotImplemented
    data.blob.device = device_tag(device)
    return replace(data, requires_grad=bool(requires_grad))


def parameter(data: Any = None, requires_grad: Any = True, hooks: Any = None, state: Any = None) -> Any:
    data = empty(torch.float32) if data is None else data
    if not isinstance(data, Ref):
        return NotImplemented
    return replace(data, parameter=True, requires_grad=bool(requires_grad), attributes=state or None)


def variable(data: Any = None) -> Any:
    data = empty(torch.float32) if data is None else data
    return replace(data) if isinstance(data, Ref) else NotImplemented


def empty(dtype: torch.dtype, *data: Any) -> Any:
    """The blank that pickles from before torch 0.4 make, and then fill by `set_state`."""
    return NotImplemented if data else TensorRef(dtype, (0,), (1,), blob=Blob(BytesSource(b""), 0, 0))


def set_state(ref: Ref, state: Any) -> None:
    require(type(state) is tuple and len(state) in (3, 4, 5), "a tensor's state has an unknown form")
    if len(state) == 3:  # a Variable: requires_grad, volatile, hooks
        ref.requires_grad = bool(state[0])
        return
    data = tensor_v2(*state) if len(state) == 4 else state[0]  # a Variable of torch 0.1 holds its tensor
    require(type(data) is type(ref), "a Variable holds no tensor")
    for member in fields(data):
        if member.name != "parameter":
            setattr(ref, member.name, getattr(data, member.name))
    ref.requires_grad = len(state) == 5 and bool(state[3])


def wrapper(
    cls: Any, dtype: Any, shape: Any, strides: Any, offset: Any, layout: Any, device: Any, requires_grad: Any
) -> Any:
    """The shell of a subclass, which is of use only as `subclassed` then gives it its attributes."""
    if not (type(cls) is Global and type(dtype) is torch.dtype and type(layout) is torch.layout):
        return NotImplemented
    shape, strides = sizes(shape), sizes(strides)
    _span(shape, strides)
    parts = device.args if type(device) is Instance else ()
    saved_on = ":".join(str(part) for part in parts[:2] if type(part) in (str, int)) or "cpu"
    return WrapperRef(
        dtype,
        shape,
        strides,
        bool(requires_grad),
        subclass=cls,
        offset=index(offset),
        layout=layout,
        saved_on=saved_on,
    )


def subclassed(ref: Any, cls: Any, state: Any) -> Any:
    if not isinstance(ref, Ref) or not isinstance(cls, Global):
        return NotImplemented
    return replace(ref, subclass=None if str(cls) == "torch.Tensor" else cls, attributes=state or None)


def makes_subclass(node: Any) -> bool:
    """Whether a node is a tensor of a subclass that only its own function can make, as a jagged tensor is."""
    is_call = isinstance(node, Instance) and node.class_name == "torch._tensor._rebuild_from_type_v2"
    return is_call and len(node.args) == 4


def quantized(
    storage: Any, offset: Any, shape: Any, strides: Any, quantizer: Any, grad: Any, hooks: Any = None
) -> CompositeRef:
    ref = view(storage, offset, shape, strides)
    require(ref.dtype in compat.QUANTIZED, "a quantized tensor has a plain dtype")
    scale, zero, axis = (*quantizer[1:], None) if quantizer[0] == torch.per_tensor_affine else quantizer[1:]
    whole = StorageRef(ref.blob, ref.dtype, storage.start + storage.numel)
    assemble = partial(_assemble_quantized, ref, None if axis is None else index(axis))
    return CompositeRef(
        ref.dtype, ref.shape, parts=(whole, scale, zero), assemble=assemble, layout=torch.strided
    )


def _assemble_quantized(ref: TensorRef, axis: int | None, storage: Any, scale: Any, zero: Any) -> Tensor:
    memory, _ = compat.untyped(storage)
    if axis is not None:
        if isinstance(scale, list):
            scale = torch.tensor(scale, dtype=torch.double, device=memory.device)
            zero = torch.tensor(zero, device=memory.device)
        require(scale.shape == zero.shape == (ref.shape[axis],), "a quantized tensor lacks scales")
    tensor = compat.empty_quantized(ref.dtype, memory.device, scale, zero, axis)
    # For a dtype that packs values, `set_` asks for a byte each, and would grow the storage itself
    # with memory that is not initialised.
    needed = (ref.offset + extent(ref.shape, ref.strides)) * ref.dtype.itemsize
    if ref.dtype in _PER_BYTE and needed > memory.nbytes():
        grown = torch.zeros(needed, dtype=torch.uint8, device=memory.device).untyped_storage()
        grown[: memory.nbytes()].copy_(memory)
        memory = grown
    return tensor.set_(compat.typed(memory, ref.dtype), ref.offset, ref.shape, ref.strides)


def sparse(layout: Any, data: Any) -> CompositeRef:
    count = 2 if layout is torch.sparse_coo else 3
    require(layout is torch.sparse_coo or layout in _COMPRESSED, "a sparse tensor has no known layout")
    parts, shape, coalesced = tuple(data[:count]), sizes(data[count]), data[count + 1 :]
    _require_plain(parts)

    def assemble(*built: Tensor) -> Tensor:
        # An index outside the shape would let a later operation read or write outside the tensor.
        # The checks are asked for twice, as torch 2.11 warns that they are off if it gets only the argument.
        if layout is not torch.sparse_coo:
            # On a GPU a failed check would end its context, so the check is the CPU's.
            rows, columns, values = (part if part.is_meta else part.cpu() for part in built)
            with torch.sparse.check_sparse_tensor_invariants():
                tensor = torch.sparse_compressed_tensor(
                    rows, columns, values, shape, layout=layout, check_invariants=True
                )
            return tensor.to(built[-1].device)
        flag = bool(coalesced and coalesced[0])
        with torch.sparse.check_sparse_tensor_invariants():
            return torch.sparse_coo_tensor(
                built[0], built[1], shape, is_coalesced=flag, check_invariants=True
            )

    return CompositeRef(parts[-1].dtype, shape, parts=parts, assemble=assemble, layout=layout)


def nested(*parts: Any) -> CompositeRef:
    _require_plain(parts)
    return CompositeRef(
        parts[0].dtype, parts[1].shape[:1], parts=parts, assemble=_assemble_nested, layout=torch.jagged
    )


def _assemble_nested(buffer: Tensor, shapes: Tensor, strides: Tensor, offsets: Tensor) -> Tensor:
    shapes, strides, offsets = (part.cpu().contiguous() for part in (shapes, strides, offsets))
    require(buffer.dim() == 1 and buffer.is_contiguous(), "a nested tensor has no flat buffer")
    require(shapes.shape == strides.shape and offsets.shape == shapes.shape[:1], "a nested tensor is ragged")
    for shape, steps, offset in zip(shapes.tolist(), strides.tolist(), offsets.tolist()):
        end = index(offset) + extent(sizes(shape), sizes(steps))
        require(end <= buffer.numel(), "a nested tensor reaches outside its buffer")
    return compat.nested_from_buffer(buffer, shapes, strides, offsets)


def _require_plain(parts: tuple[Any, ...]) -> None:
    for part in parts:
        require(type(part) is TensorRef, "a part of a tensor is no tensor")
        # Checking or copying an expanded part could take any amount of time and memory.
        require(
            part.nbytes <= max(part.blob.nbytes, 1 << 24), "a part of a tensor is larger than its storage"
        )
