"""`decode` on t5-small and whisper-tiny: python -m benches.encoder_decoders DRIFTSCOPE DATA

Exits 1 unless each decodes to 80 dB of its whole-sequence logits, and a planted cache fault is named with its layer.
"""

import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from fixtures.families import KINDS
from fixtures.family_graphs import T5, Family, Whisper
from fixtures.saving import save_program

LEAST_DB, BROKEN_LAYER = 80, 2
SENTENCE = "The old house by the river is wonderful, and we would like to live in it for many years to come."


def pretrained(kind: type[Family], model: Any, encoded: torch.Tensor, tokens: list[int]) -> Family:
    family = kind(random.Random(0))
    family.model, family.encoded, family.tokens = model.eval(), encoded, torch.tensor(tokens[:24])
    family.layer, family.prompt_len = BROKEN_LAYER, 4
    return family


def t5() -> Family:
    words = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    ids = words(f"translate English to German: {SENTENCE}", return_tensors="pt").input_ids
    return pretrained(T5, model, ids, model.generate(ids, max_new_tokens=24)[0].tolist())


def whisper() -> Family:
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    glide = np.sin(np.linspace(0, 70, 48000) ** 2) * 0.3
    features = processor(glide, sampling_rate=16000, return_tensors="pt").input_features
    return pretrained(Whisper, model, features, processor.tokenizer(SENTENCE).input_ids)


def decoded(driftscope: str, family: Family, fault: str, folder: Path) -> tuple[float, list[tuple[str, int]]]:
    """The logits in dB, and each error's kind and layer."""
    if not (folder / "tokens.npy").exists():
        assert family.encoded is not None
        for name, program in family.graphs(fault).items():
            save_program(program, folder / f"{name}.pt2", compress=False)
        np.save(folder / "inputs.npy", family.encoded.numpy())
        np.save(folder / "tokens.npy", family.tokens.numpy())
    files = [f"--{path.stem}={path}" for path in folder.iterdir()]
    done = subprocess.run([driftscope, "decode", *files, "--prompt-len=4", "--json=-"], stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    errors = [(own["kind"], own["evidence"].get("layer")) for own in report["findings"] if own["severity"] == "error"]
    decibels = float(report["comparisons"][0]["outputs"][0]["sqnr_db"])
    print(f"{folder.name}: {decibels:.1f} dB, {errors or 'no error'}", flush=True)
    return decibels, errors


@torch.no_grad()
def main() -> int:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    met, data = [], Path(sys.argv[2]) / "encoder-decoders"
    for build, fault in ((t5, "stale"), (whisper, "cross-old")):
        family = build()
        decibels, errors = decoded(sys.argv[1], family, "", data / build.__name__)
        met.append(decibels >= LEAST_DB and not errors)
        _, errors = decoded(sys.argv[1], family, fault, data / f"{build.__name__}-{fault}")
        met.append(errors[:1] == [(KINDS[fault], BROKEN_LAYER)])
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
