"""What a report says that it leaves, the three forms of a fix, and the values that differ."""

import argparse
import json
import os
import shutil
import subprocess
import sys

import numpy
import pytest
import torch
from torch import nn

import portable_ckpt as pc
from portable_ckpt.cli import main

from support import Net, assert_same, environment, paste_fix, refused, resnet, scrambled, tree
from support.renamings import between_code_bases, module_of


def test_a_load_with_ignore_counts_the_whole_model():
    report = pc.load_into(resnet(), resnet(), ignore="fc.*")
    assert str(report) == (
        "Module fits Module: 120 of 122 tensors match.\n  ignored   loads 120 of 122 tensors; fc.* stays as it is"
    )
    assert (report.ignored, report.fix) == (["fc.weight", "fc.bias"], None)
    assert pc.load_into({"net": Net()}, {"net": Net()}, ignore="head.bias").ignored == ["net.head.bias"]


def test_the_dict_is_the_printed_call():
    file, model = pc.save({"a": tree(net=resnet()), "b": tree(net=resnet())}), resnet(classes=3)
    error = refused(model, file, device="cpu", verify=False)
    printed = paste_fix(error, model=model, f=file, load_into=lambda *_, **options: options)
    assert printed == error.report.fix
    assert printed == {
        "key": "a",
        "device": "cpu",
        "verify": False,
        "rename": {"net.": ""},
        "ignore": ["fc.*"],
    }


def test_a_fix_for_a_part_of_the_target_has_no_dict():
    error = refused({"a": Net(), "b": Net()}, {"a": Net()})
    assert "load_into(" in str(error) and error.report.fix is None


def test_a_long_fix_is_printed_over_several_lines():
    case = next(
        case for case in between_code_bases() if case.name == "resnet50: transformers into torchvision"
    )
    model = module_of(case.expected)
    error = refused(model, case.file)
    assert "loads 320 of 320 tensors" in str(error)
    assert max(map(len, str(error).partition("To load it:")[2].splitlines())) < 100
    paste_fix(error, model=model, f=case.file)
    assert_same(model, case.expected)


def test_a_fix_of_very_many_rules_points_to_the_dict():
    source, model = (
        tree(**{f"{x}{chr(0x3B1 + n % 20) * n}": nn.Linear(n, 1) for n in range(1, 70)}) for x in "ab"
    )
    error = refused(model, source)
    assert str(error).endswith("**error.report.fix)  # 69 rules")
    paste_fix(error, model=model, f=source)
    assert_same(list(model.parameters()), list(source.parameters()))


@pytest.mark.skipif(not shutil.which("bash") or os.name != "posix", reason="needs bash")
@pytest.mark.parametrize("prefix", ["net", "-a b'$(touch hacked)=x + y*[", "new\nline\x1b" * 20])
def test_the_command_line_prints_a_command_that_a_shell_runs(capsys, prefix):
    def blocks(count, **layers):
        return nn.Sequential(*(tree(norm=nn.LayerNorm(4), **layers) for _ in range(count)))

    pc.save({"the net": tree(h=blocks(12, qkv=nn.Linear(4, 12)))}, "a 1.pt")
    other = tree(h=blocks(6, **{name: nn.Linear(4, 4) for name in "qkv"}))
    pc.save({"the net": {f"{prefix}.{key}": x for key, x in other.state_dict().items()}}, "b.pt")
    assert main(["diff", "a 1.pt", "b.pt", "--key", "the net"]) == 1
    command = capsys.readouterr().out.partition("example=x).\n")[2]  # leaving out blocks is a guess
    assert "--ignore 'h.[6-9].*'" in command
    script = f'portable-ckpt() {{ "{sys.executable}" -m portable_ckpt "$@"; }}\n{command}'
    done = subprocess.run(["bash", "-c", script], env=environment(), capture_output=True, text=True)
    assert (done.returncode, "24 of 48 tensors match" in done.stdout) == (0, True), done
    assert not os.path.exists("hacked")


def test_json_has_the_fix_as_flags(capsys):
    pc.save(Net(), "a.pt")
    pc.save(tree(net=Net()), "b.pt")
    assert main(["diff", "a.pt", "b.pt", "--json"]) == 1
    flags = json.loads(capsys.readouterr().out)["fix"]
    assert flags == ["--rename=net.="] and main(["diff", "a.pt", "b.pt", *flags]) == 0


def test_the_command_line_lists_entries_as_flags(capsys):
    pc.save(Net(), "a.pt")
    pc.save({"model": Net(), "the ema": Net()}, "b.pt")
    assert main(["diff", "a.pt", "b.pt"]) == 2
    assert "--key 'the ema'" in capsys.readouterr().err


