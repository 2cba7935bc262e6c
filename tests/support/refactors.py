"""Everyday refactors as runnable models, and the verdict on the advice for each, by the models' outputs.

An architecture is a forward pass over roles, such as "mu" and "logvar". A spelling names each role's layer, in the
order in which the model declares them. A refactor goes from one spelling to another. The corpus is model-written.
"""

# ruff: noqa: E501 (a spelling is easiest to read on one line)

import functools
import itertools
import warnings
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import portable_ckpt as pc

WIDTH = 8


class Conv1D(nn.Module):
    """GPT-2's linear layer, whose matrix is stored the other way round."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.empty(inputs, outputs)),
            nn.Parameter(torch.empty(outputs)),
        )

    def forward(self, x):
        return x @ self.weight + self.bias


class Adapted(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.lora_A, self.lora_B = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)

    def forward(self, x):
        return super().forward(x) + self.lora_B(self.lora_A(x))


class Scale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(width))

    def forward(self, x):
        return x * self.gamma


class Model(nn.Module):
    """`spelling` has a word `role=name` for each layer. `role/variant=name` takes another kind of layer for it."""

    def __init__(self, architecture, spelling):
        super().__init__()
        self._forward, layers, _ = ARCHITECTURES[architecture]
        self._names = {}
        words = spelling.split()
        repeated = [word for word in words if "#" in word]
        if repeated:
            at = words.index(repeated[0])
            words[at : at + len(repeated)] = [
                word.replace("#", str(n)) for n in range(3) for word in repeated
            ]
        for role, name in (word.split("=") for word in words):
            role, _, variant = role.partition("/")
            *parents, last = name.split(".")
            home = functools.reduce(lambda x, part: x._modules.setdefault(part, nn.Module()), parents, self)
            home.add_module(last, layers[role.partition(":")[0] + (variant and "/") + variant]())
            self._names[role] = name

    def forward(self, x):
        def layer(role, x):
            return self.get_submodule(self._names[role])(x) if role in self._names else x

        layer.has = self._names.__contains__
        return self._forward(layer, x)


def mlp(layer, x):
    x = layer("a", x).tanh()
    for role in ("b", "norm", "c", "extra", "d"):
        x = layer(role, x).tanh() if role in "bcd" else layer(role, x)
    return layer("head", x)


def vae(layer, x):
    hidden = layer("enc", x).tanh()
    mu, logvar = layer("mu", hidden), layer("var", hidden)
    return layer("out", layer("dec", mu + 0.5 * logvar.sigmoid()).tanh()), mu, logvar


def attend(layer, x, at=""):
    q, k, v = (
        layer(f"qkv{at}", x).chunk(3, -1) if layer.has(f"qkv{at}") else (layer(n + at, x) for n in "qkv")
    )
    return layer(f"o{at}", (q @ k.mT).softmax(-1) @ v)


def transformer(layer, tokens):
    x = layer("embed", tokens)
    for at in (":0", ":1", ":2"):
        x = x + layer(f"scale{at}", attend(layer, layer(f"n1{at}", x), at))
        hidden = layer(f"n2{at}", x)
        inner = F.gelu(layer(f"up{at}", hidden))
        x = x + layer(f"down{at}", inner * layer(f"gate{at}", hidden) if layer.has(f"gate{at}") else inner)
    return layer("head", layer("norm", x))


def unet(layer, x):
    skips = [layer("stem", x)]
    for role in ("d0", "d1", "d2"):
        skips.append(layer(role, F.avg_pool1d(skips[-1], 2)).tanh())
    x = skips.pop()
    for role in ("u0", "u1", "u2"):
        x = layer(role, torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1)).tanh()
    return layer("out", x)


def convnet(layer, x):
    x = layer("n0", layer("stem", x)).tanh()
    x = x + layer("n2", layer("c2", layer("n1", layer("c1", x)).tanh()))
    return layer("head", x.mean((2, 3)))


def recurrent(layer, tokens):
    x = layer("second", layer("first", layer("embed", tokens))[0])[0][:, -1]
    return layer("policy", x), layer("value", x).tanh()


def linear(inputs, outputs, **options):
    return functools.partial(nn.Linear, inputs, outputs, **options)


def of(cls, *arguments, **options):
    return functools.partial(cls, *arguments, **options)


SQUARE, NORM = linear(WIDTH, WIDTH), of(nn.LayerNorm, WIDTH)
ATTENTION = dict.fromkeys("qkvo", SQUARE) | {
    "qkv": linear(WIDTH, 24), "qkv/t": of(Conv1D, WIDTH, 24), "o/t": of(Conv1D, WIDTH, WIDTH),
    "q/lora": of(Adapted, WIDTH, WIDTH), "v/lora": of(Adapted, WIDTH, WIDTH), "v/nobias": linear(WIDTH, WIDTH, bias=False),
}  # fmt: skip
CONV = of(nn.Conv2d, 4, 4, 3, padding=1)

# For each architecture: its forward pass, a maker for each role, and a maker of inputs.
ARCHITECTURES = {
    "mlp": (
        mlp,
        dict.fromkeys(("b", "c", "d", "extra"), SQUARE) | {
            "a": linear(5, WIDTH), "head": linear(WIDTH, 3), "norm": NORM, "b/t": of(Conv1D, WIDTH, WIDTH),
            "a/t": of(Conv1D, 5, WIDTH), "head/t": of(Conv1D, WIDTH, 3), "c/nobias": linear(WIDTH, WIDTH, bias=False),
        },
        lambda: torch.randn(4, 5),
    ),
    "vae": (
        vae,
        {"enc": linear(6, WIDTH), "mu": linear(WIDTH, 3), "var": linear(WIDTH, 3), "dec": linear(3, 7), "out": linear(7, 6)},
        lambda: torch.randn(4, 6),
    ),
    "attention": (attend, ATTENTION, lambda: torch.randn(2, 5, WIDTH)),
    "transformer": (
        transformer,
        ATTENTION | dict.fromkeys(("n1", "n2", "norm"), NORM) | {
            "embed": of(nn.Embedding, 20, WIDTH), "up": linear(WIDTH, 16), "gate": linear(WIDTH, 16),
            "down": linear(16, WIDTH), "up/t": of(Conv1D, WIDTH, 16), "down/t": of(Conv1D, 16, WIDTH),
            "head": linear(WIDTH, 11), "scale": of(Scale, WIDTH),
        },
        lambda: torch.randint(20, (2, 5)),
    ),
    "unet": (
        unet,
        dict.fromkeys(("d0", "d1", "d2"), of(nn.Conv1d, 4, 4, 3, padding=1))
        | dict.fromkeys(("u0", "u1", "u2"), of(nn.Conv1d, 8, 4, 3, padding=1))
        | {"stem": of(nn.Conv1d, 2, 4, 1), "out": of(nn.Conv1d, 4, 1, 1)},
        lambda: torch.randn(2, 2, 16),
    ),
    "convnet": (
        convnet,
        dict.fromkeys(("n0", "n1", "n2"), of(nn.BatchNorm2d, 4)) | {
            "stem": of(nn.Conv2d, 3, 4, 3), "c1": CONV, "c2": CONV, "head": linear(4, 5),
            "c1/nobias": of(CONV, bias=False), "stem/nobias": of(nn.Conv2d, 3, 4, 3, bias=False),
        },
        lambda: torch.randn(2, 3, 7, 7),
    ),
    "recurrent": (
        recurrent,
        dict.fromkeys(("first", "second"), of(nn.GRU, WIDTH, WIDTH, batch_first=True))
        | {"embed": of(nn.Embedding, 20, WIDTH), "policy": linear(WIDTH, 4), "value": linear(WIDTH, 4)},
        lambda: torch.randint(20, (2, 5)),
    ),
}  # fmt: skip


def blocks(prefix, words):
    return " ".join(f"{role.partition('/')[0]}:#{'/t' if '/' in role else ''}={prefix}.{name}" for role, name in (word.split("=") for word in words.split()))  # fmt: skip


BLOCK = "n1=norm1 q=attn.q k=attn.k v=attn.v o=attn.proj n2=norm2 up=mlp.fc1 down=mlp.fc2"
GPT = "n1=ln_1 qkv=attn.c_attn o=attn.c_proj n2=ln_2 up=mlp.c_fc down=mlp.c_proj"
PLAIN = f"embed=embed {blocks('blocks.#', BLOCK)} norm=norm head=head"
CONVNET = "stem=conv0 n0=bn0 c1=conv1 n1=bn1 c2=conv2 n2=bn2 head=fc"

# Each list holds spellings of one function. The first is refactored into each of the others, and back.
SAME = {
    "mlp": [
        "a=net.0 b=net.2 c=net.4 d=net.6 head=net.8",
        "a=fc1 b=fc2 c=fc3 d=fc4 head=fc5",
        "a=model.net.0 b=model.net.2 c=model.net.4 d=model.net.6 head=model.net.8",
        "a=net.0 b=net.3 c=net.6 d=net.9 head=net.12",
        "a=stem b=hidden.0 c=hidden.1 d=hidden.2 head=head",
        "a=first b=left c=middle d=right head=last",
        "a=first d=right b=left c=middle head=last",
        "head=out d=l3 c=l2 b=l1 a=inp",
        "a=body.0 b=body.2 c=body.4 d=body.6 head=classifier",
        "a=inp b=level3 c=level2 d=level1 head=out",
        "a/t=net.0 b/t=net.2 c=net.4 d=net.6 head/t=net.8",
    ],
    "vae": [
        "enc=fc1 mu=fc21 var=fc22 dec=fc3 out=fc4",
        "enc=encoder mu=mu var=logvar dec=decoder out=output",
        "enc=encoder var=logvar mu=mu dec=decoder out=output",
        "enc=enc.0 mu=heads.0 var=heads.1 dec=dec.0 out=dec.2",
        "enc=vae.fc1 mu=vae.fc21 var=vae.fc22 dec=vae.fc3 out=vae.fc4",
        "enc=encoder.fc1 mu=encoder.fc21 var=encoder.fc22 dec=decoder.fc3 out=decoder.fc4",
        "enc=trunk var=scale mu=loc dec=lift out=recon",
    ],
    "attention": [
        "q=q k=k v=v o=out",
        "q=q_proj k=k_proj v=v_proj o=out_proj",
        "k=key q=query v=value o=output",
        "k=wk q=wq v=wv o=wo",
        "k=tokeys q=toqueries v=tovalues o=unifyheads",
        "q=to_q k=to_k v=to_v o=to_out.0",
        "qkv=qkv o=out",
        "v=theta k=phi q=gee o=out",
        "q=linears.0 k=linears.1 v=linears.2 o=linears.3",
    ],
    "transformer": [
        PLAIN,
        f"embed=model.embed {blocks('model.blocks.#', BLOCK)} norm=model.norm head=model.head",
        f"embed=embed {blocks('layers.#', BLOCK)} norm=norm head=head",
        f"embed=tok_emb {blocks('encoder.layer.#', 'q=attention.query k=attention.key v=attention.value o=attention.output n1=layernorm_before n2=layernorm_after up=intermediate.dense down=output.dense')} norm=layernorm head=classifier",
        f"embed=wte {blocks('h.#', GPT)} norm=ln_f head=lm_head",
        f"embed=wte {blocks('h.#', 'n1=ln_1 qkv/t=attn.c_attn o/t=attn.c_proj n2=ln_2 up/t=mlp.c_fc down/t=mlp.c_proj')} norm=ln_f head=lm_head",
        f"embed=embed {blocks('blocks.#', 'n1=norm1 q=attn.q k=attn.k v=attn.v o/t=attn.proj n2=norm2 up/t=mlp.fc1 down/t=mlp.fc2')} norm=norm head=head",
        f"embed=embed {blocks('blocks.#', 'n1=norm1 q=attn.q k=attn.k v=attn.v o=attn.proj n2=norm2 up/t=mlp.fc1 down/t=mlp.fc2')} norm=norm head=head",
        f"embed=embed {blocks('blocks.#', 'n1=attention_norm n2=ffn_norm k=attention.wk q=attention.wq v=attention.wv o=attention.wo up=feed_forward.0 down=feed_forward.2')} norm=norm head=output",
        f"embed=embed {blocks('blocks.#', 'n2=second n1=first v=mix.c k=mix.b q=mix.a o=mix.d up=grow down=shrink')} norm=norm head=head",
        f"embed=embed {blocks('blocks.#', BLOCK.replace('q=attn.q k=attn.k v=attn.v', 'qkv=attn.qkv'))} norm=norm head=head",
    ],
    "unet": [
        "stem=stem d0=downs.0 d1=downs.1 d2=downs.2 u0=ups.0 u1=ups.1 u2=ups.2 out=final",
        "stem=inc d0=down1 d1=down2 d2=down3 u0=up1 u1=up2 u2=up3 out=outc",
        "stem=stem d0=enc1 d1=enc2 d2=enc3 u0=dec3 u1=dec2 u2=dec1 out=final",
        "stem=stem d0=encoder.0 d1=encoder.1 d2=encoder.2 u2=decoder.0 u1=decoder.1 u0=decoder.2 out=final",
        "stem=stem d0=levels.0.down u2=levels.0.up d1=levels.1.down u1=levels.1.up d2=levels.2.down u0=levels.2.up out=final",
        "stem=unet.stem d0=unet.downs.0 d1=unet.downs.1 d2=unet.downs.2 u0=unet.ups.0 u1=unet.ups.1 u2=unet.ups.2 out=unet.final",
        "stem=stem d0=downs.0.conv d1=downs.1.conv d2=downs.2.conv u0=ups.0.conv u1=ups.1.conv u2=ups.2.conv out=final",
    ],
    "convnet": [
        CONVNET,
        "stem=features.0 n0=features.1 c1=features.3 n1=features.4 c2=features.6 n2=features.7 head=classifier",
        "stem=stem.conv n0=stem.bn c1=block.conv1 n1=block.bn1 c2=block.conv2 n2=block.bn2 head=head",
        "stem=conv0 n0=norm0 c1=conv1 n1=norm1 c2=conv2 n2=norm2 head=fc",
        "stem=layers.0.conv n0=layers.0.bn c1=layers.1.conv n1=layers.1.bn c2=layers.2.conv n2=layers.2.bn head=fc",
        "stem=backbone.conv0 n0=backbone.bn0 c1=backbone.conv1 n1=backbone.bn1 c2=backbone.conv2 n2=backbone.bn2 head=fc",
        "head=fc c2=project n2=project_bn c1=expand n1=expand_bn stem=stem n0=stem_bn",
    ],
    "recurrent": [
        "embed=embed first=rnn1 second=rnn2 policy=policy value=value",
        "embed=embedding first=rnns.0 second=rnns.1 policy=policy value=value",
        "embed=embed first=rnn1 second=rnn2 value=critic policy=actor",
        "embed=embed second=upper first=lower policy=heads.policy value=heads.value",
        "embed=net.embed first=net.rnn1 second=net.rnn2 policy=net.policy value=net.value",
    ],
}  # fmt: skip

# No renaming makes these compute the same. Each pair is tried both ways round.
DIFFERENT = [
    ("mlp", "a=a b=b c=c d=d head=head", "a=a b=b c/nobias=c d=d head=head"),
    ("mlp", "a=a b=b c=c d=d head=head", "a=a b=b norm=norm c=c d=d head=head"),
    ("mlp", "a=a b=b c=c d=d head=head", "a=a b=b c=c d=d head=head extra=mixer"),
    (
        "mlp",
        "a=net.0 b=net.1 c=net.2 d=net.3 head=head",
        "a=net.0 b=net.1 c=net.2 extra=net.3 d=net.4 head=head",
    ),
    ("attention", "q=q k=k v=v o=out", "q/lora=q k=k v/lora=v o=out"),
    ("attention", "q=q k=k v=v o=out", "q=q k=k v/nobias=v o=out"),
    ("convnet", CONVNET, CONVNET.replace("c1=", "c1/nobias=").replace("stem=", "stem/nobias=")),
    ("convnet", CONVNET, "stem=conv0 c1=conv1 c2=conv2 head=fc"),
    ("transformer", PLAIN, PLAIN.replace(" norm=norm", "")),
    ("transformer", PLAIN, f"embed=embed {blocks('blocks.#', BLOCK + ' scale=ls1')} norm=norm head=head"),
    ("transformer", PLAIN, f"embed=embed {blocks('blocks.#', BLOCK + ' gate=mlp.gate')} norm=norm head=head"),
]


class Refactor(NamedTuple):
    architecture: str
    old: str
    new: str


def refactors():
    same = ((name, first, other) for name, (first, *others) in SAME.items() for other in others)
    for name, a, b in itertools.chain(same, DIFFERENT):
        yield Refactor(name, a, b)
        yield Refactor(name, b, a)


def trained(model):
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand_like(tensor) + 0.5 if name.endswith("var") and "running" in name else 0.4 * torch.randn_like(tensor))  # fmt: skip
    return model.eval()


def judge(case, path, *, with_example):
    """Follow the advice, and compare the outputs on new inputs. Returns its kind, and "right" or "harmful"."""
    torch.manual_seed(0)
    old, new = (trained(Model(case.architecture, spelling)) for spelling in case[1:])
    inputs = ARCHITECTURES[case.architecture][2]
    pc.save(old, path, example=inputs() if with_example else None)
    report = pc.diff(new, path)
    kind = "fits" if report.ok else "fix" if report.fix else "guess" if report.guess else "none"
    if kind == "none":
        return kind, "", report
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pc.CheckpointWarning)
        pc.load_into(new, path, check=False, **(report.fix or report.guess or {}))
    x = inputs()
    outputs = ([y] if isinstance(y := model(x), torch.Tensor) else y for model in (old, new))
    is_right = all(torch.allclose(a, b, atol=1e-5) for a, b in zip(*outputs))
    return kind, "right" if is_right else "harmful", report
