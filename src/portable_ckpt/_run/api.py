"""`Run`."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import CheckpointError, dotted, listing, log, public, quoted, warn
from .._formats.manifest import Milestone
from .._formats.table import format_for
from .._load_into.api import load_into
from .._matching.report import Report
from .._ranks import Ranks
from .._save.options import Options
from .._save.saving import Saving
from .._storage.folder_lock import FolderLock
from .._storage.opening import PathLike, is_url, label_of, path_of
from .._tree import Frozen, KeyPath
from .alarm import Alarm
from .policy import Policy, natural
from .resuming import Resumption
from .shelf import Saved, Shelf, name_for

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_ATTEMPTS = 20
_writers: weakref.WeakValueDictionary[str, Run] = (
    weakref.WeakValueDictionary()
)  # by their folders' real paths


@public
class Run:
    """The checkpoints of one training run: a folder with one for each saved step, and no other state.

    Use it in a `with` block. Leaving that waits for the last save, and raises if one has failed.

    Args:
        folder: A path or a URL.
        keep: How many of the newest checkpoints to keep. By default nothing is ever removed.
        keep_every: Also keep each step that is a multiple of this.
        best: A metric and its direction, such as `("loss", "min")`. The best checkpoint is kept too.
        interval: The seconds after a save at which the next is `due`.
        signals: Those that make a save `due`, such as `[signal.SIGTERM]`. They are handled only within the block.
        group: Makes `resume`, `save` and `due` collective.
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
        self._shelf, self._policy = Shelf(path, self._options.storage_options), Policy(keep, keep_every, best)
        format_for(self._shelf.folder.path_of("step"), sharded=self._options.sharded)
        self._alarm, self._heard, self._owes_a_save = Alarm(interval, signals), 0, False
        self._pending: deque[tuple[int, Future[None]]] = deque()  # with its step. All ranks have the same.
        self._is_entered = self._is_writer = self._has_a_sound_one = False
        self._lock: FolderLock | None = None
        self._newest = (
            -1
        )  # the latest step that has landed. Only the first rank knows this, and the next two.
        self._foreign: set[str] = set()  # the names of later steps that something else has taken
        self._frozen: dict[KeyPath, Frozen] = {}
        self.report: Report | None = None
        self.stopping = False

    @property
    def latest(self) -> Path | str | None:
        """The path of the newest checkpoint that has landed. Any process may ask, at any time."""
        return self._find(lambda saved: next(saved, None))

    @property
    def best(self) -> Path | str | None:
        """The path of the checkpoint with the best value of the metric, if any has one."""
        return self._find(self._policy.best)

    def resume(self, state: Any, **load_options: Any) -> int:
        """Load the newest checkpoint that is sound into `state`, and return its step, or 0 if there is none.

        A damaged one is renamed to `NAME.damaged`, with a warning. `load_options` are those of `load_into`.

        Raises:
            FormatError: There are checkpoints, and all are damaged.
            MismatchError: The newest does not fit. An older one is not tried, nor after an error of the system.
        """
        ranks = self._ranks
        self._raise_failures(len(self._pending))
        with ranks.together():
            self._become_writer(ranks)
        options = {"storage_options": self._options.storage_options, "group": self._group, **load_options}
        found = Resumption(self._shelf, ranks, options.get("limits")).run(
            partial(load_into, state, **options)
        )
        step, self.report = found or (0, None)
        self._newest, self._has_a_sound_one = step if found else -1, found is not None
        self._alarm.restart()
        return step

    def save(self, state: Any, step: int, *, metrics: Mapping[str, Any] | None = None) -> Future[None]:
        """Copy `state` now, and in the background write it and then prune. A metric is a number, or a tensor of one.

        Raises:
            CheckpointError: `step` is not after the latest. An earlier save that has failed raises its own error.
        """
        ranks = self._ranks
        self._confer()
        with ranks.together(slow=True):
            milestone = Milestone(step := natural("step", step, least=0), _numbers(metrics or {}))
            self._become_writer(ranks)
            name = name_for(step, sharded=self._options.sharded)
            if ranks.is_first:
                self._check_step(step, name)
        if odd := ranks.odd_one_out(step):
            raise CheckpointError(
                f"Rank {odd[0]} saves step {odd[1]:,}, and the first rank step {odd[2]:,}. Nothing was written."
            )
        saving = Saving(state, self._shelf.folder.path_of(name), ranks, self._options, milestone=milestone)
        with ranks.together():
            self._compare_frozen(saving.draft.manifest.frozen if ranks.is_first else {})
        future = saving.in_background(partial(self._prune, name) if ranks.is_first else lambda: None)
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
        self._alarm.listen()
        self._is_entered = True
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            while kind is not None and self._pending:  # the block's own error is the one to raise
                step, future = self._pending.popleft()
                if error := future.exception():
                    log.error("Saving step %s of %s failed: %s", step, self._label, error)
            self._raise_failures(len(self._pending))
            if (
                kind is None and self._is_writer and self._has_a_sound_one
            ):  # a kill may have come before a pruning
                self._prune()
        finally:
            self._stop_writing()
            self._alarm.stop_listening()
            self._is_entered = False

    @cached_property
    def _ranks(self) -> Ranks:
        return Ranks(self._group)

    @property
    def _label(self) -> str:
        return label_of(self._shelf.folder.path)

    def _find(self, choose: Callable[[Iterator[Saved]], Saved | None]) -> Path | str | None:
        for attempt in reversed(range(_ATTEMPTS)):
            try:
                found = choose(self._shelf.saved())
                break
            except FileNotFoundError:  # it has just been pruned, so there is a newer one
                if not attempt:
                    raise
        path = found and self._shelf.folder.path_of(found.name)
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
                self._newest = step
            self._pending.popleft()
        for error in failures[1:]:
            log.error("A later save to %s failed too: %s", self._label, error)
        if failures:
            raise failures[0]

    def _become_writer(self, ranks: Ranks) -> None:
        if self._is_writer or not ranks.is_first:
            return
        if not is_url(path := self._shelf.folder.path):
            self._take_lock(path)
        self._newest, self._foreign = -1, set()
        for entry in self._shelf.entries():
            if self._shelf.examine(entry) is not None:
                self._newest = entry.step
                break
            self._foreign.add(entry.name)
        self._is_writer = True

    def _take_lock(self, path: str) -> None:
        other = _writers.get(real := os.path.realpath(path))
        if other is not None and not other._is_entered:  # an earlier one of this process, never closed
            concurrent.futures.wait([future for _, future in other._pending])
            other._stop_writing()
        try:
            self._lock, _writers[real] = FolderLock(path), self
        except BlockingIOError:
            raise CheckpointError(
                f"Another live job is writing to {self._label}. Stop it, or give this one a folder of its own. To read "
                "that run, use load_into with its latest or best. Under torchrun, pass group=."
            ) from None

    def _stop_writing(self) -> None:
        if self._lock is not None:
            self._lock.release()
        self._lock, self._is_writer = None, False

    def _check_step(self, step: int, name: str) -> None:
        if step <= (latest := max([self._newest, *(step for step, _ in self._pending)])):
            raise CheckpointError(
                f"Cannot save step {step:,}: {self._label} has step {latest:,} already. Go on from it with resume, or "
                "start a new run in another folder. Nothing was written."
            )
        if name in self._foreign:
            raise CheckpointError(
                f"Cannot save step {step:,}: no Run wrote {quoted(name)} in {self._label}. Move it away."
            )

    def _compare_frozen(self, frozen: dict[KeyPath, Frozen]) -> None:
        before, self._frozen = self._frozen, frozen
        if changed := [
            dotted(path)
            for path, x in frozen.items()
            if path in before and before[path].checksum != x.checksum
        ]:
            warn(
                f"trainable_only leaves out {listing(changed, 3)}, as frozen. They have changed since the last "
                "save, so this run cannot be resumed. Leave the option out, or let them require a gradient."
            )

    def _prune(self, *written: str) -> None:
        """A failure here loses nothing, so it is only logged, and the next save tries again."""
        shelf, policy = self._shelf, self._policy
        shelf.sound.update(written)
        shelf.durable.update(written if self._options.sync else ())
        try:
            shelf.folder.settle()
            if policy.keep is None or policy.spares([entry.step for entry in shelf.entries()]):
                return
            saved = list(shelf.saved())
            while (best := policy.best(saved)) and not shelf.is_sound(best):
                saved.remove(best)
            if (
                policy.metric
                and (seen := {name for each in saved for name in each.metrics})
                and policy.metric not in seen
            ):
                log.warning(
                    "No checkpoint has the metric %r, so none is kept as the best. They have: %s",
                    policy.metric,
                    listing(seen),
                )
            if surplus := [each.name for each in policy.surplus(saved)]:
                shelf.sync({each.name for each in saved}.difference(surplus))
            for name in surplus:
                shelf.remove(name)
        except OSError as error:
            log.warning("Old checkpoints in %s could not be removed: %s", self._label, error)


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
