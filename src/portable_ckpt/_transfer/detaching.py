"""Copying a layout's tensors, so that they may change while it is written."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._core import compat
from .._core.nests import walk_nest
from .._core.tree import Lazy
from .._storage.threads import run_all, thread_count
from .bus import padded
from .downloads import Downloads, fetch, is_on_accelerator
from .layout import FolderLayout, Layout, Record, parts
from .memory import allocate, as_buffer
from .reading import Reader

_QUICK_COPY = 256 << 10  # not worth letting go of the interpreter lock


@dataclass(eq=False)
class StagingMemory:
    """The memory of one copy, to be used again: fresh memory takes longer to fault in, or to pin, than to fill."""

    plain: memoryview | None = None  # for the host's tensors, and those that are cast or gathered
    pinned: list[Tensor] = field(default_factory=list)  # for those of accelerators


def detached(
    root: Any, lay_out: Callable[[], Layout | FolderLayout], room: StagingMemory
) -> Layout | FolderLayout:
    """The layout of a nest, made to refer to copies of its tensors in `room`, which is resized to suit.

    Laying out takes about as long as a bus does, so the tensors that are sure to be stored whole set off first.
    """
    downloads, spare = Downloads(), iter(room.pinned)
    whole = {key: tensor for _, tensor in walk_nest(root) if (key := _whole_storage(tensor))}
    copies = {
        key: _add(tensor.detach() if tensor.requires_grad else tensor, downloads)
        for key, tensor in whole.items()
    }
    with downloads.keeping(spare) as first:
        layout, on_host = lay_out(), []
        for record in layout.records:
            if not isinstance(payload := record.payload, (Tensor, Lazy)):
                continue
            if (key := _whole_storage(payload)) in copies:
                record.payload = copies[key]
            elif isinstance(payload, Tensor) and is_on_accelerator(payload):
                record.payload = _add(payload, downloads)
            else:
                on_host.append(record)
        with downloads.keeping(spare) as rest:
            room.pinned = first + rest
            _copy_on_host(on_host, room)
    return layout


def _whole_storage(value: Any) -> int:
    """The id of a storage on an accelerator, if the value is a tensor of all its bytes in their order. Else 0."""
    if type(value) not in (Tensor, nn.Parameter) or value.is_cpu or not is_on_accelerator(value):
        return 0
    storage = value.untyped_storage()
    is_whole = (
        value.nbytes == storage.nbytes() and value.is_contiguous() and not (value.is_conj() or value.is_neg())
    )
    return compat.storage_id(storage) if is_whole and not compat.holds_no_data(value) else 0


def _add(tensor: Tensor, downloads: Downloads) -> list[memoryview]:
    """The list that will get the tensor's bytes."""
    copies: list[memoryview] = []
    for part in downloads.cut(tensor):
        downloads.add(copies.append, part)
    return copies


def _copy_on_host(records: Sequence[Record], room: StagingMemory) -> None:
    nbytes = sum(padded(record.nbytes) for record in records)
    if room.plain is None or not nbytes <= len(room.plain) <= 2 * nbytes:
        room.plain = None  # freed first, so that there are never both
        room.plain = as_buffer(allocate(nbytes), nbytes)
    memory, tasks, position, downloads, reader = room.plain, [], 0, Downloads(), Reader()
    for record in records:
        start = position = padded(position)
        if record.nbytes < _QUICK_COPY and type(record.payload) is Tensor and record.payload.is_cpu:
            position += record.nbytes
            memory[start:position] = fetch(record.payload)  # cutting it up would take longer than the copy
            record.payload = memory[start:position]
            continue
        for part, size in parts(record.payload, downloads, reader):
            target = memory[position : (position := position + size)]
            if not isinstance(record.payload, Lazy):
                tasks.append((target, part))
                continue
            # The part has just been cast or gathered, and such parts should not pile up.
            downloads.add(partial(_copy, target), part)
            if not is_on_accelerator(part) or downloads.is_laden:
                downloads.run()
        if isinstance(record.payload, Lazy):
            downloads.run()
        record.payload = memory[start:position]
    run_all(lambda task: _copy(task[0], fetch(task[1])), tasks, thread_count(nbytes))


def _copy(target: memoryview, data: memoryview) -> None:
    if len(data) < _QUICK_COPY:
        target[:] = data
    else:  # unlike `copy_`, this is safe after a fork, and unlike assignment it frees the interpreter lock
        ctypes.memmove(_address(target), _address(data), len(data))


def _address(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
