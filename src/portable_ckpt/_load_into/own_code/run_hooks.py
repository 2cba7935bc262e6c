"""Running a module's own loading code as `load_state_dict` would, and watching what the code does with tensors."""

from __future__ import annotations

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._core import compat
from ..._core.nests import is_nest, map_nest
from ..._core.tree import KeyPath
from ..._state import wrappers

# Called in place of each copy that torch would make, with the key, the module's tensor and the value.
OnCopy = Callable[[str, Tensor, Any], None]
Metadata = Mapping[str, Mapping[str, Any]]
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "layout", "is_quantized")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "__len__")),
}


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
    state = {key: state[name] for name, key in wrappers.with_wrappers(state, layout).items()}
    metadata = wrappers.versions_with_wrappers(metadata, layout)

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


class ReachesOutside(Exception):
    """A module's code cannot be tried on a copy without touching the live target."""


class Watch(TorchFunctionMode):
    """Swaps a placeholder for its values when they are used, and stops any use of the live model.

    Args:
        given: The ids of the values that the code was given.
        placeholders: By id, how to get the values of those that are placeholders.
        live: The ids of what the code must not touch.
        on_copy: Sees each `copy_` that the code makes itself, and says whether to go on with it.
    """

    def __init__(
        self,
        given: Collection[int],
        placeholders: Mapping[int, Callable[[], Tensor]],
        live: Collection[int],
        on_copy: Callable[[Tensor, Any], bool],
    ) -> None:
        super().__init__()
        self._given, self._placeholders, self._live, self._on_copy = given, placeholders, live, on_copy
        self.materialised: dict[int, Tensor] = {}
        self.used: set[int] = set()
        self.escaped = self._paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Run our own code unwatched."""
        self._paused = True
        try:
            with compat.without_mode(self):  # which only saves time
                yield
        finally:
            self._paused = False

    def __exit__(self, *exception: Any) -> None:
        del self._on_copy  # it refers back to the watch, and a cycle would keep the tensors that were read
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._paused or func in _NEEDS_NO_VALUES:
            return func(*args, **(kwargs or {}))
        swapped = self._swap(tuple(args))
        # `x[:] = y` is a copy too.
        whole = func is Tensor.__setitem__ and (
            args[1] is ... or (type(args[1]) is slice and args[1] == slice(None))
        )
        if (func is Tensor.copy_ or whole) and len(args) > 1:
            target, value = swapped[0], swapped[2 if whole else 1]
            if target is not value and not self._on_copy(target, value):
                return None if whole else target
        return func(*swapped, **self._swap(kwargs or {}))

    def _swap(self, arguments: Any) -> Any:
        if type(arguments) is tuple and not any(map(is_nest, arguments)):  # the usual case, done quickly
            return tuple([self._swap_one((), value) for value in arguments])
        return map_nest(self._swap_one, arguments) if arguments else arguments

    def _swap_one(self, _: KeyPath, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._live:
            self.escaped = True
            raise ReachesOutside
        if id(value) in self._given:
            self.used.add(id(value))
        if id(value) in self._placeholders and id(value) not in self.materialised:
            self.materialised[id(value)] = self._placeholders[id(value)]()
        return self.materialised.get(id(value), value)
