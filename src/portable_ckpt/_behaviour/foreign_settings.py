"""The settings in files that we did not write: a pickled module's attributes, and transformers' `config.json`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from .._core import compat
from .._core.tree import SCALARS, Global, Instance, TensorRef
from .._formats.checkpoint import Checkpoint
from .._formats.manifest import Settings
from .._formats.pickling import pickled_modules
from . import settings
from .settings import CLASS, NO_SETTING, Changes

_LARGEST = 64 << 20  # bytes of a tensor that is read to take its samples
_DEEPEST = 4  # configs within configs
# These keys of a config are about labels, generation, outputs or provenance.
_NOT_OF_THE_MODEL = re.compile(
    r"^_|architectures|auto_map|label|token|^output_|^return_|problem_type|task_specific|summary_|torchscript|tie_|"
    r"use_bfloat16|chunk_size|pretraining_tp|mask_(time|feature)|loss|_cost|sample|beam|penalty|temperature|top_[kp]|"
    r"length|ngram|early_stopping|prefix|model_type|vocab_size|is_encoder_decoder"
)


def of_pickled(root: Instance, checkpoint: Checkpoint) -> Settings:
    """The settings of each layer of a pickled module, which `Checkpoint.state_dict` has found to be sound."""
    found: Settings = {}
    stack = [("", root)]
    while stack:
        prefix, node = stack.pop()
        if (attributes := pickled_modules.attributes_of(node)) is None:
            # A compiled module is pickled as a call on the module that it wraps.
            stack += [(prefix, inner) for inner in node.args[:1] if pickled_modules.is_module(inner)]
            continue
        children = attributes[compat.MEMBER_TABLES[2]]
        if (segment := pickled_modules.wrapper_segment(node)) is None:
            found[prefix[:-1]] = _of_pickled_layer(node, attributes, checkpoint)
        for name, child in children.items():
            if isinstance(child, Instance):
                stack.append((prefix if name == segment else f"{prefix}{name}.", child))
    return found


def _of_pickled_layer(node: Instance, attributes: dict[Any, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    parameters, buffers, children = (attributes[name] for name in compat.MEMBER_TABLES)
    found = {}
    own = node.class_name.rpartition(".")[2]
    torchs = own if node.class_name.startswith("torch.nn.modules.") else None
    # A class of the user's may extend one of torch's, which only the live side would show.
    if not children and torchs and (kind := settings.kind_named(torchs, own, has_weights=bool(parameters))):
        found[CLASS] = kind
    transient = attributes.get(compat.NON_PERSISTENT)
    unsaved = {name: x for name, x in buffers.items() if isinstance(transient, set) and name in transient}
    for name, value in (attributes | unsaved).items():
        if (
            type(name) is str
            and name[:1] != "_"
            and (value := _recorded(value, checkpoint)) is not NO_SETTING
        ):
            found[name] = value
    return found


def _recorded(node: Any, checkpoint: Checkpoint) -> Any:
    def real(ref: Any) -> Tensor | None:
        return checkpoint.reader.read(ref) if type(ref) is TensorRef and ref.nbytes <= _LARGEST else None

    if isinstance(node, Global):
        return node.name if node.module.startswith(("torch.nn.functional", "torch._C._nn")) else NO_SETTING
    if type(node) is TensorRef:
        return NO_SETTING if (tensor := real(node)) is None else settings.recorded(tensor)
    items = node.values() if type(node) is dict else node if type(node) in (list, tuple) else ()
    if refs := [ref for item in items for ref in _parameters_in(item, checkpoint)][: settings.MOST_TENSORS]:
        tensors = [nn.Parameter(tensor, False) for ref in refs if (tensor := real(ref)) is not None]
        return settings.recorded(tensors) if len(tensors) == len(refs) else NO_SETTING
    return settings.recorded(node) if type(node) in (*SCALARS, list, tuple) else NO_SETTING


def _parameters_in(node: Any, checkpoint: Checkpoint) -> list[Any]:
    try:
        values = checkpoint.state_dict(node).values() if pickled_modules.is_module(node) else [node]
    except pickled_modules.Unrecoverable:
        return []
    return [value for value in values if type(value) is TensorRef and value.parameter]


def changed_config(saved: Mapping[str, Any], model: nn.Module) -> Changes:
    """How a folder's `config.json` differs from the config of a transformers model of the same type."""
    config = getattr(model, "config", None)
    if (
        config is None
        or not hasattr(config, "to_dict")
        or getattr(config, "model_type", 0) != saved.get("model_type")
    ):
        return {}
    theirs, ours = dict(_flattened(saved)), dict(_flattened(config.to_dict()))
    return {f"config.{name}": pair for name, pair in settings.differing(theirs, ours)}


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if not isinstance(name, str) or not settings.has_effect(name) or _NOT_OF_THE_MODEL.search(name):
            continue
        if isinstance(value, Mapping) and prefix.count(".") < _DEEPEST:
            # transformers 5 has moved `rope_theta` into a dict.
            yield from _flattened(value, prefix if name.startswith("rope_") else f"{prefix}{name}.")
        elif isinstance(value, (bool, int, float, str)):
            yield prefix + name, value
        elif isinstance(value, (list, tuple)) and all(type(item) in SCALARS for item in value):
            yield prefix + name, list(value)
