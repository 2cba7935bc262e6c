"""Model-written changes to a model that keep its keys and shapes. Some change its outputs, and some do not."""

import torch
from torch import nn
from torch.nn import functional as F


class Image(nn.Module):
    def __init__(
        self, *, norm=nn.BatchNorm2d, act=nn.ReLU, pool=nn.MaxPool2d, mean=0.5, corners=None, **conv
    ):
        super().__init__()
        self.register_buffer("mean", torch.full((3, 1, 1), mean), persistent=False)
        self.conv = nn.Conv2d(3, 8, 3, **{"padding": 1} | conv)
        self.norm, self.act, self.pool = norm(8), act(), pool(2)
        self.up = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=corners)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        return self.head(
            self.up(self.pool(self.act(self.norm(self.conv(x - self.mean))))).square().mean((2, 3))
        )


class Attention(nn.Module):
    def __init__(self, heads, theta, scale, interleaved, causal):
        super().__init__()
        self.n_head, self.scale, self.causal, self._interleaved, self.calls_so_far = (
            heads,
            scale,
            causal,
            interleaved,
            0,
        )
        self.register_buffer("inv_freq", theta ** -(torch.arange(2.0) / 2), persistent=False)
        self.qkv, self.proj = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        self.calls_so_far += 1
        self.longest = x.shape[1]
        q, k, v = (part.unflatten(-1, (self.n_head, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        angles = torch.arange(x.shape[1])[:, None] * self.inv_freq
        angles = (
            angles.repeat_interleave(q.shape[-1] // 2, -1)
            if self._interleaved
            else angles.repeat(1, q.shape[-1] // 2)
        )
        y = F.scaled_dot_product_attention(
            q * angles.cos(), k * angles.cos(), v, is_causal=self.causal, scale=self.scale
        )
        return self.proj(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Its private attributes stand for edits to its code, which no setting shows."""

    def __init__(
        self, *, heads=2, theta=1e4, scale=0.3, causal=True, eps=1e-5, gelu="none", drop=0.0, edit=""
    ):
        super().__init__()
        self.embed, self._edit = nn.Embedding(20, 16), edit
        self.norm, self.attn = nn.LayerNorm(16, eps), Attention(heads, theta, scale, edit == "rope", causal)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(gelu), nn.Dropout(drop), nn.Linear(32, 16))
        self.dropout_rate, self.head = drop, nn.Linear(16, 20)

    def forward(self, tokens):
        x = 0.1 * self.embed(tokens)
        x = self.norm(x + self.attn(x)) if self._edit == "post" else x + self.attn(self.norm(x))
        x = self.mlp(x) if self._edit == "residual" else x + self.mlp(x)
        return self.head(F.relu(x) if self._edit == "relu" else F.gelu(x))


def encoder(**options):
    return nn.TransformerEncoderLayer(16, **{"nhead": 2, "dim_feedforward": 32} | options)


INPUTS = {
    Image: lambda: torch.randn(2, 3, 12, 12),
    Block: lambda: torch.randint(20, (2, 7)),
    encoder: lambda: torch.randn(3, 5, 16),
}

# Each has what builds the model, its options at the save, and its options at the load.
CHANGES = {
    "eps": (Block, {}, {"eps": 1e-6}),
    "BatchNorm's eps": (Image, {}, {"norm": lambda n: nn.BatchNorm2d(n, eps=1e-3)}),
    "the GELU variant": (Block, {}, {"gelu": "tanh"}),
    "the activation": (Image, {}, {"act": nn.SiLU}),
    "no activation": (Image, {}, {"act": nn.Identity}),
    "a slope": (Image, {"act": nn.LeakyReLU}, {"act": lambda: nn.LeakyReLU(0.2)}),
    "stride": (Image, {}, {"stride": 2}),
    "dilation": (Image, {"padding": 2}, {"padding": 2, "dilation": 2}),
    "padding mode": (Image, {}, {"padding_mode": "reflect"}),
    "pooling": (Image, {}, {"pool": nn.AvgPool2d}),
    "groups": (Image, {"norm": lambda n: nn.GroupNorm(2, n)}, {"norm": lambda n: nn.GroupNorm(4, n)}),
    "the kind of norm": (Image, {"norm": lambda n: nn.GroupNorm(2, n)},
 {"norm": lambda n: nn.InstanceNorm2d(n, affine=True)}),
    "input means": (Image, {}, {"mean": 0.45}),
    "align_corners": (Image, {}, {"corners": True}),
    "heads": (Block, {}, {"heads": 4}),
    "rope theta": (Block, {}, {"theta": 5e5}),
    "the scale of attention": (Block, {}, {"scale": 1.0}),
    "torch's heads": (encoder, {}, {"nhead": 4}),
    "norm_first": (encoder, {}, {"norm_first": True}),
    "batch_first": (encoder, {}, {"batch_first": True}),
    "torch's activation": (encoder, {}, {"activation": "gelu"}),
    "post-norm": (Block, {}, {"edit": "post"}),
    "a lost residual": (Block, {}, {"edit": "residual"}),
    "F.relu for F.gelu": (Block, {}, {"edit": "relu"}),
    "rope layout": (Block, {}, {"edit": "rope"}),
}  # fmt: skip
HARMLESS = {
    "nothing": (Block, {}, {}),
    "dropout": (Block, {}, {"drop": 0.3}),
    "torch's dropout": (encoder, {}, {"dropout": 0.0}),
    "inplace": (Image, {}, {"act": lambda: nn.ReLU(inplace=True)}),
    "momentum": (Image, {}, {"norm": lambda n: nn.BatchNorm2d(n, momentum=0.01)}),
    "SyncBatchNorm": (Image, {}, {"norm": nn.SyncBatchNorm}),
    'padding="same"': (Image, {}, {"padding": "same"}),
    "a pair for a number": (Image, {}, {"pool": lambda n: nn.MaxPool2d((n, n))}),
}


def pair(name):
    """The saved model, the model that loads it, and an input."""
    torch.manual_seed(0)
    make, before, after = (CHANGES | HARMLESS)[name]
    return make(**before), make(**after), INPUTS[make]()
