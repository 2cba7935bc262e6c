"""Leaving out of a checkpoint the frozen parameters that can be had again: those of the base model."""

from __future__ import annotations

import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._core import compat
from .._core.errors import CheckpointError, dotted
from .._core.nests import LEFT_OUT, map_nest
from .._core.tree import Frozen, KeyPath
from .._matching.rules import prefixes
from .._ranks import Ranks
from .._state import optimizers
from .._state.capture import Capture
from .._state.model_keys import shape_of
from .._state.trained import OwnedParameter, parameters_in
from .._transfer import fingerprints
from .._transfer.fingerprints import Share

_NAMED_AS_AVERAGE = re.compile(
    r"(?<![a-z])(ema|swa|avg|averaged?|shadow|teacher|target|momentum)(?![a-z])", re.IGNORECASE
)


@dataclass
class _Look:
    """What one parameter's values were when they were last looked at, on this rank."""

    stamp: Hashable  # quick to take, and differs after a change
    checksums: Hashable
    share: Share | None


class Bases:
    """The values that parameters had when a run started. A restart gets those from the script again, and no others."""

    def __init__(self) -> None:
        self._at_start: set[Hashable] | None = None  # each parameter's name in its layer, and its checksums
        self._last: dict[KeyPath, _Look] = {}
        self.is_certain = False  # whether they were noted before any training, and not at the first save
        self.stepped: set[int] = set()  # the ids of the parameters that were trained before they were noted
        self._stop_watching: Callable[[], object] = lambda: None

    def watch_optimizers(self) -> None:
        """Until the values are noted, note what any optimizer steps. A script may train before its first save."""
        stepped = self.stepped

        def note(optimizer: Optimizer, *_: object) -> None:
            stepped.update(id(p) for p in optimizers.parameters_of(optimizer) if p.grad is not None)

        self._stop_watching = weakref.finalize(self, register_optimizer_step_pre_hook(note).remove)

    def note_start(self, modules: Mapping[KeyPath, nn.Module]) -> None:
        """Call this before a checkpoint is loaded."""
        if self._at_start is None:
            compat.reshard(inner for module in modules.values() for inner in module.modules())
            self._at_start = {(x.name, fingerprints.checksums(x.tensor)) for _, x in parameters_in(modules)}
            self.is_certain = True
            self._stop_watching()

    def changed(self, now: Mapping[KeyPath, Hashable]) -> set[KeyPath]:
        """Those of some parameters, each given by its name and its checksums, that the start did not have."""
        if self._at_start is None:
            self._at_start = set(now.values())
            self._stop_watching()
        return {path for path, values in now.items() if values not in self._at_start}

    def look(self, path: KeyPath, tensor: Tensor) -> _Look:
        """The checksums take a pass on the host, so they are taken again only after a change."""
        share = fingerprints.share_of(tensor)
        stamp = fingerprints.stamp_of(tensor, share)
        if (last := self._last.get(path)) is None or last.stamp != stamp:
            share = share and fingerprints.with_crcs(share, tensor)
            checksums = (share.crc,) if share else fingerprints.checksums(tensor)
            last = self._last[path] = _Look(stamp, checksums, share)
        return last


