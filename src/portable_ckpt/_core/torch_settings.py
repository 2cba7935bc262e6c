"""What a program has told `torch.serialization`, and the two functions of torch's that we stand in for."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import serialization

from .errors import warn
from .opaque import SYSTEM_MODULES

# A program may put ours in their place.
SAVE, LOAD = serialization.save, serialization.load

_CPU_PRIORITY = 10


def _setting(section: str, name: str, default: Any) -> Any:
    """Nothing can have been set before the module of settings is imported. Old releases have none."""
    config = sys.modules.get("torch.utils.serialization.config")
    return getattr(getattr(config, section, None), name, default)


def skips_data() -> bool:
    return bool(getattr(getattr(serialization, "_serialization_tls", None), "skip_data", False))


def wants_checksums() -> bool:
    return bool(getattr(serialization, "get_crc32_options", lambda: True)())


def alignment() -> int:
    return int(_setting("save", "storage_alignment", 64))


def maps_by_default() -> bool:
    return bool(_setting("load", "mmap", False))


def maps_shared() -> bool:
    return sys.platform != "win32" and serialization.get_default_mmap_options() == mmap.MAP_SHARED


def trusts_file(weights_only: bool | None, pickle_module: Any) -> bool:
    """Whether a call of `torch.load` lets its file run code, by the rules that torch has had since 2.6."""

    def is_set(name: str) -> bool:
        return os.environ.get(name, "").lower() in ("1", "y", "yes", "true")

    if is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        return False
    if weights_only is None and is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"):
        warn("The environment variable TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD lets this file run code.")
        return True
    return pickle_module is not None if weights_only is None else not weights_only


def makes_fake_tensors() -> bool:
    """Whether `torch.load` would give fake tensors, with no values."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def default_byte_order() -> str:
    """For a zip that does not say."""
    name = getattr(serialization.get_default_load_endianness(), "name", "LITTLE")
    return sys.byteorder if name == "NATIVE" else name.lower()


def restorer(tags: Callable[[], Collection[str]]) -> Callable[[Any, str], Any] | None:
    """The program's own `register_package` functions as a `map_location`, if one is needed for a file's devices.

    They are for devices that torch does not know, unless they are registered to come before the CPU's.
    """
    own = [
        (priority, restore)
        for priority, _, restore in serialization._package_registry
        if getattr(getattr(restore, "func", restore), "__module__", None) != serialization.__name__
    ]
    if not own or (
        own[0][0] > _CPU_PRIORITY and all(hasattr(torch, tag.partition(":")[0]) for tag in tags())
    ):
        return None
    return lambda storage, tag: next(
        (new for _, restore in own if (new := restore(storage, tag)) is not None), None
    )


def safe_globals() -> dict[str, Any]:
    """What the caller and its libraries have told torch to trust, by the names that files have for them."""
    entries: list[Any] = torch.serialization.get_safe_globals()
    pairs = (x if isinstance(x, tuple) else (x, f"{x.__module__}.{x.__qualname__}") for x in entries)
    return {name: cls for cls, name in pairs if name.rpartition(".")[0] not in SYSTEM_MODULES}
