"""The settings of a model's layers that affect its output, and that no state dict holds: recording and comparing them.

A setting is recorded as a JSON value. A tensor, or a list of layers, is recorded as a dict with a few samples.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import math
import numbers
import re
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._core import compat
from .._formats.manifest import Settings
from .._state import wrappers
from .._state.wrappers import ModulePosition
from .._transfer.pieces import sampled_indices
from . import methods

CLASS = "class"  # the name of the setting that holds a layer's class. No attribute can have this name.
NO_SETTING: Any = object()

# By a setting's name in the model: its value in the file, and in the model.
Changes = dict[str, tuple[Any, Any]]

# These names are about training, speed or bookkeeping.
_NO_EFFECT = re.compile(
    r"drop|cache|checkpoint|grad(_|$)|init(_|ializ|$)|^max_(seq|len|pos)|batch_size|decay|learning"
    r"|^(global_|current_|train_)?(step|epoch|iter(ation)?)s?(_count|$)"
    r"|(^|_)(training|inplace|momentum|dtype|device|lr|seed|rank|world|verbose|debug|version|idx|ids?|sparse"
    r"|path|dir|file|name|url|flash|fused|sdpa|implementation|frozen|freeze|trainable|calls|counter"
    r"|best|losses|history|nested|timestamp|start_time)(_|$)"
)
# In torch's own layers, these follow from the shapes of the weights.
_SIZES = re.compile(r"(in|out|in1|in2|num)_(features|channels|embeddings)|embedding_dim|normalized_shape")
# Layers that pass their input on unchanged in eval mode.
_INERT = re.compile(r"Drop|StochasticDepth|Identity")
# Only these strings are stored as they are. Any other may be a path or a secret, and is stored as a hash.
_TORCHS_WORDS = frozenset({
    "zeros", "reflect", "replicate", "circular", "constant", "border", "same", "valid", "none", "mean", "sum", "max",
    "batchmean", "nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area", "tanh", "relu",
    "gelu", "LSTM", "GRU", "RNN_TANH", "RNN_RELU",
})  # fmt: skip
_LONGEST = 16  # a longer list is data, and no setting
MOST_TENSORS = 4  # of a list of layers, so many are sampled
_LARGEST = 6e4  # a mask may use the lowest value of any floating type, so samples are cut off here


def settings_of(places: Iterable[ModulePosition]) -> Settings:
    """The settings of each layer of a live model."""
    return {place.prefix[:-1]: _of_layer(place.module) for place in places if place.segment is None}


def _of_layer(module: nn.Module) -> dict[str, Any]:
    cls: type = type(module)
    found: dict[str, Any] = {}
    if isinstance(module, torch.jit.ScriptModule):  # its class and its attributes are kept in C++
        return found
    if not compat.children(module) and (kind := _kind_of(cls, has_weights=compat.has_tensors(module))):
        found[CLASS] = kind
        if kind == "Identity":
            return found
    for name, value in attributes_of(module):
        if (value := recorded(value)) is not NO_SETTING:
            found[name] = value
    return found


def attributes_of(module: nn.Module) -> list[tuple[str, Any]]:
    """A module's plain attributes and non-persistent buffers, without those that cannot be settings."""
    cls: type = type(module)
    members = vars(module) | buffers if (buffers := compat.transient_buffers(module)) else vars(module)
    return [
        (name, value)
        for name, value in members.items()
        if name and name[0] != "_" and _may_be_setting(cls, name) and not _is_derived(module, name, value)
    ]


@functools.lru_cache(maxsize=4096)
def _may_be_setting(cls: type, name: str) -> bool:
    if not has_effect(name) or (_SIZES.fullmatch(name) and _torchs_class(cls)):
        return False
    return name not in methods.set_while_running(cls)


def has_effect(name: str) -> bool:
    """Whether a setting of this name may affect a model's output."""
    return _NO_EFFECT.search(name.lower()) is None


def _is_derived(module: nn.Module, name: str, value: Any) -> bool:
    """Whether it is a tensor that is computed from the weights: an activation, or the result of `weight_norm`."""
    if not isinstance(value, Tensor):
        return False
    # `nn.Parameter(...).cuda()` gives a plain tensor too, but that one is a weight that is never saved.
    is_computed = value.grad_fn is not None and not value.grad_fn.name().startswith("ToCopy")
    return is_computed or bool({name + "_g", name + "_orig"} & wrappers.own_names(module))


@functools.lru_cache(maxsize=512)
def _kind_of(cls: type, *, has_weights: bool) -> str | None:
    return kind_named(_torchs_class(cls), cls.__name__, has_weights=has_weights)


