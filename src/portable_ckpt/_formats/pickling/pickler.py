"""Pickling as torch does, but with the same bytes every time, and with every tensor on the CPU."""

from __future__ import annotations

import functools
import hashlib
import io
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import compat
from ..._core.errors import USE_A_GROUP, CheckpointError, dotted, listing, printable, quoted, summarised
from ..._core.nests import walk_nest
from ..._core.opaque import Opaque, ways_to_trust
from ..._core.tree import Lazy, Shape, TensorRef
from ..._transfer.layout import WatchedTensor, checksums_of
from ..._transfer.lazy import Values, home_of
from . import opcodes
from .allowed import is_allowed
from .storage_records import Packer, StorageView, Stored

Substitute = Callable[[nn.Module], nn.Module] | None
Labels = Mapping[int, Any]  # by the id of a tensor, whatever the caller wants to know it by

_NUMBERS = frozenset({int, float, bool, type(None)})
_BATCH = 1000  # pickle sets this many items at a time
_LONG_TEXT = 1 << 16
_NAMED_IN_ERRORS = 6
_TAKEN = (0, None)  # fills a place in the memo that no object's id leads to

_STORAGE_CLASSES: dict[torch.dtype | None, bytes] = {
    dtype: opcodes.name("torch", name) for dtype, name in compat.STORAGE_CLASSES.items()
}
_UNTYPED = opcodes.name("torch.storage", "UntypedStorage")
_REBUILD_V2 = opcodes.name("torch._utils", "_rebuild_tensor_v2")
_REBUILD_V3 = opcodes.name("torch._utils", "_rebuild_tensor_v3")
_ORDERED_DICT = opcodes.name("collections", "OrderedDict")
_STORAGE, _CPU = opcodes.text("storage"), opcodes.text("cpu")


@dataclass
class Pickled:
    """A pickle, the records that it refers to, and what it will not bring back as it was."""

    data: bytes
    storages: list[Stored]
    foreign: dict[str, list[type]] = field(default_factory=dict)  # as in `Output`
    separated: list[str] = field(default_factory=list)  # keys that no longer share their storage
    watched: Mapping[str, list[WatchedTensor]] = field(default_factory=dict)  # by the key of their storage


def dump(
    obj: Any, protocol: int = 2, substitute: Substitute = None, watched: Labels | None = None
) -> Pickled:
    """`substitute` gives the module to pickle in place of each one that is met.

    The records will say where the values of the `watched` tensors lie.
    """
    pickler = _Pickler(protocol, substitute, watched or {})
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
            f"some tensors hold no data, being on meta, freed or not yet initialised: {keys}. Load or initialise "
            "them first, or leave them out."
        )
    storages = pickler.packer.pack()
    chunks = [_locate(chunk) if isinstance(chunk, StorageView) else chunk for chunk in pickler.chunks]
    data = b"".join([pickle.PROTO, bytes([pickler.proto]), *chunks, pickle.STOP])
    places = defaultdict(list)
    for label, use in pickler.watched_uses:
        place = WatchedTensor(label, use.stored.dtype, use.shape or (), use.strides, use.offset)
        places[use.stored.key].append(place)
    return Pickled(data, storages, pickler.foreign, pickler.separated, places)


def fingerprint(obj: Any, protocol: int = 2, substitute: Substitute = None) -> tuple[Any, ...]:
    """Something small that is equal for two objects only if they would be saved as the same bytes."""
    pickled = dump(obj, protocol, substitute)
    return hashlib.sha256(pickled.data).digest(), *checksums_of([each.payload for each in pickled.storages])


