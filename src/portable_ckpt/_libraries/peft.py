"""Hugging Face's PEFT, whose files hold one adapter, under shorter names than the model's."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from .._state.model_keys import ModelKeys, shape_of
from .library_rules import LibraryKeyRules

# Files have this prefix even for a model that an adapter was put straight into.
_WRAPPED = "base_model.model."

RELEASES = "a recent release of peft"


def owns(module: nn.Module) -> bool:
    return "peft_config" in vars(module) or any(cls.__name__ == "PeftModel" for cls in type(module).__mro__)


def loads_prompt_by_itself(module: nn.Module, keys: Collection[str]) -> bool:
    """PEFT offers a learned prompt to `load_state_dict`, where it matches nothing, and then loads it elsewhere."""
    return "prompt_embeddings" in keys and owns(module)


def declare(module: Any, prefix: str, entries: Mapping[str, Any], model_keys: ModelKeys) -> LibraryKeyRules:
    declared = LibraryKeyRules("PEFT")
    tensors = {name: tensor for name, tensor in model_keys.tensors.items() if name.startswith(prefix)}
    names = _saved_names(module, {name.removeprefix(prefix): tensor for name, tensor in tensors.items()})
    adapter = {
        prefix + start + saved: prefix + name for saved, name in names.items() for start in ("", _WRAPPED)
    }
    declared.moved = {
        key: adapter[key] for key in entries if key not in tensors and adapter.get(key, key) not in entries
    }
    accounted = {*adapter.values(), *entries}
    base = {name: shape_of(x) for name, x in tensors.items() if not x.requires_grad and name not in accounted}
    strangers = {shape_of(node) for key, node in entries.items() if key not in tensors and key not in adapter}
    # Only an adapter's file may lack the base, and not one that may hold some of it under other names.
    if declared.moved and strangers.isdisjoint(base.values()):
        declared.optional = set(base)
    return declared


def _saved_names(module: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The model's name for each key that `save_pretrained` would write for the adapter in use."""
    active = module.active_adapters if len(module.peft_config) > 1 else list(module.peft_config)
    (adapter,) = active() if callable(active) else active
    stand_ins = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
    names = {id(tensor): name for name, tensor in stand_ins.items()}
    saved = sys.modules["peft"].get_peft_model_state_dict(
        module, state_dict=dict(stand_ins), adapter_name=adapter, save_embedding_layers=False
    )
    # This is a copy of what the prompt's encoder gives. It has a place only if that encoder is just a table.
    if saved.pop("prompt_embeddings", None) is not None:
        tables = [x for name, x in stand_ins.items() if name.startswith(f"prompt_encoder.{adapter}.")]
        saved |= {"prompt_embeddings": tables[0]} if len(tables) == 1 else {}
    return {key: names[id(tensor)] for key, tensor in saved.items()}
