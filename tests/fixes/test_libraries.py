"""What transformers and PEFT declare about their own files. `nox -s hub` runs this with transformers 4 and 5."""

import copy
import logging

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import assert_same, paste_fix, python, refused, tree
from support.renamings import module_of

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore", "error::portable_ckpt.CheckpointWarning")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = SIZES | {"vocab_size": 30}


def randomised(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


@pytest.fixture
def old_bert():
    """A folder as the hub has it: the keys of pretraining, with `gamma` and `beta`."""
    model = randomised(hf.BertForPreTraining(hf.BertConfig(**TEXT)))
    model.config.save_pretrained("bert")
    names = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    state = {
        next((key.replace(new, old) for new, old in names.items() if new in key), key): tensor
        for key, tensor in model.state_dict().items()
        if "decoder" not in key
    }
    pc.save(state, "bert/model.safetensors")
    return model


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("BertForPreTraining", None),
        ("BertModel", []),
        ("BertForMaskedLM", []),
        ("BertForSequenceClassification", ["classifier.weight", "classifier.bias"]),
    ],
)
def test_bert_loads_as_from_pretrained_has_it_and_a_head_on_one_side_needs_the_fix(old_bert, name, left):
    model_class = getattr(hf, name)
    model, expected = model_class(old_bert.config), model_class.from_pretrained("bert").state_dict()
    expected |= {key: model.state_dict()[key].clone() for key in left or ()}
    report = pc.load_into(model, "bert") if left is None else paste_fix(refused(model, "bert"), model=model)
    assert_same(model, expected)
    assert report.ignored == (left or [])
    assert any(note.startswith("renamed as transformers does") for note in report.notes)


def test_a_head_that_is_not_the_librarys_own_is_not_thrown_away():
    config = hf.BertConfig(**TEXT)
    source, model = (
        tree(bert=hf.BertModel(config), fc=nn.Linear(16, 2)),
        hf.BertForSequenceClassification(config),
    )
    assert refused(model, source).report.fix == {"rename": {"fc.": "classifier."}}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("kind", ["vit", "mixtral"])
def test_a_saved_folder_loads_into_its_own_class(kind, device):
    source = randomised(
        hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=8, patch_size=4))
        if kind == "vit"
        else hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_key_value_heads=1, num_local_experts=11))
    )
    source.save_pretrained("folder")
    with pytest.importorskip("accelerate").init_empty_weights(include_buffers=False):
        empty = type(source)(source.config)
    model = empty if device == "meta" else type(source)(source.config)
    count = len(source.state_dict())
    assert f"{count} of {count} tensors match" in str(pc.load_into(nn.DataParallel(model), "folder"))
    assert_same(model, source)
    assert pc.diff(model, "folder", values=True).ok


def test_a_model_inside_another_needs_only_its_prefix():
    source = randomised(
        hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_key_value_heads=1, num_local_experts=3))
    )
    source.save_pretrained("folder")
    model = tree(net=type(source)(source.config))
    fix = refused(model, "folder").report.fix
    assert fix == {"rename": {"": "net."}}
    pc.load_into(model, "folder", **fix)
    assert_same(model.net, source)


def test_keys_that_the_library_disregards_are_noted():
    config = hf.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, vocab_size=10)
    source, model = randomised(hf.T5Model(config)), hf.T5EncoderModel(copy.deepcopy(config))
    assert "skipped, as transformers says: decoder" in str(pc.load_into(model, pc.save(source)))
    assert_same(model.encoder, source.encoder)


def test_the_callers_rules_come_first(old_bert):
    model = hf.BertModel(old_bert.config)
    before = model.pooler.dense.weight.clone()
    assert len(pc.load_into(model, "bert", ignore=["cls.*", "pooler.*"]).ignored) == 2
    assert_same(model.pooler.dense.weight.data, before.data)


def test_bert_on_meta_gets_no_fix_that_leaves_its_buffers_there(old_bert):
    with torch.device("meta"):
        model = hf.BertModel(old_bert.config)
    report = pc.diff(model, "bert")
    assert report.fix is None and "init_empty_weights(include_buffers=False)" in str(report)


def test_another_interface_falls_back_to_the_ordinary_diff(old_bert, monkeypatch, caplog):
    model = hf.BertForPreTraining(old_bert.config)
    monkeypatch.setattr(model, "_keys_to_ignore_on_load_unexpected", 7)
    with caplog.at_level(logging.DEBUG, "portable_ckpt"):
        error = refused(model, "bert")
    assert "transformers could not be asked" in caplog.text
    assert error.report.fix == {"rename": {"*.gamma": "*.weight", "*.beta": "*.bias"}}
    paste_fix(error, model=model)
    assert_same(model, old_bert)


