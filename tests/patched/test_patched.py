"""`patched`: code that worked keeps its meaning, and code that failed works or says why."""

import argparse
import copy
import functools
import io
import os
import pickle
import tempfile
import threading
import types

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import (
    SAMPLES,
    Holder,
    Net,
    assert_reproduces,
    assert_same,
    flip_bit,
    paste_fix,
    python,
    scrambled,
)

FOLDERS = sorted(folder for folder in SAMPLES.iterdir() if folder.name.startswith("py"))


def functions():
    serialization = torch.serialization
    return torch.load, torch.save, serialization.load, serialization.save, nn.Module.load_state_dict


def test_importing_patches_nothing():
    python(
        """
        import torch
        before = torch.load, torch.save, torch.nn.Module.load_state_dict
        from portable_ckpt import patched
        assert before == (torch.load, torch.save, torch.nn.Module.load_state_dict)
        """
    )


def test_the_functions_are_put_back_after_nested_blocks_and_after_an_error():
    before = functions()
    with pytest.raises(ZeroDivisionError), pc.patched():
        inside = functions()
        with pc.patched():
            pass
        assert functions() == inside
        assert all(ours is not theirs for ours, theirs in zip(inside, before))
        raise ZeroDivisionError
    assert functions() == before


def test_blocks_on_two_threads_may_end_in_any_order():
    before, entered, leave = functions(), threading.Event(), threading.Event()

    def other():
        with pc.patched():
            entered.set()
            leave.wait()

    thread = threading.Thread(target=other)
    with pc.patched():
        thread.start()
        entered.wait()
    still_patched = functions() != before
    leave.set()
    thread.join()
    assert still_patched
    assert functions() == before


def test_a_function_that_was_imported_within_the_block_is_torchs_after_it():
    wrapped = nn.DataParallel(Net()).state_dict()
    with pc.patched():
        kept = nn.Module.load_state_dict
    with pytest.raises(RuntimeError, match="Missing key") as caught:
        kept(Net(), wrapped)
    assert not isinstance(caught.value, pc.CheckpointError)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("strict", [True, False])
def test_a_file_from_four_gpus_loads(folder, strict):
    model, holder = Net(), Holder(Net())
    with pc.patched():
        result = model.load_state_dict(torch.load(folder / "dp_state_dict.pth"), strict=strict)
        holder.load_state_dict(torch.load(folder / "nested_dp_state_dict.pt"), strict=strict)
    assert result == ([], []) and repr(result) == "<All keys matched successfully>"
    assert_reproduces(model, folder)
    assert_reproduces(holder, folder)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_a_wrapped_model_takes_bare_keys(wrap):
    source, target = scrambled(Net()), Net()
    with pc.patched():
        wrap(target).load_state_dict(source.state_dict())
    assert_same(target, source)


def test_a_lenient_load_returns_what_torch_returns():
    state = scrambled(Net()).state_dict()
    del state["head.bias"]
    state["other.weight"] = torch.ones(1)
    theirs = Net()
    ours = copy.deepcopy(theirs)
    expected = theirs.load_state_dict(state, strict=False)
    with pc.patched():
        result = ours.load_state_dict(state, strict=False)
        wrapped = ours.load_state_dict({f"module.{key}": x for key, x in state.items()}, strict=False)
    assert type(result) is type(expected) and result == expected
    assert wrapped == (["head.bias"], ["module.other.weight"])
    assert_same(ours, theirs)


@pytest.mark.parametrize("assign", [False, True])
def test_a_lenient_load_that_matches_nothing_raises_the_diff(assign):
    state = Holder(scrambled(Net())).state_dict()
    with pc.patched(), pytest.raises(pc.MismatchError, match=r'rename=\{"model\.": ""\}'):
        Net().load_state_dict(state, strict=False, assign=assign)


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_mismatch_changes_nothing_and_has_torchs_words_and_our_diff(has_hook):
    source, target = scrambled(Net()), Net()
    source.head = nn.Linear(4, 9)
    if has_hook:
        target.register_load_state_dict_post_hook(lambda *_: None)
    before = copy.deepcopy(target)
    with pc.patched(), pytest.raises(RuntimeError, match=r"size mismatch for head\.weight") as caught:
        target.load_state_dict(source.state_dict())
    assert caught.value.report.fix == {"ignore": ["head.*"]}
    assert_same(target, before)


def test_assign_takes_the_tensors_themselves():
    state = nn.DataParallel(scrambled(Net())).state_dict()
    with torch.device("meta"):
        model = Net()
    with pc.patched():
        model.load_state_dict(state, assign=True)
    assert model.head.weight.data_ptr() == state["module.head.weight"].data_ptr()


