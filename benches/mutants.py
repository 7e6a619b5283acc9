"""Plants faults in real exports, and scores `difference`: python -m benches.mutants DRIFTSCOPE DATA_DIR [MODEL...]

A mutant has one fault or two. It counts if PyTorch or ONNX Runtime shows that each of them changes the output. It is
right if each has a finding at its node with its `difference.what`, and it blames the innocent if any other node has
an error. The mutants are kept in DATA_DIR.
"""

import argparse
import filecmp
import json
import logging
import random
import shutil
import subprocess
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from safetensors.numpy import load_file

from benches import real_flows
from benches.measuring import sqnr_db
from benches.mutations import Mutation, onnx_graphs, programs
from benches.workloads import converted, exported, zoo
from benches.workloads.medley import Medley
from fixtures import arm_flow, quantizers

LEAST_RIGHT, MOST_INNOCENT = 0.95, 0.02
# A float output is changed below this, and one in int8 if its error is this much more than the healthy model's.
CHANGED_DB, BEYOND_ROUNDING_DB = 50.0, 6.0
# Every so many mutants have two faults.
DOUBLE_EVERY = 4
OWN_MODELS: dict[str, tuple[zoo.Build, zoo.Samples]] = {
    "medley": (Medley, lambda: zoo.crops(32)),
    "resnet18": zoo.pretrained_classifier("resnet18.a1_in1k"),
}
FORMS = ["pt2", "pt2-int8", "onnx", "onnx-int8", "dump", "dump-int8", "tosa", "tosa-int8"]
# Each model's forms, and how many mutants each has. A lowering to TOSA takes long, so it has a third as many.
MODELS = {
    "medley": (FORMS, 60),
    "unet": (FORMS, 15),
    # ONNX Runtime's int8 is ruined by this model's mask, whatever else is done to it.
    "qwen3": (["pt2", "pt2-int8", "onnx", "dump", "dump-int8"], 30),
    "resnet18": (FORMS, 12),
    "smollm2": (["pt2", "onnx", "dump"], 4),
}


def prepare(name: str, data: Path) -> Path:
    """A folder with model.pt2, model.onnx and x.npy, and for a model with forms in int8, int8.pt2 and int8.onnx."""
    folder = data / "mutants" / name
    if (folder / "x.npy").exists():
        return folder
    if name == "smollm2":
        source = exported(name, data)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / "exported.pt2", folder / "model.pt2")
        onnx.save(onnx.load(str(converted(source, "onnx"))), folder / "model.onnx")
        np.save(folder / "x.npy", *load_file(source / "inputs.safetensors").values())
        return folder
    build, samples = (zoo.MODELS | zoo.PRETRAINED | OWN_MODELS)[name]
    real_flows.export(build, samples, folder, is_pretrained=name in ("resnet18", *zoo.PRETRAINED))
    arrays = real_flows.samples_of(folder)
    program = torch.export.load(folder / "model.pt2")
    torch.export.save(arm_flow.quantize(program, [*map(torch.from_numpy, arrays)], "8a8w"), folder / "int8.pt2")
    quantizers.quantize_onnx(folder / "model.onnx", folder / "int8.onnx", arrays, "8a8w")
    np.save(folder / "x.npy", arrays[0])
    return folder


@dataclass
class Form:
    """How the mutants of one format are made."""

    baseline: str
    load: Callable[[], Any]
    mutations: Callable[[Any], Iterator[Mutation[Any]]]
    output: Callable[[Any], np.ndarray]
    save: Callable[[Any, Path], object]


def onnx_output(model: onnx.ModelProto, x: np.ndarray) -> np.ndarray:
    onnx.shape_inference.infer_shapes(model, strict_mode=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {model.graph.input[0].name: x})[0]


def save_dump(program: Any, x: np.ndarray, path: Path) -> None:
    """As a runtime would: a tensor under its node's name is the one that the later nodes read."""
    recorder = programs.Recorder(program)
    recorder.result(torch.from_numpy(x))
    path.mkdir()
    for name, tensor in recorder.tensors.items():
        np.save(path / f"{name.removesuffix('_again')}.npy", tensor.numpy())


