"""Loading an optimizer: checking that the saved state is its kind and fits, then placing it."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from ..._building.naming import is_group
from ..._building.values import Unusable, ValueLoader
from ..._core import compat
from ..._core.errors import counted, dotted, listing, printable
from ..._core.nests import map_nest, walk_nest
from ..._core.tree import SCALARS, KeyPath, Lazy, Shape, WrapperRef, is_dense
from ..._devices import CPU
from ..._matching.comparison import Advice, Comparison, Mismatch
from ..._matching.patterns import fold
from ..._matching.rules import Rules
from ..._state import optimizers
from ..._state.model_keys import shape_of
from ..._state.moving import Undo
from ..._transfer.casts import cast_problems, underflow_problem
from ..._transfer.lazy import Values
from ..._transfer.pieces import collapsed, localised
from ..._transfer.views import has_span, overlapping_spans, span_of, spans_in
from ..own_code.snapshot import Snapshot
from . import flat_optimizers, settings, subclasses
from .copies import Copy
from .job import Job, Steps, is_callers_code
from .optimizer_pairing import Pairing, Parameters, SavedParameter
from .stateful_job import class_problem

# Options that tell one algorithm from another, and state that always has its parameter's shape.
_TELLTALE = {
    "betas", "momentum", "dampening", "alpha", "centered", "rho", "lr_decay", "lambd", "t0", "etas", "step_sizes",
    "momentum_decay", "max_iter", "beta2_decay", "ns_steps", "eps",
}  # fmt: skip
_NEEDED = {f"torch.optim.{name}": "exp_avg_sq" for name in ("Adam", "AdamW", "NAdam", "RAdam", "SparseAdam")}
_NEEDED["torch.optim.Adamax"] = "exp_inf"
# State that a step divides by. If a cast made it zero, the next step would be huge.
_SECOND_MOMENT = re.compile(r"sq|var|^(sum|exp_inf|v|nu)$|second_moment")
_FULL_SHAPED = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "exp_inf", "sum"}


class OptimizerJob(Job):
    """The job for an optimizer, whose saved state follows its parameters to wherever they are now."""

    def __init__(
        self,
        optimizer: Optimizer,
        path: KeyPath,
        parameters: Parameters,
        rules: Rules,
        loader: ValueLoader,
        *,
        mended: Callable[[], Parameters] | None = None,
        scheduled: bool = False,
    ) -> None:
        """`mended` gives the parameters as they would be with the modules' fixes applied."""
        self._mended = mended
        self.optimizer, self.path, self.parameters, self.loader = optimizer, path, parameters, loader
        self.obj, self.rules = optimizer, rules
        self.runs_own_code = is_callers_code(optimizer) or is_callers_code(optimizers.holder(optimizer))
        self.comparison = c = Comparison(optimizers.class_name(optimizer).rpartition(".")[2], file={"": None})
        # By a parameter's id: the parameter, its label and its saved state.
        self._states: dict[int, tuple[Tensor, str, Any]] = {}
        # By its key in the saved state, what each paired parameter is called.
        self.labels: dict[Any, str] = {}
        self._regrouped: dict[str, Mismatch] = {}  # the parameters whose group has no counterpart
        self._made: dict[int, Any] = {}  # by the same, the state with real tensors
        self._reusable: Collection[int] = ()
        self._at_once = False
        # The tensors of the present state that are filled where they are, each with its parameter.
        self._refills: list[tuple[Tensor, Copy]] = []
        try:
            self._read(loader.checkpoint.entries(loader.checkpoint.select(path)) or {}, scheduled=scheduled)
        except Unusable as error:
            c.refuse("", f"its state {error}")
        c.matched += not c.mismatched and not c.missing

    def _read(self, entry: Mapping[Any, Any], *, scheduled: bool) -> None:
        c, optimizer, loader = self.comparison, self.optimizer, self.loader
        if flat_optimizers.is_flat(entry):
            entry = flat_optimizers.unflattened(entry, optimizer, self.parameters, self.rules, loader)
        groups, states = entry.get("param_groups"), loader.checkpoint.entries(entry.get("state", {}))
        if states is None or not isinstance(groups, list) or not all(is_group(group) for group in groups):
            c.refuse("", "is no optimizer's state in the file")
            return
        self._options = [loader.materialise(optimizers.options_of(group)) for group in groups]
        self._others = loader.materialise(
            {k: v for k, v in entry.items() if k not in ("state", "param_groups", "defaults")}
        )
        numbers = {str(number) for group in groups for number in group["params"]}
        self._others["state"] = loader.materialise(
            {k: v for k, v in states.items() if type(k) is str and k not in numbers}
        )
        if problem := class_problem(optimizer, self.path, loader) or self._options_problem():
            c.refuse("", problem)
            return
        self._match(groups, states)
        if len(self._options) == len(optimizer.param_groups):
            c.notes += settings.of_optimizer(optimizer, self._options, scheduled=scheduled)

    def _options_problem(self) -> str | None:
        """torch would load another algorithm's state, and fail, or not, at the next step."""
        inner = optimizers.holder(self.optimizer)
        if not self._options:
            return "has no parameter groups in the file"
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
        recorded = self.loader.checkpoint.contents.manifest.optimizers.get(self.path, [])
        pairing = Pairing(self.optimizer, groups, recorded, self.parameters, self.rules)
        for key, cause in pairing.unpaired.items():
            return c.refuse(key, cause)
        if by_position := sum(not each.named for each in pairing.saved):
            c.notes.append(f"{counted(by_position, 'parameter')} matched by position, not by name")
            if pairing.doubt:
                self.warnings = [f"The optimizer's parameters are matched by position: {pairing.doubt}."]
        if self.parameters.labels:
            self.labels = {
                key: each.label for each in pairing.saved for key in (each.number, str(each.number))
            }
        homes = {id(parameter): index for index, group in enumerate(live) for parameter in group["params"]}
        links = {(x.group, homes[id(x.parameter)]) for x in pairing.saved if id(x.parameter) in homes}
        if len(groups) != len(live) or links != {(each.group, each.group) for each in pairing.saved}:
            self._pair_groups(pairing.saved, homes, links)
        afresh = {
            id(p): p for p in optimizers.parameters_of(self.optimizer) if id(p) in self.parameters.afresh
        }
        self._states |= {at: (parameter, self.parameters.labels[at], {}) for at, parameter in afresh.items()}
        if afresh:
            c.notes.append(
                f"starts afresh for {', '.join(fold([self.parameters.labels[at] for at in afresh], 3))}"
            )
        for each in pairing.saved:
            parameter = each.parameter
            # A sharded folder of torch's makes keys text.
            state = states.get(each.number, states.get(str(each.number))) or {}
            if id(parameter) in self.parameters.ignored or id(parameter) in afresh:
                continue
            if parameter is None or id(parameter) not in homes:
                c.unexpected.append(each.label)
            elif problem := self._state_problem(parameter, state, named=each.named):
                c.mismatched[each.label] = problem
            elif why := self._scheme_problem(parameter, template := self._template(state, parameter)):
                c.refuse(each.label, why)
            else:
                self._states[id(parameter)] = parameter, each.label, template
                c.matched += 1
        c.unasked = self._regrouped.keys() - c.mismatched.keys()
        c.mismatched = self._regrouped | c.mismatched
        seen, ignored = (
            {id(each.parameter) for each in pairing.saved} | afresh.keys(),
            self.parameters.ignored,
        )
        for index, group in enumerate(live):
            lacking = (
                (position, p)
                for position, p in enumerate(group["params"])
                if id(p) not in seen and id(p) not in ignored
            )
            c.missing += [
                self.parameters.labels.get(id(p), f"param_groups.{index}.{position}")
                for position, p in lacking
            ]
        if c.missing or c.unexpected:
            cause = (
                "add_param_group has been called on only one side"
                if len(groups) != len(live)
                else "a layer is frozen or thawed"
            )
            c.notes.append(f"it trains other parameters than the saved one did, as when {cause}")
        return None

    def _pair_groups(
        self, saved: Sequence[SavedParameter], homes: Mapping[int, int], links: Collection[tuple[int, int]]
    ) -> None:
        """Choose each group's options. `links` pairs the saved and the live groups that share a parameter.

        A group takes the options of a saved group only if each is the other's sole match. Any other keeps its own
        options. A parameter that has changed its group still gets its state, but only under `strict=False`.
        """
        c, live = self.comparison, self.optimizer.param_groups
        sources, targets = Counter(old for old, _ in links), Counter(new for _, new in links)
        counterparts = {new: old for old, new in links if sources[old] == targets[new] == 1}
        if len(self._options) == len(live):  # a group that is empty, or wholly ignored, goes by its position
            taken = {each.group for each in saved} | targets.keys()
            counterparts |= {index: index for index in range(len(live)) if index not in taken}
        for each in saved:
            if (home := homes.get(id(each.parameter))) is None:
                continue
            if len(self._options) == len(live) and home != each.group:
                cause = f"is in group {each.group} in the file, and in group {home} here"
            elif len(self._options) != len(live) and home not in counterparts:
                cause = f"is grouped otherwise, as the file has {counted(len(self._options), 'group')}"
            else:
                continue
            self._regrouped[each.label] = Mismatch(None, None, cause)
        if own := [index for index in range(len(live)) if index not in counterparts]:
            c.notes.append(
                f"no saved group has just the parameters of group {listing(own)}, so its options stay"
            )
        self._options = [
            self._options[counterparts[index]] if index in counterparts else optimizers.options_of(group)
            for index, group in enumerate(live)
        ]

    def _state_problem(self, parameter: Tensor, state: Any, *, named: bool) -> Mismatch | None:
        expected, name = self._shape(parameter), optimizers.class_name(self.optimizer)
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

    def _scheme_problem(self, parameter: Tensor, state: Any) -> str | None:
        """A low-bit optimizer keeps its state in tensor subclasses, and would go on with whichever it is given."""
        if not isinstance(state, Mapping):
            return None
        for key, value in state.items():
            if not subclasses.is_wrapper(value) or subclasses.is_wrapper(parameter):
                continue
            inner, name = optimizers.holder(self.optimizer), optimizers.class_name(self.optimizer)
            saved_by = self.loader.checkpoint.contents.manifest.objects.get(self.path, name)
            present = inner.state.get(parameter, {}).get(key, value)
            theirs, ours = (compat.own_part(x) for x in (value, present))
            kinds = [each.rpartition(".")[2] for each in (saved_by, name)]
            if name.startswith("torch.") or kinds[0] != kinds[1] or type(theirs) is not type(ours):
                return f"was saved by another kind of optimizer: its {printable(str(key))} is a {type(theirs).__name__}"
            if (block := getattr(theirs, "block_size", None)) and block != getattr(
                inner, "block_size", block
            ):
                return f"has the block_size {block} in the file, and {vars(inner)['block_size']} here"
        return None

    def _shape(self, parameter: Tensor) -> Shape | None:
        """The shape that a parameter is about to have. A lazy one, or one that a hook resizes, has another now."""
        return shape_of(self.parameters.values.get(id(parameter), parameter))

    # --- The values

    def _template(self, state: Any, parameter: Tensor) -> Any:
        """The state with real values, but for its dense tensors, which are read when there is a place for them."""

        def real(_: KeyPath, node: Any) -> Any:
            is_subclass = isinstance(node, WrapperRef) or subclasses.is_wrapper(node)
            if is_subclass and compat.is_dtensor(parameter) and node.shape == parameter.shape:
                shard = self.loader.materialise(subclasses.own_shard(parameter, node))
                return compat.sharded_like(parameter, shard)
            return node if _is_dense(node) or _is_plain_nest(node) else self.loader.materialise(node)

        return state if _is_usual(state) else map_nest(real, state)

    def _own(self) -> Iterator[tuple[Tensor, str, Any]]:
        """Yield (parameter, label, saved state) for this rank's parameters."""
        parameters = optimizers.parameters_of(optimizers.holder(self.optimizer))
        return (self._states[id(p)] for p in parameters if id(p) in self._states)

    @functools.cached_property
    def _tensors(self) -> list[tuple[Tensor, str, KeyPath, Values]]:
        """Each dense tensor of this rank's state, with its parameter, that one's label, and its path in the state."""
        return [
            (parameter, label, path, values)
            for parameter, label, template in self._own()
            for path, values in _dense_in(template)
        ]

    def reads(self) -> Iterator[Copy]:
        whole = torch.empty(0, device="meta")  # the target of state that is not sharded as its parameter is
        for parameter, label, path, values in self._tensors:
            sharded = compat.is_dtensor(parameter) and values.shape == parameter.shape
            yield Copy(dotted((label, *path)) if sharded else "", parameter if sharded else whole, values)

    def _dtype(self, parameter: Tensor, path: KeyPath, values: Values) -> torch.dtype:
        """State that had its parameter's dtype follows it if the parameter is cast. Any other keeps its own."""
        weights = self.parameters.values.get(id(parameter))
        if weights is None:  # only torch's own optimizers say which state had the parameter's dtype
            ours = optimizers.class_name(self.optimizer).startswith("torch.")
            follows = ours and len(path) == 1 and path[0] in _FULL_SHAPED
        else:
            follows = path[-1:] != ("step",) and values.dtype == weights.dtype
        return parameter.dtype if follows else values.dtype

    def check(self, device: torch.device | None) -> None:
        casts, names = [], []
        for parameter, label, path, values in self._tensors:
            if (
                values.dtype != parameter.dtype
                and (dtype := self._dtype(parameter, path, values)) != values.dtype
            ):
                if tuple(values.shape) == shape_of(parameter):
                    _, values = localised(parameter, values)
                casts.append((values, dtype, device or parameter.device))
                names.append((label, *path))
        problems = cast_problems(casts, self.loader.reader)
        for name, (values, dtype, _), problem in zip(names, casts, problems):
            if not problem and _SECOND_MOMENT.search(str(name[-1])):
                problem = underflow_problem(values, dtype, self.loader.reader)
            if problem:
                self.comparison.refuse(dotted(name), problem)

    def reuse(self, tensors: Collection[int], *, at_once: bool) -> None:
        """Have these tensors of its present state filled, and not replaced, unless its own code expects new ones.

        They are filled with the weights. `at_once`, they are filled earlier, and the host keeps their old values.
        """
        self._reusable = () if self.runs_own_code else tensors
        self._at_once = at_once or reads_its_state(self.optimizer)

    def steps(self, device: torch.device | None, undo: Undo) -> Steps:
        self._make_state()
        return Steps(partial(self._load, undo), [] if self._at_once else [copy for _, copy in self._refills])

    def _make_state(self) -> None:
        """Read the saved state into new tensors, except where a tensor of the present state can be filled later."""
        pairs, present = [], optimizers.holder(self.optimizer).state

        def make(parameter: Tensor, path: KeyPath, node: Any) -> Any:
            if not _is_dense(node):
                return node
            dtype, shape = self._dtype(parameter, path, node), tuple(node.shape)
            if self._reusable and len(path) == 1 and isinstance(state := present.get(parameter), dict):
                live: Any = state.get(key := path[0])
                if id(live) in self._reusable and suits(live, parameter, dtype, shape):
                    self._refills.append((parameter, Copy(key, live, node)))
                    return live
            if path[-1:] != ("step",) and shape == shape_of(parameter) and parameter.layout is torch.strided:
                tensor = torch.empty_like(parameter.detach(), dtype=dtype)
            else:
                tensor = self.loader.reader.empty_for(node, dtype, CPU)
                if shape and compat.is_dtensor(parameter):  # it will meet the parameter's gradient
                    tensor = compat.replicated_like(parameter, tensor)
            pairs.append(collapsed(tensor, node))
            return tensor

        with torch.inference_mode(False):
            for parameter, _, template in self._own():
                self._made[id(parameter)] = (
                    {key: make(parameter, (key,), values) for key, values in template.items()}
                    if _is_usual(template)
                    else map_nest(partial(make, parameter), template)
                )
            self.loader.reader.fill(pairs)

    def _load(self, undo: Undo) -> None:
        undo.append(optimizers.remember(self.optimizer))
        if self.runs_own_code:
            # `commit` looks after the modules' weights.
            undo.append(
                Snapshot([self.optimizer], skip=lambda tensor: id(tensor) in self.parameters.labels).restore
            )
        if self._at_once and self._refills:
            tensors = {id(copy.target): copy.target for _, copy in self._refills}
            undo.append(Snapshot(tensors.values(), copied=tensors, skip=lambda _: False).restore)
            self.loader.reader.fill([collapsed(copy.target, copy.values) for _, copy in self._refills])
        with torch.inference_mode(False):
            optimizers.install(self.optimizer, self._made, self._options, self._others)
        if not self._at_once:
            for parameter, copy in self._refills:  # torch may have cast the old values
                optimizers.holder(self.optimizer).state[parameter][copy.key] = copy.target

    def matched_again(self, parameters: Parameters) -> OptimizerJob:
        return OptimizerJob(self.optimizer, self.path, parameters, self.rules, self.loader)

    def advise(self) -> Advice:
        """What still differs once the modules' own fixes, which reach the optimizer too, are applied."""
        mended = self.matched_again(self._mended() if self._mended else self.parameters)
        mended.check(None)
        after = mended.comparison
        return Advice(after, lenient=not after.ok, possible=after.tolerable)