def test_an_override_that_calls_super_runs_once():
    class Renaming(Net):
        calls = 0

        def load_state_dict(self, state, *args, **kwargs):
            type(self).calls += 1
            return super().load_state_dict({k.replace("fc.", "head."): v for k, v in state.items()}), "mine"

    source, target = scrambled(Net()), Renaming()
    state = {"module." + key.replace("head.", "fc."): value for key, value in source.state_dict().items()}
    with pc.patched():
        assert target.load_state_dict(state) == (([], []), "mine")
    assert Renaming.calls == 1
    assert_same(target, source)


class Transposing(nn.Linear):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({k: v.t() if k == "weight" else v for k, v in state.items()}, strict)


def transposing_by_an_attribute(bind, *sizes):
    def load_state_dict(self, state, strict=True):
        state = {key: value.t() if key == "weight" else value for key, value in state.items()}
        return nn.Module.load_state_dict(self, state, strict)

    model = nn.Linear(*sizes)
    model.load_state_dict = bind(load_state_dict, model)
    return model


@pytest.mark.parametrize(
    "make",
    [
        Transposing,
        functools.partial(transposing_by_an_attribute, types.MethodType),
        functools.partial(transposing_by_an_attribute, functools.partial),
    ],
    ids=["in its class", "bound", "partial"],
)
def test_an_override_is_never_passed_by(make):
    state, model = nn.Linear(2, 2).state_dict(), make(2, 2)
    with pc.patched():
        nn.DataParallel(model).load_state_dict(state)
        assert_same(model.weight, state["weight"].t())
        state = {f"module.{key}": value + 1 for key, value in state.items()}
        with pytest.raises(pc.MismatchError, match="its own load_state_dict") as caught:
            model.load_state_dict(state)
        paste_fix(caught.value, model=model, state_dict=state)
    assert_same(model.weight, state["module.weight"].t())


