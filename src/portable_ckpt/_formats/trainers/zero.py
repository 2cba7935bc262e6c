"""A folder of DeepSpeed ZeRO, as whole weights.

Each rank's `*_optim_states.pt` has its share of the float32 master weights, flattened and laid end to end.
A `*_model_states.pt` has their names and shapes, and the buffers, the frozen parameters and the ties.
In stages 1 and 2 the ranks share out each parameter group. In stage 3 they share out each parameter.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ..._core.errors import FormatError, damaged, listing, quoted
from ..._core.tree import Ref, Shape, TensorRef, Tile, TiledRef, blobs_in, contiguous_strides
from ..folder import Folder
from ..opened import Contents, Kind, ReadState
from ..pickling.torch_values import index, require, sizes
from ..signatures import is_zero_partition

_SHARE = re.compile(r"((?:bf16_)?zero_pp_rank_)\d+(_mp_rank_00_?optim_states\.pt)")
_OTHER_PARALLELISM = {
    "expert": re.compile(r"(expp_rank_|(layer_\d+_)?expert_)\d+_.*_states\.pt"),
    "pipeline": re.compile(r"layer_\d+-model_.*states\.pt"),
    "tensor": re.compile(r".*mp_rank_(?!00_?[mo])\d+.*_states\.pt"),
}
_MODEL = "mp_rank_00_model_states.pt"
_GROUPS, _STAGE_3_GROUPS = "single_partition_of_fp32_groups", "fp32_flat_groups"


def matches(folder: Folder) -> bool:
    return _step_of(folder) is not None


def _step_of(folder: Folder) -> Folder | None:
    """The folder that the file `latest` names, or else this one, if that is of ZeRO."""
    steps: list[Folder | None] = [folder]
    with contextlib.suppress(FormatError, OSError):
        if "latest" in folder:
            steps.insert(
                0, folder.inner(folder.source("latest").read(0, 256).decode("utf-8-sig", "replace").strip())
            )
    return next((step for step in steps if any(map(is_zero_partition, step or ()))), None)


def open_folder(outer: Folder) -> Contents:
    folder, context = _step_of(outer) or outer, outer.context
    for kind, pattern in _OTHER_PARALLELISM.items():
        if any(map(pattern.fullmatch, folder)):
            raise _unsupported(kind)
    opened: dict[str, Contents] = {}

    def part(name: str) -> Any:
        return opened.setdefault(name, folder.part(name)).root

    try:
        with context.only_names_of(lambda: state):
            shares = _shares(list(folder), part)
            if sharded := _STAGE_3_GROUPS in shares[0]:
                models = [part(f"zero_pp_rank_{rank}_{_MODEL}") for rank in range(len(shares))]
                pieces = _stage_3(models, shares)
            else:
                models = [part(_MODEL)]
                pieces = _stages_1_and_2(models[0], shares)
            if models[0].get("ds_autoep_layers") or models[0].get("autoep_layers"):
                raise _unsupported("expert")
            if models[0].get("mp_world_size", 1) != 1:
                raise _unsupported("tensor")
            weights = {name: _unflattened(name, shape, spans, context) for name, shape, spans in pieces}
            state, absent = _state_dict(models[0], weights, sharded=sharded)
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise damaged("its files do not describe their weights as DeepSpeed's do") from error

    contents = Contents(Kind.ZERO, state, checksummed=all(each.checksummed for each in opened.values()))
    contents.members = [blob for each in opened.values() for blob in blobs_in(each.root)]
    if absent:
        contents.caveats.append(f"DeepSpeed saved no values for {listing(absent)}")
    contents.remarks.append("the optimizer's and the trainer's state are left out")
    if type(step := models[0].get("global_steps")) is int:
        contents.facts["step"] = step
    return contents


def _unsupported(kind: str) -> FormatError:
    return FormatError(
        f"it is a DeepSpeed folder of a run with {kind} parallelism, whose parts only that model's own code "
        "can join. Export the weights with the framework that trained it."
    )


def _shares(names: Collection[str], part: Callable[[str], Any]) -> list[Any]:
    """The optimizer's state on each rank."""
    found = [match for name in sorted(names) if (match := _SHARE.fullmatch(name))]
    if not found:
        raise FormatError(
            "its *_optim_states.pt files, which hold the weights, are missing. Copy the whole folder again."
        )
    count = part(found[0][0])["optimizer_state_dict"]["partition_count"]
    ranks = index(max(count) if isinstance(count, list) else count)
    if len(found) > ranks:
        raise FormatError(
            f"it was saved by {ranks} ranks, but has {len(found)} *_optim_states.pt files. "
            "Some may be left from another run: move those away."
        )
    return [part(f"{found[0][1]}{rank}{found[0][2]}")["optimizer_state_dict"] for rank in range(ranks)]


