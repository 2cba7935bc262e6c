"""What `diff` says of values."""

import copy

import torch
from torch import nn

import portable_ckpt as pc

from support import Net, tree


def test_a_diff_says_that_it_has_not_compared_values():
    assert "alues were not compared" in str(pc.diff(pc.save(Net()), pc.save(Net())))
    assert "not compared" not in str(pc.diff(data := pc.save(Net()), data, values=True))


def test_layers_are_ranked_by_relative_change_with_nan_first():
    old = tree(large=nn.Linear(2, 2), small=nn.Linear(2, 2), broken=nn.Linear(2, 2), same=nn.Linear(2, 2))
    with torch.no_grad():
        for tensor in old.parameters():
            tensor.fill_(1)
        old.large.weight *= 1000
        new = copy.deepcopy(old)
        new.large.weight += 10
        new.small.weight += 0.5
        new.small.bias += 0.5
        new.broken.bias[0] = torch.nan
    text = str(pc.diff(pc.save(old), pc.save(new), values=True))
    assert text.index("broken") < text.index("small") < text.index("large.")
    assert "1 NaN" in text and "inf" not in text and "same" not in text
