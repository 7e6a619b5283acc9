"""Exports pretrained models of different families.

Each folder gets exported.pt2, decomposed.pt2 (after `run_decompositions()`), inputs.safetensors
and PyTorch's outputs as expected_N.npy.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from benches.workloads.resnet18 import photo_crops

Inputs = dict[str, torch.Tensor]
Workload = tuple[torch.nn.Module, Inputs]
TEXTS = ["The ferry left the harbour a little after six, while the fog still lay on the water.", "Tom sighed."]


class Fields(torch.nn.Module):
    """Returns some fields of a transformers model's output as a plain tuple."""

    def __init__(self, model: torch.nn.Module, *fields: str, **options: Any) -> None:
        super().__init__()
        self.model, self.fields, self.options = model, fields, options

    def forward(self, **inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        output = self.model(**inputs, **self.options)
        return tuple(output[field] for field in self.fields)


def photo() -> torch.Tensor:
    return torch.from_numpy(photo_crops()[0])


def chirp() -> torch.Tensor:
    time = torch.arange(16000) / 16000
    return torch.sin(2 * torch.pi * (200 + 600 * time) * time)[None] + 0.1 * torch.randn(1, 16000)


def tokens(name: str) -> Inputs:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoded = tokenizer(TEXTS, padding=True, return_tensors="pt")
    return {key: encoded[key] for key in ("input_ids", "attention_mask")}


def minilm() -> Workload:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return Fields(transformers.AutoModel.from_pretrained(name), "last_hidden_state", "pooler_output"), tokens(name)


def distilgpt2() -> Workload:
    name = "distilbert/distilgpt2"
    # PyTorch cannot decompose this model's fused attention.
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    return Fields(model, "logits", use_cache=False), tokens(name)


def t5() -> Workload:
    name = "google-t5/t5-small"
    inputs = tokens(name)
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :5].clone()
    return Fields(transformers.AutoModelForSeq2SeqLM.from_pretrained(name), "logits", use_cache=False), inputs


def dinov2() -> Workload:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return Fields(model, "last_hidden_state"), {"pixel_values": photo()}


def detr() -> Workload:
    model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Fields(model, "logits", "pred_boxes"), {"pixel_values": photo()}


def whisper() -> Workload:
    name = "openai/whisper-tiny"
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(chirp()[0].numpy(), sampling_rate=16000, return_tensors="pt").input_features
    inputs = {"input_features": features, "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]])}
    return Fields(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name), "logits", use_cache=False), inputs


def wav2vec2() -> Workload:
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return Fields(model, "logits"), {"input_values": chirp()}


MODELS: dict[str, Callable[[], Workload]] = {
    make.__name__: make for make in (minilm, distilgpt2, t5, dinov2, detr, whisper, wav2vec2)
}


def export(name: str, out: Path) -> None:
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    out.mkdir(parents=True, exist_ok=True)
    save_file({name: value.contiguous() for name, value in inputs.items()}, out / "inputs.safetensors")
    with torch.no_grad():
        outputs = model.eval()(**inputs)
    for index, output in enumerate(outputs if isinstance(outputs, tuple) else (outputs,)):
        np.save(out / f"expected_{index}.npy", output.contiguous().numpy())
    program = torch.export.export(model, (), inputs)
    torch.export.save(program, out / "exported.pt2")
    torch.export.save(program.run_decompositions(), out / "decomposed.pt2")
