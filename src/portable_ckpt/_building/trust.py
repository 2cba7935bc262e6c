"""Which of the classes that a file names may be used, and what they are here."""

from __future__ import annotations

import functools
import importlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._core import torch_settings
from .._core.errors import CheckpointError, listing, printable, summarised
from .._core.tree import Global
from .._formats.pickling.allowed import is_allowed
from .._old_names import PRIVATE_HOMES

Classes = Iterable[Any] | Mapping[str, Any]


def _full_name(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def with_classes(classes: Classes, more: Iterable[type]) -> Classes:
    """The caller's `classes`, in either form, with some more."""
    if isinstance(classes, Mapping):
        return {**{_full_name(cls): cls for cls in more}, **classes}
    return [*([classes] if callable(classes) else classes), *more]


@functools.cache
def torch_layers() -> dict[str, type]:
    members = vars(torch.nn).values()
    return {_full_name(c): c for c in members if isinstance(c, type) and issubclass(c, torch.nn.Module)}


class Trust:
    """The classes that the caller allows a file to build, by the names that the file has for them."""

    def __init__(self, classes: Classes, named: Iterable[Global], *, everything: bool = False) -> None:
        self.everything = everything
        self._known = torch_settings.safe_globals()
        given = [classes] if callable(classes) else classes
        given = given if isinstance(given, Mapping) else list(given)
        listed = given.values() if isinstance(given, Mapping) else given
        for cls in listed:
            if not callable(cls) or not hasattr(cls, "__qualname__"):
                raise TypeError(f'classes takes classes, or {{"old.module.Name": cls}}, not {cls!r}.')
        if isinstance(given, Mapping):
            self._known |= {_full_name(cls): cls for cls in given.values()} | dict(given)
        elif given:
            self._find_by_name(list(given), named)
        self._add_old_names()

    def _add_old_names(self) -> None:
        for name, home in PRIVATE_HOMES.items():
            if (cls := self._known.get(f"portable_ckpt.{name}")) is not None:
                self._known.setdefault(f"portable_ckpt.{home}.{name}", cls)

    def _find_by_name(self, classes: list[Any], named: Iterable[Global]) -> None:
        exact = {_full_name(cls): cls for cls in classes}
        self._known |= exact
        in_file = defaultdict(list)
        for name in named:
            if name.module.partition(".")[0] != "torch" and not is_allowed(name.dotted):
                in_file[name.name.rpartition(".")[2]].append(name.dotted)
        for short, names in in_file.items():
            candidates = [cls for cls in exact.values() if cls.__name__ == short]
            if not candidates or all(name in exact for name in names):
                continue
            if len(names) > 1 or len(candidates) > 1:
                raise CheckpointError(
                    f"The name {short} is not enough to choose a class for {listing(names)}. Say which is "
                    f'which: classes={{"{printable(names[0])}": {short}}}.'
                )
            self._known[names[0]] = candidates[0]

    def __contains__(self, name: Global) -> bool:
        return self.everything or name.dotted in self._known

    def __getitem__(self, name: Global) -> Any:
        if name.dotted in self._known:
            return self._known[name.dotted]
        if not self.everything:
            raise KeyError(name)
        try:
            return functools.reduce(getattr, name.name.split("."), importlib.import_module(name.module))
        except (ImportError, AttributeError) as error:
            raise CheckpointError(
                f"The checkpoint needs {printable(name.dotted)}, which is not here ({summarised(error)}). If "
                f"it has moved, pass it: classes=[{printable(name.name)}]. For the weights alone, leave out "
                "weights_only=False."
            ) from error
