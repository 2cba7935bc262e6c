"""Seeing what loading code does with tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._core import compat
from ..._core.nests import is_nest, map_nest
from ..._core.tree import KeyPath

_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "layout", "is_quantized")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "__len__")),
}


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
