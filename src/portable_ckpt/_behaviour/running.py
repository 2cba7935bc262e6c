"""Running a model on an example without leaving a trace, and taking a fingerprint of each layer's output."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import compat
from .._core.nests import map_nest, walk_nest
from .._state import randomness, wrappers

SUMS = 8
_COLUMNS = 256
_MOST_TENSORS = 4  # of one layer's output. The rest are usually caches.


class Inputs(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Fingerprint(NamedTuple):
    """A tensor in a few numbers. The sums are of its values under fixed signs, so they show any change of them."""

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


def fingerprints(output: Any) -> list[Fingerprint]:
    if dataclasses.is_dataclass(output) and not isinstance(output, dict):
        output = vars(output)
    tensors = (
        value for _, value in walk_nest(output) if isinstance(value, Tensor) and compat.has_memory(value)
    )
    return [_fingerprint(tensor) for tensor, _ in zip(tensors, range(_MOST_TENSORS))]


def _fingerprint(tensor: Tensor) -> Fingerprint:
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1).float()
    numbers = _norm_and_sums(flat)
    if not all(map(math.isfinite, numbers)):  # a mask, or a model that has diverged
        numbers = _norm_and_sums(flat.nan_to_num(-1e4).clamp(-1e4, 1e4))
    is_exact = not (tensor.is_floating_point() or tensor.is_complex())
    return Fingerprint(tuple(tensor.shape), is_exact, numbers[0], tuple(numbers[1:]))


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
    for a, b in zip(ours, theirs):
        if math.prod(a.shape) != math.prod(b.shape):
            found.append(math.inf)
        elif exact_too or not (a.is_exact or b.is_exact):
            error = math.dist(a.sums, b.sums) / math.sqrt(SUMS)
            found.append(error / max(a.norm, b.norm, sys.float_info.min))
    return max(found, default=None)


def device_of(model: nn.Module) -> torch.device:
    """Where the model takes its inputs: on the device of its first tensor."""
    tensors = (tensor for each in (model.parameters(), model.buffers()) for tensor in each)
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def run(
    model: nn.Module,
    inputs: Inputs,
    *,
    noise: float = 0,
    visit: Visitor | None = None,
    swapped: Collection[Tensor] = (),
) -> Run:
    """Call the model once.

    Args:
        noise: A relative error to add to each layer's output, as rounding would.
        visit: Is called before each layer first runs.
        swapped: Tensors whose memory the caller will put back, and that `visit` may give other values.
    """
    model, outputs = wrappers.peel(model), Outputs()
    device = device_of(model)
    args, kwargs = map_nest(
        lambda _, x: x.to(device, copy=True) if isinstance(x, Tensor) else x, tuple(inputs)
    )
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

    with _put_back(model, swapped), _seeded(device) as has_drawn, _in_full_precision(device), torch.no_grad():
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
        outputs[""] = fingerprints(model(*args, **kwargs))
        return Run(outputs, has_drawn())


def _with_noise(tensor: Tensor, noise: float) -> Tensor:
    if not compat.has_memory(tensor):
        return tensor
    errors = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(tensor.numel()), device="cpu")
    return tensor + tensor * (noise * errors).to(tensor)


@contextlib.contextmanager
def _put_back(model: nn.Module, swapped: Collection[Tensor]) -> Iterator[None]:
    """Within the block the model is in eval mode, and is neither parallel nor compiled. Afterwards it is as it was.

    Each module gets copies of its containers, its buffers and its plain tensors, so `forward` may change those.
    """
    copies: dict[int, Any] = {id(tensor): tensor for tensor in swapped}

    def copied(value: Any) -> Any:
        if type(value) is Tensor and id(value) not in copies:
            copies[id(value)] = value.detach().clone()
        elif isinstance(value, (dict, list, set)) and type(value).__module__ in ("builtins", "collections"):
            copies.setdefault(id(value), value.copy())
        return copies.get(id(value), value)

    originals = [(module, dict(vars(module))) for module in model.modules()]
    try:
        for module, attributes in originals:
            if isinstance(module, torch.jit.ScriptModule):  # its attributes are kept in C++
                attributes["training"], module.training = module.training, False
                continue
            # `train()` is not called, as some layers merge their weights there.
            vars(module).update({name: copied(value) for name, value in attributes.items()}, training=False)
            compat.uncompile(module)
            parameters, buffers, children = (vars(module)[name] for name in compat.MEMBER_TABLES)
            buffers.update({name: copied(buffer) for name, buffer in buffers.items()})
            children.update({name: _unwrapped(child) for name, child in children.items()})
            if (
                getattr(module, "max_norm", None) and "weight" in parameters
            ):  # an embedding rescales its rows in place
                parameters["weight"] = nn.Parameter(parameters["weight"].detach().clone())
        yield
    finally:
        for module, attributes in originals:
            if isinstance(module, torch.jit.ScriptModule):
                module.training = attributes["training"]
            else:
                vars(module).clear()
                vars(module).update(attributes)


def _unwrapped(child: nn.Module | None) -> nn.Module | None:
    return child if child is None else wrappers.peel(child)


@contextlib.contextmanager
def _seeded(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Within the block all generators start from one seed. Yields a function that says whether any has been used."""
    backend = None if device.type == "cpu" else getattr(torch, device.type, None)
    backend = backend if hasattr(backend, "get_rng_state") else None

    def states() -> tuple[dict[str, Any], list[int]]:
        return randomness.host_generators(), backend.get_rng_state(device).tolist() if backend else []

    on_host, on_device = states()
    try:
        random.seed(0)
        torch.default_generator.manual_seed(0)
        if "numpy" in on_host:
            sys.modules["numpy"].random.seed(0)
        if backend:
            backend.set_rng_state(torch.Generator(device).manual_seed(0).get_state(), device)
        seeded = states()
        yield lambda: states() != seeded
    finally:
        randomness.set_host_generators(on_host)
        if backend:
            backend.set_rng_state(torch.tensor(on_device, dtype=torch.uint8, device="cpu"), device)


@contextlib.contextmanager
def _in_full_precision(device: torch.device) -> Iterator[None]:
    has_autocast = torch.amp.is_autocast_available(device.type)
    with (
        compat.without_tf32(),
        torch.autocast(device.type, enabled=False) if has_autocast else contextlib.nullcontext(),
    ):
        yield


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
