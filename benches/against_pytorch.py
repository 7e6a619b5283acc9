"""Accuracy on pretrained models, and what their diagnosis costs: python -m benches.against_pytorch DATA_DIR

Prints the first table of docs/fidelity.md, and exits 1 if a figure misses its bound.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from benches.measuring import built, measured, output, sqnr_db
from benches.workloads import converted, exported

MODELS = ["resnet18", "smollm2", "minilm", "distilgpt2", "t5", "dinov2", "detr", "whisper", "wav2vec2"]
TARGETS = ["float:fp16", "tosa:8a8w", "tosa:16a8w", "htp:16a8w", "htp:16a4w-block"]
PAIRS = [
    ("resnet18", "exported.pt2", "int8.pt2"),
    ("resnet18", "int8.pt2", "graph.tosa"),
    ("resnet18", "exported.pt2", "tosa.pte"),
    ("resnet18", "exported.pt2", "8a8w.onnx"),
    ("smollm2", "exported.pt2", "decomposed.pt2"),
    ("smollm2", "exported.pt2", "model.onnx"),
]
LEAST_SQNR_DB = 80
MOST_MEGABYTES = 2000


def worst_output_db(driftscope: str, artifact: Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        inputs = [] if artifact.suffix == ".pt2" else ["--inputs", str(artifact.with_name("inputs.npz"))]
        subprocess.run([driftscope, "run", artifact, *inputs, "--out", out], check=True, capture_output=True)
        expected = sorted(artifact.parent.glob("expected_*.npy"))
        return min(sqnr_db(np.load(path), np.load(Path(out, f"output_{at}.npy"))) for at, path in enumerate(expected))


def against_runtime_db(driftscope: str, encoder: Path) -> float:
    ids = np.array([[101, 1996, 4937, 2938, 2006, 1996, 13523, 102]])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(f"{scratch}/inputs.npz", **feed)
        ours = output(driftscope, encoder, f"--inputs={scratch}/inputs.npz")
    return sqnr_db(onnxruntime.InferenceSession(encoder, options).run(None, feed)[0], ours)


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folders, executables, met = {name: exported(name, Path(sys.argv[1])) for name in MODELS}, built(), []
    driftscope = executables["driftscope"]

    print("| model | as exported | decomposed | ONNX | `.pte` |\n|---|---|---|---|---|")
    for name, folder in folders.items():
        files = [
            folder / "exported.pt2",
            folder / "decomposed.pt2",
            converted(folder, "onnx"),
            converted(folder, "pte"),
        ]
        figures = [worst_output_db(driftscope, file) if file else None for file in files]
        print(f"| {name} |", " | ".join("no export" if db is None else f"{db:.0f}" for db in figures), "|")
        met.append(all(db is None or db >= LEAST_SQNR_DB for db in figures))

    print("\n| SmolLM2 `diff` | logits, dB | KL | first finding | seconds | peak, MB |\n|---|---|---|---|---|---|")
    for target in TARGETS:
        artifact, samples = folders["smollm2"] / "exported.pt2", folders["smollm2"] / "calibration"
        printed, seconds, megabytes = measured(
            [driftscope, "diff", artifact, "--calibrate", samples, "--target", target, "--json", "-"]
        )
        report = json.loads(printed)
        logits = report["comparisons"][-1]["outputs"][0]
        first = next(
            (f"{each['kind']} at `{each['node']}` ({each['severity']})" for each in report["findings"]), "none"
        )
        print(
            f"| `{target}` | {logits['sqnr_db']:.1f} | {logits['kl']:.3f} | {first} | {seconds:.0f} | {megabytes:.0f} |"
        )
        met.append(megabytes < MOST_MEGABYTES)
    for name in ("model.onnx", "model_quantized.onnx"):
        artifact = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}")
        print(f"\nall-MiniLM-L6-v2's {name}, dB: {against_runtime_db(driftscope, Path(artifact)):.0f}")
    print("\n| two artifacts | exit status | aligned tensors | output, dB | seconds |\n|---|---|---|---|---|")
    for name, baseline, candidate in PAIRS:
        printed, seconds, _ = measured(
            [driftscope, "diff", folders[name] / baseline, folders[name] / candidate, "--json", "-"]
        )
        report = json.loads(printed)
        (comparison,), status = (
            report["comparisons"],
            int(any(each["severity"] == "error" for each in report["findings"])),
        )
        aligned, db = len(comparison["tensors"]), float(comparison["outputs"][0]["sqnr_db"])
        print(f"| {name}: `{baseline}`, `{candidate}` | {status} | {aligned} | {db:.1f} | {seconds:.1f} |")
        met.append(status == 0 and aligned >= 28 and seconds < 60)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
