"""A checkpoint plugin for Lightning: `Trainer(plugins=[PortableCheckpointIO()])`."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import traceback
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn
from typing_extensions import override

from ._building.trust import with_classes
from ._core.errors import import_extra
from ._load import load
from ._patching.respelling import mends_wrappers, respelled
from ._save.api import save
from ._state import wrappers
from ._storage import remote
from ._storage.opening import is_url

__all__ = ["PortableCheckpointIO"]

# `lightning` and `pytorch_lightning` each have a copy of these classes, and each Trainer accepts only its own.
_HOMES = {"lightning": "lightning.fabric", "lightning_fabric": "lightning_fabric"}
_packages = [home for name, home in _HOMES.items() if importlib.util.find_spec(name)] or ["lightning.fabric"]
_plugins = [import_extra(f"{package}.plugins", "lightning", "PortableCheckpointIO") for package in _packages]
_HYPERPARAMETERS = [
    importlib.import_module(f"{package}.utilities.data").AttributeDict for package in _packages
]
if TYPE_CHECKING:
    from lightning.fabric.plugins import TorchCheckpointIO
else:
    TorchCheckpointIO = _plugins[0].TorchCheckpointIO


_LOADING_METHODS = ("on_load_checkpoint", "load_state_dict")


class PortableCheckpointIO(TorchCheckpointIO):
    """Saves atomically and with checksums, and resumes on any device without running the file's code.

    A child that is compiled or wrapped on only one side resumes too. The files are ordinary, and
    `load_from_checkpoint` opens them by torch's rules, without this plugin. A hyperparameter
    that has `state_dict` and `load_state_dict`, but is no module, is saved as its state.

    Args:
        classes: Classes to trust when resuming, such as those in a callback's state. As in `load`.
        storage_options: For fsspec, if checkpoints are kept at a URL.
    """

    def __init__(self, *, classes: Any = (), storage_options: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._classes = with_classes(classes, _HYPERPARAMETERS)
        self._storage_options = storage_options

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # The weights are a state dict already. A module in it is a hyperparameter, and must come back whole.
        save(checkpoint, path, pickle_modules=True, storage_options=storage_options or self._storage_options)

    @override
    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        checkpoint: dict[str, Any] = load(
            path,
            map_location,
            weights_only=weights_only,
            classes=self._classes,
            storage_options=self._storage_options,
        )
        strategy = _calling_strategy()
        if strategy is not None and not mends_wrappers(strategy.lightning_module, *_LOADING_METHODS):
            # The module's hook may sort out the keys by the model's, and may then change either side's wrappers.
            _respell(checkpoint, strategy.lightning_module)
            strategy.load_model_state_dict = functools.partial(_respell_and_load, strategy)
        return checkpoint

    @override
    def remove_checkpoint(self, path: Any) -> None:
        if not is_url(str(path)):
            return super().remove_checkpoint(path)
        with contextlib.suppress(FileNotFoundError):
            remote.remove(str(path), self._storage_options)  # Lightning's own takes no options
        return None


def _calling_strategy() -> Any:
    """The strategy that has called the plugin, if one has. Lightning hands a plugin only the path."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "load_checkpoint":
            caller = frame.f_locals.get("self")
            if hasattr(caller, "load_model_state_dict") and "load_model_state_dict" not in vars(caller):
                return caller
    return None


def _respell(checkpoint: dict[str, Any], module: nn.Module | None) -> None:
    if module is not None and isinstance(state := checkpoint.get("state_dict"), Mapping):
        checkpoint["state_dict"] = respelled(state, list(wrappers.places(module, loading=True)))


def _respell_and_load(strategy: Any, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the strategy's method once, after the module's `on_load_checkpoint` has run."""
    del strategy.load_model_state_dict
    _respell(checkpoint, strategy.lightning_module)
    return strategy.load_model_state_dict(checkpoint, *args, **kwargs)


for _other in _plugins[1:]:
    _other.TorchCheckpointIO.register(PortableCheckpointIO)
