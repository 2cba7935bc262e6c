"""Save a PyTorch checkpoint anywhere, and load it anywhere: exactly, safely and atomically."""

import importlib as _importlib
import typing as _typing

from . import _old_names  # noqa: F401 (makes them importable)
from ._core.errors import CheckpointError, CheckpointWarning, DeviceError, FormatError, MismatchError
from ._version import __version__

__all__ = [
    "CheckpointError",
    "CheckpointWarning",
    "DeviceError",
    "FormatError",
    "Limits",
    "MismatchError",
    "Opaque",
    "RandomState",
    "Report",
    "Run",
    "Summary",
    "__version__",
    "convert",
    "diff",
    "inspect",
    "load",
    "load_into",
    "patched",
    "save",
    "save_async",
    "unwrap",
    "verify",
    "wrap",
]

if _typing.TYPE_CHECKING:
    from ._commands.convert.api import convert
    from ._commands.diff import diff
    from ._commands.inspect import Summary, inspect
    from ._commands.verify import verify
    from ._core.limits import Limits
    from ._core.opaque import Opaque
    from ._load import load
    from ._load_into.api import load_into
    from ._matching.report import Report
    from ._patching.api import patched
    from ._run.api import Run
    from ._save.api import save, save_async
    from ._state.randomness import RandomState
    from ._wrap.api import unwrap, wrap
else:
    # Each name is imported on first use, so that importing us is cheap, and does not import torch.
    _HOMES = {
        "Limits": "_core.limits",
        "Opaque": "_core.opaque",
        "RandomState": "_state.randomness",
        "Report": "_matching.report",
        "Run": "_run.api",
        "Summary": "_commands.inspect",
        "convert": "_commands.convert.api",
        "diff": "_commands.diff",
        "inspect": "_commands.inspect",
        "load": "_load",
        "load_into": "_load_into.api",
        "patched": "_patching.api",
        "save": "_save.api",
        "save_async": "_save.api",
        "unwrap": "_wrap.api",
        "verify": "_commands.verify",
        "wrap": "_wrap.api",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__():
        return __all__
