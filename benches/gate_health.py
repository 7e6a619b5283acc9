"""The gate's false alarms and misses: python -m benches.gate_health DRIFTSCOPE DATA_DIR [--seed N]

Pretrained models get healthy changes: 1% of noise on every weight, and the same model as ONNX. At most one in twenty
may fail. They also get regressions: coarser weights or a clipped range in one layer, or one weight far too large. Each
of those that costs the output 3 dB must fail.
"""

import argparse
import copy
import json
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benches.workloads import zoo

HEALTHY, PLANTED, LEAST_COST_DB, MOST_FALSE = 5, 12, 3, 1 / 20
MODELS = {
    "resnet18": (zoo.pretrained_classifier("resnet18.a1_in1k"), ("tosa:8a8w", "htp:16a8w")),
    "mobilenetv2_100": (zoo.PRETRAINED["mobilenetv2_100"], ("tosa:8a8w", "htp:fp16")),
    "all-MiniLM-L6-v2": (zoo.PRETRAINED["all-MiniLM-L6-v2"], ("htp:16a8w", "htp:fp16")),
}
LAYERS = (torch.nn.Conv2d, torch.nn.Linear)


def gate(driftscope: str, folder: Path, target: str, *arguments: str) -> tuple[bool, float]:
    """Whether it passes, and the output's SQNR."""
    options = [f"--target={target}", "--inputs=samples", f"--baseline={target.replace(':', '-')}.json", "--no-diagnose"]
    done = subprocess.run([driftscope, "gate", *arguments, *options, "--json=-"], cwd=folder, stdout=subprocess.PIPE)
    return done.returncode == 0, float(json.loads(done.stdout)["comparisons"][-1]["outputs"][0]["sqnr_db"])


def changes(model: Any, example: torch.Tensor, folder: Path, seed: int) -> Iterator[tuple[str, bool, list[str]]]:
    """Each in words, with whether it is healthy, and as the gate's arguments."""

    def saved(changed: torch.nn.Module) -> list[str]:
        torch.export.save(torch.export.export(changed, (example,)), folder / "changed.pt2")
        return ["changed.pt2"]

    torch.manual_seed(seed)
    choices = random.Random(seed)
    yield "ONNX", True, ["model.onnx"]
    for _ in range(HEALTHY):
        noisy = copy.deepcopy(model)
        for weights in noisy.parameters():
            weights *= 1 + 0.01 * torch.randn_like(weights)
        yield "noise", True, saved(noisy)
    used = {
        own
        for node in torch.export.load(folder / "model.pt2").graph.nodes
        for own, _ in node.meta.get("nn_module_stack", {}).values()
    }
    layers = [name for name, own in model.named_modules() if isinstance(own, LAYERS) and name in used]
    for _ in range(PLANTED):
        layer = choices.choice(layers)
        setting = choices.choice([f"weight_bits = {choices.randint(3, 6)}", "percentile = 97", "scheme = 'bf16'", ""])
        if setting:
            (folder / "recipe.toml").write_text(f"[[rule]]\nmodule = '{layer}'\n{setting}\n")
            yield f"{setting} in {layer}", False, ["model.pt2", "--recipe=recipe.toml"]
        else:
            spiked = copy.deepcopy(model)
            weight = spiked.get_submodule(layer).weight
            weight.view(-1)[choices.randrange(weight.numel())] = weight.abs().max() * choices.choice([5, 20, 80])
            yield f"a large weight in {layer}", False, saved(spiked)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    driftscope, false_alarms, caught = str(given.binary.resolve()), [], []
    for name, ((build, make_samples), targets) in MODELS.items():
        folder, model, samples = given.data / "gate" / name, build().eval(), make_samples()
        if not (folder / "model.onnx").exists():
            (folder / "samples").mkdir(parents=True, exist_ok=True)
            for index, sample in enumerate(samples):
                np.save(folder / f"samples/{index}.npy", sample)
            torch.export.save(
                program := torch.export.export(model, (torch.from_numpy(samples[0]),)), folder / "model.pt2"
            )
            torch.onnx.export(program, f=folder / "model.onnx", opset_version=21, external_data=False, verbose=False)
        stored = {target: gate(driftscope, folder, target, "model.pt2", "--update")[1] for target in targets}
        for words, is_healthy, arguments in changes(model, torch.from_numpy(samples[0]), folder, given.seed):
            for target in targets:
                passes, db = gate(driftscope, folder, target, *arguments)
                cost = stored[target] - db
                if is_healthy:
                    false_alarms.append(not passes)
                elif cost >= LEAST_COST_DB:
                    caught.append(not passes)
                is_wrong = passes != is_healthy and (is_healthy or cost >= LEAST_COST_DB)
                verdict = "passes" if passes else "fails"
                print(
                    f"{'MISS' if is_wrong else 'ok  '} {name}, {target}, {words}: costs {cost:.1f} dB, {verdict}",
                    flush=True,
                )
    print(
        f"healthy changes that fail: {sum(false_alarms)}/{len(false_alarms)}; regressions: {sum(caught)}/{len(caught)}"
    )
    return 0 if sum(false_alarms) <= MOST_FALSE * len(false_alarms) and caught and all(caught) else 1


if __name__ == "__main__":
    sys.exit(main())