def _is_usual(state: Any) -> bool:
    """Whether a parameter's state is just tensors under names, which needs no walk."""
    return type(state) is dict and all(type(key) is str and isinstance(v, Lazy) for key, v in state.items())


def _dense_in(state: Any) -> list[tuple[KeyPath, Values]]:
    if _is_usual(state):
        return [((key,), values) for key, values in state.items()]
    return [(path, values) for path, values in walk_nest(state) if _is_dense(values)]


def _is_dense(node: Any) -> bool:
    """Whether a node is a tensor that can be read straight into a new one."""
    if type(node) is Tensor:
        return compat.has_dense_values(node)
    return isinstance(node, Lazy)


def _is_plain_nest(node: Any) -> bool:
    """Whether a node is a container that needs no building itself."""
    if isinstance(node, dict):
        return all(type(key) in SCALARS for key in node)
    return type(node) in (list, tuple)


def unshared_state(owners: Sequence[Optimizer], others: Iterable[Tensor]) -> set[int]:
    """The ids of the optimizers' tensors that can be overwritten without touching each other or the `others`.

    torch's `load_state_dict` keeps the tensors that it is given, so two optimizers may well share some.
    """
    own = [tensor for optimizer in owners for tensor in _state_tensors(optimizer) if _is_fillable(tensor)]
    if not own:
        return set()
    spans = [span_of(compat.own_part(tensor)) for tensor in own]
    spans += (span for tensor in {id(x): x for x in others}.values() for span in spans_in(tensor))
    shared = {position for group in overlapping_spans(spans) for position in group}
    return {id(tensor) for position, tensor in enumerate(own) if position not in shared}


