"""Finding out what a module's own loading code will do, before it runs on the real module.

The code is tried three ways, from the cheapest, until one works:

1. On a copy whose tensors are on `meta`, with `meta` placeholders for the file's tensors. A placeholder
   is read only if the code computes with it. The rest are later read straight into the model.
2. On a full copy, for code that reads the module's values.
3. On the module itself, restored from a snapshot afterwards, if it cannot be copied or if its code
   refers to the original.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._errors import FormatError, log, summarised
from .._tree import TensorRef
from . import closures, loading_code
from .copying import Supply, collapsed, fit_scalar
from .inventory import all_tensors
from .loading_code import Metadata, Outcome
from .snapshot import Snapshot

_Originals = Mapping[int, tuple[Tensor, Tensor]]  # by the id of a tensor's twin: the twin and the tensor

_CHEAP_SNAPSHOT = 8 << 20
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "layout", "is_quantized")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "__len__")),
}


class ReachesOutside(Exception):
    """The code refers to the live model, so only a snapshot of the whole model contains it."""


@dataclass
class Unit:
    """A module with loading code of its own, and its share of the checkpoint."""

    module: nn.Module
    prefix: str
    entries: dict[str, Any]
    metadata: Metadata
    override: bool = False

    # What the rehearsal found:
    outcome: Outcome = field(default_factory=Outcome)
    copies: list[tuple[str, Tensor, Any]] = field(default_factory=list)
    streamed: set[str] = field(default_factory=set)  # entries that the code passes on without looking
    on_meta: bool = False

    def rehearse(self, supply: Supply, live: set[int], *, in_place: bool = False) -> None:
        """`live` holds the ids of the whole model's modules and tensors."""
        hooks = [hook for module in self.module.modules() for hook in _compat.load_hooks(module)]
        hooks += [vars(self.module).get(name) for name in ("load_state_dict", "_load_from_state_dict")]
        if not in_place and any(id(item) in live for hook in hooks for item in closures.captured(hook)):
            raise ReachesOutside
        for on_meta in () if in_place else (True, False):
            try:
                clone, originals = _clone(self.module, on_meta=on_meta)
            except Exception as error:
                log.debug("%s cannot be copied: %s", self.prefix, summarised(error))
                break
            if self._attempt(clone, originals, supply, live, on_meta=on_meta) or not on_meta:
                return
        snapshot = Snapshot(self.module)
        try:
            self._attempt(self.module, {}, supply, set(), on_meta=False)
        finally:
            snapshot.restore()

    def _attempt(
        self, module: nn.Module, originals: _Originals, supply: Supply, live: set[int], *, on_meta: bool
    ) -> bool:
        names = [key for key, node in self.entries.items() if on_meta and _is_dense(node)]
        state, placeholders = self._state(supply, names)
        watch = _Watch({at: self.entries[key] for at, key in placeholders.items()}, supply, live)
        self.copies, self.on_meta, passed = [], on_meta, set()

        def on_copy(key: str, tensor: Tensor, value: Any) -> None:
            with watch.paused():
                if id(value) in placeholders:
                    if id(tensor) in originals:
                        passed.add(id(value))
                    value = watch.realised.get(id(value), watch.nodes[id(value)])
                _, original = originals.get(id(tensor), (tensor, tensor))
                unchanged = not nn.parameter.is_lazy(original) and original.shape == tensor.shape
                self.copies.append((key, original if unchanged else _twin(tensor, on_meta=True), value))
                if not on_meta and isinstance(value, Tensor):
                    _copy(tensor, value, supply)

        kept = list(state.values())  # so that the ids of placeholders stay theirs
        try:
            with warnings.catch_warnings(), watch:
                warnings.simplefilter("ignore")  # the real run will give them
                self.outcome = self._run(module, state, on_copy)
        except (FormatError, OSError):
            raise
        except Exception as error:
            self.outcome = Outcome(errors=[summarised(error)])
        if watch.escaped:
            raise ReachesOutside
        adopted = {_storage_of(tensor) for tensor in all_tensors(module)}
        passed -= {id(value) for value in kept if id(value) in placeholders and _storage_of(value) in adopted}
        self.streamed = {placeholders[at] for at in passed - set(watch.realised)}
        return not self.outcome.errors

    def _state(self, supply: Supply, withheld: Any) -> tuple[dict[str, Any], dict[int, str]]:
        """The dict to give the code, and by id, the keys of the placeholders in it."""
        withheld = set(withheld)
        state = {
            key: torch.empty(node.shape, dtype=node.dtype, device="meta")
            if key in withheld
            else supply.realise(node)
            for key, node in self.entries.items()
        }
        return state, {id(state[key]): key for key in withheld}

    def _run(self, module: nn.Module, state: dict[str, Any], on_copy: loading_code.OnCopy) -> Outcome:
        return loading_code.run(module, self.prefix, state, self.metadata, on_copy, override=self.override)

    def snapshot_cost(self) -> int:
        """The bytes that being able to undo `load` would take; 0 if the rehearsal has spent them anyway."""
        tensors = (tensor for tensor in all_tensors(self.module) if not nn.parameter.is_lazy(tensor))
        return sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors) if self.on_meta else 0

    def load(self, supply: Supply) -> None:
        state, placeholders = self._state(supply, self.streamed)
        kept = list(state.values())

        def on_copy(key: str, tensor: Tensor, value: Any) -> None:
            value = self.entries[placeholders[id(value)]] if id(value) in placeholders else value
            if not _copy(tensor, value, supply):
                raise RuntimeError(f"{key} no longer fits, though it did when the load was rehearsed")

        errors = self._run(self.module, state, on_copy).errors
        del kept
        if errors:
            raise RuntimeError(errors[0])


