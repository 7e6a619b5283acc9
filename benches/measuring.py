"""What the benchmarks share."""

import subprocess
import tempfile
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
