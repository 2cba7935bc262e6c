"""A fix is never harmful. What the evidence does not settle is a guess, and an example settles it."""

import collections
import copy
import json
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import fusion, parametrizations, parametrize, prune

import portable_ckpt as pc
from portable_ckpt.cli import main

from support import assert_same, paste_fix, quietly, refused, tree
from support.refactors import ARCHITECTURES, DIFFERENT, SAME, Model, judge, refactors, trained


@pytest.mark.parametrize(
    ("name", "with_example", "fixes", "with_guesses"),
    [("x.pt", False, 54, 66), ("x.safetensors", False, 55, 60), ("x.pt", True, 100, 100)],
)
def test_the_score_that_the_docs_give(name, with_example, fixes, with_guesses):
    verdicts = {case: judge(case, name, with_example=with_example)[:2] for case in refactors()}
    counts = collections.Counter(verdicts.values())
    assert (len(verdicts), 2 * len(DIFFERENT)) == (122, 22)
    offered = ("fits", "fix", "guess") if with_example else ("fits", "fix")
    assert [
        case for case, (kind, result) in verdicts.items() if kind in offered and result == "harmful"
    ] == []
    assert counts["fix", "right"] >= fixes
    assert counts["fix", "right"] + counts["guess", "right"] >= with_guesses


def models(architecture, old, new):
    torch.manual_seed(0)
    spellings = (SAME[architecture][each] if isinstance(each, int) else each for each in (old, new))
    return *(trained(Model(architecture, each)) for each in spellings), ARCHITECTURES[architecture][2]()


@pytest.mark.parametrize(
    ("case", "doubt"),
    [
        (("vae", 0, 2), "paired by their position alone"),
        (("unet", 0, 3), "paired by their numbers, which may run the other way"),
        (("transformer", 7, 0), "does not show whether it is"),
        (DIFFERENT[0], r"c\.bias would be left out"),
        (DIFFERENT[1][:1] + DIFFERENT[1][:0:-1], r"norm\.weight, norm\.bias would be left out"),
        (DIFFERENT[4][:1] + DIFFERENT[4][:0:-1], r"unmerged LoRA[\s\S]*q\.\* .* would be left out"),
        (DIFFERENT[7], r"Only the file has BatchNorm.*fuse_conv_bn_eval[\s\S]*would be left out"),
    ],
)
def test_a_guess_is_called_a_guess_with_its_doubt(case, doubt):
    old, new, _ = models(*case)
    with pytest.raises(pc.MismatchError, match=doubt) as caught:
        pc.load_into(new, data := pc.save(old))
    assert caught.value.report.fix is None and caught.value.report.guess
    assert "A guess, to check" in str(caught.value) and "example=x" in str(caught.value)
    assert paste_fix(caught.value, model=new, f=data).ok


def test_the_command_line_has_the_guess_too(capsys):
    for name, model in zip(("old.pt", "new.pt"), models("vae", 0, 2)):
        pc.save(model, name)
    main(["diff", "new.pt", "old.pt", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["fix"], "--rename=fc21.=logvar." in found["guess"]) == (None, True)


@pytest.mark.parametrize("case", [("vae", 0, 1), ("vae", 0, 2), ("transformer", 9, 0)])
def test_with_an_example_the_fix_is_proven_and_the_target_is_put_back(case):
    old, new, x = models(*case)
    memory = [parameter.data_ptr() for parameter in new.parameters()]
    for source, options in ((pc.save(old, example=x), {}), (old, {"example": x})):
        error = refused(model := copy.deepcopy(new), source, **options)
        assert error.report.guess is None and "proven    the example gives the saved output" in str(error)
        assert paste_fix(error, model=model, f=source, example=x).ok
        assert_same(model(x), old(x))
        assert pc.diff(new, source, **options).fix is not None
    assert [parameter.data_ptr() for parameter in new.parameters()] == memory


def test_a_guess_that_the_example_confirms_is_a_fix_and_one_that_it_refutes_is_not_offered():
    old, new, x = models("attention", "q/lora=q k=k v=v o=out", "q=q k=k v=v o=out")
    error = refused(new, pc.save(old, example=x))
    assert (error.report.fix, error.report.guess, "load_into(" in str(error)) == (None, None, False)
    assert '"q" is the first layer' in str(error) and "merge_and_unload" in str(error)
    old.q.lora_B.weight.data.zero_()
    assert refused(new, pc.save(old, example=x)).report.fix == {"ignore": ["q.lora_A.*", "q.lora_B.*"]}


def test_a_new_head_stays_a_fix_and_a_changed_setting_withholds_it():
    def net(outputs, eps=1e-5):
        return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8, eps), nn.Linear(8, outputs))

    data = pc.save(nn.Sequential(net(3)), example=torch.randn(5, 4))
    error = refused(net(5), data)
    assert error.report.fix == {"rename": {"0.": ""}, "ignore": ["2.*"]}
    assert "tried     the example gives the saved outputs in 2 layers" in str(error)
    report = refused(net(5, 1e-2), data).report
    assert (report.fix, report.guess, report.changed) == (None, None, {"1.eps": (1e-5, 1e-2)})


