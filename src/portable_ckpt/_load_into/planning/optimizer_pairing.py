"""Which live parameter each one of a saved optimizer is: by name where the file has names, else by position."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.errors import counted, dotted
from ..._core.tree import KeyPath
from ..._matching.patterns import fold
from ..._matching.rules import Rules, strip
from ..._transfer.lazy import Values

Groups = Sequence[Mapping[str, Any]]


@dataclass
class SavedParameter:
    """One parameter of the saved optimizer."""

    number: Any  # its key in the saved state
    group: int
    label: str
    named: bool = False
    parameter: Tensor | None = None


class Destination(NamedTuple):
    """Where one key of a file goes in a module."""

    name: str
    tensor: Tensor | None
    is_ignored: bool
    is_unexpected: bool  # False for a key without a tensor that the module's own loading code accepts


@dataclass(eq=False)
class LoadedModule:
    """What optimizers need to know about the load of one module.

    Attributes:
        path: The module's entry in the checkpoint.
        tensors: The module's tensors, by name.
        loaded: The names that are not ignored.
        changed: The names whose tensors get other values than were saved.
        destinations: For each key of the file. None for a key that is split or joined.
        values: By a tensor's id, the values that it is about to get. A lazy parameter gets its shape from them.
        file_order: The names in the order in which they were saved, if the file keeps that.
    """

    model: nn.Module
    path: KeyPath
    tensors: Mapping[str, Tensor]
    loaded: Collection[str]
    changed: Collection[str]
    destinations: Mapping[str, Destination | None]
    values: Mapping[int, Values]
    file_order: Collection[str]

    @functools.cached_property
    def changed_order(self) -> dict[int, int]:
        """By id, each tensor's place in the file, if the module lists its parameters in another order."""
        order: dict[int, int] = {}
        for at, name in enumerate(self.file_order):
            if name in self.tensors:
                order.setdefault(id(self.tensors[name]), at)
        live = [order[id(p)] for p in self.model.parameters() if id(p) in order]
        return order if live != sorted(live) else {}


class Parameters:
    """The tensors of a target's modules, indexed once for all of its optimizers.

    Attributes:
        labels: By id, what to call each tensor.
        owners: By id, the modules that hold each tensor.
        values: By id, the values that each tensor is about to get.
        ignored: The ids of the tensors that are ignored under every name.
        afresh: The ids of the tensors that get other values than were saved, so that no saved state suits them.
        by_path: The modules, by the entry that each one loads.
        by_key: For each key of the file, with or without its wrappers: the modules that load it, and where it goes.
    """

    def __init__(self, modules: Mapping[KeyPath, LoadedModule]) -> None:
        self.names = {module: name for name, module in modules.items()}
        self.by_path: dict[KeyPath, list[LoadedModule]] = defaultdict(list)
        self.labels: dict[int, str] = {}
        self.owners: dict[int, list[LoadedModule]] = defaultdict(list)
        self.values: dict[int, Values] = {}
        self.afresh: set[int] = set()
        self.by_key: dict[str, dict[LoadedModule, Destination | None]] = defaultdict(dict)
        loaded = set()
        for module in modules.values():
            for name, tensor in module.tensors.items():
                self.labels.setdefault(id(tensor), self.label(module, name))
                self.owners[id(tensor)].append(module)
                if name in module.loaded:
                    loaded.add(id(tensor))
                if name in module.changed:
                    self.afresh.add(id(tensor))
            self.values |= module.values
            self.by_path[module.path].append(module)
            bare = {strip(key): destination for key, destination in module.destinations.items()}
            for key, destination in {**bare, **module.destinations}.items():
                self.by_key[key][module] = destination
        self.ignored = self.labels.keys() - loaded

    def label(self, module: LoadedModule, name: str) -> str:
        return dotted((*self.names[module], name)) if len(self.names) > 1 else name


