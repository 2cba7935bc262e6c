"""Naming the differences that no renaming can mend, as one side computes its weights from other tensors."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from .._matching.comparison import Comparison
from .._matching.patterns import fold


class _Form(NamedTuple):
    """One way to keep weights, and what to do if only the file or only the model has it."""

    name: str
    keys: str  # a pattern for the keys that give it away
    if_in_file: str
    if_in_model: str = "Load the checkpoint first, and apply that to the model afterwards."
    keeps_weight: bool = False  # whether the layer's own weight loads all the same


_REMOVE = "torch.nn.utils.parametrize.remove_parametrizations(layer, 'weight')"
_FORMS = [
    _Form(
        "an unmerged LoRA adapter",
        r"lora_(A|B|up|down|embedding_[AB])(\.|$)",
        "Build the model with the same adapter, load, and then merge it, as with PEFT's merge_and_unload().",
        "Load the checkpoint first, and add the adapter afterwards.",
        keeps_weight=True,
    ),
    _Form(
        "pruning",
        r"(weight|bias)_mask$",
        "Call torch.nn.utils.prune.identity(layer, 'weight') on each of those layers, load, and then call "
        "prune.remove(layer, 'weight').",
    ),
    _Form(
        "spectral norm",
        r"weight_u$",
        "Call torch.nn.utils.spectral_norm(layer) on each of those layers, load, and then call "
        "torch.nn.utils.remove_spectral_norm(layer).",
        "Load the checkpoint first, and apply that afterwards. It rescales the weights, so the outputs will change.",
    ),
    _Form(
        "spectral norm",
        r"parametrizations\.\w+\.0\._u$",
        "Call torch.nn.utils.parametrizations.spectral_norm(layer) on each of those layers, load, call model.eval(), "
        f"and then call {_REMOVE}.",
        "Load the checkpoint first, and apply that afterwards. It rescales the weights, so the outputs will change.",
    ),
    _Form(
        "weight norm",
        r"weight_g$|parametrizations\.weight\.original0$",
        "Call torch.nn.utils.parametrizations.weight_norm(layer) on each of those layers, load, and then call "
        f"{_REMOVE}.",
    ),
    _Form(
        "quantization",
        r"_packed_(params|weight)|_all_weight_values|zero_point$|weight_scale|qweight$",
        "Quantize the model as the saved one was, and then load. For a float model, use the checkpoint from before "
        "quantization.",
        "Load the checkpoint into the float model, and quantize that afterwards.",
    ),
    _Form(
        "observers for quantization",
        r"fake_quant|activation_post_process",
        "Prepare the model for quantization as the saved one was, and then load.",
        "Load the checkpoint into the float model, and prepare that for quantization afterwards.",
        keeps_weight=True,
    ),
]
_FOLD = "torch.nn.utils.fusion.fuse_conv_bn_eval(conv, norm)"


def explain(c: Comparison) -> tuple[str, bool] | None:
    """What one side has and the other lacks, with the steps to take. The flag says whether the weights load."""
    for form in _FORMS:
        in_file, in_model = (
            list(filter(re.compile(form.keys).search, keys)) for keys in (c.unexpected, c.missing)
        )
        # If the form replaces a weight, the other side has that weight left over.
        if bool(in_file) != bool(in_model) and (
            form.keeps_weight or c.mismatched or (c.missing and c.unexpected)
        ):
            side, steps = ("file", form.if_in_file) if in_file else ("model", form.if_in_model)
            return (
                f"Only the {side} has {form.name} ({_folded(in_file or in_model)}). {steps}",
                form.keeps_weight,
            )
    in_file, in_model = (
        [key for key in keys if key.endswith("running_var")] for keys in (c.unexpected, c.missing)
    )
    if in_file and not in_model and _has_plain_convolutions(c.model):
        return (
            f"Only the file has BatchNorm ({_folded(in_file)}). If the model has it folded into its convolutions, load "
            f"into the model with BatchNorm, call eval(), and fold each pair with {_FOLD}.",
            True,
        )
    if in_model and not in_file and _has_plain_convolutions(c.file):
        return (
            f"Only the model has BatchNorm ({_folded(in_model)}). If the file has it folded into its convolutions, "
            f"call model.eval(), replace each pair by {_FOLD}, and then load.",
            True,
        )
    return None


def _has_plain_convolutions(shapes: dict[str, tuple[int, ...] | None]) -> bool:
    return any(
        len(shape or ()) > 1 and key.removesuffix("weight") + "bias" in shapes
        for key, shape in shapes.items()
    )


def _folded(keys: Collection[str]) -> str:
    return ", ".join(fold(keys, 2))