def kind_named(torchs: str | None, own: str, *, has_weights: bool) -> str | None:
    """The class to record for a layer without children. `torchs` is the class of torch's that it is or extends.

    People rename their own layers freely, so such a name counts only if the layer is no more than a function.
    """
    if has_weights and torchs is None:
        return None
    name = torchs or own
    if _INERT.search(name):
        return "Identity"
    return "BatchNorm" if "BatchNorm" in name else name.removeprefix("NonDynamicallyQuantizable")


def _torchs_class(cls: type) -> str | None:
    bases = (base for base in cls.__mro__ if base.__module__.startswith("torch.nn.modules."))
    names = (base.__name__ for base in bases if base is not nn.Module)
    return next((name for name in names if not name.startswith(("_", "Lazy"))), None)


def recorded(value: Any) -> Any:
    """An attribute's value as it is recorded, or `NO_SETTING`."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, enum.Enum):
        return recorded(value.name)
    if isinstance(value, numbers.Real):
        if isinstance(value, numbers.Integral):
            return int(value) if abs(int(value)) < 1 << 64 else NO_SETTING
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, str):
        digest = hashlib.sha256(value.encode(errors="replace")).hexdigest()
        return str(value) if value in _TORCHS_WORDS else f"text #{digest[:8]}"
    if isinstance(value, (types.FunctionType, types.BuiltinFunctionType)):
        return value.__name__ if str(value.__module__).partition(".")[0] == "torch" else NO_SETTING
    if tensors := tensors_in(value)[:MOST_TENSORS]:
        if not all(compat.has_dense_values(x) for x in tensors):
            return NO_SETTING
        return {
            "shapes": [list(x.shape) for x in tensors],
            "samples": [n for x in tensors for n in _samples(x)],
        }
    if isinstance(value, (list, tuple)) and 0 < len(value) <= _LONGEST:
        items = [recorded(item) if isinstance(item, (numbers.Real, str)) else NO_SETTING for item in value]
        return NO_SETTING if NO_SETTING in items else items
    return NO_SETTING


def tensors_in(value: Any) -> list[Tensor]:
    """A tensor itself, or the parameters in a list, tuple or dict of layers or of parameters."""
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    found: list[Tensor] = []
    for item in items:
        if isinstance(item, nn.Module):
            found += item.parameters()
        elif isinstance(item, nn.Parameter):
            found.append(item)
        elif type(item) in (int, float, str):  # so that a long list of data costs nothing
            break
    return found


def _samples(tensor: Tensor) -> list[float]:
    indices = sampled_indices((1, *tensor.shape))
    if not indices or not (
        tensor.is_floating_point() or tensor.dtype in (torch.int32, torch.int64, torch.bool)
    ):
        return []
    values = tensor.detach()[None][tuple(torch.tensor(indices, device="cpu").T)].cpu().double()
    return [float(f"{value:.4g}") for value in values.nan_to_num(0).clamp(-_LARGEST, _LARGEST).tolist()]


def changed(saved: Settings, live: Settings, paths: Mapping[str, str]) -> Changes:
    """The settings that both sides have, and that differ. `paths` gives the model's layer for each of the file's."""
    found: Changes = {}
    for old, new in paths.items():
        if (theirs := saved[old]) != (ours := live[new]):
            found |= {f"{new}.{name}".lstrip("."): pair for name, pair in differing(theirs, ours)}
    return found


def differing(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """For one layer: each setting that differs, with its two values."""
    for name, value in ours.items():
        if name not in theirs or (other := theirs[name]) == value:
            continue
        if isinstance(other, dict) and isinstance(value, dict):
            if other["shapes"] == value["shapes"] and not _are_close(other["samples"], value["samples"]):
                yield name, (tuple(other["samples"]), tuple(value["samples"]))
        elif _are_comparable(name, other, value) and _as_one(other) != _as_one(value):
            yield name, (_as_tuple(other), _as_tuple(value))


def _are_comparable(name: str, a: Any, b: Any) -> bool:
    """A tensor may be filled in only when it is first needed. `padding="same"` may equal a number."""
    if isinstance(a, dict) or isinstance(b, dict):
        return False
    return name != "padding" or isinstance(a, str) == isinstance(b, str)


def _are_close(theirs: Collection[float], ours: Collection[float]) -> bool:
    """Within 1%, as a buffer is rounded when its model is cast to 16 bits."""
    floor = 1e-3 * max(map(abs, (*theirs, *ours)), default=0)
    return all(math.isclose(a, b, rel_tol=0.01, abs_tol=floor) for a, b in zip(theirs, ours))


def _as_one(value: Any) -> Any:
    """torch takes `2` for `(2, 2)`."""
    return value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
