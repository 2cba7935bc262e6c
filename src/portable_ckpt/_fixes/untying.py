"""The fix for a model that ties parameters which had values of their own in the saved model."""

from __future__ import annotations

from torch import nn

from .._matching.comparison import Comparison
from .._state.model_keys import ModelKeys


def to_untie(model_keys: ModelKeys, c: Comparison) -> list[str]:
    """The parameters to replace by copies, if the file then fits. Their names have the model's wrappers."""
    if c.missing or c.unexpected or c.mismatched.keys() != set(c.contradicting):
        return []
    layers = {place.prefix[:-1]: place.module for place in model_keys.places}

    def layer_of(key: str) -> nn.Module:
        return layers[key.rpartition(".")[0]]

    for name in c.contradicting:
        tensor = model_keys.plain.get(name)
        others = [key for key, other in model_keys.tensors.items() if other is tensor and key != name]
        if type(tensor) is not nn.Parameter or not others:
            return []
        for key in others:
            # A key that the file lacks stays with the others, unless it may belong with this one.
            is_doubtful = key not in c.file and type(layer_of(key)) is type(layer_of(name))
            if is_doubtful or layer_of(key) is layer_of(name):
                return []
    return [model_keys.wrapped_keys.get(name, name) for name in c.contradicting]
