"""An example input with the fingerprints of a model's outputs on it: making one, and its form in a manifest."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._core import compat
from .._core.errors import CheckpointError, damaged, dotted, listing, quoted, summarised
from .._core.limits import exceeded
from .._core.nests import map_nest, walk_nest
from .._core.tree import KeyPath
from .._formats.checkpoint import as_path
from .._formats.opened import ReadState
from .._state.model_keys import all_tensors
from .._transfer.memory import as_buffer
from .running import SUMS, Fingerprint, Inputs, Outputs, device_of, run, with_values

# The most bytes of an example's tensors. Every reader of the file's manifest has to pass over them.
_LARGEST = 16_000_000
_DEEPEST = 16
_PLAIN = (type(None), bool, int, float, str)


@dataclass
class Example:
    """The inputs of one call of a model, and what each of its layers gave.

    Attributes:
        device: The kind of device that it ran on.
        dtypes: The dtypes of the model's weights, and the classes of those that are quantized.
        is_random: Whether the model drew random numbers.
    """

    inputs: Inputs
    outputs: Outputs
    device: str
    dtypes: list[str]
    is_random: bool

    def inputs_for(self, model: nn.Module) -> Inputs:
        """The inputs for a model that may have another floating type than the saved one."""
        first = next((x.dtype for x in model.parameters() if x.is_floating_point()), None)
        if first is None or dtypes_of(model) == self.dtypes:
            return self.inputs

        def cast(_: KeyPath, value: Any) -> Any:
            is_of_the_weights = isinstance(value, Tensor) and compat.dtype_name(value.dtype) in self.dtypes
            return value.to(first) if is_of_the_weights else value

        return Inputs(*map_nest(cast, tuple(self.inputs)))


def device_name(model: nn.Module) -> str:
    device = device_of(model)
    name_of = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return device.type if name_of is None else f"{device.type} {name_of(device)}"


def dtypes_of(model: nn.Module) -> list[str]:
    weights = (x for x in model.parameters() if x.is_floating_point() or compat.has_dispatch(x))
    return sorted(
        {type(x).__name__ if compat.has_dispatch(x) else compat.dtype_name(x.dtype) for x in weights}
    )


def obstacle(model: nn.Module) -> str | None:
    """Why a model cannot be run on an example."""
    for tensor in all_tensors(model):
        if compat.is_dtensor(tensor):
            return "the model is sharded"
        if compat.holds_no_data(tensor):
            return "some of the model's tensors are on meta, or have no values yet"
    return None


def by_module(example: Any, modules: Mapping[KeyPath, nn.Module]) -> dict[KeyPath, Any]:
    """The caller's `example`, by the path of the module that it is for."""
    if () in modules:
        return {(): example}
    given = (
        {as_path(name): inputs for name, inputs in example.items()} if isinstance(example, Mapping) else {}
    )
    if not given or not given.keys() <= modules.keys():
        raise CheckpointError(
            'example needs the module itself, and not its state dict. For a dict, name each module: example={"model": '
            f"x}}. The modules here are: {listing(list(map(dotted, modules))) or 'none'}."
        )
    return given


def record(model: nn.Module, example: Any, dtype: torch.dtype | None, written: Any) -> dict[str, Any]:
    """Run a model on the caller's example, and return the record for a manifest.

    Those of its weights that are in the nest `written` are rounded to `dtype`, as they will be in the file.
    """
    if why := obstacle(model):
        return {"skipped": why}
    if isinstance(example, Mapping):
        inputs = Inputs((), dict(example))
    else:
        inputs = Inputs(tuple(example) if isinstance(example, tuple) else (example,), {})
    tensors = (value for _, value in walk_nest(tuple(inputs)) if isinstance(value, Tensor))
    if (nbytes := sum(tensor.numel() * tensor.itemsize for tensor in tensors)) > _LARGEST:
        raise CheckpointError(
            f"example has {nbytes / 1e6:,.0f} MB of tensors, and may have {_LARGEST / 1e6:.0f}. One sample is enough."
        )
    encoded = _encoded(tuple(inputs), 0)
    cast = {x.data_ptr() for x in _floats_in(written)} if dtype else ()
    floats = (
        (x for x in _floats_in(model.state_dict(keep_vars=True)) if x.data_ptr() in cast) if dtype else ()
    )
    try:
        with with_values({x: x.detach().to(dtype).to(x.dtype) for x in floats if x.dtype != dtype}):
            outputs, is_random = run(model, inputs)
    except Exception as error:
        raise CheckpointError(
            f"{type(model).__name__} failed on the example ({summarised(error)}). Pass a tensor, a tuple of "
            "arguments or a dict of keywords that the model can be called with."
        ) from error
    return {
        "inputs": encoded,
        "outputs": {
            path: [
                [x.name, x.shape, x.is_exact, *(float(f"{n:.8g}") for n in (x.norm, *x.sums))] for x in each
            ]
            for path, each in outputs.items()
        },
        "device": device_name(model),
        "dtypes": dtypes_of(model),
        "is_random": is_random,
    }


