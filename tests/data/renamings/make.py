"""Write code_bases.json.gz: the keys of the same architectures, as several code bases build them.

Needs timm, torchvision, diffusers and transformers 5. Only names and shapes are kept.

The result is {architecture: {code base: [[key, shape, [what it holds, ...], transposed], ...]}}. A fused tensor holds
several things. For convolutional networks, what a layer is follows from the order of definition. For the others, each
table below names the layers; those tables are model-labelled.
"""

import gzip
import json
import math
import re
from pathlib import Path

import diffusers
import timm
import torch
import torchvision.models as tv
import transformers as hf
from diffusers.models.attention import BasicTransformerBlock
from torch import nn

BLOCKS = 3


def in_order(model):
    rows, layers = [], {}
    for key, tensor in model.state_dict().items():
        layer, _, leaf = key.rpartition(".")
        if leaf in ("gamma", "layer_scale", "layer_scale_parameter"):
            layer, leaf = key, "scale"
        # Code bases define these at different places in a block, so they are counted apart.
        sort = "scale" if leaf == "scale" else "shortcut" if re.search(r"shortcut|\d\.\d\.downsample", key) else ""
        kind = layers.setdefault(layer, (sort, sum(other == sort for other, _ in layers.values())))
        rows.append([key, list(tensor.shape), [f"{kind}.{leaf}"], False])
    return rows


def by_table(model, table, transposed="$^"):
    """`table` gives a pattern for each thing. The first that matches a key applies, and keys with none are left out."""
    rows = []
    for key, tensor in (model if isinstance(model, dict) else model.state_dict()).items():
        things = next((things for things, pattern in table.items() if re.search(pattern, key)), None)
        if things is not None:
            leaf = key.rpartition(".")[2]
            leaf = "bias" if leaf.endswith("bias") else "weight"
            block = "".join(re.findall(r"[._](\d+)\.", key)[:1])
            turned = tensor.dim() == 2 and bool(re.search(transposed, key))
            rows.append([key, list(tensor.shape), [f"{block}.{thing}.{leaf}" for thing in things.split("+")], turned])
    return rows


def respelled(model, *changes):
    """The keys as a code base that is not a package spells them."""
    state = model if isinstance(model, dict) else model.state_dict()
    for old, new in changes:
        state = {re.sub(old, new, key): tensor for key, tensor in state.items()}
    return state


def convolutional():
    resnet = hf.ResNetConfig(num_labels=1000)
    basic = hf.ResNetConfig(num_labels=1000, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    return {
        "resnet50": {"torchvision": tv.resnet50(), "transformers": hf.ResNetForImageClassification(resnet)},
        "resnet18": {
            "timm": timm.create_model("resnet18"),
            "transformers": hf.ResNetForImageClassification(basic),
            "sequential": nn.Sequential(*tv.resnet18().children()),
        },
        "mobilenet_v2": {"torchvision": tv.mobilenet_v2(), "timm": timm.create_model("mobilenetv2_100")},
        "efficientnet": {"torchvision": tv.efficientnet_b0(), "timm": timm.create_model("efficientnet_b0")},
        "efficientnet_v2": {"torchvision": tv.efficientnet_v2_s(), "timm": timm.create_model("tf_efficientnetv2_s")},
        "convnext": {
            "torchvision": tv.convnext_tiny(),
            "timm": timm.create_model("convnext_tiny"),
            "transformers": hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=1000)),
        },
    }


QKV = {"q": r"\.(q|q_proj|q_lin|query|wq|to_q)\.", "k": r"\.(k|k_proj|k_lin|key|wk|to_k)\.", "v": r"\.(v|v_proj|v_lin|value|wv|to_v)\."}
FUSED = {"q+k+v": r"qkv|in_proj_|c_attn"}
SIZES = {"hidden_size": 32, "num_hidden_layers": BLOCKS, "num_attention_heads": 4, "intermediate_size": 128}


