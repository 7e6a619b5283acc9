"""Real models for the benchmarks, downloaded and exported when they are first needed."""

import subprocess
import sys
from pathlib import Path


def exported(name: str, data: Path) -> Path:
    """The folder of a workload. Exporting runs in a process of its own, so that it weighs on no measurement."""
    folder = data / name
    if not (folder / "complete").exists():
        subprocess.run([sys.executable, "-m", "benches.workloads", name, folder], check=True, stdout=sys.stderr)
        (folder / "complete").touch()
    return folder


def converted(folder: Path, form: str) -> Path | None:
    """A workload as `onnx` or `pte`, unless PyTorch's exporter fails on it."""
    path, failure = folder / f"model.{form}", folder / f"{form}-failed"
    if not path.exists() and not failure.exists():
        subprocess.run([sys.executable, "-m", "benches.workloads", form, folder], stdout=sys.stderr)
        if not path.exists():
            failure.touch()
    return path if path.exists() else None
