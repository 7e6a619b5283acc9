"""Our whole process beside each peer's job: python -m benches.against_peers DATA_DIR

Writes the table in docs/performance.md, and exits 1 if a ratio misses its bound.
"""

import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benches.measuring import built, measured
from benches.workloads import converted, exported

PAGE = Path(__file__).parents[1] / "docs/performance.md"
HEADING = "| job | peer | ours | peer's | times faster | bound | share of the memory |"
# A shared machine's speed drifts, so the two sides take turns, and each figure is the median of its rounds.
ROUNDS, PATIENCE_SECONDS = 7, 60
# The job, its arguments, the peer and its function in peers.py, the least speed-up, and the most share of the memory.
JOBS = [
    (
        "`run` of ResNet-18's `.tosa`",
        "run {resnet}/graph.tosa --inputs={resnet}/in.npy --out={out}",
        "Arm's reference model",
        "tosa_reference",
        20,
        None,
    ),
    (
        "`run 16a8w.onnx --target htp`",
        "run {resnet}/16a8w.onnx --target=htp --inputs={resnet}/samples/0.npy --out={out}",
        "Qualcomm's simulator",
        "htp_simulator",
        25,
        None,
    ),
    (
        "`diff float.onnx 8a8w.onnx`, 8 photographs",
        "diff {resnet}/float.onnx {resnet}/8a8w.onnx --inputs={resnet}/samples",
        "ONNX Runtime's `qdq_loss_debug`",
        "ort_debug",
        5,
        0.125,
    ),
    (
        "`diff --target fakequant:16a8w --no-diagnose`, SmolLM2",
        "diff {smollm2}/exported.pt2 --target=fakequant:16a8w --no-diagnose --calibrate={smollm2}/calibration",
        "PT2E's numeric debugger",
        "pt2e_debug",
        25,
        0.25,
    ),
    ("a warm float pass, ResNet-18", "{resnet}/exported.pt2", "PyTorch", "torch_resnet18", 1, None),
    ("a warm float pass, SmolLM2", "{smollm2}/exported.pt2", "PyTorch", "torch_smollm2", 1, None),
    ("a warm float pass, ResNet-18", "{resnet}/exported.pt2", "ONNX Runtime", "ort_resnet18", 0.85, None),
    ("a warm float pass, MobileNetV2", "{mobilenet}/exported.pt2", "ONNX Runtime", "ort_mobilenetv2", 0.85, None),
    (
        "`diff` of SmolLM2's `.pt2` and ONNX files",
        "diff {smollm2}/exported.pt2 {smollm2}/model.onnx --inputs={smollm2}/inputs.safetensors",
        "our `run` of each",
        "both_runs",
        0.25,
        None,
    ),
]


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    data, executables, lines, met = Path(sys.argv[1]).resolve(), built(), [HEADING, "|---" * 7 + "|"], []
    names = {"resnet": "resnet18", "mobilenet": "mobilenetv2", "smollm2": "smollm2"}
    folders = {key: exported(name, data) for key, name in names.items()}
    converted(folders["smollm2"], "onnx")
    os.environ["DRIFTSCOPE"] = executables["driftscope"]
    for job, arguments, peer, function, least, most in JOBS:
        is_pass = "pass" in job
        rounds: list[tuple[float, float, float]] = []
        with tempfile.TemporaryDirectory() as out:
            command = [
                executables["float_pass" if is_pass else "driftscope"],
                *(word.format(**folders, out=out) for word in arguments.split()),
            ]
            start = time.perf_counter()
            while len(rounds) < ROUNDS and time.perf_counter() - start < PATIENCE_SECONDS:
                printed, _, peer_megabytes = measured([sys.executable, "-m", "benches.peers", function, data])
                runs = [measured(command) for _ in range(1 if is_pass else 3)]
                own = statistics.median(float(printed) if is_pass else seconds for printed, seconds, _ in runs)
                rounds.append((own, float(printed.split()[-1]), max(peak for *_, peak in runs) / peer_megabytes))
        ours, theirs, share = map(statistics.median, zip(*rounds, strict=True))
        memory = f"{share:.2f}, bound {most}" if most else ""
        lines.append(f"| {job} | {peer} | {ours:.3g} s | {theirs:.3g} s | {theirs / ours:.2f} | {least} | {memory} |")
        print(lines[-1], flush=True)
        met.append(theirs / ours >= least and share <= (most or share))
    PAGE.write_text(re.sub(rf"{re.escape(HEADING)}\n(\|.*\n)*", "\n".join(lines) + "\n", PAGE.read_text()))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
