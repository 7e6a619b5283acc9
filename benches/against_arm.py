"""The .tosa reader, the alignment and the `tosa` target against Arm's tools: python -m benches.against_arm BIN DATA_DIR

Prints a table of docs/fidelity.md. Exits 1 if a tensor differs from the reference model's, a pair is wrong, under 90%
of the activations are paired, or our lowering differs from Arm's: at all at 8a8w, and by over 1 dB at 16a8w.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import executorch.backends.arm.tosa
import numpy as np
import torch

from benches.measuring import output, sqnr_db
from benches.workloads import exported
from fixtures import arm_flow

SCHEMA = Path(executorch.backends.arm.tosa.__file__).parent / "schemas/tosa_1.0.fbs"
TOOLS = Path(sys.executable).parent
# Operators whose result has the elements of their operand. Arm's passes move them, and their labels go astray.
REARRANGING = (
    "view reshape unsafe_view permute transpose flatten expand clone dropout squeeze unsqueeze repeat_interleave"
)


def as_json(graph: Path, scratch: Path) -> Any:
    command = ["--json", "--strict-json", "--raw-binary", "--defaults-json", "-o", str(scratch), str(SCHEMA)]
    subprocess.run([TOOLS / "flatc", *command, "--", graph], check=True, capture_output=True)
    return json.loads((scratch / f"{graph.stem}.json").read_text())


def operators(model: Any) -> list[Any]:
    return [each for each in model["regions"][0]["blocks"][0]["operators"] if not each["op"].startswith("CONST")]


def equal_tensors(driftscope: str, folder: Path, scratch: Path) -> tuple[int, int]:
    """How many operators' results equal the reference model's, which gives them once they are the graph's outputs."""
    model = as_json(folder / "graph.tosa", scratch)
    block, names = model["regions"][0]["blocks"][0], [each["outputs"][0] for each in operators(model)]
    block["outputs"] = names
    (scratch / "tapped.json").write_text(json.dumps(model))
    subprocess.run([TOOLS / "flatc", "--binary", "-o", scratch, SCHEMA, scratch / "tapped.json"], check=True)
    files = {"tosa_file": "tapped.tosa", "ifm_file": [str(folder / "in.npy")], "ofm_file": [f"{n}.npy" for n in names]}
    (scratch / "desc.json").write_text(json.dumps(files | {"ifm_name": block["inputs"], "ofm_name": names}))
    subprocess.run(
        [TOOLS / "tosa_reference_model", "--test_desc", scratch / "desc.json"], check=True, capture_output=True
    )
    run = [driftscope, "run", str(scratch / "tapped.tosa"), "--inputs", str(folder / "in.npy"), "--out"]
    ours = subprocess.run([*run, scratch / "ours"], check=True, capture_output=True, text=True).stdout.split()
    same = [
        np.array_equal(np.load(scratch / f"{name}.npy"), np.load(own)) for name, own in zip(names, ours, strict=True)
    ]
    return sum(same), len(same)


