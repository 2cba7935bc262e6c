"""A fix: one call, which gives its keyword arguments, its Python source and its command line."""

from __future__ import annotations

import contextvars
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .rules import Side

_WIDTH = 120
_MOST_RULES = 60  # a fix with more is not printed in full
_BY_NAME = ("limits", "group", "storage_options", "example")  # these have no source, or may hold secrets
_AND = " + "  # between the parts of a tuple, in a flag

# The command line sets this while a command runs, so that advice has flags in place of keyword arguments.
IN_SHELL = contextvars.ContextVar("in_shell", default=False)


@dataclass(frozen=True)
class Call:
    """A call to print. Its positional arguments are spelled already."""

    function: str
    positional: Sequence[str]
    options: dict[str, Any] = field(default_factory=dict)
    held_in: str = "fix"  # the attribute of a report that holds its options

    def lines(self) -> list[str]:
        return self._command() if IN_SHELL.get() else self._python()

    def _python(self) -> list[str]:
        options = {name: name if name in _BY_NAME else source(value) for name, value in self.options.items()}
        arguments = [f"{name}={value}" for name, value in options.items()]
        if len(", ".join(arguments)) <= _WIDTH:
            return [f"{self.function}({', '.join([*self.positional, *arguments])})"]
        if isinstance(rename := self.options.get("rename"), Mapping) and len(rename) > _MOST_RULES:
            return [
                f"{self.function}({', '.join(self.positional)}, **error.report.{self.held_in})  # {len(rename):,} rules"
            ]
        lines = list(map("{},".format, self.positional))
        for (name, value), argument in zip(self.options.items(), arguments):
            if len(argument) > _WIDTH // 2 and name not in _BY_NAME and isinstance(value, (Mapping, list)):
                start, end = options[name][0], options[name][-1]
                lines += [f"{name}={start}", *(f"    {item}," for item in _items(value)), f"{end},"]
            else:
                lines.append(f"{argument},")
        return [f"{self.function}(", *(f"    {line}" for line in lines), ")"]

    def _command(self) -> list[str]:
        start = " ".join(["portable-ckpt", self.function, *self.positional])
        words = [_shell_flag(*flag) for flag in self.flags()]
        if "storage_options" in self.options:
            words.append('--storage-options "$OPTIONS"')
        if len(" ".join(words)) <= _WIDTH:
            return [" ".join([start, *words])]
        return [f"{start} \\", *(f"    {word} \\" for word in words[:-1]), f"    {words[-1]}"]

    def flags(self) -> Iterator[tuple[str, str | None]]:
        """Each flag of the command line, with its value if it takes one."""
        key = self.options.get("key", ())
        yield from (("--key", str(name)) for name in (key if isinstance(key, tuple) else [key]))
        for name in ("rename", "adapt"):
            for old, new in self.options.get(name, {}).items():
                yield f"--{name}", f"{_side_text(old)}={_side_text(new)}"
        yield from (("--ignore", pattern) for pattern in self.options.get("ignore", ()))
        yield from ((f"--{name}", None) for name in ("values", "force") if self.options.get(name))


def source(value: Any) -> str:
    """Python source for an argument."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else ascii(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(_items(value)) + "}"
    if isinstance(value, list):
        return f"[{', '.join(_items(value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(_items(value))}{',' if len(value) == 1 else ''})"
    if callable(value):
        name = getattr(value, "__name__", "")
        return name if name.isidentifier() else "your_function"
    return repr(value)


def _items(value: Mapping[Any, Any] | Sequence[Any]) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{source(key)}: {source(item)}" for key, item in value.items()]
    return list(map(source, value))


def option(name: str, value: Any) -> str:
    """How the caller would pass one option."""
    if not IN_SHELL.get():
        return f"{name}={source(value)}"
    return " ".join(_shell_flag(*flag) for flag in Call("", (), {name: value}).flags())


def option_name(name: str) -> str:
    return f"--{name}" if IN_SHELL.get() else name


def path_argument(path: str) -> str:
    return _shell_word(path) if IN_SHELL.get() else source(path)


def _shell_flag(flag: str, value: str | None) -> str:
    if value is None:
        return flag
    return flag + ("=" if value.startswith("-") else " ") + _shell_word(value)


def _shell_word(text: str) -> str:
    if text.isprintable():
        return shlex.quote(text)
    return (
        "$'"
        + "".join(
            chr(x) if chr(x).isascii() and chr(x).isalnum() else f"\\x{x:02x}"
            for x in text.encode(errors="backslashreplace")
        )
        + "'"
    )


def _side_text(side: Side) -> str:
    parts = [side] if isinstance(side, str) else side
    return _AND.join(part.replace("=", "[=]").replace(_AND, " [+] ") for part in parts)


def parse_flag(text: str) -> tuple[Side, Side]:
    """The two sides of `--rename OLD=NEW` or `--adapt GLOB=HOW`."""
    old, new = (
        tuple(part.replace("\0", "=").replace(" [+] ", _AND) for part in side.split(_AND))
        for side in text.replace("[=]", "\0").split("=", 1)
    )
    return old[0] if len(old) == 1 else old, new[0] if len(new) == 1 else new
