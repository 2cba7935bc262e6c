"""Pickling as torch does, but with the same bytes every time, and with every tensor on the CPU."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._errors import USE_A_GROUP, CheckpointError, dotted, listing, printable, quoted, summarised
from .._opaque import WAYS_TO_TRUST, Opaque
from .._storage.writing import Pending
from .._tree import Shape
from .allowed import is_allowed
from .packing import Packer, Stored, Use

_NUMBERS = frozenset({int, float, bool, type(None)})
_SMALL_NUMBERS = [b"K%c" % number for number in range(256)]
_LONG_TEXT = 1 << 16
_NAMED_IN_ERRORS = 6


@dataclass
class Pickled:
    data: bytes
    storages: list[Stored]
    foreign: dict[str, None] = field(default_factory=dict)  # classes that a default load leaves opaque
    separated: list[str] = field(default_factory=list)  # keys that no longer share their storage


def dump(obj: Any, protocol: int = 2, substitute: Callable[[nn.Module], nn.Module] | None = None) -> Pickled:
    pickler = _Pickler(protocol, substitute)
    try:
        pickler.save(obj)
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{quoted(pickler.key())} cannot be pickled ({summarised(error)}). Leave it out, or "
            "replace it with plain data."
        ) from error
    if pickler.dataless:
        keys = listing(pickler.dataless, _NAMED_IN_ERRORS)
        raise CheckpointError(
            f"some tensors hold no data, being on meta or not yet initialised: {keys}. Load or initialise "
            "them first, or leave them out."
        )
    storages = pickler.packer.pack()
    chunks = (_locate(chunk) if isinstance(chunk, Use) else chunk for chunk in pickler.chunks)
    data = b"".join([pickle.PROTO, bytes([pickler.proto]), *chunks, pickle.STOP])
    return Pickled(data, storages, pickler.foreign, pickler.separated)


class _Pickler(pickle._Pickler):
    """The pure-Python pickler, as the C one offers no hook for strings and sets."""

    memo: dict[int, tuple[int, Any]]
    proto: int

    def __init__(self, protocol: int, substitute: Callable[[nn.Module], nn.Module] | None) -> None:
        super().__init__(io.BytesIO(), protocol)
        # Where a tensor lies in its storage is known only once all of that storage's users are.
        self.chunks: list[bytes | Use] = []
        self.write = self.chunks.append
        self._write_large_bytes = lambda header, data: self.chunks.extend((header, bytes(data)))
        self.substitute = substitute
        self.packer = Packer()
        self.foreign: dict[str, None] = {}
        self.separated: list[str] = []
        self.dataless: list[str] = []
        self._trail: list[Any] = []
        self._texts: dict[tuple[type, Any], Any] = {}
        self._fragments: dict[bytes, bytes] = {}

    def key(self) -> str:
        """Where in the saved object the pickler is."""
        keys = []
        for parent, child in zip(self._trail, self._trail[1:]):
            if isinstance(parent, (Mapping, list, tuple)):
                pairs = parent.items() if isinstance(parent, Mapping) else enumerate(parent)
                keys += [key for key, value in pairs if value is child][:1]
        return dotted(key for key in keys if key not in _compat.MEMBER_TABLES) or "the object"

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        cls = type(obj)
        if cls is str and len(obj) < _LONG_TEXT:  # equal strings are one entry, one object or not
            return self._fragment(_text(obj))
        if cls is int and 0 <= obj < 256:
            return self.chunks.append(_SMALL_NUMBERS[obj])
        if cls is str or (cls is bytes and obj):
            return super().save(self._texts.setdefault((cls, obj), obj))  # type: ignore[misc,no-any-return]
        if cls in _NUMBERS or id(obj) in self.memo:
            return super().save(obj)  # type: ignore[misc,no-any-return]
        self._trail.append(obj)
        if cls is dict:
            self.save_dict(obj)  # type: ignore[attr-defined]
        elif isinstance(obj, Tensor):
            self._save_tensor(obj)
        elif cls is Pending:
            self._save_dense(obj, obj)
        elif isinstance(obj, (torch.TypedStorage, torch.UntypedStorage)):
            storage, dtype = _compat.untyped(obj)
            self._save_storage(self.packer.add_storage(storage, dtype), dtype)
        elif cls in (set, frozenset):
            self.save_reduce(cls, (sorted(obj, key=_order),), obj=obj)  # type: ignore[attr-defined]
        elif cls is bytes:  # torch's restricted unpickler refuses the usual spelling of b""
            self._fragment(b"c_codecs\nencode\n")
            self.chunks.append(_text("") + _text("latin1") + pickle.TUPLE2 + pickle.REDUCE)
        elif cls is Opaque:
            raise CheckpointError(
                f"{quoted(self.key())} is an Opaque, which only stands in for a {printable(obj.class_name)}. "
                f"Leave it out, or get the real object when you load it: {WAYS_TO_TRUST}."
            )
        elif self.substitute and isinstance(obj, nn.Module) and (inner := self.substitute(obj)) is not obj:
            self.save(inner)
        else:
            super().save(obj)  # type: ignore[misc]
        self._trail.pop()
        return None

    def save_global(self, obj: Any, name: str | None = None) -> None:
        full = f"{pickle.whichmodule(obj, name or obj.__qualname__)}.{name or obj.__qualname__}"  # type: ignore[attr-defined]
        if not is_allowed(full) and not full.startswith("copyreg."):
            self.foreign[full] = None
        super().save_global(obj, name)  # type: ignore[misc]

    def _fragment(self, opcodes: bytes) -> None:
        """Write opcodes that push one value, or fetch that value from the memo."""
        known = self._fragments.get(opcodes)
        self.chunks.append(known or opcodes)
        if known is None:
            self._fragments[opcodes] = self._remember(object())

    def _remember(self, obj: Any) -> bytes:
        """Put the value on top of the stack in the memo. Returns the opcode that fetches it."""
        index = len(self.memo)
        self.memo[id(obj)] = index, obj
        operand = b"%c" % index if index < 256 else index.to_bytes(4, "little")
        self.chunks.append((pickle.BINPUT if index < 256 else pickle.LONG_BINPUT) + operand)
        return (pickle.BINGET if index < 256 else pickle.LONG_BINGET) + operand

    def _save_storage(self, use: Use, dtype: torch.dtype | None) -> None:
        self.chunks.append(pickle.MARK)
        self._fragment(_STORAGE)
        self._fragment(_STORAGE_CLASSES.get(dtype, b"ctorch.storage\nUntypedStorage\n"))
        self.chunks.append(use)
        if use.separated:
            self.separated.append(self.key() if len(self.separated) < _NAMED_IN_ERRORS else "")

    def _save_tensor(self, tensor: Tensor) -> None:
        plain = type(tensor) is Tensor and not vars(tensor) and _compat.has_memory(tensor)
        if plain and not tensor.is_meta and tensor.data_ptr():
            return self._save_dense(tensor, tensor)
        if _compat.is_dtensor(tensor):
            raise CheckpointError(
                f"{quoted(self.key())} is sharded across processes, and this one holds only a part of it. "
                f"{USE_A_GROUP}"
            )
        if nn.parameter.is_lazy(tensor) or tensor.is_meta or _compat.is_freed(tensor):
            self.dataless.append(self.key() if len(self.dataless) < _NAMED_IN_ERRORS else "")
        elif _compat.has_dispatch(tensor) and not tensor.is_cpu and type(moved := tensor.cpu()) is Tensor:
            self._save_dense(moved, tensor)  # a backend whose tensors have no storage
        elif plain:
            self._save_dense(tensor, tensor)
        else:  # torch reduces it to plain tensors and storages, which come back here
            self.save_reduce(*tensor.__reduce_ex__(self.proto), obj=tensor)  # type: ignore[attr-defined]
        return None

    def _save_dense(self, tensor: Tensor | Pending, original: Tensor | Pending) -> None:
        classic = tensor.dtype in _compat.STORAGE_CLASSES
        self._fragment(b"ctorch._utils\n_rebuild_tensor_v%d\n" % (2 if classic else 3))
        self.chunks.append(pickle.MARK)
        use = (
            self.packer.add_tensor(tensor, original.device)
            if isinstance(tensor, Tensor)
            else self.packer.add_pending(tensor)
        )
        self._save_storage(use, tensor.dtype if classic else None)
        self.chunks.append(pickle.NEWTRUE if getattr(original, "requires_grad", False) else pickle.NEWFALSE)
        self._fragment(b"ccollections\nOrderedDict\n")
        self.chunks.append(pickle.EMPTY_TUPLE + pickle.REDUCE)
        if not classic:
            self.save(tensor.dtype)
        if isinstance(tensor, Tensor) and (tensor.is_conj() or tensor.is_neg()):
            self.save(
                {name: True for name, on in (("conj", tensor.is_conj()), ("neg", tensor.is_neg())) if on}
            )
        self.chunks.append(pickle.TUPLE + pickle.REDUCE)
        self._remember(original)


def _order(value: Any) -> tuple[str, Any]:
    """An order for a set's members that does not depend on the hash seed."""
    if isinstance(value, (tuple, frozenset)):
        members = [_order(member) for member in value]
        return type(value).__name__, members if isinstance(value, tuple) else sorted(members)
    if " at 0x" in repr(value):
        return type(value).__name__, repr(getattr(value, "__dict__", ""))
    return type(value).__name__, repr(value)


def _text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return b"X%b%b" % (len(data).to_bytes(4, "little"), data)


def _number(number: int) -> bytes:
    if number < 256:
        return b"K%c" % number
    if number < 1 << 31:
        return b"J" + number.to_bytes(4, "little")
    return b"\x8a\x08" + number.to_bytes(8, "little")


@functools.lru_cache(maxsize=1024)
def _numbers(numbers: Shape) -> bytes:
    values = b"".join(map(_number, numbers))
    return values + (b")", b"\x85", b"\x86", b"\x87")[len(numbers)] if len(numbers) < 4 else b"(%bt" % values


def _locate(use: Use) -> bytes:
    """The rest of a storage's persistent id, and the geometry of the tensor on it."""
    storage = _text(use.stored.key) + _CPU + _number(use.stored.numel) + pickle.TUPLE + pickle.BINPERSID
    return (
        storage
        if not use.is_tensor
        else storage + _number(use.offset) + _numbers(use.shape) + _numbers(use.strides)
    )


_STORAGE_CLASSES: dict[Any, bytes] = {
    dtype: f"ctorch\n{name}\n".encode() for dtype, name in _compat.STORAGE_CLASSES.items()
}
_STORAGE, _CPU = _text("storage"), _text("cpu")