def suits(live: Any, parameter: Tensor, dtype: torch.dtype, shape: Shape) -> bool:
    """Whether a tensor of the present state is as a new one for these values would be."""
    if (live.dtype, live.shape, live.device) != (dtype, shape, parameter.device):
        return False
    if shape == parameter.shape and not _has_strides_of(compat.own_part(parameter), compat.own_part(live)):
        return False  # a fused step pairs their elements by their places in memory
    if compat.is_dtensor(live) and compat.is_dtensor(parameter):
        return shape == parameter.shape and compat.sharding_of(live) == compat.sharding_of(parameter)
    return not compat.is_dtensor(live) and not (compat.is_dtensor(parameter) and shape)


def _has_strides_of(parameter: Tensor, live: Tensor) -> bool:
    return (
        parameter.layout is not torch.strided
        or live.stride() == parameter.stride()
        or not has_span(parameter)
    )


def reads_its_state(optimizer: Optimizer) -> bool:
    """Whether `load_state_dict` leads to code that is not torch's, and that may compute with the values."""
    return not type(optimizers.holder(optimizer)).__setstate__.__module__.startswith("torch.")


def _state_tensors(optimizer: Optimizer) -> Iterator[Tensor]:
    for state in optimizers.holder(optimizer).state.values():
        if isinstance(state, dict):
            yield from (value for value in state.values() if isinstance(value, Tensor))


def _is_fillable(tensor: Tensor) -> bool:
    memory = compat.own_part(tensor)
    if type(memory) is not Tensor or tensor.requires_grad or memory.is_inference() or not has_span(memory):
        return False
    is_filled_once = memory.is_contiguous() or is_dense(memory.shape, memory.stride())
    return is_filled_once and not memory.is_meta and not compat.is_unbacked(memory)
