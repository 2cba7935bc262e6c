"""The fix that is inferred is the right one, or there is none."""

import collections
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import portable_ckpt as pc

from support import assert_same, paste_fix, refused, resnet, scrambled, tree
from support.renamings import Case, between_code_bases, from_transformers, judge, module_of


@pytest.mark.parametrize(
    ("cases", "count", "right", "guessed"),
    [(from_transformers, 50, 46, 2), (between_code_bases, 110, 104, 0)],
)
def test_the_score_that_the_docs_give(cases, count, right, guessed):
    verdicts = {case.name: judge(case)[0] for case in cases()}
    assert [name for name, verdict in verdicts.items() if verdict == "harmful"] == []
    assert len(verdicts) == count
    counts = collections.Counter(verdicts.values())
    assert counts["right"] >= right
    assert counts["right"] + counts["right guess"] >= right + guessed


def state(text, count=3):
    """From lines such as `layers.#.fc 8x4`. Each has a weight of that shape, and a bias unless it ends in `!`."""
    found = {}
    for name, size in (line.split() for line in text.split(",")):
        shape = tuple(map(int, size.strip("!").split("x")))
        for path in dict.fromkeys(name.replace("#", str(index)) for index in range(count)):
            found[f"{path}.weight"] = torch.rand(shape)
            if not size.endswith("!"):
                found[f"{path}.bias"] = torch.rand(shape[0])
    return found


def fix_for(model, file):
    return refused(module_of(model), dict(sorted(file.items()))).report.fix


BODY = "layers.#.attn.q 4x4, layers.#.attn.k 4x4, layers.#.fc1 8x4, layers.#.fc2 4x8, layers.#.norm 4"


@pytest.mark.parametrize(
    ("model", "file", "fix"),
    [
        ("a.k_proj 4x4, a.v_proj 4x4, a.q_proj 4x4", "a.query 4x4, a.key 4x4, a.value 4x4",
         {"rename": {"a.key.": "a.k_proj.", "a.query.": "a.q_proj.", "a.value.": "a.v_proj."}}),
        (BODY, BODY.replace("attn.q", "attention.query").replace("attn.k", "attention.key"),
         {"rename": {"*.attention.key.": "*.attn.k.", "*.attention.query.": "*.attn.q."}}),
        # A dropout was put in, so `6` is on both sides, and is another layer.
        ("0 4x4, 3 4x4, 6 4x4, 9 4x4", "0 4x4, 2 4x4, 4 4x4, 6 4x4", {"rename": {"2.": "3.", "4.": "6.", "6.": "9."}}),
        ("fc0 4x4, fc1 4x4", "fc1 4x4, fc2 4x4", {"rename": {"fc1.": "fc0.", "fc2.": "fc1."}}),
        ("a.#.qkv 12x4", "a.#.q 4x4, a.#.k 4x4, a.#.v 4x4", {"rename": {("*.q.", "*.k.", "*.v."): "*.qkv."}}),
        ("gate_proj 8x4!, up_proj 8x4!", "gate_up_proj 16x4!",
         {"rename": {"gate_up_proj.": ("gate_proj.", "up_proj.")}}),
        (f"{BODY}, embed 104x4!, head 104x4", f"{BODY}, embed 100x4!, head 100x4",
         {"adapt": {"embed.*": "overlap", "head.*": "overlap"}}),
        (f"{BODY}, embed_tokens 104x4!", f"{BODY}, wte 100x4!",
         {"rename": {"wte.": "embed_tokens."}, "adapt": {"embed_tokens.*": "overlap"}}),
        (f"{BODY}, proj 6x4", f"{BODY}, proj 6x4x1x1", {"adapt": {"proj.weight": "reshape"}}),
        (f"{BODY}, head 12x4", f"{BODY}, head 10x4", {"ignore": ["head.*"]}),
        (f"{BODY}, class_embed 5x4!", f"{BODY}, class_embed 91x4!", {"ignore": ["class_embed.*"]}),
        (f"{BODY}, type_emb 3x4!, classifier 3x4", f"{BODY}, type_emb 2x4!, classifier 2x4",
         {"adapt": {"type_emb.*": "overlap"}, "ignore": ["classifier.*"]}),
        ("c1 4x4, c2 4x4, c3 4x4", "dense 4x4, dense_1 4x4, dense_2 4x4",
         {"rename": {"dense.": "c1.", "dense_1.": "c2.", "dense_2.": "c3."}}),
        ("0 4x9, 2 4x4, 4 4x4, 6 2x4", "fc1 4x9, fc2 4x4, fc3 4x4, out 2x4",
         {"rename": {"fc1.": "0.", "fc2.": "2.", "fc3.": "4.", "out.": "6."}}),
        (BODY, f"{BODY.replace('layers', 'encoder_k.layers')}, {BODY.replace('layers', 'encoder_q.layers')}",
         {"rename": {"encoder_q.": ""}, "ignore": ["encoder_k.*"]}),
        (f"{BODY}, head 12x4", f"{BODY}, fc 10x4", {"ignore": ["head.*", "fc.*"]}),
        (f"{BODY}, head 10x4", f"{BODY}, fc 10x4", {"rename": {"fc.": "head."}}),
    ],
)  # fmt: skip
def test_the_fix_is_what_a_person_would_write(model, file, fix):
    assert fix_for(state(model), state(file)) == fix


