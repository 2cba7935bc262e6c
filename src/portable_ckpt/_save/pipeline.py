"""The steps of every save: capture, then `rewrite` if anything is to change, lay out, and publish.

`Saving` takes them for live objects, and `convert` starts with a draft that it has read from a file.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from .._core.errors import CheckpointError, log
from .._formats.draft import Draft, Output
from .._formats.manifest import Manifest
from .._formats.table import Format
from .._ranks.group import Ranks
from .._state import optimizers, wrappers
from .._state.capture import Capture
from .._storage.opening import label_of, path_of
from .._storage.progress import ProgressOption, reporting
from .._storage.remote import StorageOptions
from .._transfer import background
from .._transfer.layout import FolderLayout, Layout
from .._transfer.lazy import Gathered
from .._transfer.publishing import publish_file, publish_folder
from . import by_rank, frozen, gathering
from .options import Options, RunOptions


@contextlib.contextmanager
def refusals(f: Any) -> Iterator[None]:
    """Add the file's name to what the block refuses."""
    try:
        yield
    except CheckpointError as error:
        if type(error) is not CheckpointError:  # such as damage in the file that is being converted
            raise
        raise CheckpointError(f"Cannot save {label_of(f)}: {error} Nothing was written.") from error.__cause__


def capture(
    obj: Any, ranks: Ranks, format: Format, options: Options, protocol: int, run: RunOptions | None
) -> Draft:
    """Take the state of live objects, without copying a tensor. Collective."""
    with ranks.together():
        state = Capture(obj, whole=options.whole, in_group=ranks.group is not None)
        manifest = _manifest_of(state)
    manifest.metadata = dict(options.metadata or {})
    if options.trainable_only:
        manifest.frozen = frozen.leave_out(state, ranks, run.bases if run else frozen.Bases())
    draft = Draft(state.root, manifest, protocol, wrappers.peel, ranks)
    if ranks.group is not None:
        draft.root = gathering.with_sharded_tensors(state, manifest, ranks, gathered=not format.folder)
    if options.dtype is not None:
        from .casting import with_cast_weights  # it imports the readers, which a plain save does without

        with ranks.together():
            draft = with_cast_weights(draft, options.dtype)
    if run is not None:
        manifest.milestone, draft.watched = run.milestone, run.watch(draft.root, state.stateful)
    if ranks.group is None:
        by_rank.note_lone_rank(manifest, state)
        return draft
    return by_rank.with_own_states(draft, state)


def _manifest_of(state: Capture) -> Manifest:
    manifest, modules = Manifest(), state.modules
    named = any(isinstance(obj, Optimizer) for obj in state.stateful.values())
    paths = optimizers.tensor_paths(modules) if named else {}
    for path, obj in state.stateful.items():
        if path in modules:
            manifest.modules[path] = type(wrappers.peel(obj)).__name__
            manifest.wrappers[path] = state.wrappers[id(obj)]
            continue
        manifest.objects[path] = optimizers.class_name(obj)
        if isinstance(obj, Optimizer):
            manifest.optimizers[path] = [
                [paths.get(id(p)) for p in each["params"]] for each in obj.param_groups
            ]
    return manifest


def lay_out(draft: Draft, format: Format) -> Output:
    """Give every byte its place. All that a format refuses is refused here. Collective."""
    assert format.lay_out is not None
    with contextlib.nullcontext() if format.folder else draft.ranks.together():
        return format.lay_out(draft)


def publish(
    layout: Layout | FolderLayout,
    f: Any,
    ranks: Ranks,
    progress: ProgressOption,
    storage_options: StorageOptions,
    *,
    label: str = "saving",
    after_pending: bool = True,
    sync: bool = True,
) -> None:
    """Write the bytes and put them in place, after any earlier saves to the same place. Collective."""
    with contextlib.ExitStack() as stack:
        with ranks.together(slow=True):
            if after_pending:
                background.wait_for(f)
            writes = ranks.is_first or isinstance(layout, FolderLayout)
            counter = stack.enter_context(reporting(progress if writes else None, label))
        if isinstance(layout, FolderLayout):
            publish_folder(layout, path_of(f) or "", counter, ranks, sync=sync)
        else:
            with ranks.together(slow=True), gathering_for(layout):
                if ranks.is_first:
                    publish_file(layout, f, counter, storage_options, sync=sync)
    log.debug("saved %s", label_of(f))


@contextlib.contextmanager
def gathering_for(layout: Layout | FolderLayout) -> Iterator[None]:
    """The writer gathers each sharded tensor as it comes to it, and the other ranks take part here.

    So does the writer after a failure, or the others would wait for ever.
    """
    try:
        yield
    finally:
        for record in layout.records:
            if isinstance(record.payload, Gathered) and not record.payload.taken:
                record.payload.take()
