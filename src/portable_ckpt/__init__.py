"""Save a PyTorch checkpoint anywhere, and load it anywhere: exactly, safely and atomically."""

from ._diffing import diff
from ._errors import CheckpointError, CheckpointWarning, DeviceError, FormatError, MismatchError
from ._inspecting import Summary, inspect
from ._limits import Limits
from ._loading import load
from ._matching.report import Report
from ._opaque import Opaque
from ._restoring import load_into
from ._saving import save
from ._version import __version__
from ._wrapping import unwrap, wrap

__all__ = [
    "CheckpointError",
    "CheckpointWarning",
    "DeviceError",
    "FormatError",
    "Limits",
    "MismatchError",
    "Opaque",
    "Report",
    "Summary",
    "__version__",
    "diff",
    "inspect",
    "load",
    "load_into",
    "save",
    "unwrap",
    "wrap",
]
