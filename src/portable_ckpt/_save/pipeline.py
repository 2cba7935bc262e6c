"""The steps of every save: `capture`, `rewrite`, `lay_out` and `publish`. Each step is collective.

`publish_later` takes the last two steps for a save in the background.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.optim import Optimizer

from .._behaviour.recording import record_behaviour, warnings_for_a_save
from .._core import torch_settings
from .._core.errors import listing, log, warn
from .._core.opaque import runs_anything
from .._formats import writers
from .._formats.draft import Draft, Output
from .._formats.manifest import Manifest
from .._formats.opened import Kind
from .._state import optimizers, wrappers
from .._state.capture import Capture
from .._storage.opening import label_of, path_of
from .._storage.progress import reporting
from .._transfer import background
from .._transfer.detaching import StagingMemory, detached
from .._transfer.layout import FolderLayout, Layout
from .._transfer.publishing import pinned, publish_file, publish_folder
from . import by_rank, gathering
from .options import Request, refusals


def capture(obj: Any, request: Request) -> Capture:
    """Replace each live object by its state, without copying a tensor."""
    with refusals(request.f), request.ranks.together():
        return Capture(obj, whole=request.options.whole, in_group=request.ranks.group is not None)


def rewrite(state: Capture, request: Request) -> Draft:
    """The draft of the checkpoint: the state as the options ask for it, with the other ranks' parts."""
    ranks, options, run = request.ranks, request.options, request.run
    with refusals(request.f):
        with ranks.together():
            manifest, modules = _manifest_of(state), state.modules
        manifest.metadata = dict(options.metadata or {})
        if options.trainable_only:
            from .frozen import Bases, leave_out

            manifest.frozen = leave_out(state, ranks, run.bases if run else Bases())
        with ranks.together(slow=options.example is not None):
            record_behaviour(manifest, modules, options.example, options.dtype, state.root)
            if ranks.is_first:
                for text in warnings_for_a_save(manifest, modules):
                    warn(f"{label_of(request.f)} {text}")
        draft = Draft(state.root, manifest, request.protocol, wrappers.peel, ranks)
        draft.alignment = torch_settings.alignment()
        draft.checksums = run is not None or torch_settings.wants_checksums()  # a run depends on them
        if ranks.group is not None:
            is_one_file = request.format is not Kind.SHARDED
            draft.root = gathering.with_sharded_tensors(state, manifest, ranks, gathered=is_one_file)
        if options.dtype is not None:
            from .casting import with_cast_weights

            with ranks.together():
                draft = with_cast_weights(draft, options.dtype)
        if run is not None:
            manifest.milestone, draft.watched = run.milestone, run.watch(draft.root, state.stateful)
        if ranks.group is None:
            by_rank.note_lone_rank(manifest, state)
            return draft
        return by_rank.with_own_states(draft, state)


def lay_out(draft: Draft, request: Request) -> Layout | FolderLayout:
    """Give every byte its place. Every refusal and every warning comes before the first byte is written."""
    with refusals(request.f):
        output = writers.lay_out(draft, request.format)
    with request.ranks.together():  # a warning may have been made an error
        if request.ranks.is_first:
            _warn_of_losses(output, request)
    return output.layout


def publish(
    layout: Layout | FolderLayout, request: Request, *, label: str = "saving", after_pending: bool = True
) -> None:
    """Write the bytes and put them in place, after any earlier saves to the same place."""
    f, ranks, options = request.f, request.ranks, request.options
    with contextlib.ExitStack() as stack:
        with ranks.together(slow=True):
            if after_pending:
                background.wait_for(f)
            counter = stack.enter_context(reporting(options.progress if request.writes else None, label))
        if isinstance(layout, FolderLayout):
            publish_folder(layout, path_of(f) or "", counter, ranks, sync=options.sync)
        else:
            with ranks.together(slow=True), gathering.one_at_a_time(layout):
                if request.writes:
                    publish_file(layout, f, counter, options.storage_options, sync=options.sync)
    log.debug("saved %s", label_of(f))


@dataclass
class CopiedSave:
    """A save whose tensors have been copied. It holds no live tensor, and talks over connections of its own.

    Attributes:
        layout: What this rank will write.
        own_copy: The values of this rank's own, which the first rank will write for it.
    """

    layout: Layout | FolderLayout
    own_copy: Layout | None
    request: Request

    def publish(self) -> None:
        publish(self.layout, self.request, after_pending=False)


def publish_later(
    draft: Draft, request: Request, write: Callable[[CopiedSave], None] = CopiedSave.publish
) -> Future[None]:
    """Copy the state now, and call `write` with the copy on another thread, when its turn comes."""
    later = replace(request, f=pinned(request.f), ranks=request.ranks.aside(), run=None)

    def prepare(room: StagingMemory) -> Callable[[], None]:
        return partial(write, CopiedSave(_copied(draft, request, room), draft.own_copy, later))

    return background.submit(request.f, prepare)


def _copied(draft: Draft, request: Request, room: StagingMemory) -> Layout | FolderLayout:
    """The layout, with copies of the tensors that this rank will write."""
    if request.ranks.group is None:
        return detached(draft.root, partial(lay_out, draft, request), room)
    layout = lay_out(draft, request)
    with request.ranks.together(slow=True), gathering.one_at_a_time(layout):
        if request.writes:
            detached(None, lambda: layout, room)
    return layout if request.writes else Layout([])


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


def _warn_of_losses(output: Output, request: Request) -> None:
    f, options, trusted = request.f, request.options, request.run.trusted if request.run else ()
    foreign = [
        name
        for name, outer in output.foreign.items()
        if not any(issubclass(cls, options.whole) for cls in outer)
        and name not in trusted
        and name not in torch_settings.safe_globals()
    ]
    way = "weights_only=False" if any(map(runs_anything, foreign)) else "classes=[...]"
    if foreign and not options.pickle_modules:  # with it, the caller knows that loading will need classes
        warn(
            f"{label_of(f)} holds objects that a default load will not bring back: {listing(foreign)}. "
            f"Save plain data instead, or load with {way}."
        )
    if output.separated:
        warn(
            f"{listing(output.separated)} in {label_of(f)} will no longer share memory with another tensor: the format "
            "cannot express how they do, so they are stored apart."
        )
    if request.stray_rank is not None:
        warn(
            f"A group saves one checkpoint, to {label_of(f)}. Rank {request.stray_rank}'s path is not written to."
        )
