"""All that a run changes in its folder when it saves: making way, writing, and pruning."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import replace

from .._core.errors import CheckpointError, FormatError, listing, log, quoted
from .._formats.manifest import StepRecord
from .._save.pipeline import CopiedSave
from .._steps import divergence
from .._steps.divergence import Flaw
from .._steps.run_folder import Entry, RunFolder, SavedStep
from .._transfer import background
from .claim import Claim
from .policy import Policy

Warn = Callable[[str], None]


class Writer:
    """The writing side of one `Run`. Only the first rank looks at the folder, or calls any method but `write`.

    Attributes:
        final_save: The save after a signal, if it is finite, for which needless earlier ones make way.
    """

    def __init__(self, run_folder: RunFolder, policy: Policy) -> None:
        self._folder, self._policy = run_folder, policy
        self._claim: Claim | None = None
        self._seen: object = None  # the claim's last save, as of this run's last resume or save
        self._is_current = False  # whether it has held the claim since then
        self._has_started = False  # whether it has resumed or saved
        self._newest: int | None = None  # the folder's newest step, as this run has left it
        self._rolled_back_to: int | None = None  # until the later checkpoints have been set aside
        self._replaceable: Collection[str] = ()
        self._has_warned_of_metric = False
        self.final_save: SavedStep | None = None

    # --- In the caller's thread

    def claim(self, *, alone: bool) -> None:
        self._claim = Claim.take(self._folder.folder.path, self, alone=alone)

    def release(self) -> None:
        if self._claim is not None:
            self._claim.release(self)
            self._claim, self._is_current = None, False

    def note_resumed(self, rolled_back_to: int | None, left_in_place: Collection[str]) -> None:
        assert self._claim is not None
        self._rolled_back_to, self._replaceable, self.final_save = rolled_back_to, left_in_place, None
        self._newest, self._seen = self._newest_step(), self._claim.last_save
        self._has_started = self._is_current = True

    def check(self, entry: Entry, *, is_new: bool) -> None:
        """Refuse a save that would mix this run with another, or replace a file of the user's."""
        assert self._claim is not None
        is_overtaken = self._claim.last_save not in (None, self._seen)
        if is_overtaken or not self._is_current:
            background.wait_for(self._folder.folder.path)
            if (newest := self._newest_step()) is not None and (is_overtaken or newest != self._newest):
                cause = (
                    "which another Run has saved since"
                    if self._has_started
                    else "and this Run has not resumed"
                )
                raise CheckpointError(
                    f"Cannot save step {entry.step:,}: {self._folder.label} has step {newest:,} already, {cause}. "
                    "To go on from it, call resume(state) first. To start afresh, use another folder. "
                    "Nothing was written."
                )
        if is_new and self._folder.folder.has(entry.name):
            self._refuse_foreign(entry)
        self._seen = self._claim.last_save = object()
        self._has_started = self._is_current = True

    def _newest_step(self) -> int | None:
        entries = (entry for entry in self._folder.entries() if entry.name not in self._replaceable)
        return next((entry.step for entry in entries if self._is_the_runs(entry)), None)

    def _is_the_runs(self, entry: Entry) -> bool:
        """A checkpoint that cannot be read may be."""
        try:
            return self._folder.examine(entry) is not None
        except FileNotFoundError:  # a link that leads nowhere
            return False

    def _refuse_foreign(self, entry: Entry) -> None:
        if not self._is_the_runs(entry):
            raise CheckpointError(
                f"Cannot save step {entry.step:,}: no Run wrote {quoted(entry.name)} in {self._folder.label}. Move it "
                "away. Nothing was written."
            )

    # --- In the background

    def write(self, save: CopiedSave, *, new: SavedStep, warn: Warn) -> None:
        """Collective. Examine the copy, write it, and prune."""
        ranks = save.request.ranks
        with ranks.together(slow=True):
            own = save.own_copy.records if save.own_copy else ()
            flaws = divergence.flaws_in_copy([*save.layout.records, *own])
        flaws = [flaw for each in ranks.collect(flaws) for flaw in each]
        with ranks.together(slow=True):
            planned = self._make_way(new, flaws) if ranks.is_first else None
            if planned is not None:
                assert save.layout.amend is not None
                save.layout.amend(milestone=StepRecord(*planned[1:]))
        if (planned := ranks.from_first(planned)) is None:
            return
        save.request = replace(save.request, f=self._folder.folder.path_of(planned.name))
        save.publish()
        if planned.name == new.name:
            self._newest = new.step
        with ranks.together(slow=True):
            if planned.diverged is not None:
                warn(
                    f"Training has diverged: {quoted(planned.diverged)} is not finite at step {new.step:,}. That "
                    f"step is saved as {quoted(planned.name)} in {self._folder.label}, but resume will pass over it, "
                    "and take the newest finite checkpoint."
                )
            if ranks.is_first and planned.name == new.name:
                self._tidy_up(planned, warn, is_durable=save.request.options.sync)

    def _make_way(self, new: SavedStep, flaws: list[Flaw]) -> SavedStep | None:
        """Free the new checkpoint's name. Returns what to write, or None if it is needless."""
        run_folder, entries = self._folder, self._folder.entries()
        if self._rolled_back_to is not None:
            for entry in reversed(entries):  # the newest goes last, so after a kill the run is as it was
                if entry.step > self._rolled_back_to and self._is_the_runs(entry):
                    run_folder.set_aside(entry.name, "rolled-back")
            self._newest, self._rolled_back_to, entries = self._rolled_back_to, None, run_folder.entries()
        past = [entry for entry in entries if entry.step <= new.step and entry.name not in self._replaceable]
        if self._is_needless(new, past):
            return None
        try:
            diverged, by_design = run_folder.verdict(flaws, run_folder.finite(run_folder.saved(past)))
        except (
            OSError,
            FormatError,
        ) as error:  # an old checkpoint must not keep a new one from being written
            log.warning("The last checkpoint in %s could not be read: %s", run_folder.label, error)
            diverged, by_design = run_folder.verdict(flaws, ())
        same_step = list(run_folder.saved(entry for entry in past if entry.step == new.step))
        metrics = {name: value for saved in (*same_step, new) for name, value in saved.metrics.items()}
        planned = SavedStep(new.name, new.step, metrics, diverged, by_design)
        if diverged is not None and any(run_folder.finite(same_step)):
            return planned._replace(name=run_folder.spare_name(new.name, "diverged"))
        if (taken := Entry(new.step, new.name)) in past:
            self._refuse_foreign(taken)
            if not isinstance(run_folder.examine(taken), SavedStep):
                run_folder.set_aside(new.name, "damaged")
            elif os.path.islink(run_folder.folder.path_of(new.name)):  # a save would write through it
                run_folder.set_aside(new.name, "link")
        return planned

    def _is_needless(self, new: SavedStep, past: list[Entry]) -> bool:
        """Whether a save that has not begun would only delay the last one, and holds nothing that must be kept."""
        last, policy = self.final_save, self._policy
        if (
            last is None
            or last is new
            or last.step < new.step
            or policy.keep is None
            or policy.is_periodic(new.step)
        ):
            return False
        if new.step == last.step:
            return not new.metrics
        if policy.metric not in new.metrics:
            return True
        return (
            next(self._folder.finite(policy.ranked([*self._folder.saved(past), new, last])), None) is not new
        )

    def _tidy_up(self, written: SavedStep, warn: Warn, *, is_durable: bool) -> None:
        """A failure here loses nothing, so it is only logged, and the next save tries again."""
        run_folder = self._folder
        self._replaceable = set(self._replaceable) - {written.name}
        try:
            run_folder.folder.settle()
            entries = [entry for entry in run_folder.entries() if entry.step <= written.step]
            entries = [entry for entry in entries if entry.name not in self._replaceable]
            run_folder.note_written(written.name, durably=is_durable)
            # A job with another value of `sharded` has saved this step under its other name.
            replaced = (
                entry for entry in entries if entry.step == written.step and entry.name != written.name
            )
            surplus = [saved.name for saved in run_folder.saved(replaced)]
            surplus += self._surplus([entry for entry in entries if entry.name not in surplus], warn)
            if surplus:
                run_folder.sync({saved.name for saved in run_folder.saved(entries)}.difference(surplus))
        except OSError as error:
            log.warning("Old checkpoints in %s could not be removed: %s", run_folder.label, error)
            return
        for name in surplus:
            try:
                run_folder.remove(name)
            except OSError as error:
                log.warning("%s in %s could not be removed: %s", quoted(name), run_folder.label, error)

    def _surplus(self, entries: list[Entry], warn: Warn) -> list[str]:
        """The checkpoints that the policy does not keep. Those that must be kept in their place are verified."""
        run_folder, policy = self._folder, self._policy
        if policy.spares([entry.step for entry in entries]):
            return []
        best = next(run_folder.finite(policy.ranked(run_folder.saved(entries)), verified=True), None)
        newest_finite = next(run_folder.finite(run_folder.saved(entries), verified=True), None)
        saved = list(run_folder.saved(entries))  # without any that were found damaged just now
        surplus = policy.surplus(saved, needed={each.name for each in (best, newest_finite) if each})
        given = dict.fromkeys(name for each in saved for name in each.metrics)
        if (
            surplus
            and policy.metric is not None
            and not (best or policy.metric in given)
            and not self._has_warned_of_metric
        ):
            warn(
                f"No checkpoint in {run_folder.label} has the metric {quoted(policy.metric)}, so none is kept as "
                "the best, and old ones are about to be removed. Pass it to save in metrics=. The metrics so far: "
                f"{listing(given) or 'none'}."
            )
            self._has_warned_of_metric = True
        return surplus
