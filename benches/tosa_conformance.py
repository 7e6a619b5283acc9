"""Runs Arm's generated TOSA 1.0 tests: python -m benches.tosa_conformance DRIFTSCOPE [SEED [OPERATOR...]]

Arm's verifier judges each result against the reference model's: integers exactly, and floats within the
specification's bounds. Exits 1 unless all pass.
"""

import collections
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tosa_tools

TOOLS = Path(tosa_tools.__path__[0]) / "bin"
EXTENSIONS = ["tosa-ext-int16", "tosa-ext-int4", "tosa-ext-doubleround", "tosa-ext-variable"]
# The generator also offers operators of the 1.1 draft, whatever version it is asked for.
OPERATORS = """abs add argmax arithmetic_right_shift avg_pool2d bitwise_and bitwise_not bitwise_or bitwise_xor cast ceil
clamp clz concat const conv2d conv3d cos depthwise_conv2d equal erf exp floor gather greater greater_equal identity
intdiv log logical_and logical_left_shift logical_not logical_or logical_right_shift logical_xor matmul max_pool2d
maximum minimum mul negate pad pow reciprocal reduce_all reduce_any reduce_max reduce_min reduce_product reduce_sum
rescale reshape resize reverse rsqrt scatter select sigmoid sin slice sub table tanh tile transpose transpose_conv2d"""
# The generator draws this many for an operator, over its ranks and types. CONV2D alone has 46,000 combinations.
MOST_TESTS = 60
UNPREDICTABLE = 1


def generated(operators: list[str], seed: str, folder: Path) -> list[Path]:
    command = [str(Path(sys.executable).with_name("tosa_verif_build_tests")), "-o", str(folder), "--seed", seed]
    choice = ["--filter", f"^({'|'.join(operators)})$", "--tosa-version", "1.0.0", "--extension", *EXTENSIONS]
    limit = ["--test-selection-criteria", "default", "--maximum-tests", str(MOST_TESTS)]
    subprocess.run([*command, *choice, *limit], check=True, capture_output=True)
    return sorted(folder.glob("*/*/desc.json"))


def outcome(driftscope: str, description: Path) -> tuple[str, str]:
    test, folder = json.loads(description.read_text()), description.parent
    reference = [str(TOOLS / "tosa_reference_model"), "--test_desc", str(description), "--precise_mode=1"]
    expected = subprocess.run(reference, capture_output=True, text=True)
    inputs = [f"--inputs={name}={folder / file}" for name, file in zip(test["ifm_name"], test["ifm_file"], strict=True)]
    command = [driftscope, "run", str(folder / test["tosa_file"]), *inputs, "--threads=1", f"--out={folder}"]
    got = subprocess.run(command, capture_output=True, text=True)
    if got.returncode != 0:
        return "failed", got.stderr
    if expected.returncode == UNPREDICTABLE:
        return "unpredictable" if "do not fit" in got.stderr else "failed", expected.stderr
    for name, file, own in zip(test["ofm_name"], test["ofm_file"], got.stdout.split(), strict=True):
        files = ["--imp_result_file", own, "--ref_result_file", str(folder / file), "--ofm_name", name]
        if test["test_requirements"]["bounds_file_required"]:
            files += ["--bnd_result_file", str(folder / f"bounds_{file}")]
        verdict = subprocess.run([TOOLS / "tosa_verify", "--test_desc", description, *files], capture_output=True)
        if verdict.returncode != 0:
            return "failed", (verdict.stdout + verdict.stderr).decode()
    return "passed", ""


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    driftscope, seed = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "42"
    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        tests = generated(sys.argv[3:] or OPERATORS.split(), seed, Path(scratch))
        for test, (verdict, message) in zip(
            tests, pool.map(lambda test: outcome(driftscope, test), tests), strict=True
        ):
            counts[verdict] += 1
            if verdict == "failed":
                print(f"{test.parent.name}: {' '.join(message.split())[:300]}", flush=True)
    print(", ".join(f"{counts[each]} {each}" for each in ("passed", "unpredictable", "failed")))
    return 1 if counts["failed"] or not counts["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
