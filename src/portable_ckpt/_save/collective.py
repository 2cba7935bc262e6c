"""Saving from a process group: gathered into one file, or as a sharded folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._errors import CheckpointError
from .._formats.pickling import pickler
from .._load_into.copy_checks import identity
from .._ranks import Ranks
from .._storage import atomic
from .._storage.opening import is_url, path_of
from .._storage.progress import ProgressOption, reporting
from .._transfer.layout import Layout
from .._tree import Path
from . import encoding
from .gathering import GroupCapture


def save_gathered(
    state: GroupCapture, f: Any, ranks: Ranks, protocol: int, write: Callable[[Layout], None]
) -> None:
    """The first rank writes. As it reaches each sharded tensor, all ranks bring that one together."""
    with ranks.together(), encoding.refusals(f):
        layout = encoding.encode(state.capture, f, protocol, quiet=ranks.rank != 0)
    pending, failure = layout.pending, None
    if ranks.rank == 0:
        try:
            write(layout)
        except BaseException as error:
            failure = error
    for tensor in pending:  # after a failure too, or the others would wait for ever
        if not tensor.taken:
            tensor.take()
    with ranks.together():
        if failure is not None:
            raise failure


def save_sharded(state: GroupCapture, f: Any, ranks: Ranks, progress: ProgressOption) -> None:
    from .._formats.kinds import dcp_writer

    capture, first = state.capture, ranks.rank == 0
    inner = (module for model in capture.modules.values() for module in model.modules())
    replicated = {
        identity(p)
        for module in inner
        if isinstance(module, DistributedDataParallel)
        for p in module.parameters()
    }
    optimizers = [
        tuple(map(str, path))
        for path, obj in capture.stateful.items()
        if isinstance(obj, Optimizer)
        and all(identity(p) in replicated for g in obj.param_groups for p in g["params"])
    ]

    def offers(path: Path, value: Any) -> bool:
        """Any rank may write what DDP keeps equal. All else that is not sharded is the first rank's."""
        if first or not isinstance(value, Tensor):
            return first
        return identity(value) in replicated or any(path[: len(at)] == at for at in optimizers)

    with contextlib.ExitStack() as stack:
        place = None
        with ranks.together(), encoding.refusals(f):
            if (path := path_of(f)) is None or is_url(path):
                raise CheckpointError(
                    "sharded=True writes a folder, so it needs a path that every rank can reach."
                )
            flat, target = dcp_writer.Flattened(capture.root, offers), os.path.realpath(path)
            if first:
                encoding.warn_of_foreign(pickler.dump(flat.outline), f)
                dcp_writer.check_target(target)
                place = stack.enter_context(atomic.scratch_folder(target)), os.urandom(6).hex()
        folder, save_id = ranks.gather(place)[0]
        with ranks.together():
            if not os.path.isdir(folder):
                raise CheckpointError(
                    f"This rank cannot see {folder}. sharded=True needs a shared file system."
                )
            counter = stack.enter_context(reporting(progress, "saving"))
        dcp_writer.write_chunks(flat, folder, save_id, ranks.group, ranks.rank, counter)
        with ranks.together():
            if first:
                dcp_writer.publish(flat, encoding.manifest_of(capture), folder, save_id, target)
