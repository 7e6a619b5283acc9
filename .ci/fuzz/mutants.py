"""Runs well-formed files with senseless numbers, which the fuzzer seldom makes: mutants.py DRIFTSCOPE SECONDS [SEED]

The files are the operator fixtures and ONNX's operator tests. What panics or hangs goes to target/fuzz/found/.
"""

import io
import json
import random
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

FOUND = Path("target/fuzz/found")
INTEGERS = [0, 0, 1, -1, 2, -2, 3, 5, -7, 64, 2**31 - 1, -(2**31), 10**12, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 1e-30, 1e30, 0.3, 7.0]
TARGETS = ["tosa:8a8w", "tosa:16a8w", "htp:16a4w-block", "htp:8a8w", "htp:fp16"]


def wrong_list(values: list[int]) -> list[int]:
    at = random.randrange(len(values) + 1)
    return values[:at] + random.choice([[], *[[random.choice(INTEGERS)]] * 4]) + values[at + (random.random() < 0.8) :]


def arguments(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and len(value) == 1 and next(iter(value)).startswith("as_"):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from arguments(child)


def pt2_mutant(path: Path) -> bytes:
    with zipfile.ZipFile(path) as source:
        entries = {name: source.read(name) for name in source.namelist()}
    name = next(name for name in entries if name.endswith("models/model.json"))
    model = json.loads(entries[name])
    nodes = model["graph_module"]["graph"]["nodes"]
    at = random.randrange(len(nodes))
    earlier = [own for node in nodes[: at + 1] for own in arguments(node["inputs"]) if "as_tensor" in own]
    for argument in arguments(nodes[at]["inputs"]):
        if random.random() < 0.4:
            ((kind, old),) = argument.items()
            if kind == "as_ints":
                argument[kind] = wrong_list(old)
            elif kind == "as_tensor":
                argument[kind] = random.choice(earlier)[kind]
            elif choices := {"as_int": INTEGERS, "as_float": FLOATS, "as_bool": [not old]}.get(kind):
                argument[kind] = random.choice(choices)
    entries[name] = json.dumps(model).encode()
    with zipfile.ZipFile(written := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as copy:
        for name, data in entries.items():
            copy.writestr(name, data)
    return written.getvalue()


def onnx_mutant(test: Path, scratch: Path) -> tuple[bytes, list[str]]:
    """A test whose inputs after the first are constants, and the argument that gives the first."""
    model, given = onnx.load(test / "model.onnx"), []
    graph = model.graph
    for index, value in enumerate(graph.input):
        array = numpy_helper.to_array(onnx.load_tensor(test / f"test_data_set_0/input_{index}.pb"))
        if array.dtype == np.int64 and array.ndim < 2 and random.random() < 0.6:
            array = np.array(wrong_list(array.tolist()) if array.ndim else random.choice(INTEGERS), np.int64)
        elif random.random() < 0.3:
            array = np.resize(array, [size % 9 for size in wrong_list(list(array.shape))])
        if index:
            graph.initializer.append(numpy_helper.from_array(array, value.name))
        else:
            np.save(scratch / "x.npy", array)
            value.CopyFrom(
                onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, array.shape)
            )
            given = [f"--inputs={scratch}/x.npy"]
    del graph.input[1:]
    for value in graph.output:
        value.type.tensor_type.ClearField("shape")
    for attribute in (own for own in random.choice(graph.node).attribute if random.random() < 0.4):
        if attribute.type == attribute.INTS:
            attribute.ints[:] = wrong_list(list(attribute.ints))
        elif attribute.type == attribute.INT:
            attribute.i = random.choice(INTEGERS)
        elif attribute.type == attribute.FLOAT:
            attribute.f = random.choice(FLOATS)
    return model.SerializeToString(), given


def failure(command: list[str]) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10)
    except subprocess.TimeoutExpired:
        return "a hang"
    if done.returncode in (0, 1, 2) and "a bug" not in done.stderr:
        return None
    return " ".join(done.stderr.split())[:300] or f"status {done.returncode}"


def main() -> int:
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    random.seed([*sys.argv, "0"][3])
    programs = sorted(Path("fixtures/operators").glob("*.pt2"))
    tests = sorted(Path(onnx.__file__).parent.glob("backend/test/data/node/*"))
    tests = [test for test in tests if "expanded" not in test.name]
    end, count, seen = time.monotonic() + float(sys.argv[2]), 0, set()
    FOUND.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        while time.monotonic() < end:
            source = random.choice(programs if random.random() < 0.3 else tests)
            try:
                data, given = onnx_mutant(source, Path(scratch)) if source.is_dir() else (pt2_mutant(source), [])
            except Exception:  # Sequences, strings and sizes that NumPy refuses.
                continue
            (file := Path(scratch, "mutant")).write_bytes(data)
            job = ["diff", f"--target={random.choice(TARGETS)}"] if source.is_dir() else ["run", f"--out={scratch}/out"]
            count, what = count + 1, failure([sys.argv[1], *job, str(file), *given, "--threads=1"])
            if what and (key := re.findall(r"\S+\.rs:\d+", what)[:1] or [what + source.name])[0] not in seen:
                seen.add(key[0])
                name = f"{'onnx' if source.is_dir() else 'pt2'}-{source.stem.removeprefix('test_')}-{count}"
                (FOUND / name).write_bytes(data)
                if given:
                    (FOUND / f"{name}.npy").write_bytes(Path(scratch, "x.npy").read_bytes())
                print(name, job[1] if source.is_dir() else "", what, flush=True)
    print(f"{count} files, {len(seen)} failures")
    return 1 if seen else 0


if __name__ == "__main__":
    sys.exit(main())
