"""Comparing a model's outputs on an example with the saved ones, layer by layer."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import nn

from .._core.errors import counted, quoted, summarised
from .._matching.comparison import OutputCheck
from .._matching.rules import prefixes
from .example import Example, device_name, dtypes_of, obstacle
from .running import Inputs, Outputs, distance, run

# Relative errors. With other kernels, float32 moves by about 2e-6. 16 bits move by up to 4e-2.
FINE, COARSE = 1e-5, 0.1
_SUBTLE = 1e-2  # a larger difference that is gone by the model's output only shows that a step has moved between layers
_MARGIN = 5  # a difference must be so many times what rounding alone gives in that layer
_MEANINGLESS = 0.5  # other weights give errors of about 1
_PLAIN = {"float16", "bfloat16", "float32", "float64"}


@dataclass(frozen=True)
class LeftOut:
    """The layers of each side whose weights or settings were left out of a load."""

    file: Collection[str] = ()
    model: Collection[str] = ()


def not_checked(why: str) -> OutputCheck:
    return OutputCheck(f"not checked on the example, as {why}")


def precision(example: Example, model: nn.Module) -> tuple[float, float]:
    """The tolerance for this model, and the relative error of one rounding."""
    dtypes = {*example.dtypes, *dtypes_of(model)}
    if not dtypes <= {"float32", "float64"}:
        return COARSE, 2**-9 if "bfloat16" in dtypes else 2**-11
    return (FINE if device_name(model) == example.device else COARSE), 2**-23


def why_not_comparable(example: Example, model: nn.Module) -> str | None:
    if why := obstacle(model):
        return why
    if set(example.dtypes) - _PLAIN != set(dtypes_of(model)) - _PLAIN:
        return "only one of the two models is quantized"
    if example.is_random and (example.device, example.dtypes) != (device_name(model), dtypes_of(model)):
        return "the model draws random numbers, which differ on another device or in another dtype"
    return None


def check(
    model: nn.Module,
    example: Example,
    paths: Mapping[str, str],
    left_out: LeftOut,
    *,
    heads: LeftOut = LeftOut(),
    loaded: Collection[str] = (),
    is_a_part: bool = False,
) -> OutputCheck:
    """Run the model as it is, and find the first layer whose output differs from the saved one.

    Args:
        paths: The model's layer for each layer of the file.
        left_out: No difference counts in these layers, or in any that finishes later.
        heads: The same holds for each of these, provided that it runs after all of the `loaded` layers.
        is_a_part: Whether one model lies inside the other, and so may be meant to get other inputs.
    """
    if why := why_not_comparable(example, model):
        return not_checked(why)
    inputs = example.inputs_for(model)
    try:
        outputs, saved = run(model, inputs).outputs, example.outputs
    except Exception as error:
        return not_checked(f"the model cannot be called with it ({summarised(error)})")
    tolerance, rounding = precision(example, model)
    olds = {new: old for old, new in paths.items() if old in saved}
    olds.setdefault("", "")

    def gap(new: str, old: str) -> float | None:
        return distance(outputs[new], saved[old], exact_too=tolerance == FINE)

    @functools.cache
    def with_rounding() -> Outputs:
        return run(model, inputs, noise=rounding).outputs

    def allowed(new: str, floor: float) -> float:
        """A layer may magnify errors. A second run, with errors like those of rounding, shows by how much."""
        noise = distance(with_rounding().get(new, []), outputs[new]) or 0
        return max(floor, _MARGIN * noise if math.isfinite(noise) else 0)

    def is_beyond(new: str, found: float, floor: float) -> bool:
        return found > floor and found > allowed(new, floor)

    # The whole of one model may be a layer of the other.
    ends = [("", ""), ("", olds[""]), (paths.get("", ""), "")]
    end_gaps = {pair: found for pair in ends if pair[0] in outputs and (found := gap(*pair)) is not None}
    gaps = {new: found for new in outputs if new in olds and (found := gap(new, olds[new])) is not None}
    end = min(end_gaps, key=lambda pair: max(end_gaps[pair], tolerance), default=None)
    if end is not None:
        gaps.pop("", None)
        gaps[end[0]], olds[end[0]] = end_gaps[end], end[1]
    differing = [new for new, found in gaps.items() if is_beyond(new, found, tolerance)]
    has_float_end = end is not None and not any(each.is_exact for each in outputs[end[0]])
    if differing and end is not None and has_float_end and not is_beyond(end[0], end_gaps[end], FINE):
        differing = [new for new in differing if gaps[new] < _SUBTLE]

    last = _first_excused(outputs, left_out.model, heads.model, loaded)
    last_saved = _first_excused(
        saved, left_out.file, heads.file, [olds[new] for new in loaded if new in olds]
    )
    positions, saved_positions = _positions(outputs), _positions(saved)
    counting = [new for new in gaps if positions[new] < last and saved_positions[olds[new]] < last_saved]
    if not differing:
        counting = list(gaps)
    elif (first := next(filter(set(counting).__contains__, differing), None)) is not None:
        if is_a_part and first == next(iter(gaps)):
            return not_checked(
                "its first layer differs, and the saved model may have given that layer other inputs"
            )
        if _keeps_state(model, inputs, first, outputs, tolerance):
            return not_checked(
                "the model keeps state between calls, and the saved one may have had other state"
            )
        return _difference(first, gaps[first], allowed(first, tolerance))
    if not counting:
        return not_checked("no layer with a saved output runs before those that were left out")
    widest = max([tolerance, *(allowed(new, tolerance) for new in counting if gaps[new] > tolerance)])
    if widest > _MEANINGLESS:
        return not_checked("errors as small as those of rounding change the model's outputs completely")
    agreeing = [new for new in counting if gaps[new] <= widest and new != (end or [None])[0]]
    if end is not None and end[0] in counting:
        text = _agreement(end, len(agreeing), widest)
        return OutputCheck(text, has_run=set(outputs), covers_output=True)
    text = f"the example gives the saved outputs in {counted(len(agreeing), 'layer')}, within {widest:.1g}"
    rest = (
        "what was left out, and all that runs after it, is not checked"
        if differing
        else "the model returns no tensor"
    )
    return OutputCheck(f"{text}; {rest}", has_run=set(outputs))


def _keeps_state(model: nn.Module, inputs: Inputs, layer: str, outputs: Outputs, tolerance: float) -> bool:
    """Whether a second call fails, or gives another output in this layer than the first did."""
    try:
        again = run(model, inputs, twice=True).outputs
    except Exception:
        return True
    return (distance(again.get(layer, []), outputs[layer]) or 0) > tolerance


def _agreement(end: tuple[str, str], layers: int, tolerance: float) -> str:
    """`end` has the two layers whose outputs were compared last. One may be a layer inside its model."""
    new, old = end
    text = f"the example gives the saved output{f' at {quoted(new or old)}' if new or old else ''}"
    text += f", and that of {counted(layers, 'layer')}, within {tolerance:.1g}"
    if new or old:
        return f"{text}; the {'' if new else 'saved '}model goes on from there, so the final outputs differ"
    return text


def _difference(layer: str, gap: float, tolerance: float) -> OutputCheck:
    how = (
        f"by {gap:.1g} of its size, where {tolerance:.1g} is allowed"
        if math.isfinite(gap)
        else "in its shape"
    )
    where = (
        f"{quoted(layer)} is the first layer whose output differs" if layer else "the model's output differs"
    )
    cause = "The cause is in that layer, or just before it" if layer else "The cause is after its last layer"
    return OutputCheck(f"{where} on the example, {how}. {cause}.", layer=layer, is_gross=gap > _SUBTLE)


def _positions(outputs: Outputs) -> dict[str, int]:
    return {path: position for position, path in enumerate(outputs)}


def _first_excused(
    outputs: Outputs, left_out: Collection[str], heads: Collection[str], loaded: Collection[str]
) -> int:
    """The position, among the layers as they finished, from which a layer may have seen what was left out."""
    starts: dict[str, int] = {}  # for each module, the position of the first layer in it
    for position, path in enumerate(outputs):
        for prefix in prefixes(f"{path}." if path else ""):
            starts.setdefault(prefix[:-1], position)

    def start(path: str) -> int:
        """The weights of a layer that never ran may be used by a module around it."""
        return next(starts[each[:-1]] for each in reversed(list(prefixes(f"{path}."))) if each[:-1] in starts)

    last_loaded = max((starts[path] for path in loaded if path in starts), default=0)
    last_heads = (at for at in map(start, heads) if at > last_loaded)
    return min((*map(start, left_out), *last_heads), default=len(outputs))
