"""Choosing the checkpoint to resume from, and loading it with the classes that the caller's state has."""

from __future__ import annotations

import contextlib
import io
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Any

from .._core.errors import (
    CheckpointError,
    FormatError,
    counted,
    listing,
    may_be_sound,
    quoted,
    summarised,
    warn,
)
from .._core.nests import walk_nest
from .._formats.pickling.allowed import is_allowed
from .._load_into.planning.arguments import as_argument
from .._matching.report import Report
from .._ranks import Ranks
from .._state.plain_values import PlainValue
from .._steps.run_folder import RunFolder, SavedStep

_OTHER_CHECKPOINT = re.compile(
    r"[^.].*\.(pt|pth|ckpt|bin|safetensors|pth\.tar)|(checkpoint|ckpt|global_step)([-_]?\d+)?", re.IGNORECASE
)
# The classes of these packages can call anything.
_NEVER = ("builtins", "copyreg", "functools", "operator", "_operator", "types", "torch")


class Resumption:
    """One call of `resume`. The first rank looks at the folder, and all ranks load what it finds.

    Attributes:
        left_in_place: The damaged or diverged checkpoints that could not be renamed.
    """

    def __init__(self, run_folder: RunFolder, ranks: Ranks, load: Callable[[str], Report]) -> None:
        self._folder, self._ranks, self._load = run_folder, ranks, load
        self._damaged: dict[str, str] = {}  # by name, why
        self._diverged: list[SavedStep] = []
        self._foreign: list[str] = []
        self.left_in_place: set[str] = set()

    def from_step(self, step: int) -> tuple[int, Report]:
        """Collective. Load that very step."""
        with self._ranks.together(slow=True):
            found = self._at(step) if self._ranks.is_first else None
        saved: SavedStep = self._ranks.from_first(found)
        if saved.diverged is not None:
            warn(
                f"Step {step:,} of {self._folder.label} has diverged: {quoted(saved.diverged)} is not finite."
            )
        return step, self._load(self._folder.folder.path_of(saved.name))

    def _at(self, step: int) -> SavedStep:
        entries = self._folder.entries()
        for entry in entries:
            if entry.step == step and (found := self._folder.examine(entry)) is not None:
                if isinstance(found, FormatError):
                    raise found
                return self._folder.judged(found)
        if aside := [name for name in self._folder.folder.names() if name.startswith(f"step-{step:08}.")]:
            raise CheckpointError(
                f"Step {step:,} of {self._folder.label} is none of the run's checkpoints, but the folder holds "
                f"{listing(sorted(aside), 3)}. To resume from one that was set aside, give it its old name back."
            )
        nearest = sorted({entry.step for entry in entries} - {step}, key=lambda other: abs(other - step))[:8]
        steps = (
            f"The nearest steps are {listing(sorted(nearest), 8)}" if nearest else "It holds no other step"
        )
        raise CheckpointError(
            f"{self._folder.label} has no checkpoint of step {step:,}. {steps}. Nothing was changed."
        )

    def from_newest(self) -> tuple[int, Report] | None:
        """Collective. Load the newest checkpoint that is sound and finite. None if there is no checkpoint."""
        ranks, candidates = self._ranks, self._candidates()
        while True:
            with ranks.together(slow=True):
                found = next(candidates, None) if ranks.is_first else None
            if (found := ranks.from_first(found)) is None:
                break
            try:
                report = self._load(self._folder.folder.path_of(found.name))
                break
            except CheckpointError as error:
                if not all(ranks.gather(_may_pass_over(error))):
                    raise
                self._damaged[found.name] = str(error)
        messages = []
        with ranks.together(slow=True):
            if ranks.is_first:
                messages = self._after_loading(found) if found else self._after_finding_none()
        for message in ranks.from_first(messages):
            warn(message)
        return found and (found.step, report)

    def _candidates(self) -> Iterator[SavedStep]:
        for entry in self._folder.entries():
            found = self._folder.examine(entry)
            try:
                found = self._folder.judged(found) if isinstance(found, SavedStep) else found
            except FormatError as error:
                found = error
            if found is None:
                self._foreign.append(entry.name)
            elif isinstance(found, FormatError):
                if not _may_pass_over(found):
                    raise found
                self._damaged[entry.name] = str(found)
            elif found.diverged is not None:
                self._diverged.append(found)
            else:
                yield found

    def _after_loading(self, taken: SavedStep) -> list[str]:
        """Set aside what was passed over, and return the warnings.

        That happens only now, so that a folder with nothing to resume from is refused at every restart.
        """
        start = f"Resumed from step {taken.step:,}, as"
        messages = [
            f"{start} {quoted(name)} is damaged. {self._set_aside(name, 'damaged')} {why}"
            for name, why in self._damaged.items()
        ]
        if fates := [self._set_aside(saved.name, "diverged") for saved in self._diverged]:
            first, later = self._diverged[-1], len(fates) - 1
            rest = f" The same goes for {counted(later, 'later checkpoint')}." if later else ""
            messages.append(
                f"{start} {quoted(first.name)} has diverged: {quoted(first.diverged)} is not finite. {fates[-1]}{rest}"
            )
        if self._foreign:
            messages.append(
                f"Passed over in {self._folder.label}, as no Run wrote them under these names: "
                f"{listing(self._foreign)}."
            )
        return messages

    def _set_aside(self, name: str, why: str) -> str:
        try:
            return f"It is now {quoted(self._folder.set_aside(name, why))}."
        except OSError as error:
            self.left_in_place.add(name)
            return f"It could not be renamed ({summarised(error)}), so a save of its step will replace it."

    def _after_finding_none(self) -> list[str]:
        """Refuse a folder that has steps, and return the warnings about any other."""
        label, count = self._folder.label, counted(len(self._damaged) + len(self._diverged), "checkpoint")
        if self._diverged:
            first = self._diverged[-1]
            raise FormatError(
                f"{label} holds {count}, and none is sound and finite. Step {first.step:,} has diverged: "
                f"{quoted(first.diverged)} is not finite. To start afresh, use another folder. To load that step all "
                f"the same, pass step={first.step}. Nothing was changed."
            )
        if self._damaged:
            raise FormatError(
                f"{label} holds {count}, and none is sound. Restore one from a copy, or to start afresh, use another "
                f"folder. Nothing was changed. {next(iter(self._damaged.values()))}"
            )
        if self._foreign:
            raise CheckpointError(
                f"{label} holds {listing(self._foreign, 3)}, which no Run wrote under these names. To go on "
                "from one, use load_into, and give the Run another folder. Nothing was changed."
            )
        if not (
            others := sorted(filter(_OTHER_CHECKPOINT.fullmatch, self._folder.folder.names()), key=_by_number)
        ):
            return []
        path = as_argument(self._folder.folder.path_of(others[-1]), "f")
        return [
            f"The run starts at step 0: {label} holds {listing(others, 3)}, but no checkpoint of a Run. To start from "
            f"{quoted(others[-1])}, add this after resume:\n"
            f"  if run.report is None: report = load_into(model, {path})\n"
            'Pass a dict, such as {"model": model, "optimizer": optimizer}, to restore more than the model. '
            "The file's other entries, such as its step, are in report.extra."
        ]


