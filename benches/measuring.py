"""What the benchmarks share."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np


def sqnr_db(expected: np.ndarray, got: np.ndarray) -> float:
    expected = expected.astype("f8")
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(np.square(expected).sum() / np.square(expected - got).sum()))


def output(driftscope: str, artifact: Path, *arguments: str) -> np.ndarray:
    """The first output of `driftscope run`."""
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([driftscope, "run", artifact, *arguments, "--out", out], check=True, capture_output=True)
        return np.load(Path(out, "output_0.npy"))


def built() -> dict[str, str]:
    """The paths of the release executables, by name."""
    command = ["cargo", "build", "--release", "--bins", "--bench", "float_pass", "--message-format=json"]
    messages = map(json.loads, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines())
    return {each["target"]["name"]: each["executable"] for each in messages if each.get("executable")}


def measured(command: Sequence[str | Path]) -> tuple[str, float, float]:
    """The output, seconds and peak resident megabytes of a command, which may find errors but must do its job."""
    # A child inherits its parent's peak, so a small process in between does the measuring.
    measure = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "status = subprocess.run(sys.argv[1:]).returncode; seconds = time.perf_counter() - start;"
        "print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status not in (0, 1))"
    )
    result = subprocess.run([sys.executable, "-c", measure, *command], check=True, stdout=subprocess.PIPE, text=True)
    printed, _, figures = result.stdout.strip().rpartition("\n")
    seconds, kilobytes = map(float, figures.split())
    return printed, seconds, kilobytes * 1.024 / 1000