@pytest.mark.parametrize("other_state", ["none", "on meta", "cannot be pickled", "raises"])
def test_code_that_loads_from_a_key_which_it_leaves_runs_once(other_state):
    class Adding(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            self.weight.data += state["delta"]
            super()._load_from_state_dict(state, prefix, *rest)

    nn.init.zeros_((model := Adding(1, 1)).weight)
    if other_state == "on meta":
        model.register_buffer("later", torch.empty(1, device="meta"))
    elif other_state != "none":
        Adding.get_extra_state = lambda _: 1 / 0 if other_state == "raises" else lambda: 0
    with pc.patched():
        assert model.load_state_dict({"delta": torch.ones(1, 1)}, strict=False).unexpected_keys == ["delta"]
    assert model.weight.item() == 1


def test_a_load_of_nothing_is_refused_though_the_models_state_cannot_be_pickled():
    class Odd(nn.Linear):
        def get_extra_state(self):
            return lambda: 0

        def set_extra_state(self, state):
            pass

    with pc.patched(), pytest.raises(pc.MismatchError):
        Odd(2, 2).load_state_dict({"backbone.weight": torch.ones(2, 2)}, strict=False)


@pytest.mark.parametrize("form", ["method", "bound", "partial", "closure"])
@pytest.mark.parametrize("inner", ["load_state_dict", "load_into"])
def test_an_override_of_any_name_runs_once(form, inner):
    class Tied(nn.Linear):
        pass

    def from_columns(module, state):
        state = {key: value.t() for key, value in state.items()}
        return (
            nn.Module.load_state_dict(module, state)
            if inner == "load_state_dict"
            else pc.load_into(module, state)
        )

    model, weight = Tied(2, 2, bias=False), torch.randn(2, 2)
    model.tied = model.weight  # torch would refuse the missing key, and `load_into` excuses it
    if form == "method":
        Tied.load_state_dict = from_columns
    else:
        model.load_state_dict = {
            "bound": types.MethodType(from_columns, model),
            "partial": functools.partial(from_columns, model),
            "closure": lambda state: from_columns(model, state),
        }[form]
    with pc.patched():
        model.load_state_dict({"weight": weight})
    assert_same(model.weight, weight.t())


@pytest.mark.parametrize("strict", [True, False])
def test_weights_in_an_entry_are_refused_with_its_name(strict):
    with pc.patched(), pytest.raises(pc.MismatchError, match='lie in the entry "ema"'):
        Net().load_state_dict({"ema": Net().state_dict(), "epoch": 1}, strict=strict)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_saved_wrapped", [True, False])
def test_wrappers_are_disregarded_for_state_that_is_no_parameter(is_saved_wrapped):
    source, target = (nn.Sequential(torch.ao.nn.quantized.Conv2d(1, 1, 1)) for _ in range(2))
    source[0].scale = 0.5
    saved, live = (nn.DataParallel(source), target) if is_saved_wrapped else (source, nn.DataParallel(target))
    with pc.patched():
        live.load_state_dict(saved.state_dict())
    assert target[0].scale == 0.5


def test_a_hook_may_bridge_a_difference():
    source, target, calls = nn.Linear(2, 2), nn.Linear(2, 2), []

    def rename(state, prefix, *_):
        calls.append(prefix)
        state[prefix + "weight"] = state.pop(prefix + "kernel")

    target._register_load_state_dict_pre_hook(rename)
    with pc.patched():
        target.load_state_dict({"kernel": source.weight, "bias": source.bias})
    assert calls == [""]
    assert_same(target, source)


def test_our_own_verbs_work_within_the_block():
    source, target = scrambled(Net()), Net()
    target.register_load_state_dict_post_hook(lambda *_: None)
    with pc.patched():
        pc.save(source, "x.pt", _use_new_zipfile_serialization=True)
        assert pc.load_into(target, "x.pt").ok
    assert_same(target, source)


def test_a_whole_module_is_saved_and_comes_back_if_trusted():
    model = nn.DataParallel(scrambled(Net()))
    with pc.patched():
        torch.save(model, "whole.pt")
        ours = torch.load("whole.pt", weights_only=False)
        with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
            torch.load("whole.pt", weights_only=True)
    for loaded in (ours, torch.load("whole.pt", weights_only=False)):
        assert type(loaded) is nn.DataParallel
        assert_same(loaded, model)


class Harmful:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_a_file_runs_code_only_if_the_caller_says_so():
    torch.save(Harmful(), "x.pt")
    with pc.patched():
        with pytest.raises(pickle.UnpicklingError):
            torch.load("x.pt")
        assert not os.path.exists("made")
        torch.load("x.pt", weights_only=False)
    assert os.path.exists("made")


def test_torchs_safe_globals_are_honoured():
    torch.save(argparse.Namespace(lr=1), "x.pt")
    before = torch.serialization.get_safe_globals()
    torch.serialization.add_safe_globals([argparse.Namespace])
    try:
        with pc.patched():
            assert torch.load("x.pt").lr == 1
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


@pytest.mark.parametrize(
    ("content", "caught"),
    [
        (None, FileNotFoundError),
        (b"", EOFError),
        (b"<html>", pickle.UnpicklingError),
        (b"PK\x03\x04 cut short", RuntimeError),
    ],
)
def test_an_error_is_of_the_type_that_callers_of_torch_catch(content, caught):
    if content is not None:
        with open("x.pt", "wb") as file:
            file.write(content)
    with pytest.raises(caught):
        torch.load("x.pt", weights_only=True)
    with pc.patched(), pytest.raises(caught):
        torch.load("x.pt", weights_only=True)


def test_a_class_that_has_moved_raises_what_torch_raises():
    with open("x.pt", "wb") as file:
        file.write(b"\x80\x02cgone_module\nNet\n)\x81.")
    with pc.patched(), pytest.raises(ModuleNotFoundError):
        torch.load("x.pt", weights_only=False)


def test_a_damaged_tensor_is_refused():
    torch.save(torch.ones(3), "x.pt")
    flip_bit("x.pt")
    with pc.patched(), pytest.raises(pc.FormatError, match="checksum"):
        torch.load("x.pt")


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}])
def test_a_failed_save_leaves_the_old_file(options):
    torch.save(torch.ones(2), "x.pt")
    with pc.patched(), pytest.raises((pickle.PicklingError, AttributeError)):
        torch.save([torch.zeros(2), lambda: None], "x.pt", **options)
    assert os.listdir() == ["x.pt"]
    assert_same(torch.load("x.pt", weights_only=True), torch.ones(2))


def test_streams_and_files_that_the_caller_holds_open():
    stream = io.BytesIO()
    with pc.patched(), tempfile.NamedTemporaryFile(dir=".") as file:
        torch.save(torch.ones(2), stream)
        torch.save(torch.ones(3), file.name)
        stream.seek(0)
        assert_same([torch.load(stream), torch.load(file)], [torch.ones(2), torch.ones(3)])


def test_a_model_on_meta_is_saved_as_torch_saves_it():
    with pc.patched():
        torch.save(nn.Linear(2, 3, device="meta").state_dict(), "x.pt")
        assert torch.load("x.pt")["weight"].is_meta
