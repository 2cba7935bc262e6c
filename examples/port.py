"""Port a pretrained GPT-2 to a model of our own, and find the fault that we have planted in it.

Usage: python examples/port.py     Needs `transformers`, and downloads 350 MB.
"""

import warnings

import torch
import transformers
from torch import nn

import portable_ckpt as pc

NAME = "distilbert/distilgpt2"
WIDTH, HEADS, BLOCKS, WORDS, POSITIONS = 768, 12, 6, 50257, 1024


class Attention(nn.Module):
    """Causal self-attention."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """Two linear layers around a GELU."""

    def __init__(self, gelu):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.act = nn.GELU(approximate=gelu)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Block(nn.Module):
    """One layer of the transformer."""

    def __init__(self, gelu):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), MLP(gelu)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    """GPT-2 without its head. It has other names than the original, and its matrices are transposed."""

    def __init__(self, gelu):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.Sequential(*(Block(gelu) for _ in range(BLOCKS)))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        return self.norm(self.blocks(self.words(tokens) + self.positions(torch.arange(tokens.shape[1]))))


warnings.simplefilter("ignore", pc.CheckpointWarning)  # the printed reports say the same
original = transformers.AutoModel.from_pretrained(NAME).eval()
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokens = tokenizer("All keys matched, and yet the model is wrong.", return_tensors="pt").input_ids

print("1. The names differ. The example proves the rules that pair them.\n")
model = GPT(gelu="tanh")
report = pc.diff(model, original, example=tokens)
print(report)

print("\n2. With those rules, the port computes what the original does.\n")
print(pc.load_into(model, original, **report.fix))  # the fix repeats `example`
torch.testing.assert_close(model(tokens), original(tokens).last_hidden_state, rtol=1e-4, atol=1e-4)

print("\n3. The planted fault: torch's default GELU is exact, and GPT-2 was trained with the tanh form.\n")
try:
    pc.load_into(GPT(gelu="none"), original, **report.fix)
except pc.MismatchError as error:
    print(error)
else:
    raise SystemExit("The fault was not found.")
