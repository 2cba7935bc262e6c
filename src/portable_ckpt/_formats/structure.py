"""Checking a whole tree against the limits on nesting and on shared references."""

from __future__ import annotations

from typing import Any

from .._limits import Limits, exceeded
from .._tree import SCALARS, Instance, TensorRef, children


def check_structure(root: Any, limits: Limits) -> None:
    """Refuse a tree that is too deep, or that repeats its parts so often that printing it would hang."""
    sizes = {id(root): 1}  # how many nodes each would be, written out; a cycle counts once
    stack = [(root, iter(children(root)))]
    totals = [1]
    while stack:
        node, rest = stack[-1]
        for child in rest:
            if type(child) in SCALARS or (type(child) is TensorRef and child.attributes is None):
                totals[-1] += 1
            elif id(child) in sizes:
                totals[-1] += sizes[id(child)]
            else:
                if len(stack) >= limits.depth:
                    raise exceeded(limits, "depth", "it is nested too deeply")
                sizes[id(child)] = 1
                stack.append((child, iter(children(child))))
                totals.append(1)
                break
        else:
            stack.pop()
            total = totals.pop()
            if total > limits.objects * limits.expansion:
                raise exceeded(limits, "expansion", "its shared references expand to too many objects")
            # Objects often form dense graphs, which nobody writes out, so only containers add up.
            sizes[id(node)] = 1 if isinstance(node, Instance) else total
            if totals:
                totals[-1] += sizes[id(node)]
