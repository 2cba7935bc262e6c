"""Finding out by their outputs which layer of a file is which layer of a model, whatever their names.

Just before a layer runs, it tries the weights of each unused layer of the file that has its shapes. Weights that then
give their own saved output are a match. Layers that share an input, such as a query and a key, match in each other's
places. Only a later layer tells, so at a dead end the search goes back to the last such choice, and runs again.
"""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._core.compat import COUNTER
from .._matching.rules import prefixes
from .._transfer.lazy import Values
from .._transfer.reading import Reader
from .comparing import precision
from .example import Example
from .layer_paths import innermost
from .running import Fingerprint, Outputs, distance, run, with_values

MOST_RUNS, MOST_CALLS, MOST_SECONDS = 100, 20_000, 60


class Match(NamedTuple):
    """A layer of the file in one layer of the model."""

    layer: str  # of the file
    keys: dict[str, str]  # by each name in the model, the file's key
    transposed: Collection[str]  # names in the model


class _DeadEnd(BaseException):
    """No weights give their saved output in a layer. No `except Exception` of the model's may catch this."""


def search(
    model: nn.Module,
    example: Example,
    tensors: Mapping[str, Tensor],
    table: Mapping[str, Values],
    reader: Reader,
) -> list[Match] | None:
    """Matches for the layers that hold some of the model's `tensors`, from the file's `table`. None if there are none.

    All other tensors of the model must have their values already. A layer that has no candidate keeps its own.
    """
    inputs, tolerance = example.inputs_for(model), min(0.1, 10 * precision(example, model)[0])
    olds, news = _innermost(example.outputs, table), _innermost(run(model, inputs).outputs, tensors)
    candidates = {path: list(_fitting(names, olds, tensors, table)) for path, names in news.items()}
    read = functools.cache(lambda key, device, dtype: reader.read(table[key]).to(device, dtype))
    # For each layer in running order, the matches still to try. The first is in use.
    choices: list[list[Match]] = []
    used: dict[str, Match] = {}
    calls, deadline = 0, time.monotonic() + MOST_SECONDS

    def put(match: Match) -> None:
        for name, key in match.keys.items():
            values = read(key, tensors[name].device, tensors[name].dtype)
            tensors[name].data = (values.t() if name in match.transposed else values).reshape(
                tensors[name].shape
            )

    def gives_its_output(match: Match, call: Callable[[], list[Fingerprint]]) -> bool:
        nonlocal calls
        if (calls := calls + 1) > MOST_CALLS or time.monotonic() > deadline:
            return False
        put(match)
        found = distance(call(), example.outputs[match.layer])
        return found is not None and found <= tolerance

    def visit(path: str, call: Callable[[], list[Fingerprint]]) -> None:
        if not candidates.get(path):
            return
        if len(used) == len(choices):
            unused = (match for match in candidates[path] if match.layer not in used)
            choices.append([match for match in unused if gives_its_output(match, call)])
        if not (matches := choices[len(used)]):
            raise _DeadEnd
        used[matches[0].layer] = matches[0]
        put(matches[0])

    own = {x: x.data if isinstance(x, nn.Parameter) else x.data.clone() for x in tensors.values()}
    with with_values(own), torch.no_grad():
        for _ in range(MOST_RUNS):
            used.clear()
            try:
                found = distance(
                    run(model, inputs, visit=visit, swapped=own).outputs[""], example.outputs[""]
                )
                # A model with a new head cannot give the saved output.
                if found is None or found <= tolerance or found == float("inf"):
                    return list(used.values())
            except _DeadEnd:
                pass
            while choices and len(choices[-1]) <= 1:
                choices.pop()
            if not choices or calls > MOST_CALLS or time.monotonic() > deadline:
                break
            del choices[-1][0]
    return None


def _innermost(outputs: Outputs, keys: Collection[str]) -> dict[str, dict[str, str]]:
    """The layers that ran, and within which no other ran. Each has its keys, by their names within the layer."""
    inner = innermost(outputs)
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        for prefix in prefixes(key):
            if prefix[:-1] in inner:
                layers[prefix[:-1]][key[len(prefix) :]] = key
    return layers


def _fitting(
    own: Mapping[str, str],
    olds: Mapping[str, Mapping[str, str]],
    tensors: Mapping[str, Tensor],
    table: Mapping[str, Values],
) -> Iterator[Match]:
    """Each layer of the file that has the tensors of one layer of the model, as it is or transposed."""
    for layer, theirs in olds.items():
        if own.keys() - {COUNTER} != theirs.keys() - {COUNTER}:
            continue
        keys = {name: theirs[role] for role, name in own.items() if role in theirs}
        shapes = {name: (tuple(table[key].shape), tuple(tensors[name].shape)) for name, key in keys.items()}
        matrices = [name for name, (old, new) in shapes.items() if len(old) == len(new) == 2]
        for transposed in ([], matrices) if matrices else ([],):
            if all((old[::-1] if name in transposed else old) == new for name, (old, new) in shapes.items()):
                yield Match(layer, keys, transposed)
