"""Leaving frozen parameters out of a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _compat
from .._errors import CheckpointError
from .._nests import LEFT_OUT, map_nest
from .._ranks import Ranks
from .._state import optimizers, wrappers
from .._state.capture import Capture
from .._transfer import fingerprints
from .._tree import Frozen, KeyPath


def leave_out(capture: Capture, ranks: Ranks) -> dict[KeyPath, Frozen]:
    """Collective. Take them out of the captured nest, and describe each."""
    with ranks.together():
        if not capture.modules:
            raise CheckpointError(
                "trainable_only=True needs the module itself: a state dict does not say what is frozen."
            )
        trained = _trained(capture)
    trained = set().union(*ranks.gather(trained))
    with ranks.together():
        found = {
            path: (position, tensor) for path, position, tensor in _frozen(capture) if path not in trained
        }
        if ranks.group is None:  # a sharded one stays, to be refused with the others
            found = {path: pair for path, pair in found.items() if not _compat.is_dtensor(pair[1])}
        own = {
            path: fingerprints.share_of(tensor)
            for path, (_, tensor) in found.items()
            if ranks.is_first or _compat.is_dtensor(tensor)
        }
    if odd := ranks.odd_one_out(list(found)):
        raise CheckpointError(f"Rank {odd[0]} has frozen other parameters than rank {ranks.members[0]}.")
    everyone = ranks.collect(own)
    capture.root = map_nest(lambda path, value: LEFT_OUT if path in found else value, capture.root)
    return {
        path: fingerprints.described(
            tensor, position, (shares[path] for shares in everyone if path in shares)
        )
        for path, (position, tensor) in found.items()
    }


def _parameters(capture: Capture) -> Iterator[tuple[KeyPath, nn.Parameter]]:
    for path, module in capture.modules.items():
        for place in wrappers.places(wrappers.peel(module)):
            for name, tensor, _ in _compat.own_tensors(place.module):
                if isinstance(tensor, nn.Parameter):
                    yield (*path, place.prefix + name), tensor


def _trained(capture: Capture) -> set[KeyPath]:
    """The parameters that an optimizer has state for. If they are frozen now, they are still not the base's."""
    owners = (optimizers.holder(obj) for obj in capture.stateful.values() if isinstance(obj, Optimizer))
    stepped = {
        id(parameter) for owner in owners for parameter, state in owner.state.items() if _has_stepped(state)
    }
    return {
        path
        for path, parameter in _parameters(capture)
        if id(parameter) in stepped and not parameter.requires_grad
    }


def _has_stepped(state: object) -> bool:
    """Adagrad has state from the start."""
    return isinstance(state, dict) and bool(state) and bool(state.get("step", True))


def _frozen(capture: Capture) -> Iterator[tuple[KeyPath, int, Tensor]]:
    """Each frozen parameter's path, its place among its module's keys, and its values."""
    paths = {path for path, parameter in _parameters(capture) if not parameter.requires_grad}
    for at, module in capture.modules.items():
        for position, (key, value) in enumerate(capture.state_of(module).items()):
            if (*at, key) in paths and isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                yield (*at, key), position, value