def _by_number(name: str) -> tuple[list[int], str]:
    """An order in which epoch_10 comes after epoch_9."""
    return list(map(int, re.findall(r"[0-9]{1,18}", name))), name


def _may_pass_over(error: CheckpointError) -> bool:
    return isinstance(error, FormatError) and not may_be_sound(error) and not error.target_changed


def classes_in(target: Any) -> dict[str, Any]:
    """By their full names, the classes that a pickle of the target's plain values names."""
    finder = _ClassFinder()
    for _, entry in walk_nest(target):
        if isinstance(entry, PlainValue):
            with contextlib.suppress(Exception):  # `save` will say that it cannot be pickled
                finder.dump(entry.value)
    return finder.found


class _ClassFinder(pickle.Pickler):
    """A pickler that notes the classes which it meets, and skips arrays and functions."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), 2)
        self.found: dict[str, Any] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if not callable(obj):
            return 0 if hasattr(type(obj), "__array__") else None
        module = getattr(obj, "__module__", None) or ""
        # numpy rebuilds a `RandomState` with functions.
        builds = isinstance(obj, type) or module == "numpy.random._pickle"
        if (
            builds
            and module.split(".")[0] not in _NEVER
            and not is_allowed(name := f"{module}.{obj.__qualname__}")
        ):
            self.found[name] = obj
        return None if isinstance(obj, type) or module.startswith("copyreg") else 0
