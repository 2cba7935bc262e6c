"""The tables of awkward values and targets, made on the accelerator."""

from dataclasses import replace

import pytest
import torch

from support.accelerator import FIRST, KIND, LAST, holds
from support.awkward import TARGETS, VALUES, leaves, made
from support.round_trips import check_target, check_value
from support.routes import WRITERS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*quantize.*deprecated")
HOST_ONLY = {"small arrays", "tied through numpy", "efficient zeros"}
writers = pytest.mark.parametrize(
    "writer", [name for name, writer in WRITERS.items() if not writer.in_group and not writer.converts]
)


def on_the_accelerator(case):
    if not case.refused:
        state = made(case)
        values = (value for _, value in leaves(state.state_dict() if hasattr(state, "state_dict") else state))
        if not all(holds(value) for value in values if isinstance(value, torch.Tensor)):
            pytest.skip("the accelerator has no such tensors")
    return replace(case, device=LAST)


@writers
@pytest.mark.parametrize("name", [name for name in VALUES if name not in HOST_ONLY])
def test_a_value(name, writer):
    check_value(on_the_accelerator(VALUES[name]), WRITERS[writer], ["load", "mmap", "unverified"])


@writers
@pytest.mark.parametrize("name", [name for name in TARGETS if name not in HOST_ONLY])
def test_a_target(name, writer):
    case = on_the_accelerator(TARGETS[name])
    if name == "wrapped":  # DataParallel keeps its model there
        case.device = FIRST
    case.split |= (name, KIND) == ("recurrent", "cuda")  # cuDNN keeps the weights in one buffer
    check_target(case, WRITERS[writer])
