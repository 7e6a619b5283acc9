"""Tuned recipes through the real flows: python -m benches.round_trips DRIFTSCOPE DATA_DIR

The small ViT is tuned, and each recipe applied by Arm's quantizer and run on the reference model, by Qualcomm's
quantizer, and as a QDQ export on ONNX Runtime. Exits 1 unless each is within 1 dB of the prediction, and Arm's gains
10 dB. The file that each flow builds is compared with the float model by `diff`. Then SmolLM2 is tuned for weights and
for activations, each within ten minutes, and MobileNetV3 for Arm's flow.
"""

import copy
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from benches.measuring import sqnr_db
from benches.workloads import exported, zoo
from fixtures import arm_flow

# Keeps ExecuTorch's Qualcomm back end from downloading an SDK.
os.environ.setdefault("QNN_SDK_ROOT", "")
sys.path.insert(0, str(Path(__file__).parents[1] / "python"))


class OnReferenceModel(torch.overrides.TorchFunctionMode):
    """Runs each TOSA delegate of a lowered program on Arm's reference model, and the rest in PyTorch."""

    def __init__(self, scratch: Path) -> None:
        super().__init__()
        self.scratch = scratch

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.ops.higher_order.executorch_call_delegate:
            return function(*args, **kwargs or {})
        (self.scratch / "graph.tosa").write_bytes(args[0].processed_bytes)
        results = arm_flow.run_graph(self.scratch, [each.contiguous().numpy() for each in args[1:]])
        declared = args[0].original_module.graph.output_node().args[0]
        return [torch.from_numpy(got).to(own.meta["val"].dtype) for got, own in zip(results, declared, strict=True)]


def tuned(model: Path, target: str, samples: Path, inputs: Path, goal: str, recipe: Path) -> dict[str, Any]:
    command = [
        "tune",
        str(model),
        f"--target={target}",
        f"--calibrate={samples}",
        f"--inputs={inputs}",
        *goal.split(),
        f"--out={recipe}",
    ]
    return dict(
        json.loads(subprocess.run([os.environ["DRIFTSCOPE"], *command, "--json=-"], stdout=subprocess.PIPE).stdout)
    )


def closing_diff(model: Path, built: Path, inputs: Path) -> Any:
    """What `diff` measures of the first output of a file that a real flow has built."""
    command = ["diff", str(model), str(built), f"--inputs={inputs}", "--no-diagnose", "--json=-"]
    done = subprocess.run([os.environ["DRIFTSCOPE"], *command], stdout=subprocess.PIPE)
    return json.loads(done.stdout)["comparisons"][-1]["outputs"][0]


def converted(program: torch.export.ExportedProgram, quantizer: Any, samples: list[torch.Tensor]) -> torch.nn.Module:
    observed = prepare_pt2e(copy.deepcopy(program).module(check_guards=False), quantizer)
    for sample in samples:
        observed(sample)
    return convert_pt2e(observed)


@torch.no_grad()
def vit(folder: Path, scratch: Path) -> list[bool]:
    import driftscope.arm
    import driftscope.qualcomm

    model, samples, recipe = folder / "float.pt2", folder / "calibration", scratch / "recipe.toml"
    program, xs = torch.export.load(model), [torch.from_numpy(np.load(path)) for path in sorted(samples.iterdir())]
    exact, met = np.stack([program.module()(x).numpy() for x in xs]), []

    # What `export` says of its file on the CPU, which is not what the chip gives.
    printed: list[float] = []
    built: list[Path] = []

    def row(flow: str, target: str, model: Path, goal: str, run: Any) -> float:
        report = tuned(model, target, samples, samples, goal, recipe)
        stage = report["comparisons"][-1 if "Arm" in flow else -2]
        before, predicted = (
            driftscope.diff(model, targets=target, inputs=samples, diagnose=False).comparisons[-1].outputs[0].sqnr_db,
            stage["outputs"][0]["sqnr_db"],
        )
        real = sqnr_db(exact, np.stack(run(target)))
        predicted = printed.pop() if printed else predicted
        closing = closing_diff(model, built.pop(), samples)["sqnr_db"]
        figures = " | ".join(f"{own:.1f}" for own in (before, predicted, real, closing))
        print(f"| {flow} | `{target} {goal}` | {figures} |", flush=True)
        # `diff` runs an ONNX file as it is written, and not as the CPU rounds its MatMuls.
        met.append(abs(predicted - real) <= 1 and ("ONNX" in flow or abs(closing - real) <= 1))
        return real - before

    def on_arm(target: str) -> list[Any]:
        spec = arm_flow.TosaCompileSpec(arm_flow.SCHEMES["16a8w"][0])
        quantized = torch.export.export(
            converted(program, driftscope.arm.quantizer(recipe, program, target, spec), xs), (xs[0],)
        )
        config = EdgeCompileConfig(_check_ir_validity=False)
        edge = to_edge_transform_and_lower(
            quantized, partitioner=[arm_flow.TOSAPartitioner(spec)], compile_config=config
        )
        built.append(scratch / "built.pte")
        arm_flow.delegated(quantized, "16a8w").save(str(built[0]))
        with OnReferenceModel(scratch):
            return list(map(edge.exported_program().module(), xs))

    def on_qualcomm(target: str) -> list[Any]:
        # Lowering further needs Qualcomm's SDK.
        quantized = converted(program, driftscope.qualcomm.quantizer(recipe, program, target), xs)
        built.append(scratch / "built.pt2")
        torch.export.save(torch.export.export(quantized, (xs[0],)), built[0])
        return list(map(quantized, xs))

    def on_runtime(target: str) -> list[Any]:
        arguments = [f"--target={target}", f"--calibrate={samples}", f"--recipe={recipe}", f"--out={scratch}/qdq.onnx"]
        command = [os.environ["DRIFTSCOPE"], "export", str(scratch / "vit.onnx"), *arguments]
        said = subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
        printed.extend(map(float, re.findall(r"gives (\S+) dB as it is written", said)))
        built.append(scratch / "qdq.onnx")
        session = onnxruntime.InferenceSession(scratch / "qdq.onnx")
        return [session.run(None, {"x": x.numpy()})[0] for x in xs]

    torch.onnx.export(program, (), scratch / "vit.onnx", input_names=["x"], opset_version=21, verbose=False)
    print("| flow | tuned for | untuned, dB | predicted | real | `diff` of its file |\n|---|---|---|---|---|---|")
    for goal in ("--min-sqnr=15", "--min-sqnr=25"):
        met.append(row("Arm's quantizer and reference model", "tosa:8a8w", model, goal, on_arm) >= 10)
    for target, goal in (("htp:8a8w", "--min-sqnr=38"), ("htp:16a4w-block", "--max-weight-bits=5")):
        row("Qualcomm's quantizer, fake-quant", target, model, goal, on_qualcomm)
        row("QDQ export on ONNX Runtime", target, scratch / "vit.onnx", goal, on_runtime)
    return met


