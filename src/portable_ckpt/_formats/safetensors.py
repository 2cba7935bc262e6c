"""safetensors: the length of a JSON header, the header, then each tensor's bytes.

It cannot express ties, so as the `safetensors` package does, we store a tied tensor under its first name
only. Our record in the header brings back the other names.

It has no checksums either, so ours are a label in the header: the CRC-32 of the header, then of each tensor in the
order of their bytes. Another tool may copy that label into a file with other values. It will not copy the spaces
that we leave in the JSON, so the label counts only in a header that starts with those.
"""

from __future__ import annotations

import json
import math
import re
import sys
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from .._core import compat
from .._core.errors import USE_A_GROUP, CheckpointError, FormatError, damaged, quoted, truncated
from .._core.limits import exceeded
from .._core.tree import Blob, Lazy, Source, StorageRef, TensorRef, contiguous_strides
from .._storage.checksums import crc32
from .._storage.sources import Window
from .._transfer.layout import Layout, Record
from .._transfer.lazy import Values, home_of
from .._transfer.views import storage_key, view_key
from . import signatures
from .draft import Draft, Output
from .manifest import Manifest
from .opened import Contents, Kind, ReadState
from .pickling import torch_values

_NAMES = {
    "BOOL": "bool", "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "F4": "float4_e2m1fn_x2",
}  # fmt: skip
_DTYPES = {code: compat.DTYPES[name] for code, name in _NAMES.items() if name in compat.DTYPES}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_PACKED = "F4"  # torch counts pairs in the last dimension, and safetensors counts values
_HEADER_METADATA, _FORMAT, _OURS = "__metadata__", "format", "portable_ckpt"
_CHECKSUMS = "portable_ckpt.crc32"
RESERVED = (_OURS, _CHECKSUMS)
_OUR_START = b'{"__metadata__"   :{'
_CHECKSUMS_AT = len(_OUR_START + f'"{_CHECKSUMS}":"'.encode())


def open_safetensors(source: Source, context: ReadState) -> Contents:
    start = 8 + int.from_bytes(source.read(0, 8), "little")
    if start > source.size:
        raise truncated(start - source.size, at_least=True)
    if start > context.limits.pickle_bytes:
        raise exceeded(context.limits, "pickle_bytes", "its header is too large")
    text = source.read(8, start - 8)
    is_sealed = text.startswith(_OUR_START) and _OURS.encode() in text
    if is_sealed and text != _sealed(text, text[_CHECKSUMS_AT + 8 :]):
        raise damaged("the checksum of its header is wrong")
    context.count(text.count(b"{") + text.count(b"["))
    try:
        header = json.loads(text, object_pairs_hook=_unique)
        labels = header.pop(_HEADER_METADATA, None) or {}
        record = labels.get(_OURS)
        manifest = Manifest() if record is None else Manifest.parse(record)
        refs = {name: _describe(name, entry, source, start, manifest) for name, entry in header.items()}
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise damaged("its safetensors header is malformed") from error

    end, blobs = (
        start,
        sorted((ref.blob for ref in refs.values()), key=lambda blob: (blob.offset, blob.nbytes)),
    )
    for blob in blobs:
        if blob.offset != end:
            raise damaged("its tensors overlap, or have gaps between them")
        end += blob.nbytes
    if end > source.size:
        raise truncated(end - source.size)
    # The format has no checksum, so extra bytes are the only sign of damage.
    if end < source.size and not signatures.is_safetensors(Window(source, end, source.size - end)):
        raise damaged(
            f"it is {source.size - end:,} bytes longer than its header says, as after a text-mode transfer"
        )
    if is_sealed:
        _give_checksums(blobs, labels.get(_CHECKSUMS))
    elif _CHECKSUMS in labels:  # rewritten by a tool that may have renamed tensors, or stored the tied ones
        manifest.ties = [tie for tie in manifest.ties if tie[2] in refs and tie[1] not in refs]
        if len(str(labels[_CHECKSUMS])) != 8 + 8 * sum(blob.nbytes > 0 for blob in blobs):
            manifest.frozen = {}  # or that has merged the base in
    added = () if record is None or _FORMAT in manifest.metadata else (_FORMAT,)
    manifest.metadata = {
        name: str(value) for name, value in labels.items() if name not in (*RESERVED, *added)
    }
    return Contents(Kind.SAFETENSORS, _with_ties(refs, manifest), end, is_sealed, manifest)


def _sealed(header: bytes, rest: bytes) -> bytes:
    """The header with `rest` after its own checksum, which is of that."""
    return header[:_CHECKSUMS_AT] + b"%08x" % crc32(rest, crc32(header[:_CHECKSUMS_AT])) + rest


def _give_checksums(blobs: list[Blob], label: Any) -> None:
    filled = [blob for blob in blobs if blob.nbytes]
    if (
        not isinstance(label, str)
        or not re.fullmatch("[0-9a-f]*", label)
        or len(label) != 8 + 8 * len(filled)
    ):
        raise damaged("its list of checksums is wrong")
    for blob, at in zip(filled, range(8, len(label), 8)):
        blob.crc = int(label[at : at + 8], 16)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) != len(pairs):
        raise damaged("its header has a key twice")
    return result


