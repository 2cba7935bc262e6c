"""State that is sharded over a process group: describing each tensor whole, and later gathering it."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core import compat
from .._core.errors import USE_A_GROUP, CheckpointError, dotted, quoted, summarised
from .._core.nests import map_nest, members
from .._core.tree import KeyPath, Shape
from .._devices import own_device
from .._formats.manifest import Manifest
from .._ranks import Ranks, digest
from .._state import optimizers
from .._state.capture import Capture
from .._transfer.layout import FolderLayout, Layout
from .._transfer.lazy import Gathered, computed
from .._transfer.pieces import unplaceable
from .._transfer.views import view_key


@dataclass
class _Owned:
    """A tensor of ZeRO's state, as other ranks know it."""

    shape: Shape
    dtype: torch.dtype


def with_sharded_tensors(capture: Capture, manifest: Manifest, ranks: Ranks, *, gathered: bool) -> Any:
    """Collective. The captured nest with a `Gathered` for each tensor that no rank has whole.

    With `gathered` they will be brought together on the first rank. Without, each rank will write its parts.
    """
    zeros = {id(obj): obj for obj in capture.stateful.values() if compat.is_zero(obj)}
    with ranks.together():
        root, sharded = _replace_dtensors(capture.root, ranks, gathered)
        shares = [_zero_share(optimizer, ranks) for optimizer in zeros.values()]
        outline = digest(sharded, *_outline(capture, manifest))
    if odd := ranks.odd_one_out(outline):
        raise CheckpointError(
            f"Rank {odd[0]} was given other entries, keys, shapes or sharded parameters than rank "
            f"{ranks.members[0]}, or in another order. Every rank must pass the same state; save the stages of a "
            "pipeline each to its own file."
        )
    if any(kind is not None for *_, kind in sharded):
        with ranks.together(slow=True):
            root = _gather_subclasses(root, ranks)
    if zeros:
        for optimizer, *by_rank in zip(zeros.values(), *ranks.gather(shares)):
            capture.state_of(optimizer)["state"] = _zero_state(optimizer, by_rank, ranks)
    return root


@contextlib.contextmanager
def one_at_a_time(layout: Layout | FolderLayout) -> Iterator[None]:
    """Collective. Gather the sharded tensors of a layout, in the order of the file.

    The rank that writes in the block gathers each tensor when it reaches that tensor, and so holds only one at a time.
    Every rank gathers the rest after the block. It does so after a failure too, or the others would wait for ever.
    """
    waiting: deque[Gathered] = deque()

    def gather_next(expected: Gathered) -> Tensor:
        assert waiting[0] is expected
        return waiting.popleft().gather()

    for record in layout.records:
        if isinstance(tensor := record.payload, Gathered):
            waiting.append(tensor)
            record.payload = computed(partial(gather_next, tensor), [], tensor.shape, tensor.dtype)
    try:
        yield
    finally:
        while waiting:
            waiting.popleft().gather()


def _outline(capture: Capture, manifest: Manifest) -> list[Any]:
    """What must be equal on all ranks for them to be saving one thing."""
    outline: list[Any] = [[str(key) for key, _ in members(capture.root)]]
    for path, obj in capture.stateful.items():
        outline.append((path, type(obj).__name__))
        if isinstance(obj, nn.Module):
            outline += [(name, tuple(parameter.shape)) for name, parameter in obj.named_parameters()]
        elif isinstance(obj, Optimizer):
            # Sharded state is put together by position, so each position must be one parameter on all ranks.
            parameters = optimizers.parameters_of(obj)
            if compat.is_zero(obj) or any(map(compat.is_dtensor, parameters)):
                outline += manifest.optimizers[path], [tuple(parameter.shape) for parameter in parameters]
    return outline


def _problem(tensor: Any, ranks: Ranks, gathered: bool) -> str | None:
    """Why a DTensor cannot be saved in this way."""
    mesh, part = compat.mesh_ranks(tensor), compat.local_part(tensor)
    is_subclass = compat.has_dispatch(part)
    advice = "Save it on a mesh of all ranks, in order." if is_subclass else "Pass sharded=True."
    gathered = gathered or is_subclass
    if not set(mesh) <= set(ranks.members):
        return f"is sharded across ranks that are not all in the group that is saving. {USE_A_GROUP}"
    if compat.holds_no_data(part):
        return "is on meta or freed, and holds no data to save."
    if not compat.has_regular_part(tensor):
        return "has parts of other sizes than its placement says. Make it with distribute_tensor."
    if gathered and ranks.is_first and ranks.members[0] not in mesh:
        return f"has no part on the first rank. {advice} Or pass its own ranks as group=."
    if gathered and not compat.gathers_in_order(tensor):
        return f"is on a mesh whose ranks do not ascend, which torch gathers in the wrong order. {advice}"
    if not gathered and compat.local_offsets(tensor) is None:
        return f"{unplaceable(tensor)}, or save to one file."
    if not gathered and not compat.has_memory(part):
        return "has shards that are no plain tensors. Save to one file."
    return None


