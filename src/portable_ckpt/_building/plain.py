"""The values of a checkpoint that are no tensors, for showing and comparing. Only plain data is ever built."""

from __future__ import annotations

import argparse
import contextlib
import reprlib
import types
from collections.abc import Mapping
from typing import Any

from .._core.errors import printable
from .._core.tree import Global, Instance, Ref, walk
from .._formats.pickling.allowed import is_allowed
from .values import Unusable, ValueLoader

_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


class Name(str):
    """Stands for a value that is not built: its class, or what it refers to."""

    def __repr__(self) -> str:
        return str(self)


def value(loader: ValueLoader, node: Any) -> Any:
    """The real value, or else its `Name`."""
    names = (name_of(part) for part in walk(node) if isinstance(part, (Instance, Global, Ref)))
    if all(map(is_allowed, names)):
        with contextlib.suppress(Unusable), loader.checkpoint.naming_errors():
            built = loader.materialise(node)
            is_numpy_scalar = type(built).__module__ == "numpy" and getattr(built, "shape", None) == ()
            return built.item() if is_numpy_scalar else built
    return Name(name_of(node))


def name_of(node: Any) -> str:
    """Its class, or what it refers to."""
    return node.class_name if isinstance(node, Instance) else getattr(node, "dotted", type(node).__name__)


def parts(loader: ValueLoader, node: Any) -> Mapping[Any, Any] | None:
    """What a container or an object holds. A date, a path or a numpy scalar is one value, and has no parts."""
    if isinstance(node, _NAMESPACES):
        return vars(node)
    if (
        isinstance(node, Instance)
        and is_allowed(node.class_name)
        and not (node.items or isinstance(node.state, dict))
    ):
        return None
    with loader.checkpoint.naming_errors():
        return loader.checkpoint.entries(node)


def equal(a: Any, b: Any) -> bool:
    if hasattr(a, "tolist") and hasattr(b, "tolist"):  # numpy's arrays of text or objects
        a, b = a.tolist(), b.tolist()
    return (a == b) is True or (isinstance(a, float) and isinstance(b, float) and a != a and b != b)


class _Short(reprlib.Repr):
    """A `repr` of bounded cost, whatever a file nests in a namespace."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 60, 60

    def repr_int(self, number: int, level: int) -> str:
        return "int" if number.bit_length() > 256 else repr(number)

    def repr_instance(self, obj: Any, level: int) -> str:
        if isinstance(obj, _NAMESPACES):
            fields = (
                f"{name}={self.repr1(x, level - 1)}" for name, x in list(vars(obj).items())[: 8 * level]
            )
            return f"Namespace({', '.join(fields)}{', ...' if len(vars(obj)) > 8 * level else ''})"
        if isinstance(obj, dict):
            return self.repr_dict(obj, level)
        if type(obj).__module__ == "numpy" and getattr(obj, "shape", None) == () and obj.dtype.kind != "O":
            return self.repr1(obj.item(), level)
        holds_anything = isinstance(obj, slice) or getattr(getattr(obj, "dtype", None), "hasobject", False)
        return type(obj).__name__ if holds_anything else super().repr_instance(obj, level)


def shown(built: Any) -> str:
    return printable(_Short().repr(built), 90)