@pytest.mark.parametrize("out", ["out.pt", "out.safetensors"])
def test_convert_joins_and_transposes(capsys, out):
    source = scrambled(tree(a=tree(q=nn.Linear(3, 2), k=nn.Linear(3, 4)), fc=nn.Linear(2, 5)))
    pc.save(source, "in.pt")
    rules = ["--rename", "*.q. + *.k.=*.qk.", "--adapt", "fc.*=transpose", "--dtype", "float64"]
    assert main(["convert", "in.pt", out, *rules]) == 0
    state = source.double().state_dict()
    joined = {f"a.qk.{x}": torch.cat([state[f"a.q.{x}"], state[f"a.k.{x}"]]) for x in ("weight", "bias")}
    assert_same(pc.load(out), joined | {"fc.weight": state["fc.weight"].t(), "fc.bias": state["fc.bias"]})
    assert "transposed: fc.weight" in capsys.readouterr().out
    for rule in (["--rename", "fc.=x. + y."], ["--adapt", "fc.*=overlap"]):
        assert main(["convert", "in.pt", "other.pt", *rule]) == 2
        assert "model" in capsys.readouterr().err and not os.path.exists("other.pt")


def test_values_are_compared_in_python_as_at_the_command_line(capsys):
    for name, rate, bias in (("a.pt", 0.1, 0.0), ("b.pt", 0.2, 0.5)):
        args = argparse.Namespace(lr=rate, mean=torch.ones(1), betas=(0.9, rate), nan=float("nan"), same="x")
        torch.save(
            {"net": {"bias": torch.full([2], bias)}, "args": args, "loss": numpy.float32(bias), name[0]: 1},
            name,
        )
    assert pc.diff("a.pt", "b.pt").ok and pc.diff("a.pt", "a.pt", values=True).ok
    report = pc.diff("a.pt", "b.pt", values=True, ignore="*.betas")
    assert {name: why.cause for name, why in report.mismatched.items()} == {
        "net.bias": "differs in 2 of 2, by up to 0.5, relative change 1",
        "args.lr": "0.1 -> 0.2",
        "loss": "0.0 -> 0.5",
        "a": "1 -> absent",
        "b": "absent -> 1",
    }
    assert main(["diff", "a.pt", "b.pt", "--values", "--key", "args"]) == 1
    text = capsys.readouterr().out
    assert "  lr: 0.1 -> 0.2\n  betas.1: 0.1 -> 0.2\n" in text
    assert text == f"{pc.diff('a.pt', 'b.pt', key='args', values=True)}\n"


def test_a_models_values_are_compared_with_those_that_it_would_get():
    model = Net()
    file = pc.save({"net": nn.DataParallel(model).state_dict(), "epoch": 3})
    assert pc.diff(model, file, values=True).ok
    model.head.bias.data[0] += 1
    assert list(pc.diff(model, file, values=True).mismatched) == ["head.bias"]


def test_inspect_shows_plain_values_and_rows_that_fit():
    state = {"w": torch.ones(2), ".".join(["a_long_segment"] * 12): torch.ones(2, 3)}
    torch.save(
        {"state_dict": state, "metric": numpy.float64(0.25), "args": argparse.Namespace(lr=0.1)}, "x.ckpt"
    )
    summary = pc.inspect("x.ckpt")
    assert (summary.entries["metric"], summary.entries["args"]) == ("0.25", "Namespace(lr=0.1)")
    rows = [line for line in str(summary).splitlines() if line.endswith(" B")]
    assert max(map(len, rows)) <= 110 and len(rows[1]) < 60


def test_the_average_is_not_taken_in_silence_under_any_prefix_nor_offered_as_the_key():
    file = pc.save({"state_dict": tree(model=Net()), "callbacks": {"EMA": tree(net=Net())}})
    assert 'key="state_dict", rename={"model.": "net."}' in str(refused(tree(net=Net()), file))
    assert "EMA" not in str(refused({"model": tree(net=Net())}, file))


def test_weights_in_the_usual_place_need_no_warning():
    assert pc.load_into(Net(), {"model": Net(), "fisher": dict(Net().named_parameters())}).notes == []


def test_convert_does_not_keep_optimizer_state_beside_weights_that_it_changes(capsys):
    model = nn.Linear(4, 4)
    pc.save({"model": model, "opt": torch.optim.Adam(model.parameters())}, "in.pt")
    command = ["convert", "in.pt", "out.pt", "--adapt", "weight=transpose"]
    assert main(command) == 2
    assert "--ignore opt" in capsys.readouterr().err
    assert main([*command, "--ignore", "opt"]) == 0


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_values_are_compared_under_the_rules_that_load_into_takes():
    model = tree(a=Counting(2, 2))
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    file = pc.save(state | {"model": nn.DataParallel(tree(b=model.a)).state_dict()})
    assert pc.diff(state, file, rename={"b.": "a."}, values=True).ok
    model.a.count, state["optimizer"].param_groups[0]["lr"] = 1, 0.2
    differing = {"model.a._extra_state.count", "optimizer.param_groups.0.lr"}
    assert pc.diff(state, file, rename={"b.": "a."}, values=True).mismatched.keys() == differing
    renamed = pc.diff(pc.save(model), file, key="model", rename={"b.": "a."}, values=True)
    assert list(renamed.mismatched) == ["a._extra_state.count"]


def test_what_has_no_values_is_not_called_equal():
    ones = torch.ones(3)
    for report in (
        pc.diff(nn.Linear(2, 2, device="meta"), nn.Linear(2, 2), values=True),
        pc.diff({"w": ones}, {"w": ones[:2]}, adapt={"w": "overlap"}, values=True),
    ):
        assert report.ok and "Not compared" in str(report) and "equal" not in str(report)
