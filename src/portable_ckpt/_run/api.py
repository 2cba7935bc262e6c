"""`Run`."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._building.trust import with_classes
from .._core.errors import CheckpointError, log, public, warn_from_here
from .._core.tree import KeyPath
from .._formats.manifest import StepRecord
from .._formats.writers import format_for
from .._load_into.api import LoadOptions, load_for
from .._load_into.planning.report_text import shown_options
from .._matching.fix import Call
from .._matching.report import Report
from .._ranks import Ranks
from .._save import pipeline
from .._save.frozen import Bases
from .._save.options import Options, RunOptions, request_for
from .._state import plain_values
from .._state.capture import modules_in
from .._steps import divergence
from .._steps.run_folder import Entry, RunFolder, SavedStep, name_for
from .._storage.opening import PathLike, is_url, path_of
from .._transfer import background
from .policy import Policy, natural
from .resuming import Resumption, classes_in
from .signals import Alarm
from .writer import Writer

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_ATTEMPTS = 20


@public
class Run:
    """The checkpoints of one training run: a folder with one for each saved step, and no other state.

    Use it in a `with` block. Leaving that waits for the last save, and raises if one has failed.

    Args:
        folder: A path or a URL.
        keep: How many of the newest checkpoints to keep. The newest finite one is kept too. By default nothing is
            ever removed.
        keep_every: Also keep each step that is a multiple of this.
        best: A metric and its direction, such as `("loss", "min")`. The best checkpoint is kept too.
        interval: The seconds after a save at which the next is `due`.
        signals: Those that make a save `due`, such as `[signal.SIGTERM]`. They are handled only within the block.
        group: Makes entering the block, `resume`, `save` and `due` collective.
        **save_options: As in `save_async`, such as `sharded` or `trainable_only`. With `keep`, it syncs
            whatever `sync` says.

    Attributes:
        report: What the load of the last `resume` returned, or `None` if there was nothing to load.
        stopping: Whether `due` or `save` has found that one of the `signals` has arrived, on any rank.

    Example:
        >>> state = {"model": nn.Linear(2, 1)}
        >>> with Run("runs/a", keep=1, best=("loss", "min")) as run:
        ...     for step in range(run.resume(state), 3):
        ...         _ = run.save(state, step + 1, metrics={"loss": abs(step - 1)})
        >>> run.latest.name, run.best.name
        ('step-00000003.pt', 'step-00000002.pt')
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        best: tuple[str, str] | None = None,
        interval: float | None = None,
        signals: Iterable[int] = (),
        group: ProcessGroup | None = None,
        **save_options: Any,
    ) -> None:
        if not (path := path_of(folder)):
            raise TypeError(f"A run's folder is a path or a URL, not {folder!r:.60}.")
        if unknown := save_options.keys() - {field.name for field in dataclasses.fields(Options)}:
            raise TypeError(f"Run() got an unexpected keyword argument {min(unknown)!r}")
        self._options, self._group = Options(**save_options), group
        if keep is not None:  # each rank must sync its own files, before any older ones are removed
            self._options = dataclasses.replace(self._options, sync=True)
        self._folder, self._policy = (
            RunFolder(path, self._options.storage_options),
            Policy(keep, keep_every, best),
        )
        format_for(self._folder.folder.path_of("step"), sharded=self._options.sharded)
        self._writer, self._bases = Writer(self._folder, self._policy), Bases()
        if self._options.trainable_only:
            self._bases.watch_optimizers()
        self._alarm, self._heard, self._owes_a_save = Alarm(interval, signals), 0, False
        self._pending: deque[tuple[int, Future[None]]] = deque()  # with its step. All ranks have the same.
        self._step = -1  # the latest step that has been resumed, or has landed
        self._trusted: Mapping[str, Any] = {}  # the classes that `resume` has found in the state
        self._is_entered = False
        self.report: Report | None = None
        self.stopping = False

    @property
    def latest(self) -> Path | str | None:
        """The path of the newest checkpoint, once this process's pending saves have landed. Any process may ask."""
        return self._find(lambda saved: saved)

    @property
    def best(self) -> Path | str | None:
        """The path of the finite checkpoint with the best value of the metric, if any has one. It waits as well."""
        return self._find(lambda saved: self._folder.finite(self._policy.ranked(saved)))

    def resume(self, state: Any, *, step: int | None = None, **load_options: Any) -> int:
        """Load the newest checkpoint that is sound and finite, and return its step, or 0 if there is none.

        A later one is renamed to `NAME.damaged` or `NAME.diverged`, with a warning. Nothing is removed.

        Args:
            state: What `save` is given. Its numbers, lists and other plain values are restored too.
            step: Load this very step. The next `save` renames each later checkpoint to `NAME.rolled-back`.
            **load_options: Those of `load_into`.

        Raises:
            FormatError: There are checkpoints, and each is damaged or has diverged.
            MismatchError: The newest does not fit. An older one is not tried, nor after an error of the system.
        """
        ranks = self._ranks
        self._raise_failures(len(self._pending))
        with ranks.together(slow=True):
            step = None if step is None else natural("step", step, least=0)
            target = plain_values.as_target(state)
            modules = modules_in(state, within_objects=self._options.trainable_only)
            if self._options.trainable_only:
                self._bases.note_start(modules)
            call = Call("run.resume", ["state"], shown_options(step=step, **load_options))
            self._trusted = classes_in(target)
            options = self._load_options(load_options)
            self._folder.roles, self._folder.limits = divergence.roles_in(modules), options.limits
            if ranks.is_first:
                self._writer.claim(alone=self._is_entered)
                background.wait_for(self._folder.folder.path)
        if odd := ranks.odd_one_out(step):
            raise CheckpointError(
                f"Rank {odd[0]} resumes with step={odd[1]}, and the first rank with step={odd[2]}."
            )
        ranks.aside()  # as on entering the block
        resumption = Resumption(self._folder, ranks, partial(load_for, call, target, options=options))
        found = resumption.from_newest() if step is None else resumption.from_step(step)
        self._step, self.report = found or (-1, None)
        plain_values.put_back(state, target, set())
        with ranks.together(slow=True):
            if ranks.is_first:
                self._writer.note_resumed(step, resumption.left_in_place)
        self._alarm.restart()
        return max(self._step, 0)

    def save(self, state: Any, step: int, *, metrics: Mapping[str, Any] | None = None) -> Future[None]:
        """Copy `state` now, and in the background write it and then prune. A metric is a number, or a tensor of one.

        Saving the latest step again replaces its checkpoint, and keeps the metrics that are not given again.

        Raises:
            CheckpointError: `step` is before the latest, or the folder has steps that this run has not resumed from.
                An earlier save that has failed raises its own error.
        """
        ranks = self._ranks
        self._confer()
        with ranks.together(slow=True):
            step = natural("step", step, least=0)
            new = SavedStep(
                name_for(step, sharded=self._options.sharded), step, _numbers(metrics or {}), None, ()
            )
            if ranks.is_first:
                self._check(new)
        if odd := ranks.odd_one_out(step):
            raise CheckpointError(
                f"Rank {odd[0]} saves step {odd[1]:,}, and the first rank step {odd[2]:,}. Nothing was written."
            )
        watched: list[tuple[Any, divergence.Watched]] = []

        def watch(root: Any, objects: Mapping[KeyPath, Any]) -> dict[int, divergence.Watched]:
            watched.extend(divergence.watched_now(root, objects, self._folder.roles))
            return {id(tensor): label for tensor, label in reversed(watched)}

        extras = RunOptions(StepRecord(step, new.metrics), self._bases, self._trusted, watch)
        request = request_for(self._folder.folder.path_of(new.name), ranks, self._options, run=extras)
        draft = pipeline.rewrite(pipeline.capture(state, request), request)
        overtakes = (
            self.stopping and self._pending and not any(ranks.gather(divergence.has_flaws_now(watched)))
        )
        self._writer.final_save = new if overtakes else None
        try:
            write = partial(self._writer.write, new=new, warn=warn_from_here())
            future = pipeline.publish_later(draft, request, write)
        except BaseException:
            self._writer.final_save = None
            raise
        self._pending.append((step, future))
        self._alarm.restart()
        self._owes_a_save = False
        return future

    def due(self) -> bool:
        """Whether to save now: `interval` has passed since the last save, or a signal has arrived since."""
        if self._alarm.is_deaf:
            raise CheckpointError("A Run handles its signals only within its `with` block.")
        return self._confer() or self._owes_a_save

    def __enter__(self) -> Run:
        if self._is_entered:
            raise CheckpointError("This Run is in a `with` block already.")
        self._ranks.aside()  # if the ranks cannot connect, that shows now, and not at the first save
        self._alarm.listen()
        self._is_entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        try:
            while has_failed and self._pending:  # the block's own error is the one to raise
                step, future = self._pending.popleft()
                if failure := future.exception():
                    log.error("Saving step %s of %s failed: %s", step, self._folder.label, failure)
            self._raise_failures(len(self._pending))
        finally:
            self._writer.release()
            self._alarm.stop_listening()
            self._is_entered = False
            background.free_spare_memory()

    @cached_property
    def _ranks(self) -> Ranks:
        return Ranks(self._group)

    def _load_options(self, given: Mapping[str, Any]) -> LoadOptions:
        """The caller's options, with the run's own where it gives none."""
        own: dict[str, Any] = {"storage_options": self._options.storage_options, "group": self._group}
        options = LoadOptions(**(own | dict(given)))
        trusted = [*self._options.classes, *self._trusted.values()]
        return dataclasses.replace(options, classes=with_classes(options.classes, trusted))

    def _find(self, in_order: Callable[[Iterator[SavedStep]], Iterator[SavedStep]]) -> Path | str | None:
        background.wait_for(self._folder.folder.path)
        for attempt in reversed(range(_ATTEMPTS)):
            try:
                found = next(in_order(self._folder.saved()), None)
                break
            except FileNotFoundError:  # it has just been pruned, so there is a newer one
                if not attempt:
                    raise
        path = found and self._folder.folder.path_of(found.name)
        return path if path is None or is_url(path) else Path(path)

    def _confer(self) -> bool:
        """Agree on the signals, and on the saves that have ended. Returns whether any rank's interval has passed."""
        arrivals, ended = self._alarm.arrivals, sum(future.done() for _, future in self._pending)
        everyone = self._ranks.gather((ended, self._alarm.has_elapsed, arrivals > self._heard))
        ended, has_elapsed, is_signalled = map(max, zip(*everyone))
        self._heard = arrivals
        self.stopping |= is_signalled
        self._owes_a_save |= is_signalled
        self._raise_failures(ended)
        return bool(has_elapsed)

    def _raise_failures(self, count: int) -> None:
        """Wait for so many of the pending saves, and raise the first failure."""
        failures = []
        for _ in range(count):
            step, future = self._pending[0]
            if error := future.exception():
                failures.append(error)
            else:
                self._step = step
            self._pending.popleft()
        for error in failures[1:]:
            log.error("A later save to %s failed too: %s", self._folder.label, error)
        if failures:
            raise failures[0]

    def _check(self, new: SavedStep) -> None:
        """Refuse a save before anything is copied."""
        self._policy.check_names(new.metrics)
        if new.step < (latest := max([self._step, *(step for step, _ in self._pending)])):
            raise CheckpointError(
                f"Cannot save step {new.step:,}: {self._folder.label} has step {latest:,} already. To go back, call "
                "resume(state, step=...) first. To start afresh, use another folder. Nothing was written."
            )
        self._writer.claim(alone=self._is_entered)
        self._writer.check(Entry(new.step, new.name), is_new=new.step > latest)


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        try:
            if not isinstance(name, str) or isinstance(value, (str, bytes)):
                raise TypeError
            if value is not None:
                numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"A metric is one number under a name, not {name!r}: {value!r:.60}.") from error
    return numbers
