"""Lazy tensors: any cast, slice or concatenation reads as torch computes it, and is verified on the way."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import portable_ckpt as pc
from portable_ckpt._formats.checkpoint import open_checkpoint
from portable_ckpt._transfer.lazy import cast, concatenate

from support import assert_same, flip_bit


def filled(reader, lazy):
    reader.fill([(target := torch.empty(lazy.shape, dtype=lazy.dtype), lazy)])
    return target


WAYS_TO_READ = {
    "read": lambda reader, lazy: reader.read(lazy),
    "fill": filled,
    "pieces": lambda reader, lazy: next(piece for (piece,) in [*reader.pieces(lazy)]),
    "save": lambda _, lazy: pc.load(pc.save(lazy)),
}
steps = st.lists(
    st.tuples(st.sampled_from(["cast", "slice", "join"]), st.integers(0, 1), st.integers(0, 99)), max_size=5
)


@settings(max_examples=150)
@given(steps, st.booleans(), st.sampled_from(sorted(WAYS_TO_READ)))
def test_a_computed_tensor_reads_as_torch_computes_it(steps, transposed, way):
    real = torch.randn(4, 5).t() if transposed else torch.randn(5, 4)
    with open_checkpoint(pc.save(real)) as checkpoint:
        lazy = checkpoint.root
        for step, dim, number in steps:
            start = number % real.shape[dim]
            if step == "cast":
                dtype = (torch.half, torch.double, torch.int32)[number % 3]
                real, lazy = real.to(dtype), cast(lazy, dtype)
            elif step == "slice":
                real, lazy = (x.narrow(dim, start, real.shape[dim] - start) for x in (real, lazy))
            else:
                real = torch.cat([real, real.narrow(dim, start, 1)], dim)
                lazy = concatenate([lazy, lazy.narrow(dim, start, 1)], dim)
        assert_same(WAYS_TO_READ[way](checkpoint.reader, lazy), real)


@pytest.mark.parametrize("way", WAYS_TO_READ)
def test_every_way_to_read_verifies_all_that_a_tensor_comes_from(way):
    pc.save({"a": torch.ones(4), "b": torch.ones(4)}, "x.pt")
    flip_bit("x.pt", "data/1", at=15)
    with pytest.raises(pc.FormatError, match='tensor "b"'), open_checkpoint("x.pt") as checkpoint:
        joined = concatenate(list(checkpoint.root.values()), 0)
        assert WAYS_TO_READ[way](checkpoint.reader, joined.narrow(0, 0, 4)).tolist() == [1] * 4
        WAYS_TO_READ[way](checkpoint.reader, cast(joined, torch.half).narrow(0, 3, 2))


def test_a_large_lazy_tensor_is_saved_in_row_major_order():
    real = torch.randn(3000, 1500).t()  # more than a writer takes at a time
    with open_checkpoint(pc.save(real)) as checkpoint:
        assert_same(pc.load(pc.save(cast(checkpoint.root, torch.double))), real.double())


def test_parts_that_do_not_line_up_are_not_joined():
    with open_checkpoint(pc.save([torch.ones(2, 3), torch.ones(2, 4)])) as checkpoint:
        assert concatenate(checkpoint.root, 1).shape == (2, 7)
        with pytest.raises(ValueError, match="cannot be joined"):
            concatenate(checkpoint.root, 0)
