"""torch's two parallel wrappers, made to stand in for the model that they hold.

Each of `DataParallel`'s replicas is made to use its own weights, and a warning names whatever prevents that.
"""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import gather
from torch.nn.parallel.scatter_gather import scatter_kwargs

from .._core import compat
from .._core.errors import CheckpointError
from .._core.nests import members, rebuilt
from .._state import closures, wrappers

_LONGEST = 1024  # a longer container is data, such as a vocabulary, and is not searched on every forward


class _Forwarding(nn.Module):
    """A wrapper that reads from its model, and sets on its model, any attribute that it lacks itself."""

    module: Any

    def _start_forwarding(self) -> None:
        self.training = self.module.training
        vars(self)["_forwarding"] = True
        if hasattr(self.module, "dim"):  # a common name in models; the wrapper's is always 0
            vars(self).pop("dim", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy is built as the original was: the attributes that torch's code sets are the wrapper's own.
        own = {name: value for name, value in state.items() if name != "_forwarding"}
        super().__setstate__(own)  # type: ignore[no-untyped-call]
        vars(self)["_forwarding"] = True

    def _forwards(self, name: str) -> bool:
        own = name == "module" or name in vars(self) or hasattr(type(self), name)
        return "_forwarding" in vars(self) and not own

    def _check_change(self, name: str, value: Any) -> None:
        """Refuse a change to the model that the wrapper would not survive."""

    def __getattr__(self, name: str) -> Any:
        if self._forwards(name) and not name.startswith("__"):
            return getattr(self.module, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._forwards(name):
            self._check_change(name, value)
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._forwards(name):
            self._check_change(name, None)
            delattr(self.module, name)
        else:
            super().__delattr__(name)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self.module.register_buffer(name, tensor, persistent)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._check_change(name, param)
        self.module.register_parameter(name, param)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._check_change(name, module)
        self.module.add_module(name, module)


class DataParallel(_Forwarding, nn.DataParallel):  # type: ignore[type-arg]
    """`torch.nn.DataParallel` whose replicas use their own weights."""

    def __init__(self, module: nn.Module, devices: Sequence[torch.device]) -> None:
        super().__init__(module, [device.index for device in devices])
        self._start_forwarding()

    def replicate(self, module: nn.Module, device_ids: Sequence[Any]) -> list[nn.Module]:
        copies: list[nn.Module] = super().replicate(module, device_ids)
        for replica, index in zip(copies, device_ids):
            repair(module, replica, torch.device(self.src_device_obj.type, index))
        return copies

    def scatter(
        self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[Any]
    ) -> Any:
        return scatter_kwargs(inputs, kwargs, device_ids, dim=vars(self).get("dim", 0))

    def gather(self, outputs: Any, output_device: Any) -> Any:
        return gather(outputs, output_device, dim=vars(self).get("dim", 0))


class DistributedDataParallel(_Forwarding, nn.parallel.DistributedDataParallel):
    """`torch.nn.parallel.DistributedDataParallel` on one device."""

    def __init__(self, module: nn.Module, device: torch.device, **kwargs: Any) -> None:
        super().__init__(module, device_ids=None if device.index is None else [device], **kwargs)
        self._start_forwarding()

    def _forwards(self, name: str) -> bool:
        return name not in compat.DDP_LATE_ATTRIBUTES and super()._forwards(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "logger" and "_forwarding" in vars(self):  # a common name in models
            raise CheckpointError(
                'DistributedDataParallel needs its own "logger". Set unwrap(model).logger instead.'
            )
        super().__setattr__(name, value)

    def _check_change(self, name: str, value: Any) -> None:
        old = getattr(self.module, name, None)
        if old is not value and any(isinstance(item, (nn.Module, nn.Parameter)) for item in (old, value)):
            raise CheckpointError(
                f'"{name}" cannot be replaced or added under DistributedDataParallel: its gradients would not '
                "be averaged, and the ranks would train apart. Change unwrap(model), then wrap it again."
            )


def repair(original: nn.Module, replica: nn.Module, device: torch.device) -> None:
    """A replica starts as a shallow copy, so whatever is not a registered member is still the original's."""
    pairs = list(zip(original.modules(), replica.modules(), strict=True))
    own: dict[int, Any] = {}
    for source, twin in pairs:
        compat.restore_replica_parameters(twin)
        own[id(source)] = twin
        copies = {name: tensor for name, tensor, _ in compat.own_tensors(twin)}
        own |= {id(tensor): copies[name] for name, tensor, _ in compat.own_tensors(source) if name in copies}
    for _, twin in pairs:
        if not isinstance(twin, torch.jit.ScriptModule):
            attributes = vars(twin)
            for name, value in attributes.items():
                if name not in compat.REPLICA_TABLES:
                    attributes[name] = follow(value, own, device)


def follow(value: Any, own: dict[int, Any], device: torch.device, depth: int = 4) -> Any:
    """`value` with what `own` maps replaced, and its tensors on `device`. The same object if nothing changes."""
    if id(value) in own:
        return own[id(value)]
    if isinstance(value, Tensor):
        return value if value.is_meta else own.setdefault(id(value), value.to(device))
    if isinstance(value, types.MethodType) and id(value.__self__) in own:
        return types.MethodType(value.__func__, own[id(value.__self__)])
    if depth == 0:
        return value
    if isinstance(value, functools.partial):
        parts = (value.func, value.args, value.keywords)
        func, args, keywords = followed = follow(parts, own, device, depth)
        return value if followed is parts else functools.partial(func, *args, **keywords)
    if isinstance(value, (dict, list, tuple)) and 0 < len(value) <= _LONGEST:
        changes = {
            key: new for key, old in members(value) if (new := follow(old, own, device, depth - 1)) is not old
        }
        return rebuilt(value, changes) if changes else value
    return value


def hazards(model: nn.Module) -> list[str]:
    """What `repair` cannot mend, each with the way out."""
    parts = {id(item) for item in (*model.modules(), *model.parameters(), *model.buffers())}
    found = {}
    for module, prefix, *_ in wrappers.places(model):
        hooks = [(t, hook) for t in compat.FORWARD_HOOK_TABLES for hook in vars(module).get(t, {}).values()]
        for name, value in [*vars(module).items(), *hooks]:
            is_hook = name in compat.FORWARD_HOOK_TABLES
            what = prefix + name
            if is_hook:
                label = getattr(value, "__name__", type(value).__name__)
                what = f"the hook {label} on {prefix[:-1] or 'the model'}"
            if isinstance(value, nn.Module) or (is_hook and isinstance(value, dict)):
                continue
            if name not in compat.REPLICA_TABLES and _reaches(value, parts):
                found[what] = (
                    "holds on to a part of the original model (make it a method, or pass the module in)"
                )
            elif is_hook and closures.writes_shared_state(value, owner_is_shared=_is_foreign(value, parts)):
                found[what] = "writes to state that all replicas share (return the value from forward)"
    return [f"{what} {why}" for what, why in found.items()]


def _reaches(value: Any, parts: set[int], depth: int = 3, *, followed: bool = True) -> bool:
    """Whether an attribute leads to the original model by a way that `follow` does not take."""
    if (
        id(value) in parts
        or id(getattr(value, "__self__", None) if type(value) is types.MethodType else None) in parts
    ):
        return not followed or any(
            id(item) in parts for item in closures.captured(value) if type(value) is types.MethodType
        )
    if depth == 0 or isinstance(value, (str, int, float, type, Tensor, types.ModuleType, nn.Module)):
        return False
    if isinstance(value, (dict, list, tuple)):
        items = itertools.islice(value.values() if isinstance(value, dict) else value, _LONGEST)
        return any(_reaches(item, parts, depth - 1, followed=followed) for item in items)
    if any(id(item) in parts for item in closures.captured(value)):
        return True
    return _reaches(getattr(value, "__dict__", None), parts, depth - 1, followed=False)


def _is_foreign(hook: Any, parts: set[int]) -> bool:
    """Whether the hook is a method of, or itself, an object that is not replicated."""
    if isinstance(hook, types.MethodType):
        return id(hook.__self__) not in parts
    return not isinstance(hook, (types.FunctionType, functools.partial)) and not type(
        hook
    ).__module__.startswith("torch.")