def smollm2(folder: Path, scratch: Path) -> list[bool]:
    jobs = [
        ("htp:16a4w-block", "--max-weight-bits=5.64", 0.14),
        ("htp:8a8w", "--transforms --no-float --max-activation-bits=11", 0.2),
    ]
    samples, inputs, met = folder / "calibration", folder / "inputs.safetensors", []
    for target, goal, most_kl in jobs:
        start = time.perf_counter()
        report = tuned(folder / "exported.pt2", target, samples, inputs, goal, scratch / "recipe.toml")
        seconds, kl = time.perf_counter() - start, report["comparisons"][-1]["outputs"][0]["kl"]
        bits = f"{report['mean_weight_bits']:.2f} bits a weight, {report['mean_activation_bits']:.2f} an activation"
        print(f"SmolLM2 on {target}: {bits}, KL {kl:.4f}, {seconds:.0f} s", flush=True)
        met += [report["tune"]["is_met"], kl <= most_kl, seconds < 600]
    return met


@torch.no_grad()
def mobilenet(folder: Path, scratch: Path) -> list[bool]:
    import driftscope.arm

    model, recipe, crops = folder / "exported.pt2", scratch / "recipe.toml", {}
    for name, count, seed in (("calibration", 32, 0), ("unseen", 200, 7)):
        (scratch / name).mkdir()
        crops[name] = [torch.from_numpy(crop) for crop in zoo.crops(224, count, seed)]
        for index, crop in enumerate(crops[name]):
            np.save(scratch / name / f"{index:03}.npy", crop.numpy())
    goal = "--transforms --no-float --max-activation-bits=12"
    report = tuned(model, "tosa:8a8w", scratch / "calibration", scratch / "unseen", goal, recipe)
    program, spec = torch.export.load(model), arm_flow.TosaCompileSpec(arm_flow.SCHEMES["16a8w"][0])
    quantized = converted(program, driftscope.arm.quantizer(recipe, program, "tosa:8a8w", spec), crops["calibration"])
    expected, got = (torch.cat(list(map(own, crops["unseen"]))).argmax(1) for own in (program.module(), quantized))
    lowered = arm_flow.delegated(torch.export.export(quantized, (crops["unseen"][0],)), "16a8w")
    lowered.save(str(scratch / "built.pte"))
    calls = [str(node.target) for node in lowered.exported_program().graph.nodes if node.op == "call_function"]
    is_whole = sum("delegate" in call for call in calls) == 1 and not any("aten" in call for call in calls)
    real, closing = (
        float((expected == got).float().mean()),
        closing_diff(model, scratch / "built.pte", scratch / "unseen"),
    )
    print(
        f"MobileNetV3: {report['mean_activation_bits']:.2f} bits an activation; top-1 agreement "
        f"{report['comparisons'][-1]['outputs'][0]['top1_agreement']:.1%} predicted, {real:.1%} in Arm's quantizer, "
        f"{closing['top1_agreement']:.1%} as a .pte; {'one delegate' if is_whole else 'not lowered whole'}"
    )
    return [report["tune"]["is_met"], real >= 0.85, is_whole]


def main() -> int:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    os.environ["DRIFTSCOPE"], data = sys.argv[1], Path(sys.argv[2])
    with tempfile.TemporaryDirectory() as scratch:
        met = vit(exported("small", data) / "vit-8a8w", Path(scratch))
        met += smollm2(exported("smollm2", data), Path(scratch))
        met += mobilenet(exported("mobilenetv3", data), Path(scratch))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
