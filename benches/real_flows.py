"""Holds driftscope to the real quantizers: python -m benches.real_flows CHECK DRIFTSCOPE DATA_DIR [--pretrained]

`predictions` compares the fake-quant stage of `diff` with each flow's own result. `exports` runs what `export` writes
on ONNX Runtime with its default options, and compares that with what `export` prints. `fixes` asks for 25 dB where a
flow gives less, applies what `--fix-out` writes in the flow itself, and holds that to `diff --recipe`.
Exported models and the flows' plain results are kept in DATA_DIR. A flow that fails on a model by itself is left out.
Options that this script does not know go to `diff`.
"""

import argparse
import json
import logging
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from benches.measuring import sqnr_db
from benches.workloads import zoo
from fixtures import phones, quantizers

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))

TOLERANCE_DB, PRETRAINED_TOLERANCE_DB, RUINED_DB, WANTED_DB = 2, 1.5, 3, 25
LEAST_SHARES = {"predicted": 1, "as printed": 1, "as promised": 1, "usable on the chip": 0.8}
# Each flow's model and target.
FLOWS = {
    "arm": ("model.pt2", "tosa:8a8w"),
    "qualcomm": ("model.pt2", "htp:16a8w"),
    "onnxruntime": ("model.onnx", "htp:16a8w"),
    "xnnpack": ("model.pt2", "xnnpack:8a8w"),
    "litert": ("model.tflite", "litert:8a8w"),
}
# What a check holds, by title, and its figures.
Marks = tuple[dict[str, bool], str]


def settle_batch_norms(model: torch.nn.Module, samples: list[torch.Tensor]) -> None:
    """Seeded weights need statistics to match, and a gain under 1 to keep a deep stack stable."""
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = None
        norm.weight.uniform_(0.3, 0.6)
        norm.bias.uniform_(0.2, 0.8)
    for sample in samples if norms else ():
        model(sample)
    model.eval()


def export(build: zoo.Build, make_samples: zoo.Samples, folder: Path, *, is_pretrained: bool) -> None:
    torch.manual_seed(1)
    model, samples = build().eval(), [torch.from_numpy(sample) for sample in make_samples()]
    if not is_pretrained:
        settle_batch_norms(model, samples)
    (folder / "samples").mkdir(parents=True, exist_ok=True)
    for index, sample in enumerate(samples):
        np.save(folder / f"samples/{index}.npy", sample.numpy())
    program = torch.export.export(model, (samples[0],))
    torch.export.save(program, folder / "model.pt2")
    torch.onnx.export(
        program, f=folder / "model.onnx", input_names=["x"], opset_version=21, external_data=False, verbose=False
    )
    np.save(folder / "expected.npy", np.stack([model(sample).numpy() for sample in samples]))


def samples_of(folder: Path) -> list[np.ndarray]:
    return [np.load(path) for path in sorted((folder / "samples").iterdir())]


def against_expected(folder: Path, outputs: list[np.ndarray]) -> float:
    figure = sqnr_db(np.load(folder / "expected.npy"), np.stack(outputs))
    return float(np.nan_to_num(figure, nan=-200, posinf=200, neginf=-200))


def on_runtime(folder: Path, model: str) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / model)
    return against_expected(folder, [session.run(None, {"x": sample})[0] for sample in samples_of(folder)])


def pt2e_quantizer(flow: str, program: torch.export.ExportedProgram, recipe: Path | None) -> Any:
    target = FLOWS[flow][1]
    if flow == "xnnpack":
        import driftscope.xnnpack

        return driftscope.xnnpack.quantizer(recipe, program) if recipe else phones.xnnpack_quantizer()
    if recipe is None and flow == "arm":
        return quantizers.arm(target.partition(":")[2])
    if recipe is None:
        reads_tokens = not program.example_inputs[0][0].is_floating_point()
        return quantizers.qualcomm(target.partition(":")[2], reads_tokens=reads_tokens)
    import driftscope.arm
    import driftscope.qualcomm
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec

    if flow == "arm":
        return driftscope.arm.quantizer(recipe, program, target, TosaCompileSpec("TOSA-1.0+INT+int16"))
    return driftscope.qualcomm.quantizer(recipe, program, target)


def on_litert(folder: Path, recipe: Path | None) -> float:
    from ai_edge_quantizer.recipe import static_wi8_ai8

    (model, target), samples, entries = FLOWS["litert"], samples_of(folder), folder / "litert.json"
    if not (folder / model).exists():
        phones.convert(torch.export.load(folder / "model.pt2").module(), torch.from_numpy(samples[0]), folder / model)
    if recipe:
        run(folder, "export", model, f"--target={target}", f"--recipe={recipe}", f"--litert-recipe={entries}")
    phones.quantize_tflite(folder / model, folder / "int8.tflite", entries if recipe else static_wi8_ai8(), samples)
    return against_expected(folder, phones.on_litert(folder / "int8.tflite", samples))


def real_db(flow: str, folder: Path, recipe: Path | None = None) -> float:
    (model, target), samples = FLOWS[flow], samples_of(folder)
    if flow == "litert":
        return on_litert(folder, recipe)
    if flow != "onnxruntime":
        program = torch.export.load(folder / model)
        quantizer = pt2e_quantizer(flow, program, recipe)
        converted = convert_pt2e(quantizers.calibrated(quantizers.module_of(program), quantizer, samples))
        return against_expected(folder, [converted(torch.from_numpy(sample)).numpy() for sample in samples])
    if recipe:
        run(
            folder, "export", model, f"--target={target}", "--calibrate=samples", f"--recipe={recipe}", "--out=qdq.onnx"
        )
    else:
        quantizers.quantize_onnx(folder / model, folder / "qdq.onnx", samples, target.partition(":")[2])
    return on_runtime(folder, "qdq.onnx")


