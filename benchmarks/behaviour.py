"""The cases that measure what settings and an example add to a save and a load."""

from functools import partial
from unittest import mock

import torch
from torch import nn

import portable_ckpt as pc

from harness import Row, gpt2, race, touch_free_memory
from races import remove


class Runnable(nn.Module):
    """The 500 MB model, with GPT-2's forward pass."""

    def __init__(self):
        super().__init__()
        self.parts = gpt2()
        for tensor in self.parameters():  # small and of both signs, so that the outputs stay finite
            nn.init.normal_(tensor, std=0.02)

    def forward(self, tokens):
        x = self.parts.wte(tokens) + self.parts.wpe.weight[: tokens.shape[1]]
        for block in self.parts.h:
            q, k, v = block.attn(block.ln_1(x)).unflatten(-1, (3, 12, -1)).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + block.proj(mixed.transpose(1, 2).flatten(2))
            x = x + block.down(nn.functional.gelu(block.up(block.ln_2(x))))
        return self.parts.ln_f(x)


def settings():
    model, target = gpt2(), gpt2()

    def save_without_settings(path):
        with mock.patch("portable_ckpt._behaviour.recording.settings_of", lambda _: {}):
            pc.save(model, path, sync=False)

    savers = {
        "ours": partial(pc.save, model, "ours", sync=False),
        "without": partial(save_without_settings, "without"),
    }
    figures = race(savers, rounds=41, before=lambda name: (remove(name), touch_free_memory(model)))
    yield Row("`save(sync=False)` with settings", figures, {"without": 1 / 1.03})
    figures = race({name: partial(pc.load_into, target, name) for name in savers}, rounds=41)
    yield Row("`load_into` with settings, cached", figures, {"without": 1 / 1.03})


def example():
    model, target, tokens = Runnable(), Runnable(), torch.arange(128)[None]
    calls = {
        "`save`": {
            "with": partial(pc.save, model, "with", sync=False, example=tokens),
            "without": partial(pc.save, model, "without", sync=False),
        },
        "`load_into`": {name: partial(pc.load_into, target, name) for name in ("with", "without")},
    }
    for work, pair in calls.items():
        before = (
            (lambda name: (remove(name), touch_free_memory(model))) if work == "`save`" else lambda _: None
        )
        times = race(pair | {"forward": partial(torch.no_grad()(model), tokens)}, rounds=11, before=before)
        figures = {"ours": times["with"] - times["without"], "a forward pass": times["forward"]}
        yield Row(f"what an example of 128 tokens adds to {work}", figures, {"a forward pass": 1 / 2.5})


def rows():
    yield from settings()
    yield from example()