def test_neither_library_is_imported_for_another_model():
    code = """
        import sys, torch, portable_ckpt as pc
        assert not pc.diff(torch.nn.Linear(1, 1), {"a.weight": torch.ones(1, 1)})
        print({"transformers", "peft"} & set(sys.modules))
    """
    assert python(code).strip() == "set()"


def llama():
    torch.manual_seed(1)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LoraConfig", {}),
        ("LoraConfig", {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("LoraConfig", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("IA3Config", {}),
        ("PromptTuningConfig", {"num_virtual_tokens": 3}),
    ],
)
@pytest.mark.parametrize("adapter", ["default", "mine"])
def test_an_adapters_folder_loads_into_the_adapted_model(kind, options, adapter):
    peft = pytest.importorskip("peft")
    source, model = (
        peft.get_peft_model(llama(), getattr(peft, kind)(task_type="CAUSAL_LM", **options), adapter_name=name)
        for name in ("default", adapter)
    )
    for parameter in source.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    source.save_pretrained("adapter")
    report = pc.load_into(model, "adapter")
    assert_same(list(model.state_dict().values()), list(source.state_dict().values()))
    assert any("which PEFT allows" in note for note in report.notes)


def test_base_weights_into_an_adapted_model_and_back():
    peft = pytest.importorskip("peft")
    base, adapted, plain = randomised(llama()), peft.get_peft_model(llama(), peft.LoraConfig()), llama()
    report = paste_fix(refused(adapted, base), model=adapted, f=base)
    assert report.ignored == [key for key in adapted.state_dict() if "lora_" in key]
    paste_fix(refused(plain, adapted), model=plain, f=adapted)
    assert_same(plain, base)


def test_only_an_adapters_file_excuses_the_base_and_never_a_part_of_the_adapter():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(), peft.LoraConfig()).requires_grad_(False)
    first, *rest = peft.get_peft_model_state_dict(model).items()
    assert refused(model, dict(rest)).report.missing_keys == [first[0].replace(".weight", ".default.weight")]
    assert len(refused(model, dict(list(model.state_dict().items())[1:])).report.missing_keys) == 1


def test_nor_is_the_base_excused_if_the_file_may_have_some_of_it_under_another_name():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4)), peft.LoraConfig(target_modules=["0"])
    )
    file = peft.get_peft_model_state_dict(model) | {"fc.weight": torch.ones(4, 3), "fc.bias": torch.ones(4)}
    assert "fc.*" not in (refused(model, file).report.fix or {}).get("ignore", ())


def test_a_head_that_was_wrapped_is_not_taken_for_another_classes():
    source, model = randomised(llama()), llama()
    model.lm_head = nn.Sequential(model.lm_head)
    assert refused(model, source).report.fix == {"rename": {"lm_head.": "lm_head.0."}}


def test_without_strict_another_shape_under_a_name_that_only_the_library_gave_is_left(old_bert):
    model = hf.BertModel(hf.BertConfig(**TEXT | {"vocab_size": 40}))
    with pytest.warns(pc.CheckpointWarning, match="word_embeddings"):
        pc.load_into(model, "bert", rename={"bert.encoder.": "encoder."}, strict=False)
    assert_same(model.encoder, old_bert.bert.encoder)


def test_a_prompt_is_loaded_with_its_head():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    base = hf.LlamaForSequenceClassification(hf.LlamaConfig(**TEXT))
    source, model = (peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config)) for _ in range(2))
    for parameter in source.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    source.save_pretrained("adapter")
    pc.load_into(model, "adapter")
    assert_same(model, source)


@pytest.mark.parametrize(
    ("saved", "built"),
    [
        ("BertForQuestionAnswering", "BertForSequenceClassification"),
        ("BertForPreTraining", "BertForSequenceClassification"),
        ("BertForNextSentencePrediction", "BertForQuestionAnswering"),
        ("BertForMaskedLM", "BertModel"),
        ("RobertaForMaskedLM", "RobertaForSequenceClassification"),
        ("RobertaForSequenceClassification", "RobertaModel"),
        ("RobertaForTokenClassification", "RobertaForQuestionAnswering"),
        ("LlamaForSequenceClassification", "LlamaForQuestionAnswering"),
    ],
)
def test_a_real_head_for_another_task_gets_no_fix_though_its_shapes_fit(saved, built):
    file, expected = (
        getattr(hf, name)(getattr(hf, name).config_class(**TEXT)).state_dict() for name in (saved, built)
    )
    report = pc.diff(module_of(expected), dict(file))  # a plain module, so that no library's rule applies
    assert (report.ok, report.fix) == (False, None)