@pytest.mark.parametrize(
    ("model", "file"),
    [
        (
            f"{BODY}, classifier 2x4",
            f"{BODY}, next_sentence 2x4, words 50x4",
        ),  # shape leaves something unexplained
        (f"{BODY}, a 5x4, b 5x4", f"{BODY}, x 5x4, y 5x4"),  # two ways, and the keys are sorted
        (f"{BODY}, pooler.dense 4x4", f"{BODY}, cls.transform.dense 4x4, cls.decoder 50x4"),
        (f"{BODY}, layers.#.attn.v 4x4", f"{BODY}, layers.#.attn.query2 4x4"),
        ("a.#.q 4x4, a.#.k 4x4, a.#.v 4x4, a.#.n 4", "a.#.query_key_value 12x4, a.#.n 4"),
        ("a.#.qkv 12x4, a.#.n 4", "a.#.query_key_value 12x4, a.#.n 4"),
        ("q 4x4, k 4x4, v 4x4, n 4, m 5", "fused 12x4, n 4, m 5"),
        ("a.#.q 4x4, a.#.k 4x4, a.#.v 4x4", "a.#.linears.0 4x4, a.#.linears.1 4x4, a.#.linears.2 4x4"),
        (f"{BODY}, layers.#.gate 8x4!, layers.#.up 8x4!", f"{BODY}, layers.#.p1 8x4!, layers.#.p2 8x4!"),
        (f"{BODY}, layers.#.experts 2x8x4!", f"{BODY}, layers.#.e.0 8x4!, layers.#.e.1 8x4!"),
        (f"{BODY}, pos_embed 1x50x4!", f"{BODY}, pos_embed 1x17x4!"),
        (f"{BODY}, stem 4x1x3x3", f"{BODY}, stem 4x3x3x3"),
        (f"{BODY}, embed 104x4!, output 104x4!", f"{BODY}, embed 100x4!, lm_head 100x4!"),
        (f"{BODY}, position_embedding 577x4!", f"{BODY}, position_embedding 257x4!"),  # a grid
        (f"{BODY}, rel_pos_h 63x4!", f"{BODY}, rel_pos_h 127x4!"),
        (f"{BODY}, conv_in 4x12x3x3", f"{BODY}, conv_in 4x8x3x3"),
        (f"{BODY}, stem 4x6x3x3", f"{BODY}, conv1 4x3x3x3"),
        (f"{BODY}, fc6 6x5x7x7", f"{BODY}, classifier.0 6x245"),
        (f"{BODY}, classifier 2x4", f"{BODY}, qa_outputs 2x4"),
        (f"{BODY}, rotation_head 4x4", f"{BODY}, fc 4x4"),
        (
            f"{BODY}, classifier.dense 4x4, classifier.out 2x4",
            f"{BODY}, lm_head.dense 4x4, lm_head.ln 4, lm_head.decoder 9x4",
        ),
        ("d.0 6x9, d.2 6x6, d.4 1x6", "g.0 6x3, g.2 6x6, g.4 9x6"),
        (BODY, f"{BODY.replace('layers', 'left.layers')}, {BODY.replace('layers', 'right.layers')}"),
        (BODY, BODY.replace("4", "6")),
        (BODY, "features.#.conv 4x4x3x3, features.#.bn 4, classifier 8x4"),
    ],
)
def test_where_it_cannot_be_settled_there_is_no_fix(model, file):
    error = refused(module_of(state(model)), dict(sorted(state(file).items())))
    assert error.report.fix is None
    assert "load_into(" not in str(error)


