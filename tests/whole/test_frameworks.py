"""Real objects from the libraries that people use beside us."""

import concurrent.futures
import copy
import dataclasses
import json
import os

import omegaconf
import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import Net, assert_same, quietly, refused, scrambled

# These libraries warn of much that is their own business. Our warnings stay errors.
pytestmark = pytest.mark.filterwarnings("ignore", "error::portable_ckpt.CheckpointWarning")


def test_a_torchscript_module_as_the_source_and_as_the_target():
    source, target, x = (
        quietly(torch.jit.script, scrambled(Net()).eval()),
        torch.jit.script(Net().eval()),
        torch.ones(1, 3, 4, 4),
    )
    refused(target, pc.save(nn.Linear(1, 1)))
    pc.load_into(target, pc.save(source))
    assert_same(target(x), source(x))


def test_a_compiled_model_sees_what_is_loaded():
    source, target, x = Net().eval(), torch.compile(Net().eval(), backend="eager"), torch.ones(1, 3, 4, 4)
    target(x)
    pc.load_into(target, pc.save(source))
    assert_same(target(x), source(x))


def test_calls_from_several_threads_at_once():
    def make():
        return nn.Sequential(nn.Linear(900, 900), nn.utils.parametrizations.weight_norm(nn.Linear(9, 9)))

    def round_trip(number):
        source, target = make(), make()
        pc.save(source, "shared.pt")
        pc.save_async(source, f"{number}.pt").result()
        pc.load_into(target, "shared.pt")
        pc.load_into(target, f"{number}.pt")
        assert_same(target, source)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(round_trip, range(18)))
    assert len(os.listdir()) == 19


def test_a_script_works_with_only_the_two_names_replaced():
    def script(save, load):
        torch.manual_seed(0)
        model = nn.DataParallel(Net())
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(2, 3, 4, 4)).sum().backward()
        optimizer.step()
        save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 1},
            "x.pt",
            pickle_protocol=2,
        )
        checkpoint = load("x.pt", map_location=torch.device("cpu"), weights_only=True)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        return checkpoint

    assert_same(script(pc.save, pc.load), script(torch.save, torch.load))


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=2, n_head=2, n_embd=16, vocab_size=50, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def test_a_transformers_folder_in_both_directions():
    source, model, tokens = gpt2(), gpt2(), torch.arange(8)[None]
    source.save_pretrained("theirs", max_shard_size="20KB")
    assert "index" in pc.inspect("theirs").format
    pc.load_into(model, "theirs")
    source.config.save_pretrained("ours")
    pc.save(nn.DataParallel(source), "ours/model.safetensors")
    reopened = type(source).from_pretrained("ours")
    assert_same(reopened, source)
    assert_same(model(tokens).logits, source(tokens).logits)


def test_lora_weights_are_never_dropped_in_silence():
    peft = pytest.importorskip("peft")

    def adapted():
        return peft.get_peft_model(
            gpt2(), peft.LoraConfig(r=2, target_modules=["c_attn"], init_lora_weights=False)
        )

    source, target = adapted(), adapted()
    pc.save(source, "x.pt")
    pc.load_into(target, "x.pt")
    assert_same(target, source)
    assert "lora_" in str(refused(gpt2(), "x.pt", strict=False))
    with pytest.warns(pc.CheckpointWarning, match="lora_A"):
        pc.load_into(gpt2(), "x.pt", strict=False, rename={"base_model.model.": ""})
    source.save_pretrained("adapter")
    refused(gpt2(), "adapter", strict=False)


