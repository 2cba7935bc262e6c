"""Everything that a pickle may have constructed without being trusted. Any other name stays a name."""

from __future__ import annotations

import argparse
import collections
import datetime
import pathlib
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.torch_version import TorchVersion

from ..._core import compat
from ..._core.tree import Global
from . import plain_data, torch_values
from .plain_data import of


@dataclass(frozen=True)
class Eager:
    """A constructor that is called while unpickling, on the tree's nodes. It may decline with `NotImplemented`."""

    make: Callable[..., Any]
    hashes: bool = False  # takes the context first, to check its keys
    raw: bool = False  # takes bytes where Python 2 wrote text


@dataclass(frozen=True)
class Deferred:
    """A constructor that is called only if its value is asked for. If it fails, the value stays opaque."""

    make: Callable[..., Any]
    takes: Literal["state", "elements", "items", "attributes"] | None = None  # beside its arguments
    raw: bool = False


def _from_type(func: Any, cls: Any, args: Any, state: Any) -> Any:
    rebuilds = isinstance(func, Global) and func.module == "torch._utils"
    entry = CONSTRUCTORS.get(str(func)) if rebuilds else None
    if not isinstance(entry, Eager) or type(args) is not tuple:
        return NotImplemented
    return torch_values.subclassed(entry.make(*args), cls, state)


_LAYOUTS = {str(value): value for value in vars(torch).values() if isinstance(value, torch.layout)}

CONSTRUCTORS: dict[str, Eager | Deferred] = {
    "torch._utils._rebuild_tensor": Eager(torch_values.tensor_v2),
    "torch._utils._rebuild_tensor_v2": Eager(torch_values.tensor_v2),
    "torch._utils._rebuild_tensor_v3": Eager(torch_values.tensor_v3),
    "torch._utils._rebuild_qtensor": Eager(torch_values.quantized),
    "torch._utils._rebuild_sparse_tensor": Eager(torch_values.sparse),
    "torch._utils._rebuild_sparse_csr_tensor": Eager(torch_values.sparse),
    "torch._utils._rebuild_nested_tensor": Eager(torch_values.nested),
    "torch._utils._rebuild_meta_tensor_no_storage": Eager(torch_values.meta),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": Eager(torch_values.from_cpu_tensor),
    "torch._utils._rebuild_wrapper_subclass": Eager(torch_values.wrapper),
    "torch._utils._rebuild_parameter": Eager(torch_values.parameter),
    "torch._utils._rebuild_parameter_with_state": Eager(torch_values.parameter),
    "torch._tensor._rebuild_from_type": Eager(_from_type),
    "torch._tensor._rebuild_from_type_v2": Eager(_from_type),
    "torch.nn.parameter.Parameter": Eager(torch_values.parameter),
    "torch.autograd.variable.Variable": Eager(torch_values.variable),
    "torch.Tensor": Eager(partial(torch_values.empty, torch.float32)),
    **{
        name: Eager(partial(torch_values.empty, cls.dtype))
        for name, cls in compat.LEGACY_TENSOR_CLASSES.items()
    },
    "torch.Size": Eager(lambda sizes: torch.Size(of(lambda *numbers: numbers, int)(*sizes))),
    "torch.serialization._get_layout": Eager(of(_LAYOUTS.__getitem__, str)),
    "torch.nn.backends.thnn._get_thnn_function_backend": Eager(lambda: None),
    "torch.device": Deferred(of(torch.device, str, int)),
    "torch.torch_version.TorchVersion": Deferred(of(TorchVersion, str)),
    "_codecs.encode": Eager(plain_data.encoded),
    "builtins.bytes": Eager(plain_data.encoded),
    "builtins.bytearray": Eager(plain_data.byte_array, raw=True),
    "builtins.set": Eager(partial(plain_data.a_set, set), hashes=True),
    "builtins.frozenset": Eager(partial(plain_data.a_set, frozenset), hashes=True),
    "builtins.complex": Eager(of(complex, float, int)),
    "builtins.range": Deferred(of(range, int)),
    "builtins.slice": Deferred(slice),
    "collections.OrderedDict": Eager(plain_data.ordered_dict, hashes=True),
    "collections.defaultdict": Deferred(plain_data.default_dict, "items"),
    "collections.Counter": Deferred(of(collections.Counter, dict), "items"),
    "collections.deque": Deferred(plain_data.deque, "elements"),
    "argparse.Namespace": Deferred(of(argparse.Namespace), "attributes"),
    "types.SimpleNamespace": Deferred(of(types.SimpleNamespace), "attributes"),
    "datetime.date": Deferred(partial(plain_data.moment, datetime.date), raw=True),
    "datetime.time": Deferred(partial(plain_data.moment, datetime.time), raw=True),
    "datetime.datetime": Deferred(partial(plain_data.moment, datetime.datetime), raw=True),
    "datetime.timedelta": Deferred(of(datetime.timedelta, int)),
    "datetime.timezone": Deferred(plain_data.timezone),
    "decimal.Decimal": Deferred(plain_data.decimal),
    "pathlib.PosixPath": Deferred(partial(plain_data.path, "posix")),
    "pathlib.WindowsPath": Deferred(partial(plain_data.path, "nt")),
    "pathlib.PurePosixPath": Deferred(of(pathlib.PurePosixPath, str)),
    "pathlib.PureWindowsPath": Deferred(of(pathlib.PureWindowsPath, str)),
    "numpy.dtype": Deferred(plain_data.dtype, "state"),
    "numpy._core.multiarray._reconstruct": Deferred(plain_data.array, "state", raw=True),
    "numpy._core.multiarray.scalar": Deferred(plain_data.scalar, raw=True),
    "numpy._core.numeric._frombuffer": Deferred(plain_data.from_buffer),
}