def test_the_two_lists_are_then_side_by_side_and_one_rule_gets_the_rest():
    model = module_of(state(f"{BODY}, layers.#.a 5x4, layers.#.b 5x4"))
    file = {f"net.{key}": x for key, x in sorted(state(f"{BODY}, layers.#.x 5x4, layers.#.y 5x4").items())}
    lines = [" ".join(line.split()) for line in str(refused(model, file)).splitlines()]
    assert "net.layers.{0-2}.x.* (3) (5, 4) | layers.{0-2}.a.* (3) (5, 4)" in lines
    paste_fix(refused(model, file, rename={"net.*.x.": "*.b."}), model=model, f=file)
    assert_same(model.state_dict()["layers.1.a.weight"], file["net.layers.1.y.weight"])


@pytest.mark.parametrize(("ours", "theirs"), [(12, 6), (6, 12)])
def test_another_depth_under_other_names(ours, theirs):
    file = state(BODY.replace("layers", "encoder.layer").replace("attn.q", "attn.query"), theirs)
    model = module_of(state(f"{BODY}, pooler 4x4", ours))
    error = refused(model, file)
    report = pc.load_into(model, file, **error.report.guess)
    assert f"loads 60 of {10 * ours + 2} tensors" in str(error)
    assert {"layers.[6-9].*", "layers.1[01].*"} <= set(error.report.guess["ignore"])
    assert len(report.ignored) == 10 * ours + 2 - 60
    assert_same(model.state_dict()["layers.5.attn.q.bias"], file["encoder.layer.5.attn.query.bias"])


def test_position_is_evidence_only_where_a_file_keeps_it():
    source, model = tree(one=nn.Linear(3, 3), two=nn.Linear(3, 3)), tree(y=nn.Linear(3, 3), x=nn.Linear(3, 3))
    for name in ("x.pt", "x.safetensors"):
        pc.save(source, name)
    error = refused(model, "x.pt")
    assert (error.report.fix, error.report.guess) == (None, {"rename": {"one.": "y.", "two.": "x."}})
    assert "by order and shape" in str(error)
    assert refused(model, "x.safetensors").report.guess is None
    assert refused(model, dict(sorted(source.state_dict().items()))).report.guess is None


@pytest.mark.parametrize("back", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "inner", "first"),
    [
        ("conv1 convs.0 convs.1", "convs.0 convs.1 convs.2", [""], 7),
        ("conv1 convs.0 convs.1", "convs.0 convs.1 convs.2", [""], 4),
        ("b.0 b.1 b.2 b.3", "first b.0 b.1 b.2", [".attn", ".fc"], 4),
        ("b.0 b.1 b.2 b.3", "local.0 local.1 b.0 b.1", [".attn", ".fc"], 4),
        ("dense dense_1 dense_2", "conv1 conv2 conv_out", [""], 4),
    ],
)
def test_a_layer_that_moved_into_or_out_of_a_list_shifts_the_others(old, new, inner, first, back):
    file, expected = {}, {}
    for at, (a, b) in enumerate(zip(old.split(), new.split())):
        for name in inner:
            for leaf, shape in (("weight", (4, 4 if at else first)), ("bias", (4,))):
                file[f"{a}{name}.{leaf}"] = expected[f"{b}{name}.{leaf}"] = torch.rand(shape)
    file, expected = (expected, file) if back else (file, expected)
    assert judge(Case("", file, expected))[0] == "none"
    model = module_of(expected)
    paste_fix(refused(model, file), model=model, f=file)  # in its own order
    assert_same(model, expected)


def test_kernels_are_transposed_square_ones_too():
    expected = state("fc1 6x9, fc2 6x6, fc3 2x6")
    file = {key.replace("fc", "Dense_").replace("weight", "kernel"): x.t() for key, x in expected.items()}
    assert judge(Case("", file, expected))[0] == "right"


def test_no_fix_drops_the_parts_of_a_fused_bias():
    model = state("a.#.qkv 12x4, a.#.norm 4")
    file = {key: x for key, x in model.items() if not key.endswith("qkv.bias")}
    assert fix_for(model, file | {f"a.{n}.{x}_bias": torch.ones(4) for n in range(3) for x in "qv"}) is None


