"""What a model holds and how each part of it is loaded, under names without wrappers."""

from __future__ import annotations

import traceback
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .._core import compat
from .._core.tree import Ref, Shape, TensorRef
from . import closures, wrappers


def shape_of(value: Any) -> Shape | None:
    """The shape that a checkpoint must match. A quantized Linear keeps its weight in a tuple."""
    if type(value) is TensorRef:
        return value.shape
    if type(value) is nn.Parameter:  # the checks below take several times as long
        return None if value.is_nested else tuple(value.shape)
    if isinstance(value, tuple) and value and isinstance(value[0], (Tensor, Ref)):
        value = value[0]
    if isinstance(value, Ref):
        return value.shape
    if isinstance(value, Tensor) and not (nn.parameter.is_lazy(value) or value.is_nested):
        return tuple(value.shape)
    return None


def loose_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Tensors that are plain attributes: neither parameters nor buffers."""
    return ((name, value) for name, value in vars(module).items() if isinstance(value, Tensor))


def all_tensors(root: nn.Module) -> Iterator[Tensor]:
    """Parameters, buffers, tensor attributes, and tensors in an attribute that is a container."""
    for module in root.modules():
        yield from (tensor for _, tensor, _ in compat.own_tensors(module))
        for value in vars(module).values():
            if type(value) in (dict, list, tuple):
                items = value.values() if type(value) is dict else value
                yield from [item for item in items if isinstance(item, Tensor)]
            elif isinstance(value, Tensor):
                yield value


def tensors_of(obj: object) -> Iterable[Tensor]:
    """All the tensors of a module, or a bare tensor. Any other object has none."""
    if isinstance(obj, nn.Module):
        return all_tensors(obj)
    return [obj] if isinstance(obj, Tensor) else []


def overrides_loading(module: nn.Module) -> bool:
    """Whether a load must go through the module's own `load_state_dict`. Not if that method has made the call."""
    if type(module).load_state_dict is nn.Module.load_state_dict and "load_state_dict" not in vars(module):
        return False
    override = getattr(closures.function_of(module.load_state_dict), "__code__", None)
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        if code is override or code.co_name in ("load_state_dict", "_run_override"):
            # A method is given its module. A function that is set on the module may enclose it, or a method of it.
            # The method that `patched` installs has the module as `self`, which is not its first argument.
            names = ["self", *code.co_varnames[:1], *(code.co_freevars if code is override else ())]
            values = map(frame.f_locals.get, names)
            if any((x.__self__ if type(x) is types.MethodType else x) is module for x in values):
                return False
    return True


class ModelKeys:
    """The keys that one model expects, and the tensor or the loading code that each one goes to.

    Attributes:
        tensors: Every parameter and persistent buffer.
        transient: The non-persistent buffers.
        plain: The tensors that torch's own loading code would fill, which need only be copied.
        hooked_modules: The outermost modules with loading code of their own, by prefix. Each loads its subtree.
        positions: For each hooked module, how many of the plain tensors torch would load before it.
        shapes: Every key that the model expects.
        wrapped_keys: The name in torch's state dict of each key that is under a wrapper.
    """

    def __init__(self, model: nn.Module, *, as_one: bool = False) -> None:
        self.model, self.root = model, wrappers.peel(model, loading=True)
        self.places = list(wrappers.places(model, loading=True))
        wrappers.refuse_fsdp1(self.places)
        compat.reshard(place.module for place in self.places)
        self.tensors: dict[str, Tensor] = {}
        self.transient: dict[str, Tensor] = {}
        self.plain: dict[str, Tensor] = {}
        self.hooked_modules: dict[str, nn.Module] = {}
        self.positions: dict[str, int] = {}
        self.shapes: dict[str, Shape | None] = {}
        self.packed: set[str] = set()  # quantized weights, whose modules accept any shape in silence
        self.wrapped_keys: dict[str, str] = {}
        self.overridden = overrides_loading(self.root)  # torch calls only the root's override
        if as_one or self.overridden:
            self.hooked_modules[""], self.positions[""] = self.root, 0
        inside = "" if self.hooked_modules else None
        for module, prefix, wrapped, full, segment in self.places:
            if inside is None or not full.startswith(inside):
                inside = None
                if segment is None and compat.has_loading_code(module):
                    self.hooked_modules[prefix], self.positions[prefix], inside = (
                        module,
                        len(self.plain),
                        full,
                    )
            for name, tensor, persistent in compat.own_tensors(module):
                key = prefix + name
                if wrapped != prefix:
                    self.wrapped_keys[key] = wrapped + name
                if not persistent:
                    self.transient[key] = tensor
                    continue
                self.tensors[key], self.shapes[key] = tensor, shape_of(tensor)
                if inside is None:
                    self.plain[key] = tensor
        for prefix, module in self.hooked_modules.items():
            for name, value in self.current_state(module).items():
                if (key := prefix + name) not in self.tensors:
                    first = value[0] if isinstance(value, tuple) and value else value
                    self.shapes[key] = shape_of(value)
                    if isinstance(first, Tensor) and first.is_quantized:
                        self.packed.add(key)

    @staticmethod
    def current_state(module: nn.Module) -> dict[str, Any]:
        try:
            return wrappers.bare_state_dict(module, loading=True)
        except Exception:  # `get_extra_state` may need values, which a model on meta does not have
            return {}

    def current_versions(self, prefix: str) -> dict[str, Any]:
        """The `_metadata` that a hooked module would save."""
        versions = getattr(self.current_state(self.hooked_modules[prefix]), compat.METADATA, {})
        return {(prefix + path).rstrip("."): entry for path, entry in versions.items()}

    def on_meta(self) -> dict[str, Tensor]:
        """The tensors that have no values yet."""
        found = {key: t for key, t in (self.tensors | self.transient).items() if t.is_meta}
        if found:
            for place in self.places:
                own = wrappers.own_names(place.module)
                for name, tensor in loose_tensors(place.module):
                    derived = {name + "_g", name + "_orig"} & own  # weight_norm and its kin recompute it
                    if tensor.is_meta and not derived:
                        found[place.prefix + name] = tensor
        return found
