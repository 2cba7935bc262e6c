"""A copy of a module's state, good enough to undo its own loading code."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ... import _compat
from ..._state.inventory import all_tensors


class Snapshot:
    """Covers tensors, attributes, and the builtin containers and plain objects that attributes lead to.

    What the code does elsewhere, to a file or a global, cannot be undone.
    """

    def __init__(self, *roots: Any) -> None:
        self._classes: list[tuple[Any, type]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor, Tensor]] = []
        seen: set[int] = set()
        stack = list(roots)
        while stack:
            obj = stack.pop()
            if id(obj) in seen:
                continue
            seen.add(id(obj))
            if _compat.is_dtensor(obj):
                stack.append(_compat.local_part(obj))
            elif isinstance(obj, Tensor):
                self._classes.append((obj, type(obj)))  # a lazy parameter changes class
                self._tensors.append((obj, _compat.data_of(obj), _compat.data_of(obj).clone()))
            elif isinstance(obj, (dict, list, set)):
                contents = dict(obj) if isinstance(obj, dict) else list(obj)
                self._containers.append((obj, contents))
                stack += contents.values() if isinstance(contents, dict) else contents
            elif isinstance(obj, tuple):
                stack += obj
            elif isinstance(obj, nn.Module):
                self._classes.append((obj, type(obj)))
                stack.append(vars(obj))
                if isinstance(obj, torch.jit.ScriptModule):
                    stack += all_tensors(obj)
            elif any(obj is root for root in roots) or _is_plain_object(obj):
                stack.append(getattr(obj, "__dict__", None))

    def restore(self) -> None:
        for container, contents in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for obj, cls in self._classes:
            if type(obj) is not cls:
                obj.__class__ = cls
        for tensor, memory, values in self._tensors:
            with torch.inference_mode(memory.is_inference()), torch.no_grad():
                _compat.rebind(tensor, memory)
                if not memory.is_meta:
                    for dim, stride in enumerate(memory.stride() if _compat.has_memory(memory) else ()):
                        if stride == 0 and memory.shape[dim]:  # `copy_` refuses an expanded target
                            memory, values = memory.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
                    memory.copy_(values)


def _is_plain_object(obj: Any) -> bool:
    """A config or a counter, as opposed to machinery (a logger, a thread) that must be left alone."""
    attributes = getattr(obj, "__dict__", None) if not callable(obj) else None
    plain = (str, int, float, bool, type(None), list, tuple, dict, Tensor)
    return type(attributes) is dict and all(isinstance(value, plain) for value in attributes.values())
