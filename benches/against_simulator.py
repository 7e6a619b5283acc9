"""The `htp` target against Qualcomm's simulator: python -m benches.against_simulator DRIFTSCOPE DATA_DIR

Prints a table of docs/fidelity.md. Exits 1 if on ResNet-18 or the attention block the two errors against float differ
by over 1 dB, ResNet-18's 16a8w logits agree to under 70 dB, or the two disagree on whether SmolLM2 is broken in fp16.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benches.measuring import output, sqnr_db
from benches.workloads import converted, exported

SCHEMES = {"8a8w": "8a8w.onnx", "16a8w": "16a8w.onnx", "fp16": "float.onnx"}
BROKEN_BELOW_DB = 30


def figures(driftscope: str, model: Path, scheme: str, inputs: Path) -> tuple[float, float, float]:
    """The simulator's and our SQNR against float, and ours against the simulator's."""
    exact = np.load(model.with_name("expected_0.npy"))
    theirs, ours = (
        output(driftscope, model, f"--target={name}:{scheme}", f"--inputs={inputs}") for name in ("qnn-sim", "htp")
    )
    return sqnr_db(exact, theirs), sqnr_db(exact, ours), sqnr_db(theirs, ours)


def cell(measured: tuple[float, float, float]) -> str:
    return " / ".join("equal" if db == np.inf else f"{db:.1f}" for db in measured)


def main() -> int:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    os.environ.setdefault("DRIFTSCOPE_PYTHON", sys.executable)
    driftscope, data, met = sys.argv[1], Path(sys.argv[2]).resolve(), []
    rows = {
        folder.name.removesuffix("-onnx"): folder / "in.npy"
        for folder in sorted(exported("stacks", data).glob("*-onnx"))
    }
    print("| stack |", " | ".join(SCHEMES), "|\n|---|---|---|---|")
    for name, inputs in (rows | {"resnet18": exported("resnet18", data) / "samples/0.npy"}).items():
        folder, cells = data / name if name == "resnet18" else inputs.parent, []
        for scheme, file in SCHEMES.items():
            is_bound = name in ("resnet18", "attention") and scheme != "fp16"
            try:
                theirs, ours, mutual = figures(driftscope, folder / file, scheme, inputs)
            except subprocess.CalledProcessError:
                cells.append("refused")
                met.append(not is_bound)
                continue
            cells.append(cell((theirs, ours, mutual)))
            met.append(not is_bound or abs(theirs - ours) <= 1)
            met.append((name, scheme) != ("resnet18", "16a8w") or mutual >= 70)
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
    folder = exported("smollm2", data)
    for form, is_broken in (("spelled.onnx", True), ("fused.onnx", False)):
        theirs, ours, mutual = figures(driftscope, converted(folder, form) or folder, "fp16", folder / "inputs.npz")
        norms = "spelled out" if is_broken else "as one operator"
        print(f"| smollm2, norms {norms} | | | {cell((theirs, ours, mutual))} |")
        met += [(not db >= BROKEN_BELOW_DB) == is_broken for db in (theirs, ours)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
