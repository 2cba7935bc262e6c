"""torch's two parallel wrappers, made to stand in for the model that they hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import gather
from torch.nn.parallel.scatter_gather import scatter_kwargs

from .._core import compat
from .._core.errors import CheckpointError
from . import replicas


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
            replicas.repair(module, replica, torch.device(self.src_device_obj.type, index))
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
