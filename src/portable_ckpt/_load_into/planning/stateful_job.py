"""Loading any other object with `state_dict` and `load_state_dict`: a scheduler, a scaler, a data loader."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader

from ... import _devices
from ..._building.values import Unusable, ValueLoader
from ..._core import compat
from ..._core.errors import USE_A_GROUP, CheckpointError, MismatchError, dotted, listing, quoted, summarised
from ..._core.nests import LEFT_OUT, is_nest, map_nest, members, rebuilt, walk_nest
from ..._core.tree import SCALARS, Instance, KeyPath
from ..._formats.pickling import pickler
from ..._libraries import random_states
from ..._matching.comparison import Comparison, Mismatch
from ..._matching.report import Report
from ..._ranks import BY_RANK, own_rank_among
from ..._state import loaders, moving, optimizers, randomness
from ..._state.capture import is_stateful, peek
from ..._state.model_keys import shape_of
from ..._state.moving import Undo
from ..._state.plain_values import PlainValue
from ..._transfer.casts import cast_problem
from ..._transfer.pieces import localised
from ..own_code.reach import LiveTarget
from ..own_code.snapshot import CannotUndo, Snapshot
from . import settings
from .job import Job, Resized, Steps, is_callers_code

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
    """The job for any other object with state. Only its own code can judge that state, so it may refuse late.

    `loaded` holds the ids of the objects that have a job already, and is added to.
    """

    def __init__(
        self, obj: Any, path: KeyPath, node: Any, loader: ValueLoader, loaded: set[int], live: LiveTarget
    ) -> None:
        self.obj, self.path, self.loader = obj, path, loader
        self._loaded, self._live = loaded, live
        self.comparison = c = Comparison(type(obj).__name__, file={"": None}, matched=1)
        self._inner: list[StatefulJob] = []
        self._skipped = False
        current, node = peek(obj), self._own(node)
        if isinstance(obj, randomness.RandomState):
            node = random_states.translated(node, loader.checkpoint)
        is_whole = isinstance(node, Instance) and not isinstance(obj, PlainValue)
        if is_whole and isinstance(current, Mapping):  # the object itself was pickled, and not its state
            node = {k: v for k, v in (loader.checkpoint.entries(node) or {}).items() if k in current} or node
        # The containers that lead to a live object or a function, which the load must leave in place.
        alive = (at for at, value in walk_nest(current, _is_data) if is_stateful(value) or callable(value))
        self._holders = {at[:depth] for at in alive for depth in range(len(at))}
        try:
            self._state = self._materialise(node, current, ())
        except Unusable as error:
            c.refuse("", f"its state {error}")
            return
        self.runs_own_code = is_callers_code(obj) or any(job.runs_own_code for job in self._inner)
        if problem := class_problem(obj, path, loader):
            c.refuse("", problem)
        elif (isinstance(obj, _SCHEDULERS) or "Scheduler" in type(obj).__name__) and isinstance(
            current, Mapping
        ):
            self._check_scheduler(current)
        elif isinstance(obj, torch.amp.GradScaler) and bool(self._state) != obj.is_enabled():
            self._skipped = True
            c.notes.append(f"skipped, as the scaler {'is' if self._state else 'was'} disabled")
        elif isinstance(obj, PlainValue) and isinstance(current, dict) and isinstance(self._state, dict):
            if gone := [key for key in current if isinstance(key, str) and key not in self._state]:
                self.warnings = [
                    f"{quoted(dotted(path))} is restored as it was saved, and so loses {listing(gone)}."
                ]
        elif isinstance(obj, DataLoader):
            c.notes += loaders.caveats(obj)

    def _own(self, node: Any) -> Any:
        """This rank's state, for a data loader. Warns if the number of ranks has changed."""
        rank, size = _devices.rank_and_size()
        if isinstance(node, Mapping) and isinstance(states := node.get(BY_RANK), dict) and states:
            if len(states) != size:
                self.warnings = [
                    f"The {type(self.obj).__name__} was saved on {len(states)} ranks, each with its own state, and is "
                    f"loaded on {size}. Samples may be repeated or skipped until the end of this epoch."
                ]
            return states[own_rank_among(list(states))]
        if (
            isinstance(self.obj, DataLoader)
            and rank
            and self.path not in self.loader.checkpoint.contents.manifest.by_rank
        ):
            self.warnings = [
                f"The {type(self.obj).__name__} was saved by one process, so rank {rank} will go on from that "
                f"process's position. To keep each rank's own: {USE_A_GROUP}"
            ]
        return node

    def _materialise(self, node: Any, live: Any, at: KeyPath) -> Any:
        """The saved state, except that where the live state holds a live object, that object stays."""
        if is_stateful(live):
            if not isinstance(live, (nn.Module, Optimizer)) and id(live) not in self._loaded:
                self._add_inner(live, node, at)
            return live
        if at in self._holders and (entries := self.loader.checkpoint.entries(node)) is not None:
            own = dict(members(live))
            values = {key: self._materialise(item, own.get(key), (*at, key)) for key, item in entries.items()}
            if isinstance(live, dict):
                return rebuilt(live, dict.fromkeys(own.keys() - values.keys(), LEFT_OUT) | values)
            if len(values) == len(own):
                return rebuilt(live, dict(enumerate(values.values())))
            return tuple(values.values()) if isinstance(live, tuple) else list(values.values())
        try:
            return self.loader.materialise(node)
        except Unusable:
            if callable(live):  # a function is a part of the program, not of the run
                return live
            raise

    def _add_inner(self, obj: Any, node: Any, at: KeyPath) -> None:
        self._loaded.add(id(obj))
        self._inner.append(
            inner := StatefulJob(obj, (*self.path, *at), node, self.loader, self._loaded, self._live)
        )
        c, found = self.comparison, inner.comparison
        c.missing += [dotted((*at, key)) for key in found.missing]
        c.unexpected += [dotted((*at, key)) for key in found.unexpected]
        c.mismatched |= {dotted((*at, key)).strip("."): why for key, why in found.mismatched.items()}
        self.warnings = [*self.warnings, *inner.warnings]

    def _check_scheduler(self, current: Mapping[str, Any]) -> None:
        """A scheduler takes any dict in silence, another scheduler's too."""
        c, state = self.comparison, self._state
        if not isinstance(state, Mapping):
            c.refuse("", "is no scheduler's state in the file")
            return
        self._check_keys(state, current)
        c.notes += [] if c.mismatched else settings.of_scheduler(self.obj, state)
        optimizer, rates = getattr(self.obj, "optimizer", None), state.get("_last_lr")
        if isinstance(optimizer, Optimizer) and isinstance(rates, list) and id(optimizer) not in self._loaded:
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
            if unknown:
                cause += f", and has {listing(unknown, 4)}"
            c.refuse("", cause)
        elif absent or unknown:
            c.notes.append(f"on one side only: {listing([*absent, *unknown])}")
        for key in ("base_lrs", "_schedulers"):
            if isinstance(state.get(key), list) and len(state[key]) != len(current.get(key, state[key])):
                c.mismatched[key] = Mismatch((len(state[key]),), (len(current[key]),))
        for saved, live in zip(state.get("_schedulers", ()), current.get("_schedulers", ())):
            if isinstance(saved, Mapping) and isinstance(live, Mapping):
                self._check_keys(saved, live)

    def follow(self, resized: Sequence[Resized]) -> None:
        """Keep the object's own tensor where the saved one has the old shape of a weight that is left out.

        If the object has none of the new shape, or the weight is adapted, its state is refused.
        """
        c, own = self.comparison, dict(walk_nest(peek(self.obj), _is_data))

        def followed(path: KeyPath, saved: Any) -> Any:
            old, new = shape_of(saved), shape_of(own.get(path))
            alike = [each for each in resized if each.old == old != new and new in (None, each.new)]
            if not isinstance(saved, Tensor) or not alike:
                return saved
            if new is not None and alike[0].is_left_out:
                c.notes.append(f"{dotted(path)} stays as it is, as {alike[0].key} does")
                return own[path].detach().clone()
            c.mismatched[dotted(path)] = Mismatch(
                old, new, f"has the shape that {alike[0].key} has only in the file"
            )
            return saved

        if not c.mismatched:
            self._state = map_nest(followed, self._state, enter=_is_data)

    def check(self, device: torch.device | None) -> None:
        if isinstance(self.obj, randomness.RandomState) and not self.comparison.mismatched:
            if device is not None and device.type == "cpu":
                self.obj = randomness.StartedGenerators()
            self.comparison.notes += randomness.differences(self._state, self.obj)
        for inner in self._inner:
            inner.check(device)

    def steps(self, device: torch.device | None, undo: Undo) -> Steps:
        return Steps(partial(self._load, device, undo), last=list(self._reseeding()))

    def _reseeding(self) -> Iterator[Callable[[], None]]:
        """The steps that restore random state again, as the caller's code may have drawn numbers meanwhile."""
        if isinstance(self.obj, randomness.RandomState):
            yield partial(self.obj.load_state_dict, self._state)
        for inner in self._inner:
            yield from inner._reseeding()

    def _load(self, device: torch.device | None, undo: Undo) -> None:
        if self._skipped:
            return
        for inner in self._inner:
            inner._load(device, undo)
        if isinstance(self.obj, PlainValue):
            # It only holds the value, so there is nothing to place or to undo.
            self.obj.load_state_dict(self._state)
            return
        current = peek(self.obj)
        before = _copied(current)
        undo.append(partial(self._reload, before))
        if is_callers_code(self.obj):
            reloaded = {id(value) for _, value in walk_nest(current, _is_data)}
            weights = self._live.weights  # `commit` looks after these
            undo.append(Snapshot([self.obj], skip=lambda t: id(t) in reloaded or weights.touches(t)).restore)
        elif hasattr(self.obj, "__dict__"):
            undo.append(partial(_set_attributes, self.obj, dict(vars(self.obj))))
        if isinstance(self.obj, DataLoader) and (own := self.obj.generator) is not None:
            undo.append(partial(own.set_state, own.get_state()))
        state = _placed(self._state, before, device)
        try:
            if isinstance(self.obj, DataLoader):
                loaders.load(self.obj, state)
            else:
                self.obj.load_state_dict(state)
        except (CheckpointError, OSError):
            raise
        except Exception as error:
            raise self._refusal(f"refused its state ({summarised(error)})") from error
        if self.runs_own_code:
            self._check_casts(state)

    def _check_casts(self, given: Any) -> None:
        """Its code may have copied the values into tensors of another dtype."""
        now = dict(walk_nest(peek(self.obj), _is_data))
        for path, values in walk_nest(given, _is_data):
            if isinstance(values, Tensor) and isinstance(kept := now.get(path), Tensor):
                part = compat.own_part(values)
                if problem := cast_problem(part, kept.dtype, self.loader.reader, where="here"):
                    raise self._refusal(f"cannot take {quoted(dotted(path))}, which {problem}")

    def _refusal(self, cause: str) -> MismatchError:
        name = dotted(self.path)
        text = f"{type(self.obj).__name__} {cause}, from the entry {quoted(name)} of {self.loader.checkpoint.label}."
        return MismatchError(text, Report(mismatched={name: Mismatch(None, None, cause)}, _text=text))

    def _reload(self, before: Any) -> None:
        """Give back the old state, if putting the attributes back was not enough."""
        if before is not None and not _same(self.obj.state_dict(), before):
            self.obj.load_state_dict(_copied(before))
            if not _same(self.obj.state_dict(), before):
                raise CannotUndo(type(self.obj).__name__)