def run(folder: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([os.environ["DRIFTSCOPE"], *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        raise RuntimeError(" ".join(done.stderr.split()))
    return done


def diff(flow: str, folder: Path, *arguments: object) -> Any:
    model, target = FLOWS[flow]
    return json.loads(
        run(folder, "diff", model, f"--target={target}", "--inputs=samples", "--json=-", *arguments).stdout
    )


def predicted_db(flow: str, folder: Path, *arguments: object) -> float:
    stages = diff(flow, folder, "--no-diagnose", *arguments)["comparisons"]
    # LiteRT's result is from its integer kernels, and the other flows' from their simulations.
    stage = stages[-1] if flow == "litert" else next(stage for stage in stages if stage["role"] == "fakequant")
    figure = float(stage["outputs"][0]["sqnr_db"])
    return float(np.nan_to_num(figure, nan=-200, posinf=200, neginf=-200))


def plain_results(folder: Path, flows: list[str]) -> dict[str, float]:
    kept = folder / "real.json"
    results = json.loads(kept.read_text()) if kept.exists() else {}
    for flow in (flow for flow in flows if flow not in results):
        try:
            results[flow] = real_db(flow, folder)
        except Exception as error:
            results[flow] = None
            print(f"{folder.name}: {flow} fails by itself: {' '.join(repr(error).split())[:120]}", flush=True)
    kept.write_text(json.dumps(results))
    return {flow: results[flow] for flow in flows if results[flow] is not None}


def agree(first: float, second: float, tolerance: float) -> bool:
    return abs(first - second) <= tolerance or max(first, second) < RUINED_DB


def check_prediction(flow: str, folder: Path, plain: float, tolerance: float, options: list[str]) -> Marks | None:
    predicted = predicted_db(flow, folder, *options)
    return {"predicted": agree(predicted, plain, tolerance)}, f"real {plain:.1f} dB, predicted {predicted:.1f}"


def check_export(flow: str, folder: Path, _: float, tolerance: float, options: list[str]) -> Marks | None:
    if flow != "onnxruntime":
        return None
    figures = {}
    for target in ("htp:8a8w", "htp:16a8w"):
        done = run(
            folder, "export", "model.onnx", f"--target={target}", "--calibrate=samples", "--out=qdq.onnx", *options
        )
        printed = re.findall(r"gives (\S+) dB as it is written", done.stdout + done.stderr)[0]
        figures[target] = float(printed), on_runtime(folder, "qdq.onnx")
    words = "; ".join(
        f"{target} printed {printed:.1f} dB, real {real:.1f}" for target, (printed, real) in figures.items()
    )
    return {"as printed": all(agree(*both, tolerance) for both in figures.values())}, words


def check_fix(flow: str, folder: Path, plain: float, tolerance: float, options: list[str]) -> Marks | None:
    if plain >= WANTED_DB - tolerance:
        return None
    recipe = folder / f"{flow}-fix.toml"
    recipe.unlink(missing_ok=True)
    findings = diff(flow, folder, "--min-sqnr", WANTED_DB, "--fix-out", recipe, *options)["findings"]
    promised, real = predicted_db(flow, folder, "--recipe", recipe), real_db(flow, folder, recipe)
    # A rule for 16 bits leaves in float what the flow has no such form of.
    costs = [(finding.get("fix") or {}).get("cost") or {} for finding in findings]
    leaves_the_chip = "float = true" in recipe.read_text() or any(cost.get("nodes_off_chip") for cost in costs)
    marks = {
        "as promised": real >= promised - tolerance,
        "usable on the chip": real >= WANTED_DB - tolerance and not leaves_the_chip,
    }
    return marks, f"{plain:.1f} dB, promised {promised:.1f}, real {real:.1f}{', with float nodes' * leaves_the_chip}"


CHECKS: dict[str, tuple[Callable[..., Marks | None], list[str]]] = {
    "predictions": (check_prediction, ["predicted"]),
    "exports": (check_export, ["as printed"]),
    "fixes": (check_fix, ["as promised", "usable on the chip"]),
}


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("binary", type=Path)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--pretrained", action="store_true", help="download five models, in place of the seeded ones")
    parser.add_argument("--flows", nargs="+", choices=FLOWS, default=list(FLOWS))
    given, options = parser.parse_known_args()
    os.environ["DRIFTSCOPE"] = str(given.binary.resolve())
    warnings.filterwarnings("ignore")
    logging.disable(logging.WARNING)
    models, tolerance = (zoo.PRETRAINED, PRETRAINED_TOLERANCE_DB) if given.pretrained else (zoo.MODELS, TOLERANCE_DB)
    check, titles = CHECKS[given.check]
    tallies: dict[str, list[bool]] = {title: [] for title in titles}
    for name, (build, make_samples) in models.items():
        folder = given.data.resolve() / name
        if not (folder / "expected.npy").exists():
            export(build, make_samples, folder, is_pretrained=given.pretrained)
        for flow, plain in plain_results(folder, given.flows).items():
            try:
                result = check(flow, folder, plain, tolerance, options)
            except Exception as error:
                result = dict.fromkeys(titles, False), " ".join(repr(error).split())[:160]
            if result:
                marks, figures = result
                print(f"{'ok  ' if all(marks.values()) else 'MISS'} {name}, {flow}: {figures}", flush=True)
                for title, held in marks.items():
                    tallies[title].append(held)
    print("; ".join(f"{title} in {sum(held)}/{len(held)}" for title, held in tallies.items()))
    return 0 if all(held and sum(held) >= LEAST_SHARES[title] * len(held) for title, held in tallies.items()) else 1


if __name__ == "__main__":
    sys.exit(main())
