"""Holds `run` to ExecuTorch's XNNPACK runtime: python -m benches.against_xnnpack DRIFTSCOPE DATA_DIR

The runtime shows no tensor inside a delegate, so each quantized layer is also lowered alone, and given its real input.
It leaves an int8 MobileNetV2 as a `.tflite` in DATA_DIR, for `benches.against_litert`.
"""

import copy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from ai_edge_quantizer.recipe import static_wi8_ai8
from torch import nn
from torch.export import ExportedProgram

from benches.measuring import sqnr_db
from benches.workloads import zoo
from fixtures import phones

LEAST_DB, LAYERS = 80, 10
SENTENCE = "The ferry left the harbour a little after six, while the fog still lay on the water."


def both(driftscope: Path, path: Path, program: Callable[[], ExportedProgram], x: torch.Tensor) -> list[np.ndarray]:
    """The runtime's output, and ours."""
    if not path.exists():
        phones.lower(program(), path)
    with tempfile.TemporaryDirectory() as scratch:
        np.save(given := Path(scratch, "x.npy"), x.contiguous().numpy())
        command: list[str | Path] = [driftscope, "run", path, "--inputs", given, "--out", Path(scratch, "out")]
        subprocess.run(command, check=True, capture_output=True)
        return [phones.on_executorch(path, x.contiguous())[0].numpy(), np.load(Path(scratch, "out/output_0.npy"))]


def layers_of(model: nn.Module, x: torch.Tensor) -> list[tuple[nn.Module, torch.Tensor]]:
    """Some from all over the model, each with its input."""
    seen, kinds = [], (nn.Conv2d, nn.Linear, nn.AdaptiveAvgPool2d)
    layers = [layer for layer in model.modules() if isinstance(layer, kinds)]
    hooks = [own.register_forward_pre_hook(lambda own, given: seen.append((own, given[0].clone()))) for own in layers]
    model(x)
    for hook in hooks:
        hook.remove()
    return [seen[index] for index in np.linspace(0, len(seen) - 2, LAYERS, dtype=int)]


def classifier(driftscope: Path, folder: Path, name: str) -> bool:
    model, samples = timm.create_model(name, pretrained=True).eval(), zoo.crops(224)
    x, steps = torch.from_numpy(samples[0]), []

    def quantized(module: nn.Module, given: list[np.ndarray]) -> Callable[[], ExportedProgram]:
        return lambda: phones.statically_quantized(torch.export.export(module, (torch.from_numpy(given[0]),)), given)

    plain = sqnr_db(*both(driftscope, folder / f"{name}.pte", lambda: torch.export.export(model, (x,)), x))
    whole = sqnr_db(*both(driftscope, folder / f"{name}-int8.pte", quantized(model, samples), x))
    for index, (layer, given) in enumerate(layers_of(model, x)):
        expected, got = both(driftscope, folder / f"{name}-{index}.pte", quantized(layer, [given.numpy()]), given)
        steps.append(round(float(np.abs(expected - got).max() / np.diff(np.unique(expected)).min())))
    print(f"{name}: float {plain:.0f} dB, int8 {whole:.0f} dB, its layers within {max(steps)} steps", flush=True)
    if "mobilenet" in name and not (folder / "mobilenet-int8.tflite").exists():
        phones.convert(model, x, folder / "mobilenet.tflite")
        phones.quantize_tflite(folder / "mobilenet.tflite", folder / "mobilenet-int8.tflite", static_wi8_ai8(), samples)
    return plain >= LEAST_DB and max(steps) <= 1


def language_model(driftscope: Path, folder: Path, name: str = "HuggingFaceTB/SmolLM2-135M") -> bool:
    inner = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    inner.lm_head = copy.deepcopy(inner.lm_head)
    model = zoo.Called(inner, lambda own, x: own(x, use_cache=False).logits)
    x = transformers.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt").input_ids
    phones.to_8da4w(model)

    def agreement(title: object, module: nn.Module, given: torch.Tensor) -> float:
        path = folder / f"smollm2-{title}.pte"
        return sqnr_db(*both(driftscope, path, lambda: torch.export.export(module, (given,)), given))

    worst = min(agreement(index, *layer) for index, layer in enumerate(layers_of(model, x)))
    whole = agreement("8da4w", model, x)
    print(f"SmolLM2 at 8da4w: {whole:.0f} dB, its layers {worst:.0f} dB or more")
    return min(whole, worst) >= LEAST_DB


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    binary, data = (Path(own).resolve() for own in sys.argv[1:])
    data.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        met = [classifier(binary, data, name) for name in ("mobilenetv2_100.ra_in1k", "resnet18.a1_in1k")]
        sys.exit(not (language_model(binary, data) and all(met)))
