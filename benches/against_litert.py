"""Holds `run` to LiteRT's reference kernels: python -m benches.against_litert DRIFTSCOPE [FILE.tflite ...]

Without files, on a model for each operator and element type. With them, on every tensor of each, and for speed.
It also says how far LiteRT's optimized kernels, and its XNNPACK delegate, are from the reference ones.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from benches.measuring import sqnr_db
from fixtures import litert_cases as cases

LEAST_DB, SEEDS, TIMED_SAMPLES = 80, 4, 16
OTHER_KERNELS = {"optimized": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, "XNNPACK": OpResolverType.AUTO}


def run(driftscope: Path, model: Path, samples: list[list[np.ndarray]], folder: Path, *options: str) -> str:
    """Gives the refusal, if there is one."""
    names = [detail["name"] for detail in Interpreter(str(model)).get_input_details()]
    (folder / "in").mkdir()
    for index, sample in enumerate(samples):
        np.savez(folder / f"in/{index}.npz", **dict(zip(names, sample, strict=True)))
    command: list[str | Path] = [driftscope, "run", model, "--inputs", folder / "in", "--out", folder / "out", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stderr.strip() if done.returncode else ""


def steps_apart(expected: np.ndarray, got: np.ndarray) -> int:
    return int(np.abs(expected.astype(np.int64) - got).max(initial=0))


def mismatch(expected: np.ndarray, got: np.ndarray) -> str:
    if expected.shape != got.shape:
        return f"shape {got.shape} for {expected.shape}"
    if np.array_equal(expected, got):
        return ""
    if expected.dtype.kind == "f":
        return "" if (figure := sqnr_db(expected, got)) >= LEAST_DB else f"{figure:.0f} dB"
    return f"{np.mean(expected != got):.1%} differ, by up to {steps_apart(expected, got)}"


def with_kernels(resolver: OpResolverType, model: bytes, sample: list[np.ndarray]) -> list[np.ndarray]:
    made = Interpreter(model_content=model, experimental_op_resolver_type=resolver)
    made.allocate_tensors()
    return cases.invoked(made, sample)


def operators(driftscope: Path) -> bool:
    counts, apart = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for name, dtype in ((name, dtype) for name in cases.CASES for dtype in cases.TYPES):
        outcome = ""
        for model, sample in filter(None, (cases.built([name], dtype, seed) for seed in range(SEEDS))):
            with tempfile.TemporaryDirectory() as scratch:
                (path := Path(scratch, "model.tflite")).write_bytes(model)
                refusal = run(driftscope, path, [sample], Path(scratch))
                expected = cases.invoked(cases.interpreter(model, cases.kernels_for(name, dtype)), sample)[0]
                wrong = "" if refusal else mismatch(expected, np.load(Path(scratch, "out/output_0.npy")))
            outcome = "refused" if refusal else "wrong" if wrong else "equal"
            if refusal or wrong:
                print(f"{name} {dtype}: {wrong or refusal.rpartition(': ')[2]}")
                break
            for title, resolver in OTHER_KERNELS.items() if dtype == "int8" and expected.dtype.kind == "i" else ():
                apart[title] |= {name: steps_apart(expected, with_kernels(resolver, model, sample)[0])}
        counts.update([outcome] if outcome else [])
    for title, steps in apart.items():
        print(f"int8 steps between the {title} and the reference kernels: {dict(steps)}")
    print(dict(counts))
    return not counts["wrong"]


def whole(driftscope: Path, path: Path) -> bool:
    try:
        made, random = cases.interpreter(model := path.read_bytes()), np.random.default_rng(0)
    except RuntimeError as error:
        print(f"{path.name}: LiteRT refuses it: {str(error).splitlines()[0]}")
        return True
    sample = [
        (random.random(own["shape"]) * (255 if own["quantization"][0] else 1))
        .astype(int if own["quantization"][0] else float)
        .astype(own["dtype"])
        for own in made.get_input_details()
    ]
    # A variable's handle has no value to compare.
    details = {own["name"]: own for own in made.get_tensor_details() if own["dtype"] is not np.object_}
    outputs = cases.invoked(made, sample)
    with tempfile.TemporaryDirectory() as scratch:
        if refusal := run(driftscope, path, [sample], Path(scratch), "--all"):
            print(f"{path.name}: refused: {refusal}")
            return True
        tensors = json.loads(Path(scratch, "out/manifest.json").read_text())["tensors"]
        problems = {
            own["node"]: mismatch(
                made.get_tensor(details[own["node"]]["index"]), np.load(Path(scratch, "out", own["file"]))
            )
            for own in tensors
            if own["node"] in details
        }
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        run(driftscope, path, [sample] * TIMED_SAMPLES, Path(scratch))
        ours, start = time.perf_counter() - start, time.perf_counter()
    for _ in range(TIMED_SAMPLES):
        cases.invoked(made, sample)
    ratio, wrong = (time.perf_counter() - start) / ours, [own for own in problems.items() if own[1]]
    others = {
        title: sqnr_db(outputs[0].astype(float), with_kernels(own, model, sample)[0].astype(float))
        for title, own in OTHER_KERNELS.items()
    }
    print(
        f"{path.name}: {len(problems) - len(wrong)} of {len(problems)} tensors agree, {ratio:.1f} times as fast;",
        end=" ",
    )
    print(", ".join(f"{title} kernels {figure:.0f} dB" for title, figure in others.items()), *wrong[:1])
    return bool(problems) and not wrong


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    binary, *files = (Path(own).resolve() for own in sys.argv[1:])
    sys.exit(not (all([whole(binary, file) for file in files]) if files else operators(binary)))
