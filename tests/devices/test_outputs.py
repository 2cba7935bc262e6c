"""An example and settings that were saved on one kind of device are checked on another."""

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support.accelerator import BACKEND, LAST


def build(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(8, 8), activation(), nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("saved_on", "loaded_on", "tolerance"),
    [(LAST, LAST, "1e-05"), (LAST, "cpu", "0.1"), ("cpu", LAST, "0.1")],
)
def test_an_example_raises_no_false_alarm_and_finds_a_fault(saved_on, loaded_on, tolerance):
    state = BACKEND.get_rng_state(LAST)
    data = pc.save(build().to(saved_on), example=torch.randn(4, 8))
    assert f"within {tolerance}" in str(pc.load_into(build().to(loaded_on), data))
    with pytest.raises(pc.MismatchError, match='"1" is the first layer'):
        pc.load_into(build(nn.Tanh).to(loaded_on), data)
    assert torch.equal(BACKEND.get_rng_state(LAST), state)
