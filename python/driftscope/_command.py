"""Runs the `driftscope` command that is installed with this package."""

import importlib.metadata
import os
import shutil
import subprocess


class DriftscopeError(Exception):
    """The job could not be done. The message says why, and what to do."""


def executable() -> str:
    if named := os.environ.get("DRIFTSCOPE"):
        return named
    try:
        files = importlib.metadata.files("driftscope") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    installed = (
        str(file.locate()) for file in files if file.stem == "driftscope" and file.parent.name in ("bin", "Scripts")
    )
    if found := next(installed, None) or shutil.which("driftscope"):
        return found
    raise DriftscopeError("the driftscope command is not installed; install this package with pip")


def run(*arguments: str) -> str:
    """What the command prints. Finding an error in a model is no failure."""
    done = subprocess.run([executable(), *arguments], capture_output=True, encoding="utf-8")
    if done.returncode not in (0, 1):
        raise DriftscopeError(done.stderr.strip().removeprefix("error: ") or f"it ended with status {done.returncode}")
    return done.stdout
