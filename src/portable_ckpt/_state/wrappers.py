"""Seeing through wrappers: modules that add a segment to their child's keys, and nothing to its meaning."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.optim.swa_utils import AveragedModel

from .._core import compat
from .._core.errors import CheckpointError

PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
AVERAGED_COUNTER = "n_averaged"


class ModulePosition(NamedTuple):
    """A module's position. Each prefix is empty or ends in a dot."""

    module: nn.Module
    prefix: str  # without wrappers
    wrapped: str  # as in the keys of torch's state dict
    full: str  # as in `named_modules`, and in a state dict's metadata
    segment: str | None  # the name of its child, if it is a wrapper


def segment_of(module: nn.Module, *, loading: bool = False) -> str | None:
    """The name of a wrapper's child. For `loading`, a wrapper with loading code of its own is a plain module.

    `AveragedModel` is a wrapper only for `loading`. It is saved with its segment, which its `load_state_dict` expects.
    """
    children = compat.children(module)
    if not children:
        return None
    candidates = compat.PRIVATE_SEGMENTS
    if isinstance(module, PARALLEL) or (loading and isinstance(module, AveragedModel)):
        candidates = frozenset({compat.PARALLEL_SEGMENT})
    for segment in candidates:
        if segment in children and (inner := children[segment]) is not None:
            if segment not in compat.HIDDEN_SEGMENTS and (
                compat.has_extra_state(module) or (loading and compat.has_loading_code(module))
            ):
                return None
            # A wrapper's own members will stand beside its child's, so the two must not share a name.
            own = own_names(module) - {segment}
            return None if own and own & _visible_names(inner) else segment
    return None


def own_names(module: nn.Module) -> set[str]:
    return {*compat.children(module).keys(), *(name for name, _, _ in compat.own_tensors(module))}


def _visible_names(module: nn.Module) -> set[str]:
    segment = segment_of(module)
    return own_names(module) | (_visible_names(child(module, segment)) if segment else set())


def child(module: nn.Module, name: str) -> nn.Module:
    inner = compat.children(module)[name]
    assert inner is not None
    return inner


def peel(module: nn.Module, *, loading: bool = False) -> nn.Module:
    """The module inside the outer wrappers. One with state of its own, as `AveragedModel` has, stays."""
    while (segment := segment_of(module, loading=loading)) and own_names(module) == {segment}:
        module = child(module, segment)
    return module


def places(root: nn.Module, *, loading: bool = False) -> Iterator[ModulePosition]:
    """Every module, parents first, and a shared one under each of its names."""
    stack = [(root, "", "", "")]
    while stack:
        module, prefix, wrapped, full = stack.pop()
        segment = segment_of(module, loading=loading)
        yield ModulePosition(module, prefix, wrapped, full, segment)
        for name, inner in reversed(list(compat.children(module).items())):
            if inner is not None:
                step = name + "."
                bare = prefix if name == segment else prefix + step
                hidden = name == segment and name in compat.HIDDEN_SEGMENTS
                stack.append((inner, bare, wrapped if hidden else wrapped + step, full + step))


def translate(key: str, prefixes: Mapping[str, str]) -> str:
    """Replace the longest known prefix of a key."""
    end = len(key)
    while end > 0:
        end = key.rfind(".", 0, end)
        if key[: end + 1] in prefixes:
            return prefixes[key[: end + 1]] + key[end + 1 :]
    return key


def bare_state_dict(model: nn.Module, *, loading: bool = False) -> dict[str, Any]:
    """The state dict that the model would have with every wrapper removed."""
    model = peel(model, loading=loading)
    state = model.state_dict()
    layout = list(places(model, loading=loading))
    if not any(place.segment for place in layout):
        return state
    prefixes = {place.wrapped: place.prefix for place in layout}
    bare = OrderedDict((translate(key, prefixes), value) for key, value in state.items())
    if (metadata := getattr(state, compat.METADATA, None)) is not None:
        paths = {place.full[:-1]: place.prefix[:-1] for place in layout}
        # A wrapper and its child now have one path. The child comes later, so its entry stays.
        renamed = OrderedDict((paths.get(path, path), entry) for path, entry in metadata.items())
        setattr(bare, compat.METADATA, renamed)
    return bare


def wrapped_keys(layout: Iterable[ModulePosition]) -> dict[str, str]:
    """By the name of each parameter and persistent buffer without wrappers, its key in torch's state dict."""
    return {
        place.prefix + name: place.wrapped + name
        for place in layout
        for name, _, is_persistent in compat.own_tensors(place.module)
        if is_persistent
    }


def with_wrappers(names: Iterable[str], layout: Sequence[ModulePosition]) -> dict[str, str]:
    """The key that torch's own loading code expects for each name that has no wrappers."""
    known, prefixes = wrapped_keys(layout), {place.prefix: place.wrapped for place in layout}
    return {name: known.get(name) or translate(name, prefixes) for name in names}


def versions_with_wrappers(versions: Mapping[str, Any], layout: Iterable[ModulePosition]) -> dict[str, Any]:
    """The same for a state dict's `_metadata`."""
    paths = {place.full[:-1]: place.prefix[:-1] for place in layout}
    return {full: dict(versions[path]) for full, path in paths.items() if path in versions}


def has_fsdp1(layout: Iterable[ModulePosition]) -> bool:
    return "torch.distributed.fsdp" in sys.modules and any(
        compat.FSDP_SEGMENT in compat.children(place.module) for place in layout
    )


def refuse_fsdp1(layout: Iterable[ModulePosition]) -> None:
    """FSDP1's parameters are flat shards, and its `state_dict` is collective."""
    if has_fsdp1(layout):
        raise CheckpointError(
            "FullyShardedDataParallel (FSDP1) is not supported. Use fully_shard; or save what "
            "torch.distributed.checkpoint.state_dict.get_model_state_dict gives, and load before you wrap."
        )


def describe(layout: Iterable[ModulePosition]) -> list[tuple[str, str]]:
    """Where each wrapper is, and its class."""
    return [
        (place.prefix[:-1], type(place.module).__name__ if place.segment else AveragedModel.__name__)
        for place in layout
        if place.segment or isinstance(place.module, AveragedModel)
    ]


def remove_parallel(module: nn.Module, *, and_compiled: bool, name: str = "") -> tuple[nn.Module, list[str]]:
    """Take off parallel wrappers at any depth. Also returns where compilation had to go."""
    segment, label = segment_of(module), name[:-1] or "the model"
    if isinstance(module, PARALLEL) and own_names(module) == {segment}:
        compat.release_ddp(module)
        return remove_parallel(module.module, and_compiled=and_compiled, name=name)
    uncompiled: list[str] = []
    if segment == compat.COMPILE_SEGMENT:
        inner, uncompiled = remove_parallel(child(module, segment), and_compiled=and_compiled, name=name)
        # A compiled wrapper's forward is bound to its child, so the wrapper goes if the child changes.
        stays = inner is child(module, segment) and not and_compiled
        return (module, uncompiled) if stays else (inner, [label, *uncompiled])
    if and_compiled and compat.compiled_in_place(module):
        compat.uncompile(module)
        uncompiled.append(label)
    for key, old in list(compat.children(module).items()):
        if old is not None:
            new, below = remove_parallel(old, and_compiled=and_compiled, name=f"{name}{key}.")
            uncompiled += below
            if new is not old:
                compat.set_child(module, key, new)
    return module, uncompiled
