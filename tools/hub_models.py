"""Load seven models of the Hugging Face hub into their base and head classes, and compare with `from_pretrained`.

A pair passes if, after at most one pasted fix, every tensor that `from_pretrained` loads is equal, and every other
is as it was. Downloads about 1.9 GB.
"""

import re
import sys

import torch
import transformers
from huggingface_hub import snapshot_download

import portable_ckpt as pc

CLASSES = {
    "distilbert/distilgpt2": ["GPT2Model", "GPT2LMHeadModel", "GPT2ForSequenceClassification"],
    "google-t5/t5-small": ["T5Model", "T5ForConditionalGeneration", "T5EncoderModel"],
    "google-bert/bert-base-uncased": [
        "BertModel", "BertForMaskedLM", "BertForSequenceClassification", "BertForQuestionAnswering",
    ],
    "google/vit-base-patch16-224": ["ViTModel", "ViTForImageClassification"],
    "facebook/dinov2-small": ["Dinov2Model", "Dinov2ForImageClassification"],
    "openai/whisper-tiny": ["WhisperModel", "WhisperForConditionalGeneration", "WhisperForAudioClassification"],
    "google/flan-t5-small": ["T5ForConditionalGeneration"],
}  # fmt: skip


def check(folder: str, model_class: type) -> tuple[bool, str]:
    reference, info = model_class.from_pretrained(folder, output_loading_info=True)
    model, steps = model_class(model_class.config_class.from_pretrained(folder)), "at once"
    new = {key: model.state_dict()[key].clone() for key in info["missing_keys"]}
    try:
        report = pc.load_into(model, folder)
    except pc.MismatchError as error:
        if error.report.fix is not None:
            report, steps = pc.load_into(model, folder, **error.report.fix), f"with {error.report.fix}"
        elif untying := re.findall(r"^  (import copy|model\..*)$", str(error), re.MULTILINE):
            exec("\n".join(untying), {"model": model})
            report, steps = pc.load_into(model, folder), "once untied"
        else:
            return False, f"no fix:\n{error}"
    expected = reference.state_dict() | new
    wrong = [key for key, tensor in model.state_dict().items() if not torch.equal(tensor, expected[key])]
    return not wrong, f"{steps}: {str(report).splitlines()[0].rpartition(': ')[2]} {' '.join(wrong[:3])}"


def main() -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = []
    for name, classes in CLASSES.items():
        folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
        for class_name in classes:
            passed, text = check(folder, getattr(transformers, class_name))
            print("ok  " if passed else "FAIL", name, "into", class_name, text, flush=True)
            results.append(passed)
    print(
        f"transformers {transformers.__version__}: {sum(results)} of {len(results)} pairs equal from_pretrained"
    )
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
