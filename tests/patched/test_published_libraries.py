"""Libraries that load weights by themselves, given a file with `module.` and `cuda:3` in it.

Each first fails, or loads nothing, without `patched`. `nox -s vision` runs those that need torchvision.
"""

import contextlib
import copy
import os
import shutil
import sys

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import SAMPLES, Net, assert_reproduces, assert_same, scrambled
from support.specimens import tagged

pytestmark = pytest.mark.filterwarnings("ignore", "error::portable_ckpt.CheckpointWarning")

FOLDER = SAMPLES / "py37-torch1.7.1"
FROM_FOUR_GPUS = str(FOLDER / "dp_state_dict.pth")


def save_on_four_gpus(model, path, entry=None):
    state = nn.DataParallel(model).state_dict()
    with tagged("cuda:3"):
        torch.save(state if entry is None else {entry: state}, path)
    return path


def check(load, expected):
    """`load` gives a model."""
    without = None
    with contextlib.suppress(RuntimeError, AssertionError):
        without = load()
    if without is not None:
        with pytest.raises(AssertionError):
            assert_same(without, expected)
    with pc.patched():
        assert_same(load(), expected)


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """accelerate keeps its settings for the whole process."""

    def reset():
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)

    reset()
    yield
    reset()


@pytest.fixture
def sample():
    model = Net()
    pc.load_into(model, FROM_FOUR_GPUS)
    assert_reproduces(model, FOLDER)
    return model


def test_skorch(sample):
    skorch = pytest.importorskip("skorch")

    def load():
        net = skorch.NeuralNetClassifier(Net).initialize()
        net.load_params(f_params=FROM_FOUR_GPUS)
        return net.module_

    check(load, sample)


def test_ignite(sample):
    handlers = pytest.importorskip("ignite.handlers")

    def load():
        handlers.Checkpoint.load_objects({"model": (model := Net())}, FROM_FOUR_GPUS)
        return model

    check(load, sample)


def test_accelerate(sample):
    accelerate = pytest.importorskip("accelerate")
    os.mkdir("state")
    shutil.copy(FROM_FOUR_GPUS, "state/pytorch_model.bin")

    def load():
        accelerator = accelerate.Accelerator(cpu=True)
        model = accelerator.prepare(Net())
        accelerator.load_state("state")
        return model

    check(load, sample)


def test_lightning(sample):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

    saved = Task()
    saved.net = nn.DataParallel(sample)
    with tagged("cuda:3"):
        torch.save({"state_dict": saved.state_dict(), "pytorch-lightning_version": "2.0.0"}, "last.ckpt")
    check(lambda: Task.load_from_checkpoint("last.ckpt").net, sample)


def test_efficientnet_pytorch():
    network = pytest.importorskip("efficientnet_pytorch").EfficientNet
    source = network.from_name("efficientnet-b0")
    path = save_on_four_gpus(source, "b0.pth")
    check(lambda: network.from_pretrained("efficientnet-b0", weights_path=path), source)


def tiny_gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=20)
    return transformers.GPT2LMHeadModel(config)


def test_the_trainer_of_transformers():
    transformers, source = pytest.importorskip("transformers"), tiny_gpt2()
    pytest.importorskip("accelerate")
    os.mkdir("checkpoint")
    save_on_four_gpus(source, "checkpoint/pytorch_model.bin")

    def load():
        trainer = transformers.Trainer(tiny_gpt2(), transformers.TrainingArguments("out", use_cpu=True))
        trainer._load_from_checkpoint("checkpoint")  # what `train(resume_from_checkpoint=...)` calls
        return trainer.model

    check(load, source)


@pytest.mark.parametrize("method", ["LoraConfig", "PromptTuningConfig", "PromptEncoderConfig"])
@pytest.mark.parametrize("safe_serialization", [True, False])
def test_peft_works_as_it_did(method, safe_serialization):
    peft, base = pytest.importorskip("peft"), tiny_gpt2()
    options = {"init_lora_weights": False} if method == "LoraConfig" else {"num_virtual_tokens": 2}
    config = getattr(peft, method)(task_type="CAUSAL_LM", **options)
    source = peft.get_peft_model(copy.deepcopy(base), config)
    with pc.patched():
        source.save_pretrained("adapter", safe_serialization=safe_serialization)
        ours = peft.PeftModel.from_pretrained(copy.deepcopy(base), "adapter")
    assert_same(ours, peft.PeftModel.from_pretrained(base, "adapter"))


def test_from_pretrained_works_as_it_did():
    source = tiny_gpt2()
    source.config.save_pretrained("model")
    with pc.patched():
        torch.save(source.state_dict(), "model/pytorch_model.bin")
        assert_same(type(source).from_pretrained("model"), source)


def test_lpips():
    lpips = pytest.importorskip("lpips")

    def build(**options):
        return lpips.LPIPS(pnet_rand=True, verbose=False, **options)

    source = scrambled(build(pretrained=False))
    path = save_on_four_gpus(source, "lpips.pth")
    check(lambda: build(model_path=path), source)


def test_timm():
    timm = pytest.importorskip("timm")
    source = timm.create_model("resnet10t")
    source.layer1 = torch.compile(
        layer := source.layer1, backend="eager"
    )  # timm strips only a leading prefix
    path = save_on_four_gpus(source, "timm.pth", "state_dict")
    source.layer1 = layer
    check(lambda: timm.create_model("resnet10t", checkpoint_path=path), source)


def test_torchvision(tmp_path, monkeypatch):
    models = pytest.importorskip("torchvision.models")
    source, weights = models.squeezenet1_1(), models.SqueezeNet1_1_Weights.DEFAULT
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    os.makedirs("hub/checkpoints")
    save_on_four_gpus(source, f"hub/checkpoints/{weights.url.rpartition('/')[2]}")  # so nothing is downloaded
    check(lambda: models.squeezenet1_1(weights=weights), source)