def test_no_fix_drops_a_head_that_differs_from_the_embedding_that_the_model_ties_it_to():
    source, model = (tree(embed=nn.Embedding(9, 4), head=nn.Linear(4, 9, bias=False)) for _ in range(2))
    model.head.weight = model.embed.weight
    error = refused(model, source)
    assert error.report.fix is None and "Untie them" in str(error)


def test_a_resnet_into_a_sequential_of_its_children():
    source = scrambled(resnet())
    conv, norm, *stages, _ = resnet().children()
    model = nn.Sequential(conv, norm, nn.ReLU(), nn.MaxPool2d(3), *stages)
    error = refused(model, source)
    assert "loads 120 of 120 tensors" in str(error)
    paste_fix(error, model=model, f=source)
    assert_same(list(model.state_dict().values()), list(source.state_dict().values())[:-2])


def test_the_globs_for_a_deeper_resnet_name_its_stages():
    globs = ["layer1.2.*", "layer2.[23].*", "layer3.[2-5].*", "layer4.2.*"]
    assert refused(resnet((3, 4, 6, 3)), resnet()).report.guess == {"ignore": globs}


def test_an_embedding_is_known_by_its_class():
    source, model = (tree(table=nn.Embedding(rows, 4), fc=nn.Linear(4, 4)) for rows in (100, 104))
    new_rows = model.table.weight.data[100:].clone()
    paste_fix(refused(model, source), model=model, f=source)
    assert_same(model.table.weight.data, torch.cat([source.table.weight.data, new_rows]))


@pytest.mark.parametrize(
    ("extra", "dtype", "advice"),
    [
        ({"b.weight_scale": torch.ones(1)}, torch.float32, "scale"),
        ({"b.bias": torch.full([2], 1e9)}, torch.float16, "dtype"),
    ],
)
def test_no_fix_ignores_what_gives_a_weight_its_value(extra, dtype, advice):
    model = tree(a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    error = refused(model.to(dtype), model.state_dict() | extra)
    assert error.report.fix is None and advice in str(error).splitlines()[-1]


def test_no_fix_leaves_a_head_on_meta():
    with torch.device("meta"):
        model = resnet(classes=3)
    report = pc.diff(model, pc.save(resnet()))
    assert report.fix is None and "would stay on meta" in str(report)


NAMES = [
    "attn",
    "mlp",
    "norm",
    "conv",
    "query",
    "key",
    "stem",
    "neck",
    "head",
    "alpha",
    "omega",
    "left",
    "right",
]
OTHERS = {
    "attn": "attention",
    "mlp": "ffn",
    "norm": "ln",
    "query": "q_proj",
    "key": "k_proj",
    "head": "classifier",
}


def random_layers(rng, depth):
    """Pairs of paths, and shapes. A name is kept, swapped for a synonym or for nonsense, wrapped or unwrapped."""
    for name in rng.sample(NAMES, rng.randint(1, 3)):
        nonsense = "".join(rng.choices("bdfjmpxz", k=6))
        other = rng.choice([name, name, OTHERS.get(name, name), nonsense, f"{nonsense}.{name}"])
        if depth and rng.random() < 0.6:
            inner = list(random_layers(rng, depth - 1))
            for item in rng.choice([[""], [f".{index}" for index in range(rng.randint(1, 4))]]):
                yield from ((f"{name}{item}.{a}", f"{other}{item}.{b}", shape) for a, b, shape in inner)
        else:
            yield name, other, rng.choice([(4,), (4, 4), (4, 4), (8, 4), (4, 8), (4, 4, 3)])


@settings(max_examples=300)
@given(st.integers(0, 10**9), st.booleans())
def test_the_fix_for_a_renamed_tree_is_the_true_one_or_absent(seed, back):
    rng, file, expected = random.Random(seed), {}, {}
    for a, b, shape in random_layers(rng, 3):
        for leaf, size in (("weight", shape), ("bias", shape[:1])):
            file[f"{a}.{leaf}"] = expected[f"{b}.{leaf}"] = torch.rand(size)
    verdict, report = judge(Case("", *((expected, file) if back else (file, expected))))
    assert verdict != "harmful", report