def vit():
    config = hf.ViTConfig(**SIZES, image_size=32, patch_size=8, num_labels=10)
    new = hf.ViTForImageClassification(config)
    old = respelled(
        new, (r"vit\.layers", "vit.encoder.layer"), ("q_proj", "attention.query"), ("k_proj", "attention.key"),
        ("v_proj", "attention.value"), ("o_proj", "output.dense"), ("mlp.fc1", "intermediate.dense"), ("mlp.fc2", "output.dense"),
    )
    table = QKV | FUSED | {
        "o": r"attn\.proj|out_proj|o_proj|attention\.output", "fc1": r"fc1|mlp\.0|intermediate", "fc2": r"fc2|mlp\.3|output",
        "n1": r"norm1|ln_1|before", "n2": r"norm2|ln_2|after", "cls": r"cls_token|class_token", "pos": r"pos",
        "patch": r"patch_embed|conv_proj", "head": r"head|classifier", "norm": r"norm|ln",
    }
    models = {
        "timm": timm.models.VisionTransformer(32, 8, num_classes=10, embed_dim=32, depth=BLOCKS, num_heads=4),
        "torchvision": tv.VisionTransformer(32, 8, BLOCKS, 4, 32, 128, num_classes=10),
        "transformers 5": new,
        "transformers 4": old,
    }
    return {name: by_table(model, table) for name, model in models.items()}


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 128)
    models = {
        "torch": nn.TransformerEncoder(layer, BLOCKS, enable_nested_tensor=False),
        "bert": hf.BertModel(hf.BertConfig(**SIZES)).encoder,
        "distilbert": hf.DistilBertModel(hf.DistilBertConfig(dim=32, n_layers=BLOCKS, n_heads=4, hidden_dim=128)).transformer,
        "clip": hf.CLIPTextModel(hf.CLIPTextConfig(**SIZES)).encoder,
        "wav2vec2": hf.Wav2Vec2Model(hf.Wav2Vec2Config(**SIZES)).encoder,
    }
    table = QKV | FUSED | {
        "n1": r"\d\.(norm1|layer_norm1|sa_layer_norm|attention\.output\.LayerNorm|layer_norm)\.",
        "n2": r"\d\.(norm2|layer_norm2|output_layer_norm|output\.LayerNorm|final_layer_norm)\.",
        "o": r"out_proj|o_proj|out_lin|attention\.output", "fc1": r"linear1|fc1|lin1|intermediate", "fc2": r"linear2|fc2|lin2|output",
    }
    return {name: by_table(model, table) for name, model in models.items()}


def decoder():
    bart = hf.BartConfig(d_model=32, decoder_layers=BLOCKS, decoder_attention_heads=4, decoder_ffn_dim=128, encoder_layers=1)
    bert = hf.BertConfig(**SIZES, is_decoder=True, add_cross_attention=True)
    block = lambda: BasicTransformerBlock(32, 4, 8, cross_attention_dim=32, activation_fn="gelu", attention_bias=True)
    whisper = respelled(
        hf.BartModel(bart).decoder, ("layers", "blocks"), ("self_attn_layer_norm", "attn_ln"), ("encoder_attn_layer_norm", "cross_attn_ln"),
        ("final_layer_norm", "mlp_ln"), ("self_attn", "attn"), ("encoder_attn", "cross_attn"), ("q_proj", "query"), ("k_proj", "key"),
        ("v_proj", "value"), ("out_proj", "out"), ("fc1", "mlp.0"), ("fc2", "mlp.2"),
    )
    models = {
        "torch": nn.TransformerDecoder(nn.TransformerDecoderLayer(32, 4, 128), BLOCKS),
        "bart": hf.BartModel(bart).decoder,
        "bert": hf.BertModel(bert).encoder,
        "diffusers": nn.ModuleDict({"transformer_blocks": nn.ModuleList(block() for _ in range(BLOCKS))}),
        "whisper": whisper,
    }
    cross = r"(multihead_attn|encoder_attn|crossattention|attn2|cross_attn)\b.*"
    attention = QKV | FUSED | {"o": r"out_proj|o_proj|attention\.output|to_out|\.out\."}
    table = {
        "n2": r"norm2|encoder_attn_layer_norm|crossattention\.output\.LayerNorm|cross_attn_ln",
        "n1": r"norm1|self_attn_layer_norm|attention\.output\.LayerNorm|attn_ln",
        "n3": r"norm3|final_layer_norm|output\.LayerNorm|mlp_ln",
        **{"+".join("x" + thing for thing in things.split("+")): f"(?=.*{cross})(?=.*({pattern}))" for things, pattern in attention.items()},
        **attention,
        "fc1": r"linear1|fc1|intermediate|net\.0|mlp\.0", "fc2": r"linear2|fc2|output|net\.2|mlp\.2",
    }
    return {name: by_table(model, table) for name, model in models.items()}


