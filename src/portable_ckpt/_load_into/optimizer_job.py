"""Loading an optimizer: checking that the saved state is its kind and fits, then placing it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from .. import _compat
from .._building.values import CheckpointSupply
from .._errors import counted, listing
from .._matching.advice import Advice
from .._matching.comparison import Comparison, Mismatch
from .._matching.rules import Rules
from .._state import optimizers
from .._state.inventory import shape_of
from .._state.moving import Undo
from .._transfer.pieces import STORED
from .._tree import SCALARS, Blob, Path
from .copy_checks import Copy, Unusable, collapsed
from .job import Job
from .module_job import ModuleJob
from .optimizer_pairing import Pairing
from .stateful_job import class_problem

# Options that tell one algorithm from another, and state that always has its parameter's shape.
_TELLTALE = {
    "betas", "momentum", "dampening", "alpha", "centered", "rho", "lr_decay", "lambd", "t0", "etas", "step_sizes",
    "momentum_decay", "max_iter", "beta2_decay", "ns_steps", "eps",
}  # fmt: skip
_NEEDED = {f"torch.optim.{name}": "exp_avg_sq" for name in ("Adam", "AdamW", "NAdam", "RAdam", "SparseAdam")}
_NEEDED["torch.optim.Adamax"] = "exp_inf"
_FULL_SHAPED = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "exp_inf", "sum"}


class OptimizerJob(Job):
    def __init__(
        self,
        optimizer: Optimizer,
        path: Path,
        modules: Mapping[Path, ModuleJob],
        rules: Rules,
        supply: CheckpointSupply,
    ) -> None:
        self.optimizer, self.path, self.modules, self.supply = optimizer, path, modules, supply
        self.rules = rules
        self.comparison = c = Comparison(optimizers.class_name(optimizer).rpartition(".")[2], file={"": None})
        self._states: dict[int, tuple[Tensor, Any]] = {}
        entry = supply.checkpoint.entries(supply.checkpoint.select(path)) or {}
        groups, states = entry.get("param_groups"), supply.checkpoint.entries(entry.get("state", {}))
        if states is None or not isinstance(groups, list) or not all(_is_group(group) for group in groups):
            self._refuse("", "is no optimizer's state in the file")
            return
        try:
            self._options = [
                supply.realise(
                    {k: v for k, v in group.items() if k not in (*optimizers.STRUCTURE, *optimizers.HARDWARE)}
                )
                for group in groups
            ]
            self._others = supply.realise(
                {k: v for k, v in entry.items() if k not in ("state", "param_groups", "defaults")}
            )
            numbers = {str(number) for group in groups for number in group["params"]}
            self._others["state"] = supply.realise(
                {k: v for k, v in states.items() if type(k) is str and k not in numbers}
            )
            if len(groups) != len(optimizer.param_groups):
                count = len(optimizer.param_groups)
                self._refuse(
                    "param_groups", f"has {counted(len(groups), 'group')} in the file, and {count} here"
                )
            elif problem := class_problem(optimizer, path, supply) or self._options_problem():
                self._refuse("", problem)
            else:
                self._match(groups, states)
        except Unusable as error:
            self._refuse("", f"its state {error}")
        c.matched += not c.mismatched and not c.missing

    def _refuse(self, key: str, cause: str) -> None:
        self.comparison.mismatched[key] = Mismatch(None, None, cause)

    def _options_problem(self) -> str | None:
        """torch would load another algorithm's state, and fail, or not, at the next step."""
        inner = optimizers.holder(self.optimizer)
        saved, live = self._options[0].keys(), inner.param_groups[0].keys()
        differing = (saved ^ live) & _TELLTALE | ({"amsgrad"} & (saved - live))
        name = "decoupled_weight_decay"
        if type(inner) in (Adam, AdamW) and self._options[0].get(name) is False and type(inner) is AdamW:
            differing = {name}
        return (
            f"was saved by another kind of optimizer: they differ in {listing(sorted(differing))}"
            if differing
            else None
        )

    def _match(self, groups: Sequence[Mapping[str, Any]], states: Mapping[Any, Any]) -> None:
        c, live = self.comparison, self.optimizer.param_groups
        recorded = self.supply.checkpoint.contents.manifest.optimizers.get(self.path, [])
        pairing = Pairing(self.optimizer, groups, recorded, self.modules, self.rules)
        for key, cause in pairing.unpaired.items():
            return self._refuse(key, cause)
        if by_position := sum(not each.named for each in pairing.saved):
            c.notes.append(f"{counted(by_position, 'parameter')} matched by position, not by name")
            if pairing.doubt:
                self.warnings = [f"The optimizer's parameters are matched by position: {pairing.doubt}."]
        homes = {id(parameter): index for index, group in enumerate(live) for parameter in group["params"]}
        for each in pairing.saved:
            parameter = each.parameter
            state = (
                states.get(each.number, states.get(str(each.number))) or {}
            )  # a sharded folder makes keys text
            if id(parameter) in pairing.ignored:
                continue
            if parameter is None or id(parameter) not in homes:
                c.unexpected.append(each.label)
            elif (home := homes[id(parameter)]) != each.group:
                self._refuse(each.label, f"is in group {each.group} in the file, and in group {home} here")
            elif problem := self._state_problem(parameter, state, named=each.named):
                c.mismatched[each.label] = problem
            else:
                self._states[id(parameter)] = parameter, self._template(state)
                c.matched += 1
        seen = {id(each.parameter) for each in pairing.saved} | pairing.ignored
        for index, group in enumerate(live):
            lacking = ((position, p) for position, p in enumerate(group["params"]) if id(p) not in seen)
            c.missing += [
                pairing.labels.get(id(p), f"param_groups.{index}.{position}") for position, p in lacking
            ]
        if c.missing or c.unexpected:
            c.notes.append(
                "it trains other parameters than the saved one did, as when a layer is frozen or thawed"
            )
        return None

    def _state_problem(self, parameter: Tensor, state: Any, *, named: bool) -> Mismatch | None:
        expected, name = shape_of(parameter), optimizers.class_name(self.optimizer)
        if expected is None or not state or not isinstance(state, Mapping) or name == "torch.optim.LBFGS":
            return None
        if (needed := _NEEDED.get(name)) and needed not in state:
            return Mismatch(None, None, f"was saved by another kind of optimizer: its state lacks {needed}")
        shapes = {key: shape for key, value in state.items() if (shape := shape_of(value)) is not None}
        # Other optimizers keep factored, quantized or scalar statistics, under any name.
        wrong = [
            s
            for key, s in shapes.items()
            if key in _FULL_SHAPED and s != expected and name.startswith("torch.")
        ]
        alike = [shape for shape in shapes.values() if len(shape) == len(expected) and not named]
        if not any(all(size in (1, whole) for size, whole in zip(shape, expected)) for shape in alike):
            wrong += alike
        return Mismatch(wrong[0], expected) if wrong else None

    # --- The values

    def _template(self, node: Any, depth: int = 8) -> Any:
        """The state with real values, but for its dense tensors, which are read when there is a place for them."""
        if isinstance(node, STORED) or (
            type(node) is Tensor and _compat.has_memory(node) and not node.is_meta
        ):
            return node
        if depth and isinstance(node, dict) and all(type(key) in SCALARS for key in node):
            return {key: self._template(value, depth - 1) for key, value in node.items()}
        if depth and type(node) in (list, tuple):
            return type(node)(self._template(value, depth - 1) for value in node)
        return self.supply.realise(node)

    def _own(self) -> Iterator[tuple[Tensor, Any]]:
        """The parameters whose state lives on this rank, with it."""
        groups = optimizers.holder(self.optimizer).param_groups
        return (self._states[id(p)] for group in groups for p in group["params"] if id(p) in self._states)

    def reads(self) -> Iterable[Copy]:
        for parameter, template in self._own():
            for values in _stored_in(template):
                whole = torch.empty(0, device="meta")
                yield Copy("", parameter if values.shape == tuple(parameter.shape) else whole, values)

    def blobs(self) -> list[Blob]:
        return []

    def prepare(self, device: torch.device | None, undo: Undo) -> None:
        casts = {
            id(copy.target): copy.values.dtype for job in self.modules.values() for copy in job.sound_copies()
        }
        pairs = []

        def make(node: Any, parameter: Tensor, key: Any = None) -> Any:
            if isinstance(node, dict):
                return {name: make(value, parameter, name) for name, value in node.items()}
            if type(node) in (list, tuple):
                return type(node)(make(value, parameter) for value in node)
            if not isinstance(node, STORED) and not (type(node) is Tensor and _compat.has_memory(node)):
                return node
            # State that had its parameter's dtype follows it if the parameter is cast. Any other keeps its own.
            follows = key != "step" and node.dtype == casts.get(id(parameter))
            dtype, shape = parameter.dtype if follows else node.dtype, tuple(node.shape)
            if key != "step" and shape == tuple(parameter.shape) and parameter.layout is torch.strided:
                tensor = torch.empty_like(parameter.detach(), dtype=dtype)
            else:
                self.supply.checkpoint.context.budget.check(
                    0 if isinstance(node, Tensor) else node.nbytes, "a tensor"
                )
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
                if shape and _compat.is_dtensor(parameter):  # it will meet the parameter's gradient
                    tensor = _compat.replicated_like(parameter, tensor)
            pairs.append(collapsed(tensor, node))
            return tensor

        with torch.inference_mode(False):
            states = {id(parameter): make(template, parameter) for parameter, template in self._own()}
            self.supply.reader.fill(pairs)
            undo.append(optimizers.remember(self.optimizer))
            optimizers.install(self.optimizer, states, self._options, self._others)

    def advise(self) -> Advice:
        """What still differs once the modules' own fixes, which reach the optimizer too, are applied."""
        mended = {name: job.mended() for name, job in self.modules.items()}
        after = OptimizerJob(self.optimizer, self.path, mended, self.rules, self.supply).comparison
        return Advice(after, lenient=not after.ok, possible=after.tolerable)


def _is_group(group: Any) -> bool:
    if not isinstance(group, Mapping) or not isinstance(group.get("params"), list):
        return False
    names = group.get("param_names", [])
    return isinstance(names, list) and not any(
        isinstance(number, (list, dict, set)) for number in group["params"]
    )


def _stored_in(template: Any) -> Iterator[Any]:
    if isinstance(template, STORED):
        yield template
    elif isinstance(template, (dict, list, tuple)):
        for value in template.values() if isinstance(template, dict) else template:
            yield from _stored_in(value)
