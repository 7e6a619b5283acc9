"""Files that other tools made, against their own runtimes: python -m benches.real_files DRIFTSCOPE DATA

Each quantized file is also compared with its float model, which must name layers. Exits 1 if a float file is under
80 dB. Kokoro is printed and not held to that: ONNX Runtime does not agree with itself on it.
"""

import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401  (these register operators)
import numpy as np
import onnxruntime
import torch
from executorch.runtime import Runtime
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from benches.measuring import sqnr_db

LEAST_DB = 80
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = np.array([[504, 3575, 282, 4649, 314, 7042, 28, 284, 357, 314, 1343, 327]])
LLAMA_NAMES = {
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attention_norm",
    "embed_tokens": "tok_embeddings",
    "model.": "",
}
CACHED = "-kv --use_sdpa_with_kv_cache"
WEIGHTS = f"{CACHED} -qmode int8 -E 8,0"
LLAMA_FORMS = {"plain": "", "cache": CACHED, "int8": WEIGHTS, "int8-cache": f"{WEIGHTS} --quantize_kv_cache"}


@dataclass
class File:
    name: str
    path: Path
    feed: dict[str, np.ndarray]
    float_model: Path | None = None


def downloads() -> Iterator[File]:
    ids = np.array([[101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102]])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    plain, coded = (Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/model{n}.onnx")) for n in ("", "_quantized"))
    yield File("MiniLM", plain, feed)
    yield File("MiniLM, quantized", coded, feed, plain)
    sounds = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 3, 0, 35, 0, 120, 0, 62, 0, 122, 0, 2]])
    voice = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    feed = {"input": sounds, "input_lengths": np.array([sounds.size]), "scales": np.array([0, 1, 0], "f4")}
    yield File("piper", Path(voice), feed)
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype("f4")
    feed = {"input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]), "style": style, "speed": np.ones(1, "f4")}
    yield File("Kokoro", Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")), feed)


def from_genai(data: Path) -> Iterator[File]:
    package = importlib.util.find_spec("onnxruntime_genai")
    assert package and package.origin
    builder = Path(package.origin).parent / "models/builder.py"
    feed = {"input_ids": TOKENS, "attention_mask": np.ones_like(TOKENS)}
    for layer in range(30):
        feed |= {f"past_key_values.{layer}.{part}": np.zeros((1, 3, 0, 64), "f4") for part in ("key", "value")}
    for precision in ("fp32", "int4"):
        if not (path := data / precision / "model.onnx").exists():
            options = f"-m {SMOLLM2} -p {precision} -e cpu --extra_options hf_token=false".split()
            subprocess.run([sys.executable, builder, "-o", path.parent, "-c", data / "cache", *options], check=True)
        yield File(f"genai, {precision}", path, feed, data / "fp32/model.onnx" if precision == "int4" else None)


def save_llama_checkpoint(data: Path) -> None:
    weights = {}
    for name, weight in load_file(hf_hub_download(SMOLLM2, "model.safetensors")).items():
        for theirs, own in LLAMA_NAMES.items():
            name = name.replace(theirs, own)
        weights[name] = weight.float()
    torch.save(weights | {"output.weight": weights["tok_embeddings.weight"]}, data / "llama.pth")
    sizes = {"dim": 576, "hidden_dim": 1536, "n_heads": 9, "n_kv_heads": 3, "n_layers": 30, "vocab_size": 49152}
    (data / "llama.json").write_text(json.dumps(sizes | {"norm_eps": 1e-5, "rope_theta": 1e5, "use_hf_rope": True}))


def from_export_llama(data: Path) -> Iterator[File]:
    save_llama_checkpoint(data)
    for form, options in LLAMA_FORMS.items():
        if not (path := data / f"{form}.pte").exists():
            command = "-m executorch.examples.models.llama.export_llama --checkpoint llama.pth --params llama.json"
            subprocess.run([sys.executable, *f"{command} {options} -n {path.name}".split()], cwd=data, check=True)
        feed = {"tokens": TOKENS} | ({"position": np.array([0])} if options else {})
        yield File(f"export_llama, {form}", path, feed, data / "cache.pte" if "int8" in form else None)


def in_own_runtime(file: File) -> np.ndarray:
    if file.path.suffix == ".pte":
        method = Runtime.get().load_program(file.path).load_method("forward")
        return np.array(method.execute([torch.from_numpy(own) for own in file.feed.values()])[0].numpy())
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return np.array(onnxruntime.InferenceSession(file.path, options).run(None, file.feed)[0])


def holds(driftscope: str, file: File, scratch: Path) -> bool:
    inputs = scratch / "inputs.npz"
    if file.path.suffix == ".pte":
        np.savez(inputs, *file.feed.values())
    else:
        np.savez(inputs, **file.feed)  # type: ignore[arg-type]
    outputs = subprocess.check_output([driftscope, "run", file.path, "--inputs", inputs, "--out", scratch], text=True)
    agreement = sqnr_db(in_own_runtime(file), np.load(outputs.split()[0]))
    print(f"{file.name}: {agreement:.0f} dB", flush=True)
    if file.float_model is None:
        return agreement >= LEAST_DB or file.name == "Kokoro"
    options = ["--inputs", str(inputs), "--min-sqnr", "60", "--json", "-"]
    report = subprocess.run([driftscope, "diff", file.float_model, file.path, *options], stdout=subprocess.PIPE)
    findings = json.loads(report.stdout)["findings"]
    for finding in findings[:3]:
        print(f"  {finding['kind']} at {finding['nodes'][0]}, of {len(finding['nodes'])} nodes", flush=True)
    return bool(findings)


def main() -> int:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    data = Path(sys.argv[2]).resolve() / "real-files"
    data.mkdir(parents=True, exist_ok=True)
    results = []
    for source in (downloads(), from_genai(data), from_export_llama(data)):
        for file in source:
            with tempfile.TemporaryDirectory() as scratch:
                results.append(holds(sys.argv[1], file, Path(scratch)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
