"""Loading any other object with `state_dict` and `load_state_dict`: a scheduler, a scaler, a data loader."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from .. import _compat, _devices
from .._building.values import CheckpointSupply
from .._errors import CheckpointError, MismatchError, dotted, listing, quoted, summarised
from .._matching.comparison import Comparison, Mismatch
from .._matching.report import Report
from .._save.gathering import BY_RANK
from .._state import optimizers, randomness
from .._state.capture import is_stateful, members, peek
from .._state.moving import Undo
from .._tree import Blob, Instance, Path
from .copy_checks import Unusable, localised
from .job import Job

_SCHEDULERS = (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau)
# Bookkeeping that comes and goes between torch's releases.
_INCIDENTAL = {
    "verbose",
    "_get_lr_called_within_step",
    "_is_initial",
    "_last_lr",
    "_step_count",
    "default_min_lr",
}


class StatefulJob(Job):
    def __init__(
        self, obj: Any, path: Path, node: Any, supply: CheckpointSupply, loaded: Iterable[Any]
    ) -> None:
        """`loaded` holds all the objects of the target."""
        self.obj, self.path, self.supply = obj, path, supply
        self._loaded = list(loaded)
        self.comparison = c = Comparison(type(obj).__name__, file={"": None}, matched=1)
        self._inner: list[StatefulJob] = []
        self._skipped = False
        current = peek(obj)
        if isinstance(node, Mapping) and BY_RANK in node:
            node = self._own_rank(node[BY_RANK])
        if isinstance(node, Instance) and isinstance(current, Mapping):  # it was pickled whole
            node = {k: v for k, v in (supply.checkpoint.entries(node) or {}).items() if k in current} or node
        try:
            self._state = self._realise(node, current, ())
        except Unusable as error:
            c.mismatched[""] = Mismatch(None, None, f"its state {error}")
            return
        if problem := class_problem(obj, path, supply):
            c.mismatched[""] = Mismatch(None, None, problem)
        elif (isinstance(obj, _SCHEDULERS) or "Scheduler" in type(obj).__name__) and isinstance(
            current, Mapping
        ):
            self._check_scheduler(current)
        elif isinstance(obj, torch.amp.GradScaler) and bool(self._state) != obj.is_enabled():
            self._skipped = True
            c.notes.append(f"skipped, as the scaler {'is' if self._state else 'was'} disabled")
        elif isinstance(obj, randomness.RandomState):
            c.notes += randomness.differences(self._state)

    def _own_rank(self, ranks: Mapping[int, Any]) -> Any:
        rank, size = _devices.rank_and_size()
        if len(ranks) != size:
            self.warnings = [
                f"The {type(self.obj).__name__} was saved on {len(ranks)} ranks, each with its own state, "
                f"and is loaded on {size}. Samples may be repeated or skipped until the end of this epoch."
            ]
        return ranks[rank] if rank in ranks else list(ranks.values())[rank % len(ranks)]

    def _realise(self, node: Any, live: Any, at: Path) -> Any:
        """The saved state, except that where the live state holds a live object, that object stays."""
        if is_stateful(live):
            if not isinstance(live, (nn.Module, Optimizer)) and not any(
                live is other for other in self._loaded
            ):
                inner = StatefulJob(live, (*self.path, *at), node, self.supply, [*self._loaded, live])
                self._inner.append(inner)
                c = self.comparison
                c.missing += [dotted((*at, key)) for key in inner.comparison.missing]
                c.unexpected += [dotted((*at, key)) for key in inner.comparison.unexpected]
                c.mismatched |= {
                    dotted((*at, key)).strip("."): why for key, why in inner.comparison.mismatched.items()
                }
            return live
        if _holds_live(live) and type(node) in (dict, list, tuple) and isinstance(live, type(node)):
            own = dict(members(live))
            values = {key: self._realise(item, own.get(key), (*at, key)) for key, item in members(node)}
            return values if type(node) is dict else type(node)(values.values())
        try:
            return self.supply.realise(node)
        except Unusable:
            if callable(live):  # a function is a part of the program, not of the run
                return live
            raise

    def _check_scheduler(self, current: Mapping[str, Any]) -> None:
        """A scheduler takes any dict in silence, another scheduler's too."""
        c, state = self.comparison, self._state
        if not isinstance(state, Mapping):
            c.mismatched[""] = Mismatch(None, None, "is no scheduler's state in the file")
            return
        self._check_keys(state, current)
        optimizer, rates = getattr(self.obj, "optimizer", None), state.get("_last_lr")
        with_optimizer = any(
            optimizer in (other, getattr(other, "optimizer", None))
            for other in self._loaded
            if isinstance(other, Optimizer)
        )
        if isinstance(optimizer, Optimizer) and isinstance(rates, list) and not with_optimizer:
            saved, present = (
                [float(rate) for rate in rates],
                [float(group["lr"]) for group in optimizer.param_groups],
            )
            if saved != present:
                self.warnings = [
                    f"The scheduler is restored to the learning rates {saved}, but its optimizer stays at "
                    f"{present}: the two differ. Restore the optimizer in the same call."
                ]

    def _check_keys(self, state: Mapping[str, Any], current: Mapping[str, Any]) -> None:
        c = self.comparison
        absent = [key for key in current if key not in state and key not in _INCIDENTAL]
        unknown = [str(key) for key in state if key not in current and key not in _INCIDENTAL]
        if absent and (unknown or len(absent) > len(current) // 2):
            cause = f"was saved by another scheduler: the file lacks {listing(absent, 4)}"
            c.mismatched[""] = Mismatch(
                None, None, cause + f", and has {listing(unknown, 4)}" * bool(unknown)
            )
        elif absent or unknown:
            c.notes.append(f"on one side only: {listing([*absent, *unknown])}")
        for key in ("base_lrs", "_schedulers"):
            if isinstance(state.get(key), list) and len(state[key]) != len(current.get(key, state[key])):
                c.mismatched[key] = Mismatch((len(state[key]),), (len(current[key]),))
        for saved, live in zip(state.get("_schedulers", ()), current.get("_schedulers", ())):
            if isinstance(saved, Mapping) and isinstance(live, Mapping):
                self._check_keys(saved, live)

    def blobs(self) -> list[Blob]:
        return []  # its values were read, and checked, when it was planned

    def prepare(self, device: torch.device | None, undo: Undo) -> None:
        if self._skipped:
            return
        for inner in self._inner:
            inner.prepare(device, undo)
        before = _copied(peek(self.obj))
        undo.append(partial(self._restore, dict(getattr(self.obj, "__dict__", {})), before))
        try:
            self.obj.load_state_dict(_placed(self._state, before, device))
        except (CheckpointError, OSError):
            raise
        except Exception as error:
            name, cause = dotted(self.path), f"refused its state ({summarised(error)})"
            entry = f"the entry {quoted(name)} of {self.supply.checkpoint.label}"
            text = f"{type(self.obj).__name__} {cause}, from {entry}."
            raise MismatchError(
                text, Report(mismatched={name: Mismatch(None, None, cause)}, _text=text)
            ) from error

    def _restore(self, attributes: dict[str, Any], before: Any) -> None:
        if hasattr(self.obj, "__dict__"):
            vars(self.obj).clear()
            vars(self.obj).update(attributes)
        if before is not None and not _same(self.obj.state_dict(), before):  # it changed something in place
            self.obj.load_state_dict(before)


def class_problem(obj: Any, path: Path, supply: CheckpointSupply) -> str | None:
    saved, live = supply.checkpoint.contents.manifest.objects.get(path, ""), optimizers.class_name(obj)
    if saved != live and saved.startswith("torch.") and live.startswith("torch."):
        return f"is {saved.rpartition('.')[2]} in the file, and {live.rpartition('.')[2]} here"
    return None


def _holds_live(state: Any, depth: int = 3) -> bool:
    values = (value for _, value in members(state))
    return depth > 0 and any(is_stateful(v) or callable(v) or _holds_live(v, depth - 1) for v in values)


def _copied(state: Any) -> Any:
    if type(state) in (dict, list, tuple):
        values = {key: _copied(value) for key, value in members(state)}
        return values if type(state) is dict else type(state)(values.values())
    if is_stateful(state) or callable(state):
        return state
    return state.detach().clone() if isinstance(state, Tensor) else copy.deepcopy(state)


def _placed(state: Any, live: Any, device: torch.device | None) -> Any:
    """Each tensor goes where its live counterpart is, or if the target is moving and that is data, with it."""
    if isinstance(state, Tensor) and _compat.is_dtensor(live) and state.shape == live.shape:
        sharded = torch.empty_like(live.detach(), dtype=state.dtype)
        Tensor.copy_(*localised(sharded, state))  # type: ignore[arg-type]
        return sharded
    if isinstance(state, Tensor):
        home = live.device if isinstance(live, Tensor) and not live.is_meta else state.device
        return state.to(device if device and state.is_floating_point() and state.dim() else home)
    if type(state) in (dict, OrderedDict, list, tuple):
        own = dict(members(live))
        values = {
            key: _placed(value, own.get(key, own.get(str(key))), device) for key, value in members(state)
        }
        if isinstance(state, dict):
            state.update(values)  # in place, as it is our own, and may carry `_metadata`
            return state
        return type(state)(values.values())
    return state


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        a, b = (_compat.local_part(x) if _compat.is_dtensor(x) else x for x in (a, b))
        return a.device == b.device and torch.equal(a, b)
    if isinstance(a, (dict, list, tuple)) and type(a) is type(b):
        first, second = dict(members(a)), dict(members(b))
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    return a is b or (type(a) is type(b) and (a == b) is True)
