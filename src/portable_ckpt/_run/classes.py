"""The classes that `resume` trusts: those of the objects that the caller has given it to restore."""

from __future__ import annotations

import contextlib
import io
import pickle
from typing import Any

from .._core.nests import walk_nest
from .._formats.pickling.allowed import is_allowed
from .._state.plain_values import PlainValue

_NEVER = (
    "builtins",
    "copyreg",
    "functools",
    "operator",
    "_operator",
    "types",
    "torch",
)  # these can call anything


def classes_in(target: Any) -> dict[str, Any]:
    """By their full names, the classes that a pickle of the target's plain values names."""
    finder = _ClassFinder()
    for _, entry in walk_nest(target):
        if isinstance(entry, PlainValue):
            with contextlib.suppress(Exception):  # `save` will say that it cannot be pickled
                finder.dump(entry.value)
    return finder.found


class _ClassFinder(pickle.Pickler):
    """A pickler that notes the classes which it meets, and skips arrays and functions."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), 2)
        self.found: dict[str, Any] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if not callable(obj):
            return 0 if hasattr(type(obj), "__array__") else None
        module = getattr(obj, "__module__", None) or ""
        builds = (
            isinstance(obj, type) or module == "numpy.random._pickle"
        )  # functions rebuild a `RandomState`
        if (
            builds
            and module.split(".")[0] not in _NEVER
            and not is_allowed(name := f"{module}.{obj.__qualname__}")
        ):
            self.found[name] = obj
        return None if isinstance(obj, type) or module.startswith("copyreg") else 0