def test_names_that_fit_but_are_swapped_get_a_proven_fix():
    old, new, x = models("attention", "q=a k=b v=c o=out", "q=b k=c v=a o=out")
    with pytest.raises(pc.MismatchError, match="by their outputs") as caught:
        pc.load_into(new, data := pc.save(old, example=x))
    assert caught.value.report.fix == {"rename": {"a.": "b.", "b.": "c.", "c.": "a."}}
    paste_fix(caught.value, model=new, f=data)
    assert_same(new(x), old(x))


def test_a_guess_about_layers_that_the_example_does_not_run_stays_a_guess():
    class Outer(nn.Module):
        def __init__(self, *names):
            super().__init__()
            self.body, self.later = nn.Linear(4, 2), tree(**{name: nn.Linear(3, 3) for name in names})

        def forward(self, x):
            return self.body(x)

    report = pc.diff(Outer("y", "x"), pc.save(Outer("one", "two"), example=torch.randn(4)))
    assert (report.fix, bool(report.guess)) == (None, True)


def convolutions():
    torch.manual_seed(0)
    return trained(nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 3, 3)))


def remove_parametrization(layer):
    parametrize.remove_parametrizations(layer.eval(), "weight")


# How a layer was made so, what the message calls that, and the steps that the message gives.
FORMS = {
    "weight_norm": (nn.utils.weight_norm, "weight norm", parametrizations.weight_norm, remove_parametrization),
    "new weight_norm": (parametrizations.weight_norm, "weight norm", parametrizations.weight_norm,
        remove_parametrization),
    "spectral_norm": (nn.utils.spectral_norm, "spectral norm", nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    "new spectral_norm": (
        parametrizations.spectral_norm, "spectral norm", parametrizations.spectral_norm, remove_parametrization,
    ),
    "prune": (
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5), "pruning",
        lambda layer: prune.identity(layer, "weight"), lambda layer: prune.remove(layer, "weight"),
    ),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_renaming_cannot_mend_is_named_with_steps_that_work(form):
    apply, name, before, after = FORMS[form]
    old, new, x = convolutions(), convolutions(), torch.randn(1, 2, 7, 7)
    for layer in old[::2]:
        apply(layer)
    old.train()(x)
    data, expected = pc.save(old), old.eval()(x)
    error = refused(new, data)
    assert f"Only the file has {name}" in str(error) and not (error.report.fix or error.report.guess)
    with pytest.raises(pc.MismatchError, match=f"Only the model has {name}"):
        pc.load_into(old, pc.save(new))
    for layer in new[::2]:
        before(layer)
    pc.load_into(new, data)
    for layer in new[::2]:
        after(layer)
    torch.testing.assert_close(new.eval()(x), expected)


def test_a_folded_batch_norm_loads_after_the_steps():
    def make(folded):
        model = trained(
            tree(conv=nn.Conv2d(2, 4, 3, bias=False), norm=nn.BatchNorm2d(4), head=nn.Linear(4, 2))
        )
        if folded:
            model.conv, model.norm = fusion.fuse_conv_bn_eval(model.conv, model.norm), nn.Identity()
        return model

    data = pc.save(source := make(True))
    error = refused(make(False), data)
    assert "Only the model has BatchNorm" in str(error) and error.report.fix is None
    pc.load_into(model := make(True), data)
    assert_same(model, source)


def test_quantization_is_named_and_no_fix_drops_a_quantized_lstm():
    def make():
        return tree(rnn=nn.LSTM(4, 4), out=nn.Linear(4, 3), embed=nn.Embedding(9, 4))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source, model = (torch.ao.quantization.quantize_dynamic(make()) for _ in range(2))
        data = quietly(pc.save, source)
        assert "Only the file has quantization" in str(refused(make(), data))
        assert "Only the model has quantization" in str(pc.diff(model, make()))
        report = pc.diff(model, data)
        assert (report.fix, report.guess, "classes=" in str(report)) == (None, None, True)
        assert pc.load_into(model, data, classes=[torch.ScriptObject]).ok
