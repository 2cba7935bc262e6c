"""Taking the pipeline's steps for live objects: all at once, or with the last on another thread."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .. import _torch_settings
from .._errors import CheckpointError, listing, warn
from .._formats.draft import Output
from .._formats.manifest import Milestone
from .._formats.table import Format, format_for
from .._opaque import runs_anything
from .._ranks import Ranks
from .._storage.opening import label_of, path_of
from .._transfer import background
from .._transfer.detaching import Room, detached
from .._transfer.layout import FolderLayout, Layout
from .._transfer.publishing import check_writable, pinned
from . import pipeline
from .options import Options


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
        milestone: Milestone | None = None,
    ) -> None:
        self._f, self._ranks, self._options = f, ranks, options
        with pipeline.refusals(f):
            with ranks.together():
                check_writable(f)
                if _torch_settings.skips_data():
                    raise CheckpointError(
                        "skip_data is honoured only by a plain save, without other options."
                    )
                if not 0 < _torch_settings.alignment() <= 1 << 15:
                    raise CheckpointError(
                        "torch's storage_alignment must be at most 32,768, to fit a zip's header."
                    )
                self._format = format_for(f, sharded=options.sharded)
            self._elsewhere = _compare_requests(ranks, self._format, options, f)
            self.draft = pipeline.capture(obj, ranks, self._format, options, protocol)
        self.draft.manifest.milestone = milestone
        self.draft.alignment = _torch_settings.alignment()
        self.draft.checksums = (
            milestone is not None or _torch_settings.wants_checksums()
        )  # a run depends on them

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

    def in_background(self, then: Callable[[], object] = lambda: None) -> Future[None]:
        """`then` is called once the checkpoint is in place, before the future has its result."""
        f, options, aside = pinned(self._f), self._options, self._ranks.aside()

        def prepare(room: Room) -> Callable[[], None]:
            layout = self._copy(room)

            def write() -> None:  # it must not hold on to the draft, and so to the live tensors
                pipeline.publish(
                    layout,
                    f,
                    aside,
                    options.progress,
                    options.storage_options,
                    after_pending=False,
                    sync=options.sync,
                )
                with aside.together(slow=True):
                    then()

            return write

        return background.submit(self._f, prepare)

    def _copy(self, room: Room) -> Layout | FolderLayout:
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
                _warn_of_losses(output, self._f, self._options)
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


def _warn_of_losses(output: Output, f: Any, options: Options) -> None:
    foreign = [
        name
        for name, outer in output.foreign.items()
        if not any(issubclass(cls, options.whole) for cls in outer)
        and name not in _torch_settings.safe_globals()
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
