"""Resuming a data loader exactly.

A loader draws a seed whenever it makes an iterator. The run that was saved had drawn that seed already, so the
iterator that goes on from its state must leave the generators as it finds them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._core import compat
from .randomness import Generator, host_generators, set_host_generators

_OWN = "portable_ckpt.own_generator"


def state_of(loader: Any) -> Any:
    """Its state, with that of its own `generator=`, which it leaves out."""
    state = loader.state_dict()
    if loader.generator is None or type(state) is not dict:
        return state
    return state | {_OWN: Generator(loader.generator).state_dict()}


def load(loader: Any, state: Any) -> None:
    if isinstance(state, dict) and _OWN in state:
        state = dict(state)
        if (own := state.pop(_OWN)) and loader.generator is not None:
            Generator(loader.generator).load_state_dict(own)
    loader.load_state_dict(state)
    # It is not started now: its sampler may yet be told the epoch.
    if getattr(loader, "next_iter_state", None):
        compat.around_next_start(loader, partial(_undrawn, loader.generator))


@contextlib.contextmanager
def _undrawn(own: torch.Generator | None) -> Iterator[None]:
    shared, before = host_generators(), None if own is None else own.get_state()
    yield
    set_host_generators(shared)
    if own is not None and before is not None:
        own.set_state(before)


def caveats(loader: DataLoader[Any]) -> list[str]:
    if not loader.num_workers or hasattr(loader.dataset, "state_dict"):
        return []
    return [
        "if its dataset draws random numbers in the workers, those start again: give it a state_dict that has them"
    ]