def save_tosa(program: Any, x: np.ndarray, scheme: str, path: Path) -> None:
    dump = path.with_name("lowering")
    shutil.rmtree(dump, ignore_errors=True)
    program.graph_module.recompile()
    program = torch.export.export(program.module(check_guards=False), (torch.from_numpy(x),))
    left = arm_flow.delegated(program, scheme, dump).exported_program().graph.nodes
    if any("aten" in str(node.target) for node in left):
        raise ValueError("a part of the model is not lowered")
    (lowered,) = dump.glob("output*.tosa")
    lowered.rename(path)


def form_of(form: str, folder: Path) -> Form:
    x, is_int8 = np.load(folder / "x.npy"), form.endswith("int8")
    if form.startswith("onnx"):
        source = folder / ("int8.onnx" if is_int8 else "model.onnx")
        baseline = "model.onnx" if is_int8 else "model.pt2"
        return Form(
            baseline, lambda: onnx.load(source), onnx_graphs.mutations, lambda own: onnx_output(own, x), onnx.save
        )
    savers: dict[str, Callable[[Any, Path], object]] = {
        "pt2": lambda program, path: torch.export.save(program, path.open("wb")),
        "dump": lambda program, path: save_dump(program, x, path),
        "tosa": lambda program, path: save_tosa(program, x, "8a8w" if is_int8 else "fp32", path),
    }
    baseline = "int8.pt2" if is_int8 else "model.pt2"
    return Form(
        baseline,
        lambda: torch.export.load(folder / baseline),
        programs.mutations,
        lambda program: programs.Recorder(program).result(torch.from_numpy(x)).numpy(),
        savers[form.split("-")[0]],
    )


def changing(form: Form, least_db: float, seed: str) -> Iterator[Mutation[Any]]:
    """The mutations that run and change the output, one of each sort in turn."""
    healthy, by_sort, generator = form.output(form.load()), defaultdict(list), random.Random(seed)
    for mutation in form.mutations(form.load()):
        by_sort[mutation.sort].append(mutation)
    sorts = generator.sample(list(by_sort.values()), len(by_sort))
    while any(sorts):
        for left in filter(None, sorts):
            mutation, model = left.pop(generator.randrange(len(left))), form.load()
            try:
                mutation.apply(model)
                got = form.output(model)
            except Exception:  # Each runtime has errors of its own for a graph that makes no sense.
                continue
            if got.shape == healthy.shape and np.isfinite(got).all() and sqnr_db(healthy, got) < least_db:
                yield mutation


def make_mutants(name: str, folder: Path, out: Path, count: int, seed: int) -> None:
    form, least_db = form_of(name, folder), CHANGED_DB
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    if name.endswith("int8"):
        least_db = sqnr_db(np.load(folder / "expected.npy")[0], form.output(form.load())) - BEYOND_ROUNDING_DB
    form.save(form.load(), out / "healthy")
    cases: list[list[dict[str, Any]]] = []
    drawn = changing(form, least_db, f"{name} {seed}")
    for first in drawn:
        second = next(drawn, None) if len(cases) % DOUBLE_EVERY == DOUBLE_EVERY - 1 else None
        faults, model = [first, second] if second and not {*first.nodes} & {*second.nodes} else [first], form.load()
        try:
            for fault in faults:
                fault.apply(model)
            form.save(model, out / str(len(cases)))
        except Exception:  # Arm's lowering refuses some, or leaves a part of them out.
            continue
        # It also drops some, such as the zero point that a weight is read with.
        if name.startswith("tosa") and filecmp.cmp(out / "healthy", out / str(len(cases)), shallow=False):
            continue
        cases.append([{"sort": fault.sort, "nodes": fault.nodes, "whats": fault.whats} for fault in faults])
        if len(cases) == count:
            break
    (out / "cases.json").write_text(json.dumps({"baseline": form.baseline, "cases": cases}))


