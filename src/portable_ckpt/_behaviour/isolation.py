"""The conditions under which an example runs: eval mode, a fixed seed and full precision, all undone afterwards."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._core import compat
from .._state import randomness, wrappers
from . import methods


@contextlib.contextmanager
def put_back(model: nn.Module, swapped: Collection[Tensor]) -> Iterator[None]:
    """Within the block the model is in eval mode, and is neither parallel nor compiled. Afterwards it is as it was.

    Each module gets copies of its containers, its buffers and its plain tensors, so `forward` may change those.
    """
    copies: dict[int, Any] = {id(tensor): tensor for tensor in swapped}

    def copied(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if type(value) is Tensor:
            copies[id(value)] = value.detach().clone()
        elif isinstance(value, torch.Generator):
            copies[id(value)] = torch.Generator(value.device).manual_seed(0)
        elif isinstance(value, (dict, list, set)) and type(value).__module__ in ("builtins", "collections"):
            copies[id(value)] = copy = value.copy()
            if isinstance(copy, dict):
                copy.update(
                    {key: copied(item) for key, item in copy.items() if isinstance(item, (dict, list))}
                )
        return copies.get(id(value), value)

    originals = [(module, dict(vars(module))) for module in _modules_of(model)]
    try:
        for module, attributes in originals:
            if isinstance(module, torch.jit.ScriptModule):  # its attributes are kept in C++
                attributes["training"], module.training = module.training, False
                continue
            # `train()` is not called, as some layers merge their weights there. Its flags follow `training`.
            cls: type = type(module)
            flags = [name for name in methods.set_by_train(cls) if attributes.get(name) is module.training]
            vars(module).update({name: copied(value) for name, value in attributes.items()})
            vars(module).update(dict.fromkeys(["training", *flags], False))
            compat.uncompile(module)
            parameters, buffers, children = (vars(module)[name] for name in compat.MEMBER_TABLES)
            buffers.update({name: copied(buffer) for name, buffer in buffers.items()})
            children.update({name: _unwrapped(child) for name, child in children.items()})
            rescales = getattr(module, "max_norm", None)  # an embedding does that to its rows in place
            for name, weight in parameters.items():
                if (
                    weight is not None
                    and id(weight) not in copies
                    and (rescales or methods.may_write(cls, name))
                ):
                    parameters[name] = nn.Parameter(weight.detach().clone(), weight.requires_grad)
        yield
    finally:
        for module, attributes in originals:
            if isinstance(module, torch.jit.ScriptModule):
                module.training = attributes["training"]
            else:
                vars(module).clear()
                vars(module).update(attributes)


def _modules_of(model: nn.Module) -> Collection[nn.Module]:
    """All its modules, with those that it keeps in plain lists."""
    lists = (value for module in model.modules() for value in vars(module).values() if type(value) is list)
    listed = (item for items in lists if items and isinstance(items[0], nn.Module) for item in items)
    roots = (model, *(item for item in listed if isinstance(item, nn.Module)))
    return {id(module): module for root in roots for module in root.modules()}.values()


def _unwrapped(child: nn.Module | None) -> nn.Module | None:
    return child if child is None else wrappers.peel(child)


@contextlib.contextmanager
def seeded(device: torch.device) -> Iterator[Callable[[], bool]]:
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
        at_start = states()
        yield lambda: states() != at_start
    finally:
        randomness.set_host_generators(on_host)
        if backend:
            backend.set_rng_state(torch.tensor(on_device, dtype=torch.uint8, device="cpu"), device)


@contextlib.contextmanager
def in_full_precision(device: torch.device) -> Iterator[None]:
    has_autocast = torch.amp.is_autocast_available(device.type)
    with (
        compat.without_tf32(),
        torch.autocast(device.type, enabled=False) if has_autocast else contextlib.nullcontext(),
    ):
        yield