def llama():
    sizes = SIZES | {"num_key_value_heads": 2, "vocab_size": 100, "intermediate_size": 88, "pad_token_id": 0}
    base = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))
    reference = respelled(
        base, (r"^model\.", ""), ("embed_tokens", "tok_embeddings"), ("lm_head", "output"), (r"self_attn\.(.)_proj", r"attention.w\1"),
        ("mlp.gate_proj", "feed_forward.w1"), ("mlp.down_proj", "feed_forward.w2"), ("mlp.up_proj", "feed_forward.w3"),
        ("input_layernorm", "attention_norm"), ("post_attention_layernorm", "ffn_norm"),
    )
    gguf = respelled(
        base, (r"^model\.layers", "blk"), ("model.embed_tokens", "token_embd"), ("lm_head", "output"), ("model.norm", "output_norm"),
        (r"self_attn\.o_proj", "attn_output"), (r"self_attn\.(.)_proj", r"attn_\1"), (r"mlp\.(\w+)_proj", r"ffn_\1"),
        ("input_layernorm", "attn_norm"), ("post_attention_layernorm", "ffn_norm"),
    )
    torchtune = respelled(
        reference, ("attention_norm.weight", "sa_norm.scale"), ("ffn_norm.weight", "mlp_norm.scale"), ("^norm.weight", "norm.scale"),
        ("attention.wo", "attn.output_proj"), (r"attention\.w(.)", r"attn.\1_proj"), ("feed_forward", "mlp"),
    )
    models = {"llama": base, "phi3": hf.Phi3ForCausalLM(hf.Phi3Config(**sizes)), "reference": reference, "gguf": gguf, "torchtune": torchtune}
    table = FUSED | {x: rf"{QKV[x]}|attn_{x}\." for x in QKV} | {
        "o": r"o_proj|\.wo\.|attn_output|output_proj", "gate+up": "gate_up", "gate": r"gate|w1", "up": r"up|w3", "down": r"down|w2",
        "n2": r"post_attention|ffn_norm|mlp_norm", "n1": r"input_layernorm|attention_norm|attn_norm|sa_norm",
        "embedding": "emb", "norm": "norm", "head": "lm_head|output",
    }
    return {name: by_table(model, table) for name, model in models.items()}


def gpt():
    gpt2 = hf.GPT2Model(hf.GPT2Config(n_embd=32, n_layer=BLOCKS, n_head=4, vocab_size=100, n_positions=50))
    linear = {key: tensor.t() if ".c_" in key else tensor for key, tensor in gpt2.state_dict().items()}
    opt = hf.OPTConfig(hidden_size=32, num_hidden_layers=BLOCKS, num_attention_heads=4, ffn_dim=128, vocab_size=100, max_position_embeddings=48, word_embed_proj_dim=32)
    clip = hf.CLIPTextConfig(**SIZES, vocab_size=100, max_position_embeddings=50)
    table = QKV | FUSED | {
        "o": r"attn\.c_proj|out_proj|o_proj", "fc1": r"c_fc|fc1", "fc2": r"c_proj|fc2", "n1": r"ln_1|self_attn_layer_norm|layer_norm1",
        "n2": r"ln_2|\d\.final_layer_norm|layer_norm2", "embedding": r"wte|token", "pos": r"wpe|position", "norm": r"ln_f|final_layer_norm",
    }
    models = {"nanogpt": linear, "opt": hf.OPTModel(opt), "clip": hf.CLIPTextModel(clip)}
    return {"gpt2": by_table(gpt2, table, r"\.c_")} | {name: by_table(model, table) for name, model in models.items()}


def autoencoder():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    model = diffusers.AutoencoderKL(**blocks, block_out_channels=[8, 16, 32], layers_per_block=2, norm_num_groups=4)
    early = respelled(model, ("to_q", "query"), ("to_k", "key"), ("to_v", "value"), (r"to_out\.0", "proj_attn"))
    ldm = respelled(
        model, (r"down_blocks\.(\d)\.resnets", r"down.\1.block"), (r"down_blocks\.(\d)\.downsamplers\.0", r"down.\1.downsample"),
        (r"up_blocks\.(\d)", lambda found: f"up.{2 - int(found[1])}"), (r"(up\.\d)\.resnets", r"\1.block"), (r"upsamplers\.0", "upsample"),
        (r"mid_block\.resnets\.(\d)", lambda found: f"mid.block_{int(found[1]) + 1}"), (r"mid_block\.attentions\.0", "mid.attn_1"),
        ("group_norm", "norm"), (r"to_out\.0", "proj_out"), (r"to_(.)\.", r"\1."), ("conv_shortcut", "nin_shortcut"), ("conv_norm_out", "norm_out"),
    )
    ldm = {key: x[..., None, None] if "attn_1" in key and x.dim() == 2 else x for key, x in ldm.items()}
    states = {"diffusers": model.state_dict(), "early diffusers": early, "ldm": ldm}
    return {name: [[key, list(x.shape), [str(at)], False] for at, (key, x) in enumerate(state.items())] for name, state in states.items()}


with torch.device("meta"):
    cases = {name: {base: in_order(model) for base, model in models.items()} for name, models in convolutional().items()}
    cases |= {make.__name__: make() for make in (vit, encoder, decoder, llama, gpt, autoencoder)}
for name, bases in cases.items():
    things = [sorted(thing for row in rows for thing in row[2]) for rows in bases.values()]
    assert all(each == things[0] and len(set(each)) == len(each) for each in things), (name, [set(x) ^ set(things[0]) for x in things])
    sizes = {(row[2][0], math.prod(row[1])) for rows in bases.values() for row in rows if len(row[2]) == 1}
    assert len(sizes) == len(dict(sizes)), name
Path(__file__).with_name("code_bases.json.gz").write_bytes(gzip.compress(json.dumps(cases).encode(), mtime=0))