def test_what_accelerate_prepares():
    accelerate = pytest.importorskip("accelerate")

    def prepared():
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())
        objects = (model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        return dict(zip(("model", "optimizer", "scheduler"), accelerator.prepare(*objects)))

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](torch.arange(96.0).view(2, 3, 4, 4)).sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()

    source, target = prepared(), prepared()
    step(source)
    assert pc.load_into(target, pc.save(source)).notes == []
    step(source)
    step(target)
    assert_same(target["model"], source["model"])


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_a_lightning_trainer_fits_saves_and_resumes(package):
    lightning = pytest.importorskip(package)
    from portable_ckpt.lightning import PortableCheckpointIO

    class Task(lightning.LightningModule):
        def __init__(self, width=2):
            super().__init__()
            self.save_hyperparameters()
            self.layer = nn.Linear(width, 1)

        def training_step(self, batch, _):
            return self.layer(batch).pow(2).mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    def fit(task, epochs, **options):
        trainer = lightning.Trainer(
            max_epochs=epochs,
            plugins=[PortableCheckpointIO()],
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(task, torch.utils.data.DataLoader(torch.arange(12.0).view(4, 3), 2), **options)
        return trainer.checkpoint_callback.best_model_path

    first, resumed = Task(3), Task(3)
    straight = copy.deepcopy(first)
    path = fit(first, 2)
    assert "portable_ckpt" in pc.inspect(path).notes[0]
    assert_same(Task.load_from_checkpoint(path, map_location="cpu"), first)
    fit(resumed, 4, ckpt_path=path)
    fit(straight, 4)
    assert_same(resumed, straight)


@pytest.mark.parametrize("how", ["cpu", "disk", "blocks"])
def test_an_offloaded_model_is_refused_and_the_advice_works(how):
    accelerate = pytest.importorskip("accelerate")
    source, model = (nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2))) for _ in range(2))
    if how == "disk":
        accelerate.disk_offload(model, "offload", "cpu")
    else:
        accelerate.cpu_offload(
            model, "cpu", preload_module_classes=["Sequential"] if how == "blocks" else None
        )
    x = torch.randn(2)
    before = model(x)
    with pytest.raises(
        pc.CheckpointError, match=r"offloaded by accelerate.*0\.weight.*remove_hook_from_submodules"
    ):
        pc.load_into(model, pc.save(source))
    assert_same(model(x), before)
    accelerate.hooks.remove_hook_from_submodules(model)
    pc.load_into(model, pc.save(source))
    assert_same(model(x), source(x))


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda net: torch.compile(net, backend="eager")])
@pytest.mark.parametrize("is_saved_wrapped", [True, False])
def test_a_lightning_module_with_a_wrapped_child_resumes_either_way(wrap, is_saved_wrapped):
    lightning = pytest.importorskip("lightning")
    from portable_ckpt.lightning import PortableCheckpointIO

    class Task(lightning.LightningModule):
        def __init__(self, is_wrapped):
            super().__init__()
            torch.manual_seed(0)
            self.net = wrap(Net()) if is_wrapped else Net()

        def training_step(self, x, _):
            return self.net(x).abs().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    data = torch.utils.data.DataLoader(torch.randn(8, 3, 4, 4), 4)

    def fit(task, epochs, **options):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = lightning.Trainer(
            max_epochs=epochs, plugins=[PortableCheckpointIO()], accelerator="cpu", **quiet
        )
        trainer.fit(task, data, **options)
        return trainer

    fit(first := Task(is_saved_wrapped), 1).save_checkpoint("x.ckpt")
    fit(resumed := Task(not is_saved_wrapped), 2, ckpt_path="x.ckpt")
    fit(whole := Task(False), 2)
    assert_same(pc.unwrap(resumed.net), whole.net)

    class Mending(Task):
        """It has the usual workaround, which must find the keys as they were saved."""

        def on_load_checkpoint(self, checkpoint):
            saved = checkpoint["state_dict"]
            assert all(("._orig_mod." in key or ".module." in key) == is_saved_wrapped for key in saved)
            checkpoint["state_dict"] = dict(zip(self.state_dict(), saved.values()))

    class Filtering(Task):
        def load_state_dict(self, state, strict):
            return super().load_state_dict({k: v for k, v in state.items() if k in self.state_dict()}, False)

    for kind in (Mending, Filtering):
        fit(other := kind(not is_saved_wrapped), 2, ckpt_path="x.ckpt")
        assert_same(pc.unwrap(other.net), whole.net)
    with pc.patched():
        opened = Task.load_from_checkpoint("x.ckpt", is_wrapped=not is_saved_wrapped)
    assert_same(pc.unwrap(opened.net), pc.unwrap(first.net))


@dataclasses.dataclass
class Settings:
    width: int


@pytest.mark.parametrize("settings", [Settings(3), omegaconf.OmegaConf.create({"width": 3})])
def test_hyperparameters_of_any_class_open_as_the_docs_say(settings):
    lightning = pytest.importorskip("lightning", "2.6")
    from portable_ckpt.lightning import PortableCheckpointIO

    class Task(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Linear(settings.width, 1)

    trainer = lightning.Trainer(plugins=[PortableCheckpointIO()], accelerator="cpu", logger=False)
    trainer.strategy.connect(source := Task(settings))
    trainer.save_checkpoint("x.ckpt")
    assert_same(Task.load_from_checkpoint("x.ckpt", weights_only=False), source)
    pc.load_into(target := Task(settings), "x.ckpt")
    assert_same(target, source)


def test_an_index_that_lists_a_key_which_no_shard_holds():
    source, model = gpt2(), gpt2()
    source.save_pretrained("hub", max_shard_size="20KB")
    with open("hub/model.safetensors.index.json") as file:
        index = json.load(file)
    index["weight_map"]["gone.weight"] = next(iter(index["weight_map"].values()))
    with open("hub/model.safetensors.index.json", "w") as file:
        json.dump(index, file)
    assert "gone.weight" in str(pc.load_into(model, "hub"))
    assert_same(model, source)


def test_the_diff_says_if_the_rules_of_transformers_cannot_be_used(monkeypatch):
    model = gpt2()
    monkeypatch.setattr(type(model), "_fix_state_dict_key_on_load", staticmethod(str), raising=False)  # 4.48
    assert "Use transformers 4.49" in str(refused(model, model.transformer.state_dict()))


def test_the_encoder_of_whisper_loads_into_its_classifier_after_one_fix():
    transformers = pytest.importorskip("transformers")
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = transformers.WhisperConfig(d_model=8, encoder_ffn_dim=16, decoder_ffn_dim=16, **sizes)
    source = transformers.WhisperForConditionalGeneration(config)
    source.save_pretrained("hub")
    model = transformers.WhisperForAudioClassification(config)
    pc.load_into(model, "hub", **refused(model, "hub").report.fix)
    assert_same(model.encoder, source.model.encoder)
