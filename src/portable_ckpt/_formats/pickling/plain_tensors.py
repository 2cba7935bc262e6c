"""Reading a dense tensor in one step, where a pickle spells it exactly as our pickler does.

Such tensors are most of a state dict's pickle. Each has about 20 opcodes, and differs from others of its shape only in
the key of its storage. So the opcodes for one shape are interpreted and checked once. Any other spelling is left to the
unpickler, and gives the same tree.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from ..._core.tree import TensorRef
from . import torch_values

REBUILD = "torch._utils._rebuild_tensor_v2"
OBJECTS = 6  # so many tuples and other objects are in its spelling

_PARTS = {b"get": rb"(?:h.|j....)", b"number": rb"(?:K.|J....)"}  # from the memo, and of one or four bytes
_PARTS[b"tuple"] = rb"(?:\)|%(number)b\x85|%(number)b{2}\x86|%(number)b{3}\x87|\(%(number)b{4,64}t)" % _PARTS
# The call's arguments: (("storage", class, key, "cpu", size), offset, shape, strides, False, OrderedDict())
_SPELLING = re.compile(
    rb"\(\((%(get)b)(%(get)b)X(.)\0\0\0(\d+)X\x03\0\0\0cpu(%(number)b)tQ"
    rb"(%(number)b%(tuple)b{2})\x89(%(get)b)\)RtR" % _PARTS,
    re.DOTALL,
)
_HOOKS = "collections.OrderedDict"


class PlainTensors:
    """The dense tensors of one pickle.

    Args:
        storage: Gives the storage for a persistent id.
        interpret: Gives the value of a small pickle.
    """

    def __init__(self, data: bytes, storage: Callable[[Any], Any], interpret: Callable[[bytes], Any]) -> None:
        self._data, self._storage, self._interpret = data, storage, interpret
        # The first of each size, geometry and dtype.
        self._known: dict[tuple[bytes, bytes, Any], TensorRef] = {}

    def at(self, position: int, memo: Mapping[int, Any]) -> tuple[TensorRef, int] | None:
        """The tensor whose arguments start here, and where they end. None if they are spelled otherwise."""
        if (found := _SPELLING.match(self._data, position)) is None:
            return None
        kind, cls, length, key, size, geometry, hooks = found.groups()
        if length[0] != len(key) or getattr(memo[_operand(hooks)], "dotted", None) != _HOOKS:
            return None
        storage = self._storage(
            (memo[_operand(kind)], memo[_operand(cls)], key.decode(), "cpu", _operand(size))
        )
        if (first := self._known.get(shared := (size, geometry, storage.dtype))) is None:
            offset, shape, strides = self._interpret(b"(" + geometry + b"t.")
            first = self._known[shared] = torch_values.tensor_v2(storage, offset, shape, strides)
        tensor = TensorRef(first.dtype, first.shape, first.strides, blob=storage.blob, offset=first.offset)
        return tensor, found.end()


def _operand(opcode: bytes) -> int:
    return opcode[1] if len(opcode) == 2 else int.from_bytes(opcode[1:], "little", signed=True)