class _Flat:
    """Flat tensors laid end to end, from whose front values are taken."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self._parts: deque[TensorRef] = deque(parts)
        require(
            all(type(part) is TensorRef and len(part.shape) == 1 for part in self._parts),
            "a rank's share of the weights is no flat tensor",
        )

    def left(self) -> int:
        return sum(part.shape[0] for part in self._parts)

    def take(self, count: int) -> list[TensorRef]:
        taken = []
        while count:
            require(self._parts, "its ranks hold fewer values than its weights have")
            first = self._parts.popleft()
            length = min(count, first.shape[0])
            taken.append(first.narrow(0, 0, length))
            if length < first.shape[0]:
                self._parts.appendleft(first.narrow(0, length, first.shape[0] - length))
            count -= length
        return taken


Pieces = Iterator[tuple[str, Shape, list[TensorRef]]]  # each weight's name, shape and values, in flat spans
_TOO_MANY = "its ranks hold more values than its weights have"


def _stages_1_and_2(model: Any, shares: list[Any]) -> Pieces:
    paddings = shares[0].get("param_alignment_paddings")
    require(len(model["param_shapes"]) == len(shares[0][_GROUPS]), "its files differ in their groups")
    for number, group in enumerate(model["param_shapes"]):
        flat = _Flat(share[_GROUPS][number] for share in shares)
        gaps = paddings[number] if paddings else [0] * len(group)
        for (name, shape), gap in zip(group.items(), gaps, strict=True):
            yield name, sizes(shape), flat.take(math.prod(sizes(shape)))
            flat.take(min(index(gap), flat.left()) if gap else 0)
        require(flat.left() < 2 * len(shares), _TOO_MANY)  # a group is padded to a multiple of that


def _stage_3(models: list[Any], shares: list[Any]) -> Pieces:
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        flat = _Flat(model["frozen_param_fragments"][name] for model in models)
        yield name, sizes(shape), flat.take(math.prod(sizes(shape)))
    flats = [_Flat(share[_STAGE_3_GROUPS]) for share in shares]
    for group in models[0]["param_shapes"]:
        for name, shape in group.items():
            count = math.prod(sizes(shape))
            each = -(-count // len(flats))  # rounded up: the last ranks hold padding
            yield name, sizes(shape), _Flat(span for flat in flats for span in flat.take(each)).take(count)
    require(not any(flat.left() for flat in flats), _TOO_MANY)


def _unflattened(name: str, shape: Shape, spans: list[TensorRef], context: ReadState) -> TiledRef:
    """A tensor whose values, in row-major order, are those of the spans."""
    dtypes = {span.dtype for span in spans} or {torch.float32}
    require(len(dtypes) == 1, f"its ranks hold {quoted(name)} in different dtypes")
    tiles, start = [], 0
    for span in spans:
        for offsets, block in _blocks(shape, start, start + span.shape[0]):
            context.count(1)
            strides = tuple(stride * span.strides[0] for stride in contiguous_strides(block))
            tiles.append(Tile.of(offsets, replace(span, shape=block, strides=strides)))
            span = span.narrow(0, math.prod(block), span.shape[0] - math.prod(block))
            start += math.prod(block)
    return TiledRef(dtypes.pop(), shape, tiles=tuple(tiles))


def _blocks(shape: Shape, start: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """The offsets and sizes of the few blocks that hold a tensor's elements from `start` up to `end`."""
    if not shape and start < end:
        yield (), ()
        return
    steps = contiguous_strides(shape)
    while start < end:
        offsets = tuple(start // step % size for step, size in zip(steps, shape))
        dim = next(dim for dim, step in enumerate(steps) if start % step == 0 and step <= end - start)
        length = min((end - start) // steps[dim], shape[dim] - offsets[dim])
        yield offsets, (*[1] * dim, length, *shape[dim + 1 :])
        start += length * steps[dim]


def _state_dict(model: Any, weights: dict[str, Any], *, sharded: bool) -> tuple[dict[str, Any], list[str]]:
    """All of the model's entries, in its own order, and the names of those that have no values."""
    saved, buffers = model["module"] or {}, set(model["buffer_names"])
    if not sharded:
        weights.update(model.get("frozen_param_fragments") or {})
    weights.update((name, _widened(saved[name])) for name in saved if name in buffers)
    ties = dict(model.get("shared_params") or {})
    weights.update([(name, weights[first]) for name, first in ties.items() if first in weights])
    # What no optimizer had is whole in the model's file, except in stage 3, which leaves an empty tensor.
    rest = {name: value for name, value in saved.items() if name not in weights}
    absent = [name for name, value in rest.items() if sharded and isinstance(value, Ref) and not value.nbytes]
    state = OrderedDict({**saved, **weights})
    vars(state).update(getattr(saved, "__dict__", {}))  # the versions of its layers
    for name in absent:
        del state[name]
    return state, absent


def _widened(buffer: Any) -> Any:
    """A buffer in float32, like the weights around it, if that loses nothing."""
    if type(buffer) is not TensorRef or buffer.dtype not in (torch.float16, torch.bfloat16):
        return buffer
    return TiledRef(torch.float32, buffer.shape, tiles=(Tile.of((0,) * len(buffer.shape), buffer),))
