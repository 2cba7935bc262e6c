"""What a function holds on to, which copying its module does not copy."""

from __future__ import annotations

import contextlib
import dis
import functools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

_MUTATORS = frozenset({"append", "extend", "add", "update", "insert", "setdefault"})
# A variable and its attributes, or a simple constant.
_VALUE = r"(?:LOAD|BUILD)_\w+ [\w.-]*;(?:LOAD_ATTR \w+;)*"
_CONSTANT_GETATTR = re.compile(rf" getattr;{_VALUE}LOAD_CONST (\w+);(?:{_VALUE})?(?:PRE)?CALL")


def function_of(value: Any) -> types.FunctionType | None:
    while isinstance(value, (functools.partial, types.MethodType)):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    if not isinstance(value, (types.FunctionType, type)) and callable(value):
        value = type(value).__call__
    return value if isinstance(value, types.FunctionType) else None


def held_by(function: types.FunctionType) -> list[Any]:
    """The objects in a function's closure and defaults, and the globals that it names."""
    return [*_enclosed(function), *named_globals(function).values()]


def _enclosed(function: types.FunctionType) -> list[Any]:
    found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            found.append(cell.cell_contents)
    return found


def named_globals(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function's code loads. Functions of other files are left out: they lead everywhere."""
    space = function.__globals__
    if str(space.get("__name__")).partition(".")[0] == "torch":
        return {}
    named = {name: space[name] for name in _operands(function.__code__, "LOAD_GLOBAL") if name in space}
    return {
        name: value
        for name, value in named.items()
        if type(value) is not types.FunctionType or value.__globals__ is space
    }


def used_from_elsewhere(function: types.FunctionType) -> list[Any]:
    """What `held_by` leaves out: the functions that it names from other files, and the modules that it imports."""
    code, space = function.__code__, function.__globals__
    named = (space.get(name) for name in _operands(code, "LOAD_GLOBAL"))
    imported = _operands(code, "IMPORT_NAME")
    relative = (f"{space.get('__package__')}.{name}".rstrip(".") for name in imported)
    modules = (sys.modules.get(name) for name in (*imported, *relative))
    return [obj for obj in (*named, *modules) if isinstance(obj, (types.FunctionType, types.ModuleType))]


@functools.lru_cache(maxsize=256)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that some code names, in its inner functions too."""
    inner = (names_in(value) for value in code.co_consts if isinstance(value, types.CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(maxsize=256)
def constant_getattr_names(code: types.CodeType) -> frozenset[str] | None:
    """The names in all of the code's calls of the form `getattr(obj, "name")`. None if it uses `getattr` otherwise."""
    names = _CONSTANT_GETATTR.findall(steps := _steps(code))
    return frozenset(names) if len(names) == steps.count(" getattr;") else None


@functools.lru_cache(maxsize=256)
def reads_sys_modules(code: types.CodeType) -> bool:
    return " sys;LOAD_ATTR modules;" in _steps(code) or "IMPORT_FROM modules;" in _steps(code)


def _steps(code: types.CodeType) -> str:
    """The instructions of some code and of its inner functions, as in `LOAD_FAST self;LOAD_ATTR weight;`."""
    inner = (_steps(value) for value in code.co_consts if isinstance(value, types.CodeType))
    return "".join([*(f"{step.opname} {step.argval};" for step in dis.get_instructions(code)), *inner])


def loaded_globals(function: types.FunctionType) -> frozenset[str]:
    return _operands(function.__code__, "LOAD_GLOBAL")


def assigned_attributes(function: types.FunctionType) -> frozenset[str]:
    return _operands(function.__code__, "STORE_ATTR")


def assigned_globals(function: types.FunctionType) -> frozenset[str]:
    return _operands(function.__code__, "STORE_GLOBAL")


@functools.lru_cache(maxsize=256)
def _operands(code: types.CodeType, operation: str) -> frozenset[str]:
    inner = (_operands(value, operation) for value in code.co_consts if isinstance(value, types.CodeType))
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname == operation).union(
        *inner
    )


def captured(value: Any, depth: int = 3) -> Iterator[Any]:
    """What a callable holds on to, and what the functions in its closure do."""
    function = function_of(value)
    if function is None or depth == 0:
        return
    found, enclosed = held_by(function), len(_enclosed(function))
    for position, item in enumerate(found):
        yield item
        if isinstance(item, types.MethodType):
            yield item.__self__
        elif isinstance(item, (types.FunctionType, functools.partial)) and position < enclosed:
            yield from captured(item, depth - 1)


def writes_shared_state(hook: Any, *, owner_is_shared: bool) -> bool:
    """Whether a hook appears to store into something that outlives the call."""
    function = function_of(hook)
    if function is None:
        return False
    operations = {step.opname for step in dis.get_instructions(function)}
    if "STORE_GLOBAL" in operations or ("STORE_DEREF" in operations and function.__code__.co_freevars):
        return True
    stores = "STORE_SUBSCR" in operations or bool(_MUTATORS & set(function.__code__.co_names))
    if owner_is_shared:
        return stores or "STORE_ATTR" in operations
    if isinstance(hook, types.MethodType):  # a replica has its own attributes, but shares their contents
        names = set(function.__code__.co_names) & vars(hook.__self__).keys()
        return stores and any(isinstance(vars(hook.__self__)[name], (dict, list, set)) for name in names)
    held = [*captured(hook), *getattr(hook, "args", ()), *getattr(hook, "keywords", {}).values()]
    return stores and any(isinstance(item, (dict, list, set)) for item in held)
