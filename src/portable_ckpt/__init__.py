"""Save a PyTorch checkpoint anywhere, and load it anywhere: exactly, safely and atomically."""

import importlib as _importlib
import typing as _typing

from ._errors import CheckpointError, CheckpointWarning, DeviceError, FormatError, MismatchError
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
    "Summary",
    "__version__",
    "diff",
    "inspect",
    "load",
    "load_into",
    "save",
    "save_async",
    "unwrap",
    "wrap",
]

if _typing.TYPE_CHECKING:
    from ._diffing import diff
    from ._inspecting import Summary, inspect
    from ._limits import Limits
    from ._loading import load
    from ._matching.report import Report
    from ._opaque import Opaque
    from ._restoring import load_into
    from ._saving import save, save_async
    from ._state.randomness import RandomState
    from ._wrapping import unwrap, wrap
else:
    # Each name is imported on first use, so that importing us is cheap, and does not import torch.
    _HOMES = {
        "Limits": "_limits",
        "Opaque": "_opaque",
        "RandomState": "_state.randomness",
        "Report": "_matching.report",
        "Summary": "_inspecting",
        "diff": "_diffing",
        "inspect": "_inspecting",
        "load": "_loading",
        "load_into": "_restoring",
        "save": "_saving",
        "save_async": "_saving",
        "unwrap": "_wrapping",
        "wrap": "_wrapping",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__():
        return __all__
