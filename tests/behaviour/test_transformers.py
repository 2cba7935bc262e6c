"""Real architectures raise no alarm in their everyday states, and a changed config is named."""

import pytest
import torch

import portable_ckpt as pc

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore", "error::portable_ckpt.CheckpointWarning")

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 60}
WIDE = SIZES | {"intermediate_size": 48}
GROUPED = WIDE | {"num_key_value_heads": 2, "pad_token_id": 0}
PAIRED = {"d_model": 32, "vocab_size": 60}
HALF = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
HALVES = {f"{side}_{size}": n for side in ("encoder", "decoder") for size, n in HALF.items()}
FAMILIES = {
    "GPT2LMHeadModel": SIZES,
    "LlamaForCausalLM": GROUPED,
    "MistralForCausalLM": GROUPED,
    "Qwen2ForCausalLM": GROUPED,
    "GemmaForCausalLM": GROUPED | {"head_dim": 8},
    "PhiForCausalLM": WIDE,
    "GPTNeoXForCausalLM": WIDE,
    "OPTForCausalLM": SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "FalconForCausalLM": SIZES,
    "BertForMaskedLM": WIDE,
    "RobertaForSequenceClassification": WIDE,
    "T5ForConditionalGeneration": PAIRED
    | {"d_ff": 48, "d_kv": 8, "num_layers": 2, "decoder_start_token_id": 0},
    "BartForConditionalGeneration": PAIRED | HALVES,
    "ViTForImageClassification": WIDE | {"image_size": 16, "patch_size": 4},
}


def build(family, **changes):
    cls = getattr(hf, family)
    return cls(cls.config_class(**FAMILIES[family] | changes))


def inputs(family, length=9):
    if "ViT" in family:
        return {"pixel_values": torch.randn(2, 3, 16, 16)}
    tokens = torch.randint(3, 60, (2, length))
    return {"input_ids": tokens} | ({"decoder_input_ids": tokens} if "Conditional" in family else {})


def assert_no_alarm(model, source, family, tolerance="1e-05"):
    report = pc.load_into(model, pc.save(source, example=inputs(family)))
    assert report.changed == {}
    assert report.notes[-1].startswith("the example gives the saved output,"), report
    assert report.notes[-1].endswith(tolerance), report


@pytest.mark.parametrize("family", FAMILIES)
def test_no_alarm_after_everyday_use(family):
    torch.manual_seed(0)
    source = build(family)
    if source.can_generate():
        source.generate(inputs(family, 30)["input_ids"], max_new_tokens=3, do_sample=False)
        assert_no_alarm(build(family), source, family)
    source.train()(**inputs(family)).logits.square().mean().backward()
    torch.optim.SGD(source.parameters(), lr=0.1).step()
    assert_no_alarm(build(family), source, family)
    source.save_pretrained("folder")
    assert pc.load_into(build(family), "folder").changed == {}
    assert_no_alarm(build(family), type(source).from_pretrained("folder"), family)
    assert_no_alarm(type(source).from_pretrained("folder", attn_implementation="eager"), source, family)
    for dtype in (torch.half, torch.bfloat16):
        assert_no_alarm(build(family).to(dtype), source, family, "0.1")
    if "ViT" not in family:
        assert_no_alarm(build(family), source.half(), family, "0.1")


@pytest.mark.parametrize(
    ("family", "change", "setting", "layer"),
    [
        ("GPT2LMHeadModel", {"layer_norm_epsilon": 1e-6}, "transformer.h.0.ln_1.eps", "transformer.h.0.ln_1"),
        ("GPT2LMHeadModel", {"activation_function": "relu"}, "transformer.h.0.mlp.act.class",
         "transformer.h.0.mlp.act"),
        ("LlamaForCausalLM", {"rope_theta": 5e5}, "model.rotary_emb.inv_freq", "model.rotary_emb"),
    ],
)  # fmt: skip
def test_a_changed_config_is_named_by_the_folder_the_settings_and_the_example(family, change, setting, layer):
    (source := build(family)).save_pretrained("folder")
    ((name, value),) = change.items()
    with pytest.warns(pc.CheckpointWarning, match=f"config.{name}"):
        changed = pc.load_into(build(family, **change), "folder").changed
    assert (list(changed), changed[f"config.{name}"][1]) == ([f"config.{name}"], value)
    assert setting in pc.diff(build(family, **change), pc.save(source)).changed
    assert list(pc.diff(build(family, **change), pc.save(source, example=inputs(family))).mismatched) == [
        layer
    ]


def test_a_part_of_a_model_loads_from_its_folder_without_an_alarm_or_a_guess():
    whole = build("T5ForConditionalGeneration")
    whole.save_pretrained("t5")
    assert not pc.load_into(hf.T5EncoderModel(whole.config), "t5").changed
    config = build("BertForMaskedLM").config
    hf.BertForPreTraining(config).save_pretrained("bert")
    assert pc.diff(hf.BertForMaskedLM(config), "bert").fix == {
        "ignore": ["bert.pooler.*", "cls.seq_relationship.*"]
    }
