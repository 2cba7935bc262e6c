"""Hugging Face's accelerate."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from .._core import compat
from .._state import wrappers
from .._state.model_keys import ModelKeys


def offloaded(model_keys: ModelKeys) -> Iterator[str]:
    """The keys whose tensors are only placeholders: a hook puts the real weights in before each forward."""
    for module, prefix, *_ in model_keys.places:
        if any(getattr(hook, "offload", False) is True for hook in _hooks(module)):
            for inner in wrappers.places(module, loading=True):  # one hook may serve a whole block
                for name, tensor, persistent in compat.own_tensors(inner.module):
                    if persistent and tensor.is_meta:
                        yield prefix + inner.prefix + name


def _hooks(module: nn.Module) -> list[object]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def is_thin_wrapper(obj: object) -> bool:
    """Whether it is what `prepare` makes of an optimizer or a scheduler, which only passes its state on."""
    return type(obj).__module__ in ("accelerate.optimizer", "accelerate.scheduler")