class _Pickler(pickle._Pickler):
    """The pure-Python pickler, as the C one offers no hook for strings and sets."""

    memo: dict[int, tuple[int, Any]]  # by id; its length is the next index
    proto: int

    def __init__(self, protocol: int, substitute: Substitute, watched: Labels) -> None:
        super().__init__(io.BytesIO(), protocol)
        # Where a view lies in its record is known only once all of that storage's users are.
        self.chunks: list[bytes | StorageView] = []
        self.write = self.chunks.append
        self._write_large_bytes = functools.partial(_write_large, self.chunks)
        self.substitute, self._watched = substitute, watched
        self.packer = Packer()
        self.foreign: dict[str, list[type]] = {}
        self.separated: list[str] = []
        self.dataless: list[str] = []
        self.watched_uses: list[tuple[Any, StorageView]] = []
        self._trail: list[Any] = []
        self._alive: list[Any] = []  # kept alive, so that no other object gets one of their ids
        self._texts: dict[tuple[type, Any], Any] = {}
        self._fragments: dict[bytes, bytes] = {}
        self._frames: dict[torch.dtype, tuple[bytes, bytes]] = {}

    def key(self) -> str:
        """Where in the saved object the pickler is."""
        keys = []
        for parent, child in zip(self._trail, self._trail[1:]):
            if isinstance(parent, (Mapping, list, tuple)):
                pairs = parent.items() if isinstance(parent, Mapping) else enumerate(parent)
                keys += [key for key, value in pairs if value is child][:1]
        return dotted(key for key in keys if key not in compat.MEMBER_TABLES) or "the object"

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        cls = type(obj)
        if cls is str and len(obj) < _LONG_TEXT:  # equal strings are one entry, one object or not
            spelling = opcodes.text(obj)
            return self.chunks.append(self._fragments.get(spelling) or self._shared(spelling))
        if cls is int and 0 <= obj < 256:
            return self.chunks.append(opcodes.natural(obj))
        if cls is str or (cls is bytes and obj):
            return super().save(self._texts.setdefault((cls, obj), obj))  # type: ignore[misc,no-any-return]
        if cls in _NUMBERS or id(obj) in self.memo:
            return super().save(obj)  # type: ignore[misc,no-any-return]
        self._trail.append(obj)
        if cls is dict:
            self._save_dict(obj)
        elif cls is Tensor or isinstance(obj, Tensor):
            self._save_tensor(obj)
        elif isinstance(obj, Lazy):
            self._save_lazy(obj)
        elif isinstance(obj, (torch.TypedStorage, torch.UntypedStorage)):
            self._save_storage(*compat.untyped(obj))
        elif cls is pickle.PickleBuffer and self.proto >= 5:
            # Python remembers the buffer under a `bytes` object, and all empty or one-byte ones are one object.
            self.save(bytes(obj.raw()) if obj.raw().readonly else bytearray(obj.raw()))
        elif cls in (set, frozenset):
            self.save_reduce(cls, (sorted(obj, key=_order),), obj=obj)  # type: ignore[attr-defined]
        elif cls is bytes:  # torch's restricted unpickler refuses the usual spelling of b""
            self.chunks.append(self._shared(opcodes.name("_codecs", "encode")))
            self.chunks.append(opcodes.text("") + opcodes.text("latin1") + pickle.TUPLE2 + pickle.REDUCE)
        elif cls is Opaque:
            raise CheckpointError(
                f"{quoted(self.key())} is an Opaque, which only stands in for a {printable(obj.class_name)}. "
                f"Leave it out, or get the real object when you load it: {ways_to_trust([obj.class_name])}."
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
            self.foreign.setdefault(full, list(map(type, self._trail)))
        super().save_global(obj, name)  # type: ignore[misc]

    def _shared(self, spelling: bytes) -> bytes:
        """For opcodes that push one value: those that also remember it, or that fetch it from the memo."""
        if (known := self._fragments.get(spelling)) is not None:
            return known
        index = len(self.memo)
        self.memo[~index], self._fragments[spelling] = _TAKEN, opcodes.get(index)
        return spelling + opcodes.put(index)

    def _remember(self, obj: Any) -> bytes:
        """The opcode that puts the value on top of the stack in the memo."""
        index = len(self.memo)
        self.memo[id(obj)] = index, None  # a tuple that held it would be work for the garbage collector
        self._alive.append(obj)
        return opcodes.put(index)

    def _save_dict(self, obj: dict[Any, Any]) -> None:
        """There is a small dict for each module and each parameter's state, so that case is kept short."""
        if len(obj) != 1 and (self.proto >= 4 or not 1 < len(obj) < _BATCH):
            return self.save_dict(obj)  # type: ignore[attr-defined,no-any-return]
        start, end = (b"", pickle.SETITEM) if len(obj) == 1 else (pickle.MARK, pickle.SETITEMS)
        self.chunks.append(pickle.EMPTY_DICT + self._remember(obj) + start)
        for key, value in list(obj.items()):
            self.save(key)
            self.save(value)
        return self.chunks.append(end)

    def _storage_id(self, dtype: torch.dtype | None) -> bytes:
        """The start of a storage's persistent id. `_locate` gives the rest."""
        return pickle.MARK + self._shared(_STORAGE) + self._shared(_STORAGE_CLASSES.get(dtype, _UNTYPED))

    def _add_use(self, use: StorageView) -> None:
        self.chunks.append(_locate(use) if use.final else use)
        if self._watched and use.shape is not None:
            for outer in reversed(self._trail):  # it may be a part of a parameter, or of a sparse tensor
                if id(outer) in self._watched:
                    self.watched_uses.append((self._watched[id(outer)], use))
                    break
        if use.separated:
            self.separated.append(self.key() if len(self.separated) < _NAMED_IN_ERRORS else "")

    def _add_dataless(self) -> None:
        self.dataless.append(self.key() if len(self.dataless) < _NAMED_IN_ERRORS else "")

    def _save_storage(self, storage: torch.UntypedStorage, dtype: torch.dtype | None) -> None:
        if storage.device.type == "meta":
            return self._add_dataless()
        self.chunks.append(self._storage_id(dtype))
        return self._add_use(self.packer.add_storage(storage, dtype))

    def _save_lazy(self, tensor: Lazy) -> None:
        if not tensor.parameter:
            return self._save_dense(tensor, tensor)
        data = replace(tensor, parameter=False, requires_grad=False)
        arguments: tuple[Any, ...] = (data, tensor.requires_grad, OrderedDict())
        return self.save_reduce(compat.REBUILD_PARAMETER, arguments, obj=tensor)  # type: ignore[attr-defined,no-any-return]

    def _save_tensor(self, tensor: Tensor) -> None:
        plain = type(tensor) is Tensor and not vars(tensor) and compat.has_memory(tensor)
        if plain and not tensor.is_meta and not compat.is_unbacked(tensor):
            return self._save_dense(tensor, tensor)
        if compat.is_dtensor(tensor):
            raise CheckpointError(
                f"{quoted(self.key())} is sharded across processes, and this one holds only a part of it. "
                f"{USE_A_GROUP}"
            )
        if compat.holds_no_data(tensor) and not _is_a_shell(tensor):
            self._add_dataless()
        elif compat.is_out_of_reach(tensor) and type(tensor) is Tensor and not vars(tensor):
            self._save_dense(tensor.detach().cpu(), tensor)
        elif compat.is_out_of_reach(tensor) and not isinstance(tensor, nn.Parameter):
            vars(moved := tensor.cpu()).update(vars(tensor))
            self.save_reduce(*moved.__reduce_ex__(self.proto), obj=tensor)  # type: ignore[attr-defined]
        else:  # torch reduces it to plain tensors and storages, which come back here
            self.save_reduce(*tensor.__reduce_ex__(self.proto), obj=tensor)  # type: ignore[attr-defined]
        return None

    def _frame(self, dtype: torch.dtype) -> tuple[bytes, bytes]:
        """The opcodes before a tensor's storage, and those for its empty hooks. Once in the memo, they never change."""

        def spelled() -> tuple[bytes, bytes]:
            rebuild = self._shared(_REBUILD_V2 if dtype in _STORAGE_CLASSES else _REBUILD_V3)
            before = rebuild + pickle.MARK + self._storage_id(dtype)
            return before, self._shared(_ORDERED_DICT) + opcodes.CALL_WITH_NOTHING

        first, self._frames[dtype] = spelled(), spelled()
        return first

    def _save_dense(self, tensor: Values, original: Values) -> None:
        dtype = tensor.dtype
        before, hooks = self._frames.get(dtype) or self._frame(dtype)
        self.chunks.append(before)
        if isinstance(tensor, Lazy):
            self._add_use(self.packer.add_lazy(tensor))
            conj, neg = (tensor.conj, tensor.neg) if isinstance(tensor, TensorRef) else (False, False)
        else:
            self._add_use(self.packer.add_tensor(tensor, home_of(original)))
            conj, neg = tensor.is_conj(), tensor.is_neg()
        requires_grad = pickle.NEWTRUE if original.requires_grad else pickle.NEWFALSE
        self.chunks.append(requires_grad + hooks)
        if dtype not in _STORAGE_CLASSES:
            self.save(dtype)
        if conj or neg:
            self.save({name: True for name, on in (("conj", conj), ("neg", neg)) if on})
        self.chunks.append(opcodes.CALL_WITH_MARKED + self._remember(original))


def _is_a_shell(tensor: Tensor) -> bool:
    """Whether it is a subclass that keeps its values in its attributes, where they are looked at in their turn."""
    is_subclass = type(tensor) is not Tensor and not isinstance(tensor, nn.Parameter)
    return is_subclass and any(
        isinstance(value, Tensor) for _, value in walk_nest(compat.attributes_of(tensor))
    )


def _write_large(chunks: list[bytes | StorageView], header: bytes, data: Any) -> None:
    chunks += header, bytes(data)


def _order(value: Any) -> tuple[str, Any]:
    """An order for a set's members that does not depend on the hash seed."""
    if isinstance(value, (tuple, frozenset)):
        members = [_order(member) for member in value]
        return type(value).__name__, members if isinstance(value, tuple) else sorted(members)
    if " at 0x" in repr(value):
        return type(value).__name__, repr(getattr(value, "__dict__", ""))
    return type(value).__name__, repr(value)


@functools.lru_cache(maxsize=1024)
def _geometry(numel: int, offset: int, shape: Shape | None, strides: Shape) -> bytes:
    storage = _CPU + opcodes.natural(numel) + pickle.TUPLE + pickle.BINPERSID
    return (
        storage
        if shape is None
        else storage + opcodes.natural(offset) + opcodes.naturals(shape) + opcodes.naturals(strides)
    )


def _locate(use: StorageView) -> bytes:
    """The rest of a storage's persistent id, and the geometry of the tensor on it."""
    return opcodes.text(use.stored.key) + _geometry(use.stored.numel, use.offset, use.shape, use.strides)
