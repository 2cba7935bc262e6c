"""Reading a pickled module as its unwrapped state dict, without its class."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from ..._core import compat
from ..._core.errors import FormatError, damaged, printable
from ..._core.limits import exceeded
from ..._core.tree import Instance
from ..opened import Context
from . import quantized_layers

_PARALLEL_MARKS = ("device_ids", "avg_fn")  # attributes of the wrappers whose child is called `module`


class Unrecoverable(FormatError):
    """A part of the module keeps its weights in a form that only its own code understands."""


def _attributes(node: Any) -> dict[Any, Any] | None:
    state = node.state if isinstance(node, Instance) else None
    if state is None and isinstance(node, Instance) and node.class_name.startswith("torch.fx.") and node.args:
        state = node.args[0]  # a GraphModule is rebuilt by a function
    if type(state) is tuple and len(state) == 2:  # a class with slots as well
        state = state[0]
    if isinstance(state, dict) and all(isinstance(state.get(name), dict) for name in compat.MEMBER_TABLES):
        return state
    return None


def _compiled(node: Any) -> bool:
    return isinstance(node, Instance) and node.class_name.endswith(".OptimizedModule") and bool(node.args)


def is_module(node: Any) -> bool:
    return _attributes(node) is not None or _compiled(node)


def wrapper_segment(node: Instance) -> str | None:
    attributes = _attributes(node)
    if attributes is None:
        return compat.COMPILE_SEGMENT if _compiled(node) else None
    names = attributes[compat.MEMBER_TABLES[2]]
    if compat.PARALLEL_SEGMENT in names and any(mark in attributes for mark in _PARALLEL_MARKS):
        return compat.PARALLEL_SEGMENT
    return next((segment for segment in compat.PRIVATE_SEGMENTS if segment in names), None)


def state_dict_of(root: Instance, context: Context) -> OrderedDict[str, Any]:
    state: OrderedDict[str, Any] = OrderedDict()
    seen: set[int] = set()
    repeats_left = context.limits.objects // 50  # a shared child appears under each of its names
    stack: list[tuple[str, Any, int]] = [("", root, 0)]
    while stack:
        prefix, node, depth = stack.pop()
        if depth > context.limits.depth:
            raise damaged("a module contains itself")
        attributes = _attributes(node)
        if attributes is None and _compiled(node):
            stack.append((prefix, node.args[0], depth + 1))
            continue
        own = None if attributes is None else quantized_layers.own_entries(node, attributes)
        if isinstance(node, Instance) and (entries := quantized_layers.from_tuple(node)):
            state.update((prefix + name, value) for name, value in entries.items())
            continue
        if attributes is None or own is None:
            name = node.class_name if isinstance(node, Instance) else type(node).__name__
            raise Unrecoverable(
                f"the weights of its module {printable(prefix[:-1]) or 'at the root'}, a {printable(name)}, cannot be "
                f"recovered without running its code. If you trust the file, use load(f, weights_only=False)."
            )
        parameters, buffers, modules = (attributes[name] for name in compat.MEMBER_TABLES)
        size = 1 + len(parameters) + len(buffers) + len(modules)
        if id(node) in seen:
            repeats_left -= size
        seen.add(id(node))
        if repeats_left < 0:
            raise exceeded(context.limits, "objects", "a module's shared children expand to too many keys")
        names = [*parameters, *buffers, *modules]
        if not all(type(name) is str for name in names):
            raise damaged("a member of a module has no name")
        context.budget.spend(size * len(prefix) + sum(map(len, names)), "a module's keys")

        transient = attributes.get(compat.NON_PERSISTENT)
        transient = transient if isinstance(transient, (set, frozenset)) else ()
        persistent = [pair for pair in buffers.items() if pair[0] not in transient]
        state.update((prefix + name, t) for name, t in [*parameters.items(), *persistent] if t is not None)
        state.update((prefix + name, value) for name, value in own.items())
        segment = wrapper_segment(node)
        for name, child in reversed(modules.items()):
            if child is not None:
                stack.append((prefix if name == segment else f"{prefix}{name}.", child, depth + 1))
    return state
