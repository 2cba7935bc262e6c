"""Private names that users' own pickles spell, and that have since moved.

`torch.save(wrap(model))` writes the module and the name of the wrapper's class, so that name must be
importable for ever. `tests/data/golden` holds such pickles from each release.
"""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

# The old module, the module of today, and the classes that moved between them.
_MOVED = [
    ("_state.parallel", "_wrap.data_parallel", ("DataParallel", "DistributedDataParallel")),
    ("_inspecting", "_commands.inspect", ("TensorInfo",)),
    ("_inspect.api", "_commands.inspect", ("Summary", "TensorInfo")),
    ("_limits", "_core.limits", ("Limits",)),
    ("_opaque", "_core.opaque", ("Opaque",)),
]

# Where a release spelled each public class that is now spelled by its public name.
PRIVATE_HOMES = {
    "Limits": "_limits",
    "Opaque": "_opaque",
    "RandomState": "_state.randomness",
    "Report": "_matching.report",
}


def _find(home: str, names: tuple[str, ...], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"portable_ckpt.{home}"), name)


for _old, _new, _names in _MOVED:
    _alias = sys.modules[f"portable_ckpt.{_old}"] = ModuleType(f"portable_ckpt.{_old}")
    vars(_alias)["__getattr__"] = partial(_find, _new, _names)