EMBEDDED_STORAGE = "torch.storage._load_from_bytes"  # in a plain pickle only, and read by our own reader

# Names that are values, such as a dtype.
CONSTANTS: dict[str, Any] = {
    **{f"torch.{name}": dtype for name, dtype in compat.DTYPES.items()},
    **{str(value): value for value in vars(torch).values() if isinstance(value, torch.qscheme)},
    "builtins.Ellipsis": ...,
}

# Classes that may come back as values, such as the factory of a `defaultdict`. They are never called.
_BUILTINS = (bool, int, float, complex, str, bytes, bytearray, list, tuple, dict, set, frozenset)
_CLASSES = (*_BUILTINS, collections.OrderedDict, collections.Counter, collections.deque)
_TORCH_CLASSES = (torch.Tensor, torch.nn.Parameter, torch.Size, torch.device)
_NUMPY_CLASSES = "ndarray bool bool_ float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
_NUMPY_CLASSES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
CLASS_VALUES: dict[str, Callable[[], Any]] = {
    **{f"{cls.__module__}.{cls.__name__}": partial(lambda c: c, cls) for cls in (*_CLASSES, *_TORCH_CLASSES)},
    **{name: partial(lambda c: c, cls) for name, cls in compat.LEGACY_TENSOR_CLASSES.items()},
    **{f"numpy.{name}": partial(plain_data.scalar_type, name) for name in _NUMPY_CLASSES},
}

_MOVED = {"numpy.core.": "numpy._core.", "pathlib._local.": "pathlib.", "torch.tensor.": "torch._tensor."}
for _old, _new in _MOVED.items():
    CONSTRUCTORS |= {_old + name[len(_new) :]: e for name, e in CONSTRUCTORS.items() if name.startswith(_new)}


def is_allowed(name: str) -> bool:
    storage = name == EMBEDDED_STORAGE or (name.startswith("torch.") and name.endswith("Storage"))
    return storage or name in CONSTRUCTORS or name in CONSTANTS or name in CLASS_VALUES