def _floats_in(nest: Any) -> Iterator[Tensor]:
    return (
        x
        for _, x in walk_nest(nest)
        if isinstance(x, Tensor) and compat.has_memory(x) and x.is_floating_point()
    )


def _encoded(value: Any, depth: int) -> Any:
    """A scalar stands for itself. Anything else is a list that starts with its kind."""
    if depth > _DEEPEST:
        raise CheckpointError("example is nested too deeply, or contains itself.")
    if type(value) is float and not math.isfinite(value):
        return ["float", str(value)]
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor) and compat.has_dense_values(value):
        copy = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        return [
            "tensor",
            compat.dtype_name(copy.dtype),
            list(copy.shape),
            base64.b64encode(as_buffer(copy, copy.nbytes)).decode(),
        ]
    if type(value) in (list, tuple):
        return [type(value).__name__, *(_encoded(item, depth + 1) for item in value)]
    if isinstance(value, Mapping) and all(type(key) is str for key in value):
        return ["dict", *([key, _encoded(item, depth + 1)] for key, item in value.items())]
    raise CheckpointError(
        f"example holds a {quoted(type(value).__name__)}. It may hold only dense tensors, numbers, text, and lists, "
        "tuples and dicts of those."
    )


def parse(saved: Mapping[str, Any], context: ReadState) -> Example:
    """An example from its record in a file."""
    try:
        args, kwargs = _decoded(saved["inputs"], 0, context)
        outputs = {
            path: [_fingerprint(*each) for each in tensors] for path, tensors in saved["outputs"].items()
        }
        if "" not in outputs:
            raise ValueError("the model's own output is missing")
        dtypes = list(map(str, saved["dtypes"]))
        return Example(
            Inputs(tuple(args), dict(kwargs)), outputs, str(saved["device"]), dtypes, bool(saved["is_random"])
        )
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise damaged("its example cannot be read") from error


def _fingerprint(name: Any, shape: Any, is_exact: Any, *numbers: Any) -> Fingerprint:
    norm, *sums = map(float, numbers)
    if len(sums) != SUMS or len(shape) > 64 or not all(map(math.isfinite, (norm, *sums))):
        raise ValueError("a fingerprint is malformed")
    return Fingerprint(str(name), tuple(map(int, shape)), bool(is_exact), norm, tuple(sums))


def _decoded(value: Any, depth: int, context: ReadState) -> Any:
    context.count(1)
    if depth > min(_DEEPEST, context.limits.depth):
        raise exceeded(context.limits, "depth", "its example is nested too deeply")
    if type(value) in _PLAIN:
        return value
    kind, *parts = value
    if kind == "float":
        return float(*parts)
    if kind == "dict":
        return {str(key): _decoded(item, depth + 1, context) for key, item in parts}
    if kind != "tensor":
        return {"list": list, "tuple": tuple}[kind](_decoded(item, depth + 1, context) for item in parts)
    dtype, shape, data = compat.DTYPES[parts[0]], tuple(map(int, parts[1])), base64.b64decode(parts[2])
    # An empty tensor takes no bytes, and could still make a model allocate by its other sizes.
    size = math.prod(max(1, length) for length in shape[:64]) * dtype.itemsize
    is_sound = len(shape) <= 64 and min(shape, default=0) >= 0 and dtype not in compat.QUANTIZED
    if not is_sound or size > _LARGEST or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError("a tensor does not fit its shape")
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    as_buffer(tensor, len(data))[:] = data
    return tensor