def report(driftscope: str, baseline: Path, candidate: Path) -> Any:
    command: list[str | Path] = [
        driftscope,
        "diff",
        baseline,
        candidate,
        "--inputs",
        baseline.with_name("x.npy"),
        "--json",
        "-",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode < 2 else {"findings": [], "comparisons": [{"tensors": []}]}


def as_seen(fault: Any, form: str, baseline: str, sources: dict[str, str]) -> Any:
    """With the other answers that are as true of these two files. `sources` has the program's node for each of ONNX."""
    nodes, whats = list(fault["nodes"]), list(fault["whats"])
    if source := sources.get(nodes[0]):
        nodes += [source, f"node_{source}"]
        # To a program, an operator that is spelled out with a step more or less is another operator.
        is_step = baseline.endswith("pt2") and Counter(sources.values())[source] > 1
        whats += ["operator"] if is_step and fault["sort"].endswith(("dropped", "doubled")) else []
    # A dump cannot tell a node that undoes itself from none.
    if form.startswith("dump") and fault["sort"] in ("neg doubled", "reciprocal doubled"):
        whats.append("missing-node")
    return fault | {"nodes": nodes, "whats": whats}


def score(driftscope: str, folder: Path, out: Path) -> Counter[str]:
    stored, tally = json.loads((out / "cases.json").read_text()), Counter[str]()
    healthy = report(driftscope, folder / stored["baseline"], out / "healthy")
    tally["healthy twins blamed"] = int(any("difference" in each for each in healthy["findings"]))
    # An exporter renames nodes, and may make several of one.
    renamed = {row["candidate_node"]: row["node"] for row in healthy["comparisons"][0]["tensors"]}
    sources = onnx_graphs.sources(folder / "model.onnx") if out.name.startswith("onnx") else {}
    for index, stated in enumerate(stored["cases"]):
        faults = [as_seen(fault, out.name, stored["baseline"], sources) for fault in stated]
        findings = report(driftscope, folder / stored["baseline"], out / str(index))["findings"]

        def names(finding: Any, fault: Any) -> bool:
            guilty = {*fault["nodes"], *(renamed.get(node) for node in fault["nodes"])}
            return bool(guilty & {finding["candidate_node"], *finding["nodes"]})

        def is_found(fault: Any, findings: Any = findings) -> bool:
            return any(
                names(own, fault) and own.get("difference", {}).get("what") in fault["whats"] for own in findings
            )

        errors = [finding for finding in findings if finding["severity"] == "error"]
        is_right = all(map(is_found, faults))
        is_unjust = any(not any(names(error, fault) for fault in faults) for error in errors)
        tally.update({"mutants": 1, "right": is_right, "innocent": is_unjust})
        if is_unjust or not is_right:
            told = [
                (own["severity"], own["kind"], own["node"], own.get("difference", {}).get("what")) for own in findings
            ]
            wanted = [(fault["sort"], fault["nodes"][0]) for fault in faults]
            print(
                f"  {out / str(index)}: {'wrong' if not is_right else 'innocent'}: {wanted} gave {told[:4]}",
                file=sys.stderr,
            )
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("driftscope")
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="also any other model of the zoo")
    parser.add_argument("--forms", nargs="*", default=FORMS)
    parser.add_argument("--seed", type=int, default=0)
    options, total = parser.parse_args(), Counter[str]()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_grad_enabled(False)
    print("| model | form | mutants | right | innocent |\n|---|---|---|---|---|")
    for model in options.models:
        forms, count = MODELS.get(model, (FORMS[:6], 15))
        for form in (form for form in forms if form in options.forms):
            with redirect_stdout(sys.stderr):
                folder = prepare(model, options.data)
                out = folder / f"{form}-{options.seed}"
                if not (out / "cases.json").exists():
                    make_mutants(form, folder, out, count // 3 if form.startswith("tosa") else count, options.seed)
            tally = score(options.driftscope, folder, out)
            print(f"| {model} | {form} | {tally['mutants']} | {tally['right']} | {tally['innocent']} |", flush=True)
            total += tally
    right, innocent = (total[key] / total["mutants"] for key in ("right", "innocent"))
    print(f"{total['mutants']} mutants: {right:.1%} right, {innocent:.1%} blame an innocent node.")
    print(f"{total['healthy twins blamed']} healthy twins are given a difference.")
    return int(right < LEAST_RIGHT or innocent >= MOST_INNOCENT or total["healthy twins blamed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
