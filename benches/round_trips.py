"""Tuned recipes through the real flows: python -m benches.round_trips DRIFTSCOPE DATA_DIR

The small ViT is tuned, and each recipe applied by Arm's quantizer and run on the reference model, by Qualcomm's
quantizer, and as a QDQ export on ONNX Runtime. Exits 1 unless each is within 1 dB of the prediction, and Arm's gains
10 dB. Then SmolLM2 is tuned, to a KL of 0.14 within ten minutes.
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
from benches.workloads import exported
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
        goal,
        f"--out={recipe}",
    ]
    return dict(
        json.loads(subprocess.run([os.environ["DRIFTSCOPE"], *command, "--json=-"], stdout=subprocess.PIPE).stdout)
    )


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

    def row(flow: str, target: str, model: Path, goal: str, run: Any) -> float:
        report = tuned(model, target, samples, samples, goal, recipe)
        stage = report["comparisons"][-1 if "Arm" in flow else -2]
        before, predicted = (
            driftscope.diff(model, targets=target, inputs=samples, diagnose=False).comparisons[-1].outputs[0].sqnr_db,
            stage["outputs"][0]["sqnr_db"],
        )
        real = sqnr_db(exact, np.stack(run(target)))
        predicted = printed.pop() if printed else predicted
        print(f"| {flow} | `{target} {goal}` | {before:.1f} | {predicted:.1f} | {real:.1f} |", flush=True)
        met.append(abs(predicted - real) <= 1)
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
        with OnReferenceModel(scratch):
            return list(map(edge.exported_program().module(), xs))

    def on_qualcomm(target: str) -> list[Any]:
        return list(map(converted(program, driftscope.qualcomm.quantizer(recipe, program, target), xs), xs))

    def on_runtime(target: str) -> list[Any]:
        arguments = [f"--target={target}", f"--calibrate={samples}", f"--recipe={recipe}", f"--out={scratch}/qdq.onnx"]
        command = [os.environ["DRIFTSCOPE"], "export", str(scratch / "vit.onnx"), *arguments]
        said = subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
        printed.extend(map(float, re.findall(r"gives (\S+) dB as it is written", said)))
        session = onnxruntime.InferenceSession(scratch / "qdq.onnx")
        return [session.run(None, {"x": x.numpy()})[0] for x in xs]

    torch.onnx.export(program, (), scratch / "vit.onnx", input_names=["x"], opset_version=21, verbose=False)
    print("| flow | tuned for | untuned, dB | predicted | real |\n|---|---|---|---|---|")
    for goal in ("--min-sqnr=15", "--min-sqnr=25"):
        met.append(row("Arm's quantizer and reference model", "tosa:8a8w", model, goal, on_arm) >= 10)
    for target, goal in (("htp:8a8w", "--min-sqnr=38"), ("htp:16a4w-block", "--max-weight-bits=5")):
        row("Qualcomm's quantizer, fake-quant", target, model, goal, on_qualcomm)
        row("QDQ export on ONNX Runtime", target, scratch / "vit.onnx", goal, on_runtime)
    return met


def smollm2(folder: Path, scratch: Path) -> list[bool]:
    start, samples, inputs = time.perf_counter(), folder / "calibration", folder / "inputs.safetensors"
    report = tuned(
        folder / "exported.pt2", "htp:16a4w-block", samples, inputs, "--max-weight-bits=5.64", scratch / "recipe.toml"
    )
    seconds, kl = time.perf_counter() - start, report["comparisons"][-1]["outputs"][0]["kl"]
    print(f"\nSmolLM2: {report['mean_weight_bits']:.2f} bits a weight, KL {kl:.4f}, {seconds:.0f} s")
    return [report["mean_weight_bits"] <= 5.64, kl <= 0.14, seconds < 600]


def main() -> int:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    os.environ["DRIFTSCOPE"], data = sys.argv[1], Path(sys.argv[2])
    with tempfile.TemporaryDirectory() as scratch:
        met = vit(exported("small", data) / "vit-8a8w", Path(scratch)) + smollm2(
            exported("smollm2", data), Path(scratch)
        )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
