"""Running a model on an example without leaving a trace, and taking a fingerprint of each layer's output."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import compat
from .._core.errors import dotted
from .._core.nests import map_nest, walk_nest
from .._state import wrappers
from .isolation import in_full_precision, put_back, seeded

SUMS = 8
_COLUMNS = 256
_MOST_TENSORS = 4  # of one layer's output. The rest are usually caches.
_MOST_OF_THE_MODEL = 64  # of the model's own output


class Inputs(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Fingerprint(NamedTuple):
    """A tensor in a few numbers. The sums are of its values under fixed signs, so they show any change of them."""

    name: str  # its keys, if the output is a dict
    shape: tuple[int, ...]
    is_exact: bool  # whether its values are integers
    norm: float
    sums: tuple[float, ...]


# By the path of each layer that ran, in the order in which they finished: the tensors that its first call returned.
Outputs = dict[str, list[Fingerprint]]
# Is given a layer's path before its first call, and a function that gives its output on those inputs.
Visitor = Callable[[str, Callable[[], list[Fingerprint]]], None]


class Run(NamedTuple):
    """The result of running a model once."""

    outputs: Outputs
    is_random: bool  # whether the model drew random numbers


def fingerprints(output: Any, most: int = _MOST_TENSORS) -> list[Fingerprint]:
    if dataclasses.is_dataclass(output) and not isinstance(output, dict):
        output = vars(output)
    tensors = ((path, x) for path, x in walk_nest(output) if isinstance(x, Tensor) and compat.has_memory(x))
    return [
        _fingerprint(dotted(path) if isinstance(output, dict) else "", tensor)
        for path, tensor in itertools.islice(tensors, most)
    ]


def _fingerprint(name: str, tensor: Tensor) -> Fingerprint:
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1).float()
    numbers = _norm_and_sums(flat)
    if not all(map(math.isfinite, numbers)):  # a mask, or a model that has diverged
        numbers = _norm_and_sums(flat.nan_to_num(-1e4).clamp(-1e4, 1e4))
    is_exact = not (tensor.is_floating_point() or tensor.is_complex())
    return Fingerprint(name, tuple(tensor.shape), is_exact, numbers[0], tuple(numbers[1:]))


def _norm_and_sums(flat: Tensor) -> list[float]:
    """The values are laid out as a matrix. Each one's sign is that of its row times that of its column."""
    rows, rest = divmod(len(flat), _COLUMNS)
    signs = _signs(1 << (_COLUMNS + rows).bit_length(), flat.device)
    sums = flat[rows * _COLUMNS :] @ signs[:rest]
    if rows:
        by_row = flat[: rows * _COLUMNS].view(rows, _COLUMNS) @ signs[:_COLUMNS]
        sums += (by_row * signs[_COLUMNS : _COLUMNS + rows]).sum(0)
    return [math.sqrt(float(flat @ flat)), *sums.tolist()]


@functools.lru_cache(maxsize=16)
def _signs(count: int, device: torch.device) -> Tensor:
    """Rows of 1 and -1, from a hash of their positions. They are the same on any machine, with any torch."""
    with torch.inference_mode(False):
        bits = torch.arange(1, count * SUMS + 1, device="cpu")
        for _ in range(3):
            bits = (bits ^ (bits >> 16)) * 0x45D9F3B & 0xFFFFFFFF
        return ((bits >> 20 & 1) * 2 - 1).view(count, SUMS).to(device, torch.float32)


def distance(ours: list[Fingerprint], theirs: list[Fingerprint], *, exact_too: bool = True) -> float | None:
    """About the largest relative error between two outputs. None if they have nothing to compare."""
    found = []
    for a, b in _paired(ours, theirs):
        if math.prod(a.shape) != math.prod(b.shape):
            found.append(math.inf)
        elif exact_too or not (a.is_exact or b.is_exact):
            error = math.dist(a.sums, b.sums) / math.sqrt(SUMS)
            found.append(error / max(a.norm, b.norm, sys.float_info.min))
    return max(found, default=None)


