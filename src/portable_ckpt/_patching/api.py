"""`patched`: putting our three functions in the place of torch's, and putting torch's back."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from . import files, state_dicts

_lock = threading.Lock()
_open_blocks = 0  # on all threads
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Within the block, `torch.load`, `torch.save` and `nn.Module.load_state_dict` are ours.

    Use it around a library that loads or saves by itself. Absent devices are remapped, wrappers are disregarded, and
    saves are atomic. A mismatch changes nothing and raises our diff, as does `strict=False` if no key matches.

    Blocks may nest. The three names belong to the whole process, so other threads get our functions too, until the
    last open block on any thread ends.

    Example:
        >>> torch.save(nn.DataParallel(nn.Linear(2, 1)).state_dict(), "four_gpus.pth")
        >>> with patched():
        ...     nn.Linear(2, 1).load_state_dict(torch.load("four_gpus.pth"))
        <All keys matched successfully>
    """
    global _open_blocks
    with _lock:
        if not _open_blocks:
            for home in (torch, torch.serialization):
                _undo.enter_context(_replacing(home, "load", files.load))
                _undo.enter_context(_replacing(home, "save", files.save))
            _undo.enter_context(_replacing(nn.Module, "load_state_dict", state_dicts.load_state_dict))
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _undo.close()


@contextlib.contextmanager
def _replacing(home: Any, name: str, ours: Callable[..., Any]) -> Iterator[None]:
    """Have `ours` called in place of a function, with that function as its first argument."""
    original, is_active = getattr(home, name), True

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        # A module that is imported within the block may keep this function, as by `from torch import load`.
        return ours(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    if home is torch:
        stand_in.__module__ = "torch"  # so that pickle finds it
    setattr(home, name, stand_in)
    try:
        yield
    finally:
        is_active = False
        if getattr(home, name) is stand_in:  # otherwise a library has put its own function around it
            setattr(home, name, original)
