"""Turning a tree into real objects: tensors, plain data, trusted classes, and `Opaque` for the rest."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from .._core import compat
from .._core.errors import CheckpointError, damaged, listing, needs_trust, printable, summarised
from .._core.limits import exceeded
from .._core.nests import walk_nest
from .._core.opaque import Opaque, ways_to_trust
from .._core.tree import (
    SCALARS,
    Blob,
    CompositeRef,
    Global,
    Instance,
    Ref,
    StorageRef,
    TensorRef,
    TiledRef,
    WrapperRef,
    walk,
)
from .._formats.checkpoint import Checkpoint
from .._formats.opened import Kind
from .._formats.pickling import pickled_modules
from .._formats.pickling.allowed import CLASS_VALUES, CONSTRUCTORS, Deferred, is_allowed
from .._formats.pickling.plain_data import plain_attributes
from .._formats.pickling.torch_values import makes_subclass
from .._transfer.pieces import view_as
from .devices import Placement
from .trust import Trust, torch_layers

# Each step yields the nodes that it needs and is sent their objects, so depth costs no Python stack.
_Steps = Generator[Any, Any, Any]
_FAILED = object()


class Builder:
    """Builds parts of one checkpoint. What two parts share, their objects share.

    `tensors`, if given, makes each tensor from its description, and the builder reads none.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        trust: Trust,
        tensors: Callable[[Ref], Any] | None = None,
    ) -> None:
        self._tensors = tensors
        self._checkpoint, self._placement, self._trust = checkpoint, placement, trust
        self._built: dict[int, Any] = {}
        self._nodes: list[Any] = []  # kept alive, so that no other node gets one of their ids
        self._storages: dict[Blob, torch.UntypedStorage] = {}
        self._in_real_module: set[int] = set()
        self._postponed: list[Instance] = []
        self.opaque: dict[str, None] = {}  # the classes left unbuilt
        self.flattened: dict[str, None] = {}  # the classes of modules that became state dicts
        self.simplified: dict[str, None] = {}  # the subclasses of dict that became plain ones
        self.data_parallel: list[nn.DataParallel[Any]] = []

    def build(self, root: Any) -> Any:
        if self._checkpoint.contents.kind is Kind.MEMORY:
            return root
        self._read(root)
        value = self._run(root)
        while self._postponed:
            self._run(self._postponed.pop(0))
        return value

    def _read(self, root: Any) -> None:
        kinds = StorageRef if self._tensors else (TensorRef, StorageRef)
        refs = [node for node in self._walk(root) if isinstance(node, (kinds, CompositeRef))]
        stored = (ref for ref in refs if not isinstance(ref, CompositeRef))
        if blobs := {ref.blob: ref.dtype for ref in stored if ref.blob not in self._storages}:
            composites = (ref for ref in refs if isinstance(ref, CompositeRef))
            self._storages |= self._placement.storages(blobs, composites)

    def _walk(self, root: Any) -> Iterator[Any]:
        """Many objects may share one large part, so looking through them is paid for."""
        for node in walk(root):
            if type(node) is not TensorRef and _is_sized(node):
                self._checkpoint.context.budget.spend(16 * len(node) + 64, "a shared part")
            yield node

    def _run(self, root: Any) -> Any:
        limits = self._checkpoint.context.limits
        stack: list[_Steps] = [self._all([root])]
        value = None
        while stack:
            try:
                node = stack[-1].send(value)
                if type(node) in SCALARS:
                    value = node
                elif id(node) in self._built:
                    value = self._built[id(node)]
                elif (
                    type(node) is TensorRef
                    and not (self._tensors or node.subclass)
                    and node.attributes is None
                ):
                    value = self._keep(node, self._checked(self._plain_tensor, node, ()))  # it has no parts
                elif len(stack) > 2 * limits.depth:
                    raise exceeded(limits, "depth", "an object is nested too deeply, or is made from itself")
                else:
                    stack.append(self._steps(node))
                    value = None
            except StopIteration as finished:
                stack.pop()
                value = finished.value
        return value[0]  # type: ignore[index]

    def _keep(self, node: Any, value: Any) -> Any:
        """In a cycle, a node that cannot be made before its parts is made twice. The first one counts."""
        self._nodes.append(node)
        return self._built.setdefault(id(node), value)

    def _all(self, nodes: Any) -> _Steps:
        values = []
        for node in nodes:
            values.append(node if type(node) in SCALARS else (yield node))
        return values

    def _fill(self, target: Any, items: dict[Any, Any]) -> _Steps:
        for key, node in items.items():
            if type(key) not in SCALARS:
                key = yield key
                self._checked(self._checkpoint.context.checked_keys, [key])
            value = node if type(node) in SCALARS else (yield node)
            self._checked(target.__setitem__, key, value)

    def _steps(self, node: Any) -> _Steps:
        kind = type(node)
        if isinstance(node, Ref):
            return (yield from self._tensor(node))
        if kind in (dict, OrderedDict):
            mapping = self._keep(node, kind())
            yield from self._fill(mapping, node)
            if kind is OrderedDict:
                yield from self._fill(vars(mapping), vars(node))
            return mapping
        if kind in (list, set):
            collection = self._keep(node, kind())
            values = yield from self._all(node)
            if kind is set:
                self._checked(self._checkpoint.context.checked_keys, values)
            self._checked(collection.extend if kind is list else collection.update, values)
            return collection
        if kind in (tuple, frozenset):
            return self._keep(node, self._checked(kind, (yield from self._all(node))))
        if kind is StorageRef:
            storage, size = self._storages[node.blob], node.dtype.itemsize
            if node.numel * size != storage.nbytes():
                storage = storage[node.start * size : (node.start + node.numel) * size]
            return self._keep(node, compat.typed(storage, node.dtype))
        if kind is Global:
            return self._keep(node, self._named(node))
        if kind is Instance:
            return (yield from self._instance(node))
        return node

    @staticmethod
    def _checked(function: Any, *args: Any) -> Any:
        """Call something that fails only if the file describes an impossible object."""
        try:
            return function(*args)
        except (CheckpointError, torch.cuda.OutOfMemoryError):
            raise
        except (TypeError, ValueError, RuntimeError, LookupError, AttributeError, OverflowError) as error:
            raise damaged(f"it describes an impossible value ({summarised(error)})") from error

    # --- Tensors

    def _tensor(self, ref: Ref) -> _Steps:
        if self._tensors is not None:
            return self._keep(ref, self._tensors(ref))
        if isinstance(ref, WrapperRef):
            return (yield from self._wrapper(ref))
        parts = (yield from self._all(ref.parts)) if isinstance(ref, CompositeRef) else ()
        tensor = self._checked(self._plain_tensor, ref, parts)
        if ref.subclass is not None and ref.subclass in self._trust:
            tensor = self._keep(ref, tensor.as_subclass(self._trust[ref.subclass]))
            self._set_state(tensor, (yield ref.attributes), default=torch.Tensor.__setstate__)
        elif ref.subclass is not None:
            opaque = self._keep(ref, self._new_opaque(ref.subclass.dotted))
            opaque.args, opaque.state = (tensor,), (yield ref.attributes)
            return opaque
        elif ref.attributes is not None:
            tensor = self._keep(ref, tensor)
            self._set_plain_attributes(tensor, (yield ref.attributes))
        return self._keep(ref, tensor)

    def _wrapper(self, ref: WrapperRef) -> _Steps:
        if ref.subclass is None:
            raise damaged("a tensor of a subclass has no class")
        state = yield ref.attributes
        # With a part that is not built, such as its scheme, it would fail only when it is used.
        if ref.subclass not in self._trust or any(type(part) is Opaque for part in self._walk(state)):
            opaque = self._keep(ref, self._new_opaque(ref.subclass.dotted))
            opaque.state = state
            return opaque
        # A `map_location` function has said where its parts are, and the shell must be with them.
        parts = (part for _, part in walk_nest(state) if isinstance(part, torch.Tensor) and part.dim())
        device = torch.device("meta")
        if ref.saved_on != "meta":
            device = next((part.device for part in parts), None) or self._placement.device_for(ref.saved_on)
        tensor = self._checked(compat.wrapper_shell, self._trust[ref.subclass], ref, device)
        self._checked(partial(self._set_state, default=torch.Tensor.__setstate__), tensor, state)
        return self._keep(ref, nn.Parameter(tensor, ref.requires_grad) if ref.parameter else tensor)

    def _set_plain_attributes(self, value: Any, attributes: Any) -> None:
        if isinstance(attributes, dict):
            for pair in attributes.items():
                if self._trust.everything or plain_attributes(dict([pair]), type(value)):
                    vars(value).update([pair])

    def _plain_tensor(self, ref: Ref, parts: Any) -> torch.Tensor:
        if isinstance(ref, TensorRef):
            tensor = view_as(ref, self._storages[ref.blob], ref.offset)
        elif isinstance(ref, TiledRef):
            tensor = self._placement.assemble(ref)
        elif isinstance(ref, CompositeRef):
            tensor = ref.assemble(*parts)
        else:
            tensor = torch.empty_strided(ref.shape, ref.strides, dtype=ref.dtype, device="meta")
        if ref.parameter:
            return nn.Parameter(tensor, ref.requires_grad)
        return tensor.requires_grad_() if ref.requires_grad else tensor

    # --- Other objects

    def _new_opaque(self, name: str) -> Opaque:
        self.opaque[name] = None
        return Opaque(name)

    def _named(self, name: Global) -> Any:
        if name.dotted in CLASS_VALUES:
            try:
                return CLASS_VALUES[name.dotted]()
            except ImportError:
                pass
        return self._trust[name] if name in self._trust else self._new_opaque(name.dotted)

    def _instance(self, node: Instance) -> _Steps:
        entry = CONSTRUCTORS.get(node.maker.dotted) if isinstance(node.maker, Global) else None
        if isinstance(entry, Deferred) and (value := (yield from self._plain(node, entry))) is not _FAILED:
            return value
        if self._is_trusted_subclass(node):
            return self._keep(
                node, self._checked(compat.REBUILD_SUBCLASS, *(yield from self._all(node.args)))
            )
        is_module = pickled_modules.is_module(node)
        if self._trust.everything or id(node) in self._in_real_module:
            return (yield from self._trusted(node))
        if is_module and self._can_be_real(node):
            return (yield from self._trusted(node))
        if is_module:
            try:
                return (yield from self._state_dict(node))
            except pickled_modules.Unrecoverable:
                if node is self._checkpoint.root:  # an Opaque would be all that the caller gets
                    raise
        elif isinstance(node.maker, Global) and node.maker in self._trust and entry is None:
            return (yield from self._trusted(node))
        # An unknown dict of tensors becomes a plain one, so that the weights can still be used.
        if node.items and any(isinstance(part, Ref) for part in self._walk(node.items)):
            self.simplified[node.class_name] = None
            mapping = self._keep(node, OrderedDict() if isinstance(node.state, dict) else {})
            yield from self._fill(mapping, node.items)
            if isinstance(node.state, dict):
                self._set_plain_attributes(mapping, (yield node.state))
            return mapping
        opaque = self._keep(node, self._new_opaque(node.class_name))
        opaque.args = tuple((yield from self._all(node.args)))
        if node.items or node.elements:
            opaque.contents = yield node.items or node.elements
        opaque.state = opaque.contents if node.state is None else (yield node.state)
        return opaque

    def _is_trusted_subclass(self, node: Instance) -> bool:
        """Whether it is a tensor that a function of its own makes, and both that and its class are trusted."""
        return makes_subclass(node) and all(
            type(each) is Global and each in self._trust for each in node.args[:2]
        )

    def _plain(self, node: Instance, entry: Deferred) -> _Steps:
        extras = {"elements": node.elements, "items": node.items}
        stateless = entry.takes not in ("state", "attributes") and node.state is not None
        if node.kwargs or stateless or any(part for name, part in extras.items() if name != entry.takes):
            return _FAILED
        args = yield from self._all([node.state, *node.args] if entry.takes == "state" else node.args)
        operands = [*args, *(args[0] if args and type(args[0]) is tuple else ())]
        cost = sum(len(x) * (1 if isinstance(x, (str, bytes)) else 8) for x in operands if _is_sized(x))
        self._checkpoint.context.budget.spend(cost, "shared data")
        try:
            value = entry.make(*args)
        except Exception:  # a form that the constructor does not know, or numpy is not installed
            return _FAILED
        if entry.takes == "attributes" and not plain_attributes(node.state or {}, type(value)):
            return _FAILED
        if id(node) in self._built:
            return self._built[id(node)]
        self._keep(node, value)
        if entry.takes == "elements":
            value.extend((yield from self._all(node.elements)))
        elif entry.takes == "items":
            yield from self._fill(value, node.items)
        elif entry.takes == "attributes":
            yield from self._fill(vars(value), node.state or {})
        return value

    def _state_dict(self, module: Instance) -> _Steps:
        state = self._checkpoint.state_dict(module)
        self._read(state)  # a quantized layer's scale is a tensor only here
        for part in self._walk(module):
            if pickled_modules.is_module(part) and not pickled_modules.wrapper_segment(part):
                self.flattened[part.class_name] = None
                break
        self.flattened = self.flattened or {module.class_name: None}
        mapping = self._keep(module, OrderedDict())
        for key, node in state.items():  # a state dict holds plain tensors, not parameters
            if isinstance(node, Ref):
                node = replace(node, parameter=False, requires_grad=False, attributes=None)
            mapping[key] = yield node
        return mapping

    def _can_be_real(self, module: Instance) -> bool:
        """Whether the caller trusts a class in this module, and all the others are torch's own layers."""
        trusted, instances = False, []
        for node in self._walk(module):
            if isinstance(node, Global) and not is_allowed(node.dotted):
                if node not in self._trust and node.dotted not in torch_layers():
                    return False
                trusted = trusted or node in self._trust
            elif isinstance(node, Instance) and not is_allowed(node.class_name):
                if not isinstance(node.maker, Global) or not (node.new or node.maker in self._trust):
                    return False
                instances.append(id(node))
        if trusted:
            self._in_real_module.update(instances)
        return trusted

    def _trusted(self, node: Instance) -> _Steps:
        """Do what `pickle` would."""
        if isinstance(node.maker, Global):
            trusted = node.maker in self._trust
            maker = self._trust[node.maker] if trusted else torch_layers()[node.maker.dotted]
        else:
            maker = yield node.maker
        args, kwargs = (yield from self._all(node.args)), (yield node.kwargs)
        if id(node) in self._built:
            return self._built[id(node)]
        try:
            made = maker.__new__(maker, *args, **kwargs) if node.new else maker(*args, **kwargs)
            value = self._keep(node, made)
            elements = yield from self._all(node.elements)
            if elements and hasattr(value, "extend"):
                value.extend(elements)
            else:
                for element in elements:
                    value.append(element)
            yield from self._fill(value, node.items)
            self._set_state(value, (yield node.state))
        except Exception as error:
            building = f"Building {printable(node.class_name)} from {self._checkpoint.label}"
            if needed := self._untrusted_in(node):
                raise needs_trust(
                    f"{building} needs other classes too: {listing(needed, 12)}. For each of them, "
                    f"{ways_to_trust(needed)}."
                ) from None
            if isinstance(error, CheckpointError):
                raise
            raise CheckpointError(
                f"{building} failed ({summarised(error)}). For the weights alone, leave out classes= and "
                "weights_only=False."
            ) from error
        if self._trust.everything:
            for effect in node.effects:
                # dill puts a class into its methods' closures once that class exists.
                if any(type(arg) is Instance and id(arg) not in self._built for arg in effect.args):
                    self._postponed.append(effect)
                else:
                    yield effect
        if isinstance(value, nn.DataParallel):
            self.data_parallel.append(value)
        return value

    def _untrusted_in(self, node: Instance) -> list[str]:
        """The classes that were left `Opaque` among an object's parts."""
        names = {part.dotted for part in self._walk(node) if type(part) is Global}
        return [name for name in self.opaque if name in names]

    @staticmethod
    def _set_state(value: Any, state: Any, default: Any = None) -> None:
        if state is None:
            return
        if getattr(type(value), "__setstate__", default) is not default:
            value.__setstate__(state)
            return
        attributes, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
        if attributes:
            vars(value).update(attributes)
        for name, item in (slots or {}).items():
            setattr(value, name, item)


def _is_sized(value: Any) -> bool:
    return type(value) in (str, bytes, bytearray, list, tuple, dict, OrderedDict, set, frozenset)
