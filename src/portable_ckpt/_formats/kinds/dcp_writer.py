"""Writing a sharded folder, with `torch.distributed.checkpoint` planning who writes what."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult

from ... import _compat
from ..._errors import CheckpointError, dotted, listing, quoted, summarised
from ..._storage import atomic, system
from ..._storage.checksums import crc32
from ..._storage.progress import Progress
from ..._transfer.layout import Layout, Pending, Record
from ..._transfer.writing import write_to_file
from ..._tree import Path, walk
from ..manifest import Manifest
from ..pickling import pickler
from . import dcp, torch_zip_writer


class Flattened:
    """An object as the format wants it, flat, and as our outline keeps it.

    `offers` says whether this rank may be the one to write a value that every rank has.
    """

    def __init__(self, root: Any, offers: Callable[[Path, Any], bool]) -> None:
        if not isinstance(root, dict):
            raise CheckpointError(f"a sharded folder holds a module or a dict, not a {type(root).__name__}.")
        self.values: dict[str, Any] = {}
        self.paths: dict[str, Path] = {}
        self._offers = offers
        self._firsts: dict[Any, str] = {}
        self.outline = self._visit(root, ())

    def _visit(self, value: Any, path: Path) -> Any:
        if len(path) > 100:
            raise CheckpointError(
                f"{quoted(dotted(path[:4]))} contains itself, which a sharded folder cannot hold."
            )
        if isinstance(value, dict) or (type(value) is list and _is_nest(value)):
            outline = copy.copy(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                outline[key] = self._visit(item, (*path, str(key) if isinstance(value, dict) else key))
            return outline
        name, dense = dotted(path), type(value) is Tensor and _compat.has_memory(value) and not value.is_meta
        if not isinstance(value, Pending) and any(isinstance(part, Pending) for part in walk(value)):
            raise CheckpointError(
                f"{quoted(name)} holds sharded tensors in a tuple, which this format cannot. Use a list."
            )
        if isinstance(value, Tensor) and not dense:
            return value  # sparse, quantized or a Parameter: the outline holds it
        if self.paths.setdefault(name, path) != path:
            raise CheckpointError(f"two entries would both be called {quoted(name)} in a sharded folder.")
        if isinstance(value, Pending):
            if value.local is not None:
                self.values[name] = value.local
        elif self._offers(path, value):
            self.values[name] = value.detach().resolve_conj().resolve_neg() if dense else value
        if not dense and not isinstance(value, Pending):
            return value
        tie = (
            (value.data_ptr(), value.shape, value.stride(), value.dtype, value.is_conj())
            if dense
            else id(value)
        )
        return dcp.MARKER, self._firsts.setdefault(tie, name), str(value.device)


def _is_nest(values: list[Any]) -> bool:
    return any(isinstance(v, (dict, Tensor, Pending)) or (type(v) is list and _is_nest(v)) for v in values)


class _Planner(DefaultSavePlanner):
    def __init__(self, paths: Mapping[str, Path]) -> None:
        super().__init__()
        self._paths = paths

    def create_local_plan(self) -> SavePlan:
        self.plan = dataclasses.replace(super().create_local_plan(), planner_data=dict(self._paths))
        return self.plan


class _Writer(FileSystemWriter):
    """Writes each chunk with our own writer: in parallel, and with a checksum whatever torch's settings are."""

    def __init__(self, folder: str, name: str, progress: Progress) -> None:
        super().__init__(folder)
        self._folder, self._name, self._progress = folder, name, progress

    def storage_meta(self) -> None:
        """Leave out the path of the scratch folder."""

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        layouts = []
        for item in plan.items:
            data = planner.resolve_data(item)
            if isinstance(data, Tensor):
                layouts.append(torch_zip_writer.lay_out(pickler.dump(data.detach()), None))
            else:
                layouts.append(Layout([Record(data.getvalue(), len(data.getvalue()))]))
        self._progress.expect(sum(layout.nbytes for layout in layouts))
        results, start = [], 0
        with open(os.path.join(self._folder, self._name), "xb") as file:
            for item, layout in zip(plan.items, layouts):
                size = write_to_file(layout, file.fileno(), self._progress, start)
                results.append(
                    WriteResult(item.index, size, _compat.dcp_storage_info(self._name, start, size))
                )
                start += size
            system.sync(file.fileno())
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result(results)
        return done


def write_chunks(
    flat: Flattened, folder: str, save_id: str, group: Any, rank: int, progress: Progress
) -> None:
    """Collective. If any rank fails, torch raises on all of them, though not an `Exception`."""
    try:
        _compat.dcp_save(
            flat.values, _Writer(folder, f"{save_id}_{rank}.distcp", progress), _Planner(flat.paths), group
        )
    except CheckpointException as failure:
        first = next(iter(failure.failures.values()))[0]
        ranks = listing([str(rank) for rank in failure.failures])
        raise CheckpointError(f"Failed on rank {ranks}: {summarised(first)}") from first


def publish(flat: Flattened, manifest: Manifest, folder: str, save_id: str, target: str) -> None:
    """Add the outline, and put the folder in place. Over an older one, replacing `.metadata` is the switch."""
    with open(os.path.join(folder, dcp.METADATA), "rb") as file:
        outline = {"state": flat.outline, "metadata_crc32": crc32(file.read())}
    with atomic.replacing(os.path.join(folder, save_id + dcp.OUTLINE_SUFFIX)) as descriptor:
        write_to_file(torch_zip_writer.lay_out(pickler.dump(outline), manifest), descriptor, Progress())
    atomic.merge_folder(folder, target, last=dcp.METADATA, stale=(".distcp", dcp.OUTLINE_SUFFIX))


def check_target(target: str) -> None:
    if os.path.lexists(target) and not (
        os.path.isdir(target) and (dcp.matches(target) or not os.listdir(target))
    ):
        raise CheckpointError(
            f"{quoted(target)} exists, and is no sharded checkpoint. Choose another path, or remove it."
        )