def cheap_snapshots(units: Sequence[Unit]) -> list[Snapshot | None]:
    """A snapshot of each unit, for as many as fit in a small amount of memory."""
    snapshots: list[Snapshot | None] = []
    room = _CHEAP_SNAPSHOT
    for unit in units:
        cost = unit.snapshot_cost()
        snapshots.append(Snapshot(unit.module) if cost <= room else None)
        room -= cost * (cost <= room)
    return snapshots


def _copy(tensor: Tensor, value: Any, supply: Supply) -> bool:
    value = fit_scalar(tensor, value)
    if not isinstance(value, (Tensor, TensorRef)) or tuple(value.shape) != tuple(tensor.shape):
        return False
    if value is not tensor and not tensor.is_meta:
        supply.reader.fill([collapsed(tensor, value)])
    return True


def _is_dense(node: Any) -> bool:
    return isinstance(node, TensorRef) or (isinstance(node, Tensor) and _compat.has_memory(node))


def _storage_of(tensor: Tensor) -> int:
    plain = not nn.parameter.is_lazy(tensor) and _compat.has_memory(tensor)
    return _compat.storage_id(tensor.untyped_storage()) if plain else 0


def _twin(tensor: Tensor, *, on_meta: bool) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        lazy: Any = type(tensor)
        twin: Tensor = lazy(tensor.requires_grad, device="meta" if on_meta else "cpu", dtype=tensor.dtype)
        return twin
    if on_meta:
        twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    elif tensor.is_meta:
        twin = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    else:
        twin = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter):
        twin = nn.Parameter(twin, tensor.requires_grad)
    vars(twin).update(vars(tensor))
    return twin


def _clone(module: nn.Module, *, on_meta: bool) -> tuple[nn.Module, _Originals]:
    memo: dict[int, Any] = {}
    originals = {}
    for tensor in all_tensors(module):
        if id(tensor) not in memo:
            plain = nn.parameter.is_lazy(tensor) or _compat.has_memory(tensor) or _compat.is_dtensor(tensor)
            memo[id(tensor)] = _twin(tensor, on_meta=on_meta) if plain else copy.deepcopy(tensor)
            originals[id(memo[id(tensor)])] = memo[id(tensor)], tensor
    for inner in module.modules():  # copying a DDP would build a second reducer, which is collective
        if isinstance(inner, nn.parallel.DistributedDataParallel):
            memo[id(inner)] = stand_in = nn.DataParallel.__new__(nn.DataParallel)
            nn.Module.__init__(stand_in)
            stand_in.module = copy.deepcopy(inner.module, memo)
    return copy.deepcopy(module, memo), originals


class _Watch(TorchFunctionMode):
    """Swaps a placeholder for its values when they are used, and stops any use of the live model."""

    def __init__(self, nodes: dict[int, Any], supply: Supply, live: set[int]) -> None:
        super().__init__()
        self.nodes, self._supply, self._live = nodes, supply, live
        self.realised: dict[int, Tensor] = {}
        self.escaped = self._paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._paused or func in _NEEDS_NO_VALUES:
            return func(*args, **(kwargs or {}))
        return func(*self._swap(args), **self._swap(kwargs or {}))

    def _swap(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._swap, value))
        if type(value) is dict:
            return {name: self._swap(item) for name, item in value.items()}
        if id(value) in self._live:
            self.escaped = True
            raise ReachesOutside
        if id(value) in self.nodes and id(value) not in self.realised:
            self.realised[id(value)] = self._supply.realise(self.nodes[id(value)])
        return self.realised.get(id(value), value)
