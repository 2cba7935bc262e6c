"""Running a module's own loading code as `load_state_dict` would, but in linear time, and watched."""

from __future__ import annotations

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..._core import compat
from ..._state import wrappers

# Called in place of each copy that torch would make, with the key, the module's tensor and the value.
OnCopy = Callable[[str, Tensor, Any], None]
Metadata = Mapping[str, Mapping[str, Any]]


@dataclass
class Outcome:
    """What loading code reported, as `load_state_dict` would."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    silent: bool = False  # an override that neither calls torch's method nor returns its keys


def run(
    hooked: nn.Module,
    prefix: str,
    state: dict[str, Any],
    metadata: Metadata,
    on_copy: OnCopy,
    *,
    override: bool,
) -> Outcome:
    """Load `state`, whose keys have no wrappers, into `hooked`. With `override`, by its own method."""
    layout = list(wrappers.places(hooked, loading=True))
    bare = {place.wrapped: place.prefix for place in layout} if override else {}

    def intercept(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, tensor, persistent in compat.own_tensors(module):
            key = prefix + name
            if persistent and key in state and not nn.parameter.is_lazy(tensor):
                on_copy(wrappers.translate(key, bare), tensor, state[key])
                state[key] = tensor  # so that torch's own copy does nothing

    with contextlib.ExitStack() as stack:
        for module in hooked.modules():
            stack.enter_context(compat.last_load_hook(module, partial(intercept, module)))
        if override:
            return _run_override(hooked, layout, state, metadata)
        outcome = Outcome()
        segments = {id(place.module): place.segment for place in layout}
        _descend(hooked, prefix, _with_metadata(state, metadata), metadata, segments, outcome)
        return outcome


def _with_metadata(state: Mapping[str, Any], metadata: Metadata) -> dict[str, Any]:
    result = OrderedDict(state)
    if metadata:
        setattr(result, compat.METADATA, metadata)
    return result


def _descend(
    module: nn.Module,
    prefix: str,
    state: dict[str, Any],
    metadata: Metadata,
    segments: Mapping[int, str | None],
    out: Outcome,
) -> None:
    segment = segments.get(id(module))
    children = {name: child for name, child in compat.children(module).items() if child is not None}
    lists = (out.missing, out.unexpected, out.errors)
    if segment is None:
        compat.load_own_state(module, state, prefix, dict(metadata.get(prefix[:-1], {})), lists)
    elif names := [prefix + name for name, _, _ in compat.own_tensors(module)]:
        compat.load_own_state(
            module, {key: state.pop(key) for key in names if key in state}, prefix, {}, lists
        )

    shares: dict[str, dict[str, Any]] = {name: {} for name in children}
    for key, value in state.items():
        if key.startswith(prefix):
            name, dot, _ = key[len(prefix) :].partition(".")
            if dot and name in shares and name != segment:
                shares[name][key] = value
            elif segment is not None:
                shares[segment][key] = value
            elif dot and name in compat.children(module):  # a child that is None; torch says nothing
                out.unexpected.append(key)
    for name, child in children.items():
        _descend(
            child, prefix if name == segment else f"{prefix}{name}.", shares[name], metadata, segments, out
        )
    if segment is None:
        compat.run_post_load_hooks(module, out.missing, out.unexpected)


def _run_override(
    root: nn.Module, layout: list[wrappers.ModulePosition], state: dict[str, Any], metadata: Metadata
) -> Outcome:
    """An override ends in torch's own walk, which wants the keys with their wrappers."""
    wrapped = {place.prefix: place.wrapped for place in layout}
    own = {p.prefix + name: p.wrapped + name for p in layout for name, _, _ in compat.own_tensors(p.module)}
    state = {own.get(key) or wrappers.translate(key, wrapped): value for key, value in state.items()}
    paths = {p.full[:-1]: p.prefix[:-1] for p in layout}
    metadata = {full: dict(metadata[path]) for full, path in paths.items() if path in metadata}

    results: list[Any] = []
    takes = inspect.signature(root.load_state_dict).parameters.values()
    lenient = any(p.name == "strict" or p.kind is p.VAR_KEYWORD for p in takes)

    def listen(_: nn.Module, keys: Any) -> None:
        results.append([list(names) for names in keys])
        if not lenient:  # the override cannot be told strict=False, so hide the keys from torch
            for names in keys:
                names.clear()

    with root.register_load_state_dict_post_hook(listen):
        returned = root.load_state_dict(
            _with_metadata(state, metadata), **({"strict": False} if lenient else {})
        )
    keys = returned if lenient and hasattr(returned, "missing_keys") else results[-1] if results else None
    if keys is None:
        return Outcome(silent=True)
    bare = {place.wrapped: place.prefix for place in layout}
    missing, unexpected = ([wrappers.translate(key, bare) for key in names] for names in keys)
    return Outcome(missing, unexpected)
