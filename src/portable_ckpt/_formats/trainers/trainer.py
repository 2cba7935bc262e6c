"""What transformers' `Trainer` and accelerate's `save_state` write: weights, with the rest of the run beside them.

It opens as the weights. The other files are opened only for a caller who asks for their entries.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from functools import partial

from ..._core.errors import FormatError
from ..._core.tree import blobs_in
from ..folder import Folder, reading
from ..opened import Contents, Kind
from ..torch import dcp
from . import huggingface, per_rank, zero

_STATE = "trainer_state.json"
_RANDOM = re.compile(r"rng_state(?:_(\d{1,9}))?\.pth|random_states_(\d{1,9})\.pkl")
_MODEL = r"(?:pytorch_)?(model)(?:_fsdp)?"
_OTHERS = "(optimizer|scheduler|scaler|sampler|dl_state_dict|custom_checkpoint)"
# accelerate numbers its second model or optimizer. Under FSDP each may be a folder, or a file for each rank.
_ENTRY = re.compile(rf"(?:{_MODEL}|{_OTHERS})(_\d+)?(?:(_rank)\d+)?(\.(?:pt|bin|pkl|safetensors))?")


def matches(folder: Folder) -> bool:
    is_marked = any(name == _STATE or _RANDOM.fullmatch(name) for name in folder)
    entries = _entries(folder)
    return (is_marked or "optimizer" in entries) and _weights(folder, entries) is not None


def open_folder(folder: Folder) -> Contents:
    entries = _entries(folder)
    open_weights = _weights(folder, entries)
    assert open_weights is not None
    contents = open_weights()
    entries.pop("model", None)
    ranks = {int(found[1] or found[2] or 0): name for name in folder if (found := _RANDOM.fullmatch(name))}
    if ranks:
        entries["rng"] = partial(_random_states, folder, ranks)
    contents.beside |= entries
    with contextlib.suppress(FormatError, OSError):  # the weights load without it, and it is listed as unread
        contents.facts |= _step(folder, ranks)
    return contents


def _weights(folder: Folder, entries: dict[str, Callable[[], Contents]]) -> Callable[[], Contents] | None:
    if huggingface.matches(folder):
        return partial(huggingface.open_folder, folder)
    return partial(zero.open_folder, folder) if zero.matches(folder) else entries.get("model")


def _entries(folder: Folder) -> dict[str, Callable[[], Contents]]:
    entries: dict[str, Callable[[], Contents]] = {}
    for name in folder:
        if found := _ENTRY.fullmatch(name):
            kind, number = found[1] or found[2], found[3] or ""
            entry = kind if number == "_0" and kind != "custom_checkpoint" else kind + number
            if found[4]:
                entries[entry] = partial(_by_rank, folder, name[: found.end(4)], found[5] or "")
            elif found[5]:
                entries[entry] = partial(folder.part, name)
            elif number and (inner := folder.inner(name)) is not None and dcp.matches(inner):
                entries[entry] = partial(_sharded, inner, name, kind)
    return entries


def _by_rank(folder: Folder, stem: str, suffix: str) -> Contents:
    count = sum(name.startswith(stem) for name in folder)
    return per_rank.joined(folder, [f"{stem}{rank}{suffix}" for rank in range(count)])


def _sharded(folder: Folder, name: str, kind: str) -> Contents:
    with reading(name, "folder"):
        contents = dcp.open_folder(folder)
    if list(contents.root) == [kind]:
        contents.root = contents.root[kind]
    return contents


def _random_states(folder: Folder, ranks: dict[int, str]) -> Contents:
    parts = {rank: folder.part(name) for rank, name in sorted(ranks.items())}
    root = {"ranks": {rank: part.root for rank, part in parts.items()}}
    checksummed = all(part.checksummed for part in parts.values())
    return Contents(Kind.TORCH_ZIP, root, checksummed=checksummed, members=blobs_in(root))


def _step(folder: Folder, ranks: dict[int, str]) -> dict[str, object]:
    if _STATE in folder:
        state = folder.json(_STATE)
        facts = {
            name: state[name] for name in ("global_step", "epoch") if type(state.get(name)) in (int, float)
        }
        return {"step": facts["global_step"], **facts} if "global_step" in facts else facts
    if ranks and (name := ranks[min(ranks)]).startswith("random_states"):
        with folder.context.only_names_of(lambda: None):
            state = folder.part(name).root
        if isinstance(state, dict) and type(state.get("step")) is int:
            return {"step": state["step"]}
    return {}