def class_problem(obj: Any, path: KeyPath, loader: ValueLoader) -> str | None:
    manifest = loader.checkpoint.contents.manifest
    if isinstance(obj, PlainValue):
        for at, name in (manifest.modules | manifest.objects).items():
            if at[: len(path)] == path:
                return f"holds the state of a {name.rpartition('.')[2]} in the file: build that before you resume"
    saved, live = manifest.objects.get(path, ""), optimizers.class_name(obj)
    if saved != live and saved.startswith("torch.") and live.startswith("torch."):
        return f"is {saved.rpartition('.')[2]} in the file, and {live.rpartition('.')[2]} here"
    return None


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    vars(obj).clear()
    vars(obj).update(attributes)


def _is_data(value: Any) -> bool:
    """Whether a part of a state is a container to look into, and not a live object."""
    return is_nest(value) and not is_stateful(value)


def _copied(state: Any) -> Any:
    """A deep copy of a state, but for the live objects and functions in it."""
    memo = {}
    for _, value in walk_nest(state, _is_data):
        if isinstance(value, Tensor):
            memo[id(value)] = value.detach().clone()
        elif is_stateful(value) or callable(value):
            memo[id(value)] = value
    return copy.deepcopy(state, memo)


def _placed(state: Any, live: Any, device: torch.device | None) -> Any:
    """Each tensor goes where its live counterpart is, or if the target is moving and that is data, with it."""
    counterparts = {tuple(map(str, path)): value for path, value in walk_nest(live, _is_data)}

    def place(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        own: Any = counterparts.get(tuple(map(str, path)))  # a sharded folder of torch's makes keys text
        if compat.is_dtensor(own) and value.shape == own.shape:
            sharded = torch.empty_like(own.detach(), dtype=value.dtype)
            Tensor.copy_(*localised(sharded, value))  # type: ignore[arg-type]
            return sharded
        home = own.device if isinstance(own, Tensor) and not own.is_meta else value.device
        wanted = device if device and value.is_floating_point() and value.dim() else home
        return value.to(wanted) if moving.can_move(value, wanted) else value

    return map_nest(place, state, enter=_is_data)


def _same(a: Any, b: Any) -> bool:
    """Whether two states hold equal values, bit for bit."""
    first, second = (list(walk_nest(state, _is_data, scalars=True)) for state in (a, b))
    return len(first) == len(second) and all(
        ours == theirs and _same_value(x, y) for (ours, x), (theirs, y) in zip(first, second)
    )


def _same_value(a: Any, b: Any) -> bool:
    if a is b or (_is_data(a) and _is_data(b)) or (type(a) in SCALARS and type(a) is type(b) and a == b):
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        a, b = (compat.local_part(x) if compat.is_dtensor(x) else x.detach() for x in (a, b))
        a, b = a.clone(), b.clone()  # so that views of equal values are stored alike
        if a.device != b.device:
            return False
    return bool(a == b) if callable(a) else pickler.fingerprint(a) == pickler.fingerprint(b)