def _describe(name: str, entry: Any, source: Source, start: int, manifest: Manifest) -> TensorRef:
    if entry["dtype"] not in _DTYPES:
        raise FormatError(
            f"tensor {quoted(name)} has the dtype {quoted(entry['dtype'])}, which this torch lacks."
        )
    dtype, shape = _DTYPES[entry["dtype"]], torch_values.sizes(entry["shape"])
    if entry["dtype"] == _PACKED:
        shape = (*shape[:-1], shape[-1] // 2)
    begin, end = torch_values.sizes(entry["data_offsets"])
    if end - begin != math.prod(shape) * dtype.itemsize:
        raise damaged(f"the size of tensor {quoted(name)} does not fit its shape")
    blob = Blob(source, start + begin, end - begin, device=manifest.devices.get(name, "cpu"))
    return torch_values.view(StorageRef(blob, dtype, math.prod(shape)), 0, shape, contiguous_strides(shape))


def _with_ties(refs: dict[str, TensorRef], manifest: Manifest) -> dict[str, Any]:
    names = list(refs)
    for position, alias, name in manifest.ties:
        if name not in refs or alias in refs:
            raise damaged(f"its tie between {quoted(alias)} and {quoted(name)} is wrong")
        refs[alias] = replace(refs[name])
        names.insert(min(position, len(names)), alias)
    if manifest.versions is None:
        return {name: refs[name] for name in names}
    state = OrderedDict((name, refs[name]) for name in names)
    setattr(state, compat.METADATA, manifest.versions)
    return state


def lay_out(draft: Draft) -> Output:
    state = draft.root
    if sys.byteorder != "little":
        raise CheckpointError("safetensors can be written only on a little-endian machine.")
    if not isinstance(state, Mapping):
        raise CheckpointError(
            f"safetensors holds a module or a dict of tensors, not a {type(state).__name__}."
        )
    if draft.own_states:
        raise CheckpointError("safetensors cannot hold a state for each rank. Use a path that ends in .pt.")
    stored: dict[str, Values] = {}
    firsts: dict[Hashable, str] = {}
    ties, separated, storages = [], [], set()
    for position, (name, tensor) in enumerate(state.items()):
        _check(name, tensor)
        if tensor.nbytes:
            storage = storage_key(tensor)
            if (first := firsts.setdefault((storage, view_key(tensor)), name)) != name:
                ties.append((position, name, first))
                continue
            if storage in storages:
                separated.append(name)
            storages.add(storage)
        stored[name] = tensor

    offsets, end = {}, 0
    for name in sorted(stored, key=lambda name: -stored[name].dtype.itemsize):  # so that each is aligned
        offsets[name] = [end, end := end + stored[name].nbytes]
    devices = {name: str(home) for name, tensor in stored.items() if (home := home_of(tensor)).type != "cpu"}
    metadata = draft.manifest.metadata
    if taken := metadata.keys() & RESERVED:
        raise CheckpointError(
            f"the metadata's name {quoted(min(taken))} is our own in safetensors. Choose another."
        )
    given = {
        name: text for name, text in metadata.items() if name == _FORMAT
    }  # so that a reader can tell it from ours
    versions = getattr(state, compat.METADATA, None)
    record = replace(draft.manifest, devices=devices, ties=ties, versions=versions, metadata=given)
    blank = "0" * 8 * (1 + sum(tensor.nbytes > 0 for tensor in stored.values()))
    labels = {_CHECKSUMS: blank, _FORMAT: "pt", **metadata, _OURS: record.encode().decode()}
    header: dict[str, Any] = {_HEADER_METADATA: labels}
    for name, tensor in stored.items():
        code, shape = _CODES[tensor.dtype], list(tensor.shape)
        shape[-1:] = [size * (2 if code == _PACKED else 1) for size in shape[-1:]]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": offsets[name]}
    text = (
        json.dumps(header, separators=(",", ":"))
        .encode()
        .replace(_OUR_START.replace(b" ", b""), _OUR_START, 1)
    )
    text += b" " * (-(len(text) + 8) % 64)
    payloads = [
        t.detach().resolve_conj().resolve_neg() if isinstance(t, Tensor) else t
        for t in map(stored.__getitem__, offsets)
    ]
    records = [Record(payload, payload.nbytes, checked=True) for payload in payloads]

    def start() -> bytes:
        checksums = b"".join(b"%08x" % each.crc for each in records if each.nbytes)
        return len(text).to_bytes(8, "little") + _sealed(text, checksums + text[_CHECKSUMS_AT + len(blank) :])

    layout = Layout([Record(start(), 8 + len(text)), *records], reader=draft.reader, start=start)
    return Output(layout, separated=separated)


def _check(name: Any, tensor: Any) -> None:
    if not isinstance(name, str) or name == _HEADER_METADATA:
        what = "not a name that it allows"
    elif compat.is_dtensor(tensor):
        raise CheckpointError(f"{quoted(name)} is sharded across processes. {USE_A_GROUP}")
    elif not isinstance(tensor, (Tensor, Lazy)):
        what = f"a {type(tensor).__name__}"
    elif isinstance(tensor, Tensor) and compat.holds_no_data(tensor):
        raise CheckpointError(f"{quoted(name)} holds no data, being on meta, freed or not yet initialised.")
    elif isinstance(tensor, Tensor) and not (compat.has_memory(tensor) or compat.is_out_of_reach(tensor)):
        what = "not a plain dense tensor"
    elif tensor.dtype not in _CODES or (_CODES[tensor.dtype] == _PACKED and not tensor.shape):
        what = f"of the dtype {tensor.dtype}"
    else:
        return
    raise CheckpointError(
        f"safetensors holds only a flat dict of dense tensors, and {quoted(name)} is {what}. Save the model "
        "alone, or use a path that ends in .pt."
    )