class Pairing:
    """The live parameter for each parameter of one saved optimizer.

    Attributes:
        saved: The saved parameters, without the ignored ones that have names.
        unpaired: For a group that cannot be matched by position, why.
        doubt: A reason to think that matching by position is wrong.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        groups: Groups,
        recorded: Sequence[Sequence[KeyPath | None]],
        parameters: Parameters,
        rules: Rules,
    ) -> None:
        self._optimizer, self._parameters, self._rules = optimizer, parameters, rules
        self.unpaired: dict[str, str] = {}
        self.saved = list(self._by_name(groups, recorded))
        self._unnamed: dict[int, list[SavedParameter]] = defaultdict(list)  # by group
        for each in self.saved:
            if not each.named:
                self._unnamed[each.group].append(each)
        if len(groups) == len(optimizer.param_groups):
            self._by_position()
        elif self._unnamed:
            self.unpaired["param_groups"] = self._other_groups(groups)
        self.doubt = self._doubt(any(name for names in recorded for name in names))

    def _by_name(
        self, groups: Groups, recorded: Sequence[Sequence[KeyPath | None]]
    ) -> Iterator[SavedParameter]:
        """Names come from our own record, from torch's `param_names`, or from the keys of the state."""
        own = {
            strip(name): parameter
            for group in self._optimizer.param_groups
            for name, parameter in zip(group.get("param_names", ()), group["params"])
        }
        paths = {name[:-1] for names in recorded for name in names if name}
        for index, group in enumerate(groups):
            names = dict(enumerate(recorded[index] if index < len(recorded) else ()))
            torchs = group.get("param_names", ())
            for position, number in enumerate(group["params"]):
                saved = SavedParameter(number, index, f"param_groups.{index}.{position}")
                text = torchs[position] if position < len(torchs) else number
                found = self._destinations(names.get(position), text, paths)
                if len(found) == 1:
                    if not self._follow(saved, *found[0]):
                        continue
                elif type(text) is str and own:
                    saved.label, saved.named = strip(self._rules.renamed(text)), True
                    saved.parameter = own.get(saved.label)
                yield saved

    def _destinations(
        self, name: KeyPath | None, text: Any, paths: Collection[KeyPath]
    ) -> list[tuple[LoadedModule, Destination | None]]:
        """Where a saved parameter may go. `name` is from our record, which names the entries `paths`."""
        key = name[-1] if name else text
        found = self._parameters.by_key.get(key, {}) if type(key) is str else {}
        if name and name[:-1] in self._parameters.by_path:
            return [
                (module, found[module]) for module in self._parameters.by_path[name[:-1]] if module in found
            ]
        # The names were recorded for another entry (saved with "model", loading "ema"), so match by key alone.
        others = (pair for pair in found.items() if pair[0].path not in paths)
        return list(itertools.islice(others, 2)) if len(paths) <= 1 else []

    def _follow(self, saved: SavedParameter, module: LoadedModule, destination: Destination | None) -> bool:
        """Pair a saved parameter with the tensor that its key fills. Returns False if it is to be left out."""
        if destination is None:
            return False
        saved.label, saved.parameter = self._parameters.label(module, destination.name), destination.tensor
        # A parameter that the module's own loading code renames is matched by its position.
        saved.named = destination.tensor is not None or destination.is_unexpected
        is_loaded_by_a_tie = (
            destination.tensor is not None and id(destination.tensor) not in self._parameters.ignored
        )
        return not destination.is_ignored or is_loaded_by_a_tie

    def _by_position(self) -> None:
        claimed, labels = {id(each.parameter) for each in self.saved}, self._parameters.labels
        for index, group in enumerate(self._optimizer.param_groups):
            unnamed = self._unnamed[index]
            free = [parameter for parameter in group["params"] if id(parameter) not in claimed]
            choices = (
                free,
                *([p for p in free if id(p) not in out] for out in (self._parameters.ignored, labels)),
            )
            fitting = next((choice for choice in choices if len(choice) == len(unnamed)), None)
            if unnamed and fitting is None:
                self.unpaired[f"param_groups.{index}"] = (
                    f"has {counted(len(unnamed), 'parameter')} in the file and {len(free)} here, and no names: "
                    "was a layer frozen or added?"
                )
            for each, parameter in zip(unnamed, fitting or ()):
                each.parameter, each.label = parameter, labels.get(id(parameter), each.label)

    def _other_groups(self, groups: Groups) -> str:
        """Without names, nothing tells which of the saved groups is which."""
        live, labels = self._optimizer.param_groups, self._parameters.labels
        cause = f"has {counted(len(groups), 'group')} in the file, and {len(live)} here"
        if last := [
            labels[id(p)] for group in live[len(groups) :] for p in group["params"] if id(p) in labels
        ]:
            cause += f", of which the last has {', '.join(fold(last, 3))}"
        why = (
            "the file has no names for its parameters"
            if labels
            else "only the model knows the parameters' names"
        )
        return f"{cause}, and {why}: call add_param_group after the load, or as it was called before the save"

    def _doubt(self, has_names: bool) -> str | None:
        if has_names and any(self._unnamed.values()) and not self._parameters.names:
            return "the file has their names, but only the model knows them here. Load both in one call"
        for unnamed in self._unnamed.values():
            ids = [id(each.parameter) for each in unnamed]
            for module in {module: None for at in ids for module in self._parameters.owners.get(at, ())}:
                order = module.changed_order
                if (places := [order[at] for at in ids if at in order]) != sorted(places):
                    return "the model's layers are in another order than the file's, so their state may be swapped"
        return None
