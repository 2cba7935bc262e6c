"""A pickle interpreter that yields a tree. It imports nothing, and calls only what `allowed` lists.

`pickle.Unpickler` cannot be made to do this: whatever `find_class` returns, its opcodes set attributes
and call methods on live objects, and size its memo by a number from the file.
"""

from __future__ import annotations

import _compat_pickle as python2
import codecs
import io
import pickle as op
import struct
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from ..._core.errors import FormatError, damaged, summarised, truncated
from ..._core.limits import exceeded
from ..._core.tree import Global, Instance, Ref
from ..opened import ReadState
from . import plain_tensors, torch_values
from .allowed import CONSTANTS, CONSTRUCTORS, Eager
from .plain_data import expect, plain_attributes

_INT32, _UINT32, _UINT16 = (struct.Struct(form).unpack for form in ("<i", "<I", "<H"))
_BYTES_PER_ITEM: dict[type, int] = {str: 1, bytes: 1, bytearray: 1, list: 64, tuple: 64}
_MALFORMED = (
    LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError, struct.error
)  # fmt: skip


def _no_storages(identifier: Any) -> Any:
    raise damaged("it refers to data that is stored outside it")


class Unpickler:
    """Reads pickles one after another from a stream that ends at `size`."""

    def __init__(self, stream: IO[bytes], size: int, context: ReadState) -> None:
        self.stream, self.size, self.context = stream, size, context
        self.constructors = CONSTRUCTORS
        self.read = stream.read
        self._plain_tensors: plain_tensors.PlainTensors | None = None

    @classmethod
    def load_record(
        cls, data: bytes, context: ReadState, storage: Callable[[Any], Any] = _no_storages
    ) -> Any:
        """The tree of a pickle that is in memory, and whose storages lie in records of their own."""
        unpickler = cls(io.BytesIO(data), len(data), context)
        interpret = partial(cls.load_record, context=context)
        unpickler._plain_tensors = plain_tensors.PlainTensors(data, storage, interpret)
        return unpickler.load(storage)

    def load(self, persistent: Callable[[Any], Any] = _no_storages) -> Any:
        self.persistent = persistent
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.python2_text: dict[str, bytes] = {}  # the bytes behind decoded text, for arrays and dates
        self.end = self.stream.tell() + self.context.limits.pickle_bytes
        try:
            return self._run()
        except FormatError:
            raise
        except _MALFORMED as error:
            if self.stream.tell() >= self.size:
                raise truncated() from error
            raise damaged(f"its pickle is malformed ({summarised(error)})") from error

    def _run(self) -> Any:
        read, memo, context, depth = self.read, self.memo, self.context, self.context.limits.depth
        stack, marks = self.stack, self.marks
        for step in range(context.steps_left):
            code = read(1)[0]
            # A state dict is made of these few opcodes, so they skip the cost of a call.
            if code == 104 or code == 106:  # BINGET, LONG_BINGET
                value = memo[read(1)[0] if code == 104 else _UINT32(read(4))[0]]
                is_rebuild = type(value) is Global and value.dotted == plain_tensors.REBUILD
                stack.append(self._plain_tensor(value) if is_rebuild else value)
            elif code == 114:  # LONG_BINPUT
                memo[_UINT32(read(4))[0]] = stack[-1]
            elif code == 75:  # BININT1
                stack.append(read(1)[0])
            elif code == 88:  # BINUNICODE
                if (size := _UINT32(read(4))[0]) > 255:
                    self._check_size(size)
                stack.append(read(size).decode("utf-8", "surrogatepass"))
            elif code == 40 and len(marks) < depth:  # MARK
                marks.append(stack)
                stack = self.stack = []
            elif code == 116 and context.objects_left > 0:  # TUPLE
                context.objects_left -= 1
                marks[-1].append(tuple(stack))
                stack = self.stack = marks.pop()
            elif code == 125 and context.objects_left > 0:  # EMPTY_DICT
                context.objects_left -= 1
                stack.append({})
            elif code == 115:  # SETITEM
                self.set_item()
            elif code == 82:  # REDUCE
                args = stack.pop()
                self.call(stack.pop(), args)
            elif code == 74:  # BININT
                stack.append(_INT32(read(4))[0])
            elif code == 113:  # BINPUT
                memo[read(1)[0]] = stack[-1]
            elif code == 81:  # BINPERSID
                stack[-1] = self.persistent(stack[-1])
            elif code == 41:  # EMPTY_TUPLE
                stack.append(())
            elif code == 137:  # NEWFALSE
                stack.append(False)
            elif code == 133 and context.objects_left > 0:  # TUPLE1
                context.objects_left -= 1
                stack[-1] = (stack[-1],)
            elif code == 134 and context.objects_left > 0:  # TUPLE2
                context.objects_left -= 1
                stack.append((stack.pop(-2), stack.pop()))
            elif code == 46:  # STOP
                context.steps_left -= step
                self._check_size(0)
                return stack.pop()
            else:
                _OPCODES[code](self)
                stack = self.stack
        raise exceeded(context.limits, "objects", "it describes too many objects")

    def _plain_tensor(self, rebuild: Global) -> Any:
        """The tensor that this function is about to make, if it can be read in one step, or else the function."""
        if self._plain_tensors is None or not (
            found := self._plain_tensors.at(self.stream.tell(), self.memo)
        ):
            return rebuild
        self.context.count(plain_tensors.OBJECTS)
        self.stream.seek(found[1])
        return found[0]

    # --- Reading operands

    def _check_size(self, coming: int) -> None:
        position = self.stream.tell() + coming
        if position > self.size:
            raise truncated(position - self.size, at_least=True)
        if position > self.end:
            raise exceeded(self.context.limits, "pickle_bytes", "its pickle is too large")

    def sized(self, width: int) -> bytes:
        """A length of `width` bytes, then that many bytes."""
        return self.exactly(int.from_bytes(self.read(width), "little"))

    def exactly(self, count: int) -> bytes:
        if count > 255:
            self._check_size(count)
        return self.read(count)

    def line(self) -> bytes:
        line = self.stream.readline(self.context.limits.pickle_bytes)
        self._check_size(not line.endswith(b"\n"))
        return line[:-1]

    def python2_string(self, raw: bytes) -> str | bytes:
        if self.context.text is None:
            try:
                text = raw.decode()
            except UnicodeDecodeError:
                text = raw.decode("latin-1")
        elif self.context.text[0] == "bytes":
            return raw
        else:
            text = raw.decode(*self.context.text)
        if not raw.isascii():
            self.python2_text[text] = raw
        return text

    # --- The stack

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def push_object(self, value: Any) -> None:
        self.context.objects_left -= 1
        if self.context.objects_left < 0:
            self.context.count(0)
        self.stack.append(value)

    def mark(self) -> None:
        if len(self.marks) > self.context.limits.depth:
            raise exceeded(self.context.limits, "depth", "it is nested too deeply")
        self.marks.append(self.stack)
        self.stack = []

    def marked(self) -> list[Any]:
        values, self.stack = self.stack, self.marks.pop()
        return values

    def last(self, count: int) -> list[Any]:
        values = self.stack[-count:]
        if len(values) != count:
            raise IndexError("too few values on the stack")
        del self.stack[-count:]
        return values

    def pop(self) -> None:
        value = self.stack.pop() if self.stack else self.marked()
        if isinstance(value, Instance) and value.args and isinstance(value.args[0], Instance):
            value.args[0].effects.append(value)

    # --- Containers

    def append(self, values: list[Any]) -> None:
        target = self.stack[-1]
        (target.elements if type(target) is Instance else expect(target, list)).extend(values)

    def set_items(self, values: list[Any]) -> None:
        target = self.stack[-1]
        items = target.items if type(target) is Instance else expect(target, dict, OrderedDict)
        keys = values[::2]
        self.context.checked_keys(keys)
        items.update(zip(keys, values[1::2], strict=True))

    def set_item(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        if type(key) is str and type(self.stack[-1]) is dict:  # as for each module in a state dict's metadata
            self.stack[-1][key] = value
        else:
            self.set_items([key, value])

    def add_members(self, values: list[Any]) -> None:
        self.context.checked_keys(values)
        expect(self.stack[-1], set).update(values)

    def make_dict(self) -> None:
        values = self.marked()
        self.push_object({})
        self.set_items(values)

    def make_frozenset(self) -> None:
        values = self.marked()
        self.context.checked_keys(values)
        self.push_object(frozenset(values))

    # --- Objects

    def name(self, module: Any, name: Any) -> Any:
        expect(module, str)
        expect(name, str)
        self.context.budget.spend(len(module) + len(name), "a name")
        if (module, name) in python2.NAME_MAPPING:
            module, name = python2.NAME_MAPPING[module, name]
        found = Global(python2.IMPORT_MAPPING.get(module, module), name)
        if found.dotted in CONSTANTS:
            return CONSTANTS[found.dotted]
        self.context.names[found] = None
        return found

    def call(self, maker: Any, args: Any, kwargs: Any = None, *, new: bool = False) -> None:
        if type(args) is not tuple or type(maker) is not Global:
            expect(args, tuple)
            expect(maker, Global, Instance)
        name = maker.dotted if type(maker) is Global else ""
        entry = self.constructors.get(name)
        if entry is not None and entry.raw:
            args = self._as_bytes(args)
        if type(entry) is Eager and not kwargs:
            if args and type(args[0]) in _BYTES_PER_ITEM:  # one argument may be copied again and again
                self.context.budget.spend(len(args[0]) * _BYTES_PER_ITEM[type(args[0])], "shared data")
            value = entry.make(self.context, *args) if entry.hashes else entry.make(*args)
            if value is not NotImplemented:
                return self.push_object(value)
        if name in _NEW_HELPERS and args and type(args[0]) is Global:
            if name == "copyreg.__newobj__":
                return self.call(args[0], args[1:], new=True)
            if name == "copyreg.__newobj_ex__":
                return self.call(*args, new=True)
            if args[1:] == (Global("builtins", "object"), None):
                return self.call(args[0], (), new=True)
        self.context.count(3)
        return self.push_object(Instance(maker, args, expect(kwargs or {}, dict), new))

    def build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if type(target) is Instance:
            entry = self.constructors.get(target.class_name)
            target.state = self._as_bytes(state) if entry and entry.raw and type(state) is tuple else state
        elif isinstance(target, Ref):
            torch_values.set_state(target, state)
        elif type(target) is OrderedDict and type(state) is dict:
            self.context.count(len(state))
            vars(target).update(pair for pair in state.items() if plain_attributes(dict([pair]), OrderedDict))
        elif state is not None:
            raise TypeError(f"a {type(target).__name__} takes no state")

    def _as_bytes(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.python2_text or len(values) > 8:
            return values
        return tuple(self.python2_text.get(value, value) if type(value) is str else value for value in values)

    def protocol(self) -> None:
        protocol = self.read(1)[0]
        if protocol > 5:
            raise FormatError(f"it uses pickle protocol {protocol}, which is unknown, or it is damaged.")
        self.context.protocol = max(self.context.protocol, protocol)

    def old_instance(self, cls: Any, args: list[Any]) -> None:
        self.call(cls, tuple(args), new=not args)

    def old_object(self) -> None:
        cls, *args = self.marked()
        self.old_instance(cls, args)

    def named_by_lines(self) -> Any:
        return self.name(self.line().decode(), self.line().decode())


def _decimal_int(line: bytes) -> int:
    return {b"00": False, b"01": True}[line] if line in (b"00", b"01") else int(line.rstrip(b"L")[:4400])


def _unescaped(line: bytes) -> bytes:
    return bytes(codecs.escape_decode(line[1:-1])[0])


def _unicode(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


_NEW_HELPERS = frozenset({"copyreg.__newobj__", "copyreg.__newobj_ex__", "copyreg._reconstructor"})

# An operand that changes the stack is taken before `push` looks at the stack.
_ACTIONS: dict[bytes, Callable[[Unpickler], object]] = {
    op.PROTO: Unpickler.protocol,
    op.FRAME: lambda u: u.read(8),
    op.MARK: Unpickler.mark,
    op.POP: Unpickler.pop,
    op.POP_MARK: Unpickler.marked,
    op.DUP: lambda u: u.push(u.stack[-1]),
    op.GET: lambda u: u.push(u.memo[int(u.line())]),
    op.PUT: lambda u: u.memo.__setitem__(torch_values.index(int(u.line())), u.stack[-1]),
    op.MEMOIZE: lambda u: u.memo.__setitem__(len(u.memo), u.stack[-1]),
    op.NONE: lambda u: u.stack.append(None),
    op.NEWTRUE: lambda u: u.stack.append(True),
    op.INT: lambda u: u.push(_decimal_int(u.line())),
    op.LONG: lambda u: u.push(_decimal_int(u.line())),
    op.BININT2: lambda u: u.stack.append(_UINT16(u.read(2))[0]),
    op.LONG1: lambda u: u.push(int.from_bytes(u.sized(1), "little", signed=True)),
    op.LONG4: lambda u: u.push(int.from_bytes(u.sized(4), "little", signed=True)),
    op.FLOAT: lambda u: u.push(float(u.line())),
    op.BINFLOAT: lambda u: u.stack.append(struct.unpack(">d", u.read(8))[0]),
    op.STRING: lambda u: u.push(u.python2_string(_unescaped(u.line()))),
    op.SHORT_BINSTRING: lambda u: u.push(u.python2_string(u.sized(1))),
    op.BINSTRING: lambda u: u.push(u.python2_string(u.sized(4))),
    op.UNICODE: lambda u: u.push(u.line().decode("raw-unicode-escape")),
    op.SHORT_BINUNICODE: lambda u: u.stack.append(_unicode(u.sized(1))),
    op.BINUNICODE8: lambda u: u.push(_unicode(u.sized(8))),
    op.SHORT_BINBYTES: lambda u: u.push(u.sized(1)),
    op.BINBYTES: lambda u: u.push(u.sized(4)),
    op.BINBYTES8: lambda u: u.push(u.sized(8)),
    op.BYTEARRAY8: lambda u: u.push_object(bytearray(u.sized(8))),
    op.READONLY_BUFFER: lambda u: None,
    op.TUPLE1: lambda u: u.push_object((u.stack.pop(),)),
    op.TUPLE2: lambda u: u.push_object((u.stack.pop(-2), u.stack.pop())),
    op.TUPLE3: lambda u: u.push_object(tuple(u.last(3))),
    op.TUPLE: lambda u: u.push_object(tuple(u.marked())),
    op.EMPTY_LIST: lambda u: u.push_object([]),
    op.LIST: lambda u: u.push_object(u.marked()),
    op.APPEND: lambda u: u.append(u.last(1)),
    op.APPENDS: lambda u: u.append(u.marked()),
    op.EMPTY_DICT: lambda u: u.push_object({}),
    op.DICT: Unpickler.make_dict,
    op.SETITEMS: lambda u: u.set_items(u.marked()),
    op.EMPTY_SET: lambda u: u.push_object(set()),
    op.ADDITEMS: lambda u: u.add_members(u.marked()),
    op.FROZENSET: Unpickler.make_frozenset,
    op.GLOBAL: lambda u: u.push_object(u.named_by_lines()),
    op.STACK_GLOBAL: lambda u: u.push_object(u.name(*u.last(2))),
    op.NEWOBJ: lambda u: u.call(*u.last(2), new=True),
    op.NEWOBJ_EX: lambda u: u.call(*u.last(3), new=True),
    op.INST: lambda u: u.old_instance(u.named_by_lines(), u.marked()),
    op.OBJ: Unpickler.old_object,
    op.BUILD: lambda u: u.build(),
    op.PERSID: lambda u: u.push(u.persistent(u.line().decode())),
}

# For `inspect` to tell whether plain `torch.load` would open the file.
_UNKNOWN_TO_TORCH = (
    op.POP,
    op.POP_MARK,
    op.INT,
    op.LONG,
    op.LONG4,
    op.BINSTRING,
    op.SHORT_BINBYTES,
    op.BINBYTES,
    op.OBJ,
)


def _noted(action: Callable[[Unpickler], object], unpickler: Unpickler) -> None:
    unpickler.context.rare_opcodes = True
    action(unpickler)


_OPCODES = {
    code[0]: partial(_noted, action) if code in _UNKNOWN_TO_TORCH else action
    for code, action in _ACTIONS.items()
}