def _paired(ours: list[Fingerprint], theirs: list[Fingerprint]) -> list[tuple[Fingerprint, Fingerprint]]:
    """By their keys, or if they share none, in order. Beside shared keys, a tensor of the same shape may be renamed."""
    by_name = {each.name: each for each in theirs if each.name}
    named = [(each, by_name[each.name]) for each in ours if each.name in by_name]
    shared = {each.name for each, _ in named}
    rest = zip(*([each for each in side if each.name not in shared] for side in (ours, theirs)))
    return named + [(a, b) for a, b in rest if not named or a.shape == b.shape]


def device_of(model: nn.Module) -> torch.device:
    """Where the model takes its inputs: on the device of its first tensor."""
    tensors = (tensor for each in (model.parameters(), model.buffers()) for tensor in each)
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def run(
    model: nn.Module,
    inputs: Inputs,
    *,
    noise: float = 0,
    twice: bool = False,
    visit: Visitor | None = None,
    swapped: Collection[Tensor] = (),
) -> Run:
    """Call the model once.

    Args:
        noise: A relative error to add to each layer's output, as rounding would.
        twice: Whether to call the model once before, so that it has the state that a call leaves.
        visit: Is called before each layer first runs.
        swapped: Tensors whose memory the caller will put back, and that `visit` may give other values.
    """
    model, outputs = wrappers.peel(model), Outputs()
    device = device_of(model)

    def copied_inputs() -> Any:
        return map_nest(lambda _, x: x.to(device, copy=True) if isinstance(x, Tensor) else x, tuple(inputs))

    visited, is_paused = set[str](), False

    def after(path: str, module: nn.Module, _: Any, output: Any) -> Any:
        if (
            noise
            and isinstance(output, Tensor)
            and output.is_floating_point()
            and not compat.children(module)
        ):
            output = _with_noise(output, noise)
        if path not in outputs and not is_paused:
            outputs[path] = fingerprints(output)
        return output

    def before(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal is_paused
        if visit is not None and path not in visited and not is_paused:
            visited.add(path)
            is_paused = True
            visit(path, lambda: fingerprints(module(*args, **kwargs)))
            is_paused = False

    with put_back(model, swapped), seeded(device) as has_drawn, in_full_precision(device), torch.no_grad():
        if twice:
            with seeded(device):
                args, kwargs = copied_inputs()
                model(*args, **kwargs)
            for value in (value for module in model.modules() for value in vars(module).values()):
                if isinstance(value, torch.Generator):  # a copy, which `put_back` has seeded
                    value.manual_seed(0)
        args, kwargs = copied_inputs()
        layers = {
            id(x.module): x for x in reversed(list(wrappers.places(model, loading=True))) if not x.segment
        }
        for module, prefix, *_ in layers.values():
            if prefix and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(functools.partial(after, prefix[:-1]))
                if visit is not None:
                    module.register_forward_pre_hook(functools.partial(before, prefix[:-1]), with_kwargs=True)
        if visit is not None and not compat.children(model):
            before("", model, args, kwargs)
        outputs[""] = fingerprints(model(*args, **kwargs), _MOST_OF_THE_MODEL)
        return Run(outputs, has_drawn())


def _with_noise(tensor: Tensor, noise: float) -> Tensor:
    if not compat.has_memory(tensor):
        return tensor
    errors = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(tensor.numel()), device="cpu")
    return tensor + tensor * (noise * errors).to(tensor)


@contextlib.contextmanager
def with_values(tensors: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Within the block, each of some live tensors has the memory of another. The block may swap in more of them."""
    originals = [(tensor, tensor.data) for tensor in tensors]
    try:
        for tensor, values in tensors.items():
            tensor.data = values
        yield
    finally:
        for tensor, memory in originals:
            tensor.data = memory
