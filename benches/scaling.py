"""How time and memory grow with weights, samples and nodes: python -m benches.scaling DRIFTSCOPE DATA_DIR

Exits 1 if a Llama of 1.3 billion weights needs 3 GB of anonymous memory, or if time or memory grow faster than allowed.
"""

import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benches.workloads import exported
from benches.workloads.smollm2 import WholeSequence

# What the noise of one measurement may add to a ratio.
SLACK = 1.25
# A shared machine's speed drifts, so the two sizes take turns, and each figure is the median of its rounds.
ROUNDS = 3


def llama(data: Path, layers: int, width: int, dtype: torch.dtype) -> Path:
    """With random weights, on 32 tokens."""
    if not (path := data / f"llama-{layers}x{width}.pt2").exists():
        sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": 16 * width}
        config = LlamaConfig(num_hidden_layers=layers, num_attention_heads=width // 32, **sizes)
        with torch.device("meta"):
            model = LlamaForCausalLM(config).to(dtype)
        model.to_empty(device="cpu")
        torch.manual_seed(0)
        noise = (torch.randn(1 << 20) * width**-0.5).to(dtype)
        for tensor in (*model.parameters(), *model.buffers()):
            values = noise.roll(int(torch.randint(len(noise), ()))).repeat(tensor.numel() // len(noise) + 1)
            tensor.data = values[: tensor.numel()].view(tensor.shape) + (tensor.ndim == 1)
        torch.export.save(torch.export.export(WholeSequence(model).eval(), (torch.arange(32)[None],)), path)
    return path


def cost(driftscope: str, *arguments: str | Path) -> tuple[float, float]:
    """Seconds, and the peak megabytes that are not mapped from a file."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([driftscope, "diff", *arguments], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(
                [peak, *map(int, re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()))]
            )
            time.sleep(0.005)
    assert process.returncode in (0, 1)
    return time.perf_counter() - start, peak / 1000


def main() -> int:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    driftscope, data, met = sys.argv[1], Path(sys.argv[2]), []
    resnet = exported("resnet18", data)
    quick: list[str | Path] = ["--target=htp:16a8w", "--no-diagnose"]
    photos: list[str | Path] = [resnet / "exported.pt2", "--target=tosa:8a8w", "--no-diagnose"]
    # Four layers have one cause of damage and need no search, so diagnosis is timed on models that both need it.
    shallow, deep, deepest = (llama(data, layers, 64, torch.float32) for layers in (4, 40, 400))
    cases: list[tuple[str, float, list[str | Path], list[str | Path]]] = [
        (
            "0.34 to 1.31 billion bf16 weights, `htp:16a8w`",
            3.87,
            [llama(data, 4, 2048, torch.bfloat16), *quick],
            [llama(data, 23, 2048, torch.bfloat16), *quick],
        ),
        (
            "8 to 80 samples, ResNet-18",
            10,
            [*photos, f"--inputs={resnet}/samples"],
            [*photos, *[f"--inputs={resnet}/samples"] * 10],
        ),
        ("4 to 40 layers, alignment", 10, [shallow, shallow], [deep, deep]),
        ("40 to 400 layers, diagnosis", 10, [deep, "--target=tosa:8a8w"], [deepest, "--target=tosa:8a8w"]),
    ]
    print("| growth | times as large | seconds | times as long | anonymous MB |\n|---|---|---|---|---|")
    for name, factor, small, large in cases:
        rounds = [(*cost(driftscope, *small), *cost(driftscope, *large)) for _ in range(ROUNDS)]
        short, least, long, most = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"| {name} | {factor} | {short:.2g} to {long:.3g} | {long / short:.1f} | {least:.0f} to {most:.0f} |",
            flush=True,
        )
        # For layers the bound is half way to quadratic, as the exponent goes.
        met.append(long / short <= (factor**1.5 if "layers" in name else SLACK * factor))
        met.append(most < (SLACK * least if "samples" in name else 3000))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
