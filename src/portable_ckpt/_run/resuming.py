"""Loading the newest checkpoint that is sound."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from .._errors import CheckpointError, FormatError, counted, listing, quoted, summarised, warn
from .._matching.report import Report
from .._ranks import Ranks
from .._storage.opening import label_of
from .shelf import Entry, Saved, Shelf


class Resumption:
    """One call of `resume`. The first rank looks at the folder, and all ranks load what it finds."""

    def __init__(self, shelf: Shelf, ranks: Ranks, limits: Any) -> None:
        self._shelf, self._ranks, self._limits = shelf, ranks, limits
        self._damaged: dict[str, str] = {}  # by name, why
        self._foreign: list[str] = []

    def run(self, load: Callable[[str], Report]) -> tuple[int, Report] | None:
        """The step and the report, or None if there is no checkpoint. Collective."""
        ranks, candidates = self._ranks, self._candidates()
        while True:
            with ranks.together(slow=True):
                found = next(candidates, None) if ranks.is_first else None
            if (found := ranks.from_first(found)) is None:
                break
            try:
                report = load(self._shelf.folder.path_of(found.name))
                break
            except CheckpointError as error:
                if not all(ranks.gather(_is_damage(error))):
                    raise
                self._damaged[found.name] = str(error)
        with ranks.together(slow=True):
            if found is None and (self._damaged or self._foreign):
                raise self._none_is_sound() if self._damaged else self._none_is_ours()
            messages = (
                [self._set_aside(name, found) for name in self._damaged] if found and ranks.is_first else []
            )
            if self._foreign:
                messages.append(
                    f"Passed over in {self._label}, as no Run wrote them under these names: {listing(self._foreign)}."
                )
        for message in ranks.from_first(messages):
            warn(message)
        return found and (found.step, report)

    @property
    def _label(self) -> str:
        return label_of(self._shelf.folder.path)

    def _candidates(self) -> Iterator[Entry]:
        for entry in self._shelf.entries():
            found = self._shelf.examine(entry, self._limits)
            if isinstance(found, Saved):
                yield entry
            elif found is None:
                self._foreign.append(entry.name)
            elif _is_damage(found):
                self._damaged[entry.name] = str(found)
            else:
                raise found

    def _set_aside(self, name: str, taken: Entry) -> str:
        """Only once an older one has loaded, so that a folder without a sound one is refused at every restart."""
        try:
            fate = f"It is now {quoted(self._shelf.set_aside(name))}"
        except OSError as error:
            fate = f"It could not be renamed ({summarised(error)}), so a save of its step will replace it"
        return (
            f"Resumed from step {taken.step:,}, as {quoted(name)} is damaged. {fate}. {self._damaged[name]}"
        )

    def _none_is_ours(self) -> CheckpointError:
        return CheckpointError(
            f"{self._label} holds {listing(self._foreign, 3)}, which no Run wrote under these names. To go on "
            "from one, use load_into, and give the Run another folder. Nothing was changed."
        )

    def _none_is_sound(self) -> FormatError:
        return FormatError(
            f"{self._label} holds {counted(len(self._damaged), 'checkpoint')}, and none is sound. Restore one from a "
            f"copy, or to start afresh, use another folder. Nothing was changed. {next(iter(self._damaged.values()))}"
        )


def _is_damage(error: CheckpointError) -> bool:
    return isinstance(error, FormatError) and not error._may_be_sound and not error.target_changed
