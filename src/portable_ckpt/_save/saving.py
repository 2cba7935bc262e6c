"""Taking the pipeline's steps for live objects: all at once, or with the last on another thread."""

from __future__ import annotations

from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._core import torch_settings
from .._core.errors import CheckpointError, listing, warn
from .._core.opaque import runs_anything
from .._formats.draft import Output
from .._formats.table import Format, format_for
from .._ranks.group import Ranks
from .._storage.opening import label_of, path_of
from .._transfer import background
from .._transfer.detaching import StagingMemory, detached
from .._transfer.layout import FolderLayout, Layout
from .._transfer.publishing import check_writable, pinned
from . import pipeline
from .options import Options, RunOptions


@dataclass
class CopiedSave:
    """A save whose tensors have been copied. It holds no live tensor, and talks over connections of its own.

    Attributes:
        layout: What this rank will write.
        own_copy: The values of this rank's own, which the first rank will write for it.
    """

    layout: Layout | FolderLayout
    own_copy: Layout | None
    f: Any
    ranks: Ranks
    options: Options

    def publish(self) -> None:
        """Collective."""
        options = self.options
        pipeline.publish(
            self.layout,
            self.f,
            self.ranks,
            options.progress,
            options.storage_options,
            after_pending=False,
            sync=options.sync,
        )


class Saving:
    """One save of live objects. Making it captures their state, and is collective, as is all that it does."""

    def __init__(
        self,
        obj: Any,
        f: Any,
        ranks: Ranks,
        options: Options,
        *,
        protocol: int = 2,
        run: RunOptions | None = None,
    ) -> None:
        self._f, self._ranks, self._options = f, ranks, options
        self._trusted = run.trusted if run else ()
        with pipeline.refusals(f):
            with ranks.together():
                check_writable(f)
                if torch_settings.skips_data():
                    raise CheckpointError(
                        "skip_data is honoured only by a plain save, without other options."
                    )
                if not 0 < torch_settings.alignment() <= 1 << 15:
                    raise CheckpointError(
                        "torch's storage_alignment must be at most 32,768, to fit a zip's header."
                    )
                self._format = format_for(f, sharded=options.sharded)
            self._elsewhere = _compare_requests(ranks, self._format, options, f)
            self.draft = pipeline.capture(obj, ranks, self._format, options, protocol, run)
        self.draft.alignment = torch_settings.alignment()
        self.draft.checksums = run is not None or torch_settings.wants_checksums()  # a run depends on them

    def now(self) -> None:
        options = self._options
        pipeline.publish(
            self._lay_out(),
            self._f,
            self._ranks,
            options.progress,
            options.storage_options,
            sync=options.sync,
        )

    def in_background(self, write: Callable[[CopiedSave], None] = CopiedSave.publish) -> Future[None]:
        """Copy the state now, and call `write` with the copy on another thread, when its turn comes."""
        f, aside = pinned(self._f), self._ranks.aside()

        def prepare(room: StagingMemory) -> Callable[[], None]:
            return partial(write, CopiedSave(self._copy(room), self.draft.own_copy, f, aside, self._options))

        return background.submit(self._f, prepare)

    def _copy(self, room: StagingMemory) -> Layout | FolderLayout:
        """The layout, with copies of the tensors that this rank will write."""
        if self._ranks.group is None:
            return detached(self.draft.root, self._lay_out, room)
        layout = self._lay_out()
        writes = self._ranks.is_first or isinstance(layout, FolderLayout)
        with self._ranks.together(slow=True), pipeline.gathering_for(layout):
            if writes:
                detached(None, lambda: layout, room)
        return layout if writes else Layout([])

    def _lay_out(self) -> Layout | FolderLayout:
        """All else that comes before the first byte, warnings included."""
        with pipeline.refusals(self._f):
            output = pipeline.lay_out(self.draft, self._format)
        with self._ranks.together():  # a warning may have been made an error
            if self._ranks.is_first:
                _warn_of_losses(output, self._f, self._options, self._trusted)
                if self._elsewhere is not None:
                    warn(
                        f"A group saves one checkpoint, to {label_of(self._f)}. Rank {self._elsewhere}'s path is "
                        "not written to."
                    )
        return output.layout


def _compare_requests(ranks: Ranks, format: Format, options: Options, f: Any) -> int | None:
    """Refuse ranks that were asked for different things. Returns a rank that was given another path."""
    if ranks.size == 1:
        return None
    asked = format.written_as + str(options)
    requests = dict(zip(ranks.members, ranks.gather((asked, path_of(f)))))
    first_asked, first_path = requests[first := ranks.members[0]]
    for rank, (other, _) in requests.items():
        if other != first_asked:
            raise CheckpointError(
                f"Rank {rank} was asked for {other}, and rank {first} for {first_asked}. Pass every rank the "
                "same path and options."
            )
    return next((rank for rank, (_, path) in requests.items() if path and path != first_path), None)


def _warn_of_losses(output: Output, f: Any, options: Options, trusted: Collection[str]) -> None:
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