def judged_pairs(driftscope: str, folder: Path, scratch: Path) -> tuple[int, int, int, list[str]]:
    """How many quantized activations are paired, of how many; how many pairs can be judged, and the wrong ones."""
    program, scheme = torch.export.load(folder / "quantized.pt2"), folder.name.split("-")[1]
    command = [driftscope, "diff", str(folder / "quantized.pt2"), str(folder / "graph.tosa"), "--no-diagnose"]
    rows = json.loads(subprocess.run([*command, "--json", "-"], capture_output=True).stdout)["comparisons"][0][
        "tensors"
    ]
    activations = {node.args[0].name for node in program.graph.nodes if "decomposed.quantize" in str(node.target)}

    # Nodes with the same values are one class: rearrangements, and one operator applied twice to the same operands.
    classes: dict[str, str] = {}
    firsts: dict[str, str] = {}
    for node in program.graph.nodes:
        operands = [classes[each.name] for each in node.all_input_nodes]
        kind = re.sub(r"^_|_\d+$", "", node.name)
        if "quantize" in node.name or kind in REARRANGING.split():
            classes[node.name] = operands[0]
        elif node.op == "placeholder":
            constant = program.state_dict.get(program.graph_signature.inputs_to_buffers.get(node.name, ""))
            classes[node.name] = str(constant) if constant is not None and constant.numel() == 1 else node.name
        else:
            plain = [each for each in node.args if not isinstance(each, torch.fx.Node)]
            classes[node.name] = firsts.setdefault(f"{node.target} {operands} {plain}", node.name)

    arm_flow.delegated(program, scheme, scratch, debug=True)
    located = {each["outputs"][0]: each for each in operators(as_json(next(scratch.glob("output*.tosa")), scratch))}

    def sources(tensor: str) -> set[str]:
        operator = located.get(tensor, {})
        trace = json.loads(operator.get("location", {}).get("text") or "{}").get("torch_info", {}).get("node_trace", [])
        eldest = [each["name"] for each in trace if isinstance(each, dict) and each["parent_graph_id"] == -1]
        own = {classes[name] for name in eldest if name in classes}
        if operator.get("op") in ("RESHAPE", "TRANSPOSE", "TILE") or (operator.get("op") == "RESCALE" and not own):
            return sources(operator["inputs"][0])
        return own

    judged = [(row, sources(row["candidate_node"])) for row in rows if sources(row["candidate_node"])]
    wrong = [
        f"{row['node']} with {row['candidate_node']} of {own}" for row, own in judged if classes[row["node"]] not in own
    ]
    return len(activations & {row["node"] for row in rows}), len(activations), len(judged), wrong


def agreement(driftscope: str, folder: Path) -> tuple[str, bool]:
    """A row's cells for one scheme: our lowering of Arm's quantized model, and then our own quantizer before it."""
    exact, fake, theirs = (np.load(folder / f"{stage}.npy") for stage in ("float", "fakequant", "tosa"))
    scheme, ours = folder.name.rpartition("-")[2], output(driftscope, folder / "quantized.pt2", "--target=tosa")
    own = output(driftscope, folder / "float.pt2", f"--target=tosa:{scheme}", f"--calibrate={folder / 'calibration'}")
    figures = [sqnr_db(exact, each) for each in (fake, theirs, ours, own)]
    is_met = np.array_equal(ours, theirs) if scheme == "8a8w" else abs(figures[1] - figures[2]) <= 1
    return f"{np.mean(ours == theirs):.0%} | " + " / ".join(f"{db:.1f}" for db in figures), bool(is_met)


def main() -> int:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    driftscope, data, met = sys.argv[1], Path(sys.argv[2]).resolve(), []
    for folder in [exported("resnet18", data), *sorted(exported("small", data).glob("*w"))]:
        with tempfile.TemporaryDirectory() as scratch:
            same, count = equal_tensors(driftscope, folder, Path(scratch))
            print(f"{folder.name}: {same} of {count} tensors equal the reference model's")
            met.append(same == count)
            if (folder / "quantized.pt2").exists():
                paired, activations, judged, wrong = judged_pairs(driftscope, folder, Path(scratch))
                print(
                    f"  {paired} of {activations} activations paired; {len(wrong)} wrong of {judged} judged",
                    *wrong,
                    sep="\n  ",
                )
                met.append(paired >= 0.9 * activations and not wrong)
    arm = np.load(data / "resnet18/out.npy")
    ours = output(driftscope, data / "resnet18/int8.pt2", "--target=tosa")
    step = np.ptp(ours) / np.ptp(arm.astype(int))
    met.append(np.array_equal(np.rint((ours - ours.min()) / step), arm.astype(int) - arm.min()))
    print("resnet18: our lowering of int8.pt2", "equals Arm's" if met[-1] else "differs from Arm's")
    print("\n| stack | 8a8w: equal | dB | 16a8w: equal | dB |\n|---|---|---|---|---|")
    for folder in sorted(exported("stacks", data).glob("*-8a8w")) + sorted((data / "small").glob("*-8a8w")):
        name = folder.name.removesuffix("-8a8w")
        cells = [agreement(driftscope, folder.with_name(f"{name}-{scheme}")) for scheme in arm_flow.SCHEMES]
        print(f"| {name} |", " | ".join(text for text, _ in cells), "|")
        met += [is_met for _, is_met in cells]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
