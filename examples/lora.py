"""Fine-tune a pretrained model with LoRA, in checkpoints of 2 MB. Run it again, and it goes on.

Usage: python examples/lora.py [RUN_FOLDER]     Needs `transformers` and `peft`, and downloads 350 MB.
"""

import sys

import peft
import torch
import transformers

import portable_ckpt as pc

NAME = "distilbert/distilgpt2"
TEXT = "A checkpoint that was saved on any machine loads on any other, exactly or not at all."
STEPS = 30


def adapted():
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    return peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))


def main(folder="run"):
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    model = adapted().train()
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=3e-3)
    state = {"model": model, "optimizer": optimizer, "rng": pc.RandomState()}

    with pc.Run(folder, keep=2, best=("loss", "min"), trainable_only=True) as run:
        for step in range(run.resume(state) + 1, STEPS + 1):
            loss = model(tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 10 == 0:
                run.save(state, step, metrics={"loss": loss})

    fresh = adapted().eval()
    before = fresh(tokens, labels=tokens).loss.item()
    print(pc.load_into(fresh, run.best))  # strict, and it checks the base
    after = fresh(tokens, labels=tokens).loss.item()
    print(f"{run.best.name} has {run.best.stat().st_size / 1e6:.1f} MB.")
    print(f"It takes the loss from {before:.2f} to {after:.2f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