def leave_out(capture: Capture, ranks: Ranks, bases: Bases) -> dict[KeyPath, Frozen]:
    """Collective. Take them out of the captured nest, and on the first rank describe each."""
    with ranks.together(slow=True):
        if not capture.modules:
            raise CheckpointError(
                "trainable_only=True needs the module itself: a state dict does not say what is frozen."
            )
        parameters = dict(parameters_in(capture.modules))
        trained = _trained(capture, parameters, bases)
    trained = set().union(*ranks.gather(trained))  # under ZeRO, only one rank has a parameter's state
    with ranks.together(slow=True):
        values = {
            path: (position, tensor) for path, position, tensor in _values(capture) if path in parameters
        }
        # If nothing is trained, this may be a moving average that is saved alone.
        frozen = [path for path in values if trained and path not in trained]
        if ranks.group is None:  # a sharded one stays, to be refused with the others
            frozen = [path for path in frozen if not compat.is_dtensor(values[path][1])]
        looks = {path: bases.look(path, values[path][1]) for path in frozen}
        trained |= bases.changed({path: (parameters[path].name, looks[path].checksums) for path in frozen})
        doubtful = set(_possible_averages(parameters, trained))
        if not bases.is_certain:
            # A wholly frozen entry may be frozen only for now, as a GAN's discriminator is.
            in_training = {path[:-1] for path in trained}
            doubtful.update(path for path in frozen if path[:-1] not in in_training)
        of_base = {looks[path].checksums for path in frozen if path not in doubtful and path not in trained}
        own = {}
        for path in frozen:
            if path not in trained and looks[path].checksums in of_base:
                is_sharded = compat.is_dtensor(values[path][1])
                share = looks[path].share if ranks.is_first or is_sharded else None
                own[path] = None if is_sharded else looks[path].checksums, share
        for path in trained & parameters.keys():
            parameters[path].note_trained()
    everyone = ranks.collect(own)
    # A parameter stays if any rank must keep it, or has other values for it.
    left_out = ranks.from_first(
        [path for path in own if all(path in each and each[path][0] == own[path][0] for each in everyone)]
    )
    absent = set(left_out)
    capture.root = map_nest(lambda path, value: LEFT_OUT if path in absent else value, capture.root)
    described = {}
    if ranks.is_first:
        for path in left_out:
            position, tensor = values[path]
            holders = everyone if compat.is_dtensor(tensor) else [own]
            described[path] = fingerprints.described(tensor, position, [each[path][1] for each in holders])
    return described


def _values(capture: Capture) -> Iterator[tuple[KeyPath, int, Tensor]]:
    """Each tensor of the modules' states, with its path and its place among its module's keys."""
    for at, module in capture.modules.items():
        for position, (key, value) in enumerate(capture.state_of(module).items()):
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                yield (*at, key), position, value


def _trained(capture: Capture, parameters: Mapping[KeyPath, OwnedParameter], bases: Bases) -> set[KeyPath]:
    """The parameters that are being trained, or may have been."""
    stepped, without_state = set(bases.stepped), set[int]()
    for obj in capture.stateful.values():
        if isinstance(obj, Optimizer):
            owner = optimizers.holder(obj)
            stepped.update(id(tensor) for tensor, state in owner.state.items() if _has_stepped(state))
            if isinstance(owner, SGD):  # without momentum, its steps leave no trace
                without_state.update(
                    id(p) for each in obj.param_groups if not each["momentum"] for p in each["params"]
                )
    tensors = {
        id(tensor)
        for parameter in parameters.values()
        if (tensor := parameter.tensor).requires_grad
        or tensor.grad is not None
        or parameter.was_trained
        or id(tensor) in stepped
        or (id(tensor) in without_state and not bases.is_certain)
    }
    return {path for path, parameter in parameters.items() if id(parameter.tensor) in tensors}


def _has_stepped(state: object) -> bool:
    """Adagrad has state from the start."""
    return isinstance(state, dict) and bool(state) and bool(state.get("step", True))


def _possible_averages(
    parameters: Mapping[KeyPath, OwnedParameter], trained: Collection[KeyPath]
) -> Iterator[KeyPath]:
    """The parameters of a module that is named as a moving average is, or is a frozen twin of a trained module.

    Twins have the same keys and shapes, and are siblings or lie in different entries of the state. Single layers and
    numbered blocks, of which a model has many alike, are no twins.
    """
    yield from (path for path in parameters if _NAMED_AS_AVERAGE.search(dotted(path)))
    modules: dict[tuple[KeyPath, str], list[KeyPath]] = defaultdict(list)  # by entry and prefix
    for path in parameters:
        for prefix in prefixes(path[-1]):
            modules[path[:-1], prefix].append(path)
    alike: dict[Hashable, tuple[set[tuple[KeyPath, str]], list[tuple[KeyPath, str]]]] = defaultdict(
        lambda: (set(), [])
    )
    for (entry, prefix), paths in modules.items():
        outline = tuple((path[-1].removeprefix(prefix), shape_of(parameters[path].tensor)) for path in paths)
        trained_places, frozen_modules = alike[outline]
        if any(path in trained for path in paths):
            trained_places.add((entry, prefix[:-1].rpartition(".")[0]))
        elif not prefix or any("." in key for key, _ in outline):
            frozen_modules.append((entry, prefix))
    for trained_places, frozen_modules in alike.values():
        entries = {entry for entry, _ in trained_places}
        for entry, prefix in frozen_modules:
            parent, _, name = prefix[:-1].rpartition(".")
            if entries - {entry} or ((entry, parent) in trained_places and not name.isdecimal()):
                yield from modules[entry, prefix]