def _replace_dtensors(root: Any, ranks: Ranks, gathered: bool) -> tuple[Any, list[Any]]:
    """The new nest, and a description of each sharded tensor in it that all ranks must agree on."""
    # For each set of tied tensors, its number and the one function that gathers it.
    gathers: dict[Hashable, tuple[int, Callable[[], Tensor]]] = {}
    made: dict[int, Gathered] = {}
    described = []

    def lazy(path: KeyPath, value: Any) -> Any:
        if not compat.is_dtensor(value):
            return value
        if problem := _problem(value, ranks, gathered):
            raise CheckpointError(f"{quoted(dotted(path))} {problem}")
        shape, local = tuple(value.shape), value.detach()
        number, gather = gathers.setdefault(view_key(value), (len(gathers), partial(_whole, local, ranks)))
        part = compat.local_part(value)
        kind = type(part).__name__ if compat.has_dispatch(part) else None
        described.append(
            (path, shape, value.dtype, number, tuple(value.placements), value.device_mesh.shape, kind)
        )
        if kind is not None:
            return value
        flags = value.requires_grad, isinstance(value, nn.Parameter)
        tensor = Gathered(value.dtype, shape, (), *flags, gather=gather, local=local, home=part.device)
        return made.setdefault(id(value), tensor)

    return map_nest(lazy, root), described


def _gather_subclasses(root: Any, ranks: Ranks) -> Any:
    """Collective. Only a subclass knows what its whole looks like, so each is gathered now, for the first rank."""
    wholes: dict[Hashable, Tensor | None] = {}

    def whole(path: KeyPath, value: Any) -> Any:
        if not compat.is_dtensor(value):
            return value
        if (key := view_key(value)) not in wholes:
            try:
                tensor = compat.arrived(_whole(value.detach(), ranks))
                wholes[key] = tensor.cpu() if ranks.is_first else None
            except (RuntimeError, AssertionError, TypeError) as error:
                raise CheckpointError(
                    f"{quoted(dotted(path))} has shards of a class that cannot gather them ({summarised(error)}). "
                    "Convert it to a plain tensor first."
                ) from error
        return wholes[key]

    return map_nest(whole, root)


def _whole(sharded: Any, ranks: Ranks) -> Tensor:
    """Offloaded shards go to their mesh's device first, as its group may take no CPU tensors."""
    kind = sharded.device_mesh.device_type
    with ranks.meeting():
        whole: Tensor = (
            sharded if sharded.device.type == kind else sharded.to(own_device(kind))
        ).full_tensor()
    return whole


def _zero_share(optimizer: Optimizer, ranks: Ranks) -> dict[int, dict[str, Any]]:
    """This rank's part of a ZeRO optimizer's state, by parameter number, without its large tensors."""
    if set(dist.get_process_group_ranks(vars(optimizer)["process_group"])) != set(ranks.members):
        raise CheckpointError(
            "A ZeroRedundancyOptimizer is saved by its own process group. Pass that as group=."
        )

    def described(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return _Owned(tuple(value.shape), value.dtype) if value.dim() else value.cpu()

    own = optimizers.holder(optimizer).state
    return {
        number: {name: described(value) for name, value in own[parameter].items()}
        for number, parameter in enumerate(optimizers.parameters_of(optimizer))
        if parameter in own
    }


def _zero_state(
    optimizer: Optimizer, shares: list[dict[int, dict[str, Any]]], ranks: Ranks
) -> dict[int, Any]:
    """The whole state, from every rank's `_zero_share`."""
    parameters, state = optimizers.parameters_of(optimizer), {}
    for owner, share in enumerate(shares):
        for number, values in share.items():
            state[number], parameter = dict(values), parameters[number]
            for name, value in values.items():
                if isinstance(value, _Owned):
                    own = optimizers.holder(optimizer).state[parameter][name] if owner == ranks.rank else None
                    gather = partial(_broadcast, value, parameter.device, own, owner, ranks)
                    state[number][name] = Gathered(
                        value.dtype, value.shape, gather=gather, local=own, home=parameter.device
                    )
    return dict(sorted(state.items()))


def _broadcast(
    described: _Owned, device: torch.device, own: Tensor | None, owner: int, ranks: Ranks
) -> Tensor:
    tensor = (
        torch.empty(described.shape, dtype=described.dtype, device=device)
        if own is None
        else own.contiguous()
    )
    if ranks.size > 1:
        with ranks.meeting():
            dist.broadcast(tensor, ranks.members[owner], ranks.group)
    return tensor
