"""Why a key that only one side has is harmless, in the words of the report's note."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from .._libraries.declared import Declared
from .._matching.rules import strip
from .._state.inventory import Inventory
from .._state.wrappers import AVERAGED_COUNTER

TIED = "not in the file, but tied to a tensor that is"


def for_unexpected(name: str, inventory: Inventory, declared: Sequence[Declared]) -> str | None:
    if name in inventory.transient:
        return "skipped, being a non-persistent buffer in the model"
    if strip(name).rpartition(".")[2] == AVERAGED_COUNTER:
        return "skipped, being AveragedModel's counter"
    return next((f"skipped, as {each.library} says" for each in declared if name in each.surplus), None)


def for_missing(name: str, modules_in_file: Collection[str], declared: Sequence[Declared]) -> str | None:
    module, _, leaf = name.rpartition(".")
    if leaf == AVERAGED_COUNTER:
        return "not in the file, so AveragedModel's counter keeps its value"
    # A counter that is missing along with its whole module is simply missing.
    if leaf == "num_batches_tracked" and module in modules_in_file:
        return "not in the file, so BatchNorm's counter keeps its value"
    allowing = (each.library for each in declared if name in each.optional)
    return next((f"not in the file, which {library} allows, so left as it is" for library in allowing), None)
