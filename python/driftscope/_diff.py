"""`driftscope diff` on files, or on PyTorch's objects."""

import itertools
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from driftscope._command import DriftscopeError, run
from driftscope._report import Report

if TYPE_CHECKING:
    import torch

File: TypeAlias = str | os.PathLike[str]
Model: TypeAlias = "File | torch.export.ExportedProgram | torch.nn.Module"
# A file or folder, a tensor, a tuple of the model's inputs, or a mapping from their names.
Sample: TypeAlias = "File | torch.Tensor | tuple[Any, ...] | Mapping[str, Any]"


def saved_model(model: Model, example_inputs: tuple[Any, ...] | None, path: Path) -> str:
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    import torch

    if isinstance(model, torch.nn.Module):
        if example_inputs is None:
            raise DriftscopeError("a module needs `example_inputs` to be exported with")
        model = torch.export.export(model, tuple(example_inputs))
    torch.export.save(model, path)
    return str(path)


def _saved_sample(sample: Sample, path: Path) -> str:
    if isinstance(sample, str | os.PathLike):
        return os.fspath(sample)
    import numpy as np

    def array(tensor: Any) -> Any:
        if not hasattr(tensor, "detach"):
            return np.asarray(tensor)
        # NumPy has no bfloat16.
        return (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).detach().cpu().numpy()

    if isinstance(sample, Mapping):
        np.savez(path, **{name: array(tensor) for name, tensor in sample.items()})
    else:
        np.savez(path, *map(array, sample if isinstance(sample, tuple) else (sample,)))
    return str(path)


def _each(samples: "Sample | Iterable[Sample] | None") -> "Iterable[Sample]":
    is_one = isinstance(samples, str | os.PathLike | tuple | Mapping) or hasattr(samples, "shape")
    return [] if samples is None else [samples] if is_one else samples  # type: ignore[list-item, return-value, unused-ignore]


def diff(
    baseline: Model,
    candidate: "Model | None" = None,
    *,
    targets: str | Iterable[str] = (),
    example_inputs: tuple[Any, ...] | None = None,
    inputs: "Sample | Iterable[Sample] | None" = None,
    calibrate: "Sample | Iterable[Sample] | None" = None,
    recipe: File | None = None,
    encodings: File | None = None,
    preprocess: File | None = None,
    tokenizer: File | None = None,
    labels: File | None = None,
    limit: int | None = None,
    max_drop: float | None = None,
    soc: str | None = None,
    flow: str | None = None,
    min_sqnr: float | None = None,
    max_kl: float | None = None,
    diagnose: bool = True,
    no_float: bool = False,
    transforms: bool = False,
) -> Report:
    """Compares a model with its targets' stages, or with a candidate. A tuple is one sample, and a list several."""
    with tempfile.TemporaryDirectory() as scratch:
        files = (Path(scratch, f"{number}.npz") for number in itertools.count())
        options = [f"--target={target}" for target in ([targets] if isinstance(targets, str) else targets)]
        for flag, samples in (("inputs", inputs), ("calibrate", calibrate)):
            options += [f"--{flag}={_saved_sample(sample, next(files))}" for sample in _each(samples)]
        given = {"recipe": recipe, "encodings": encodings, "soc": soc, "flow": flow}
        given |= {"preprocess": preprocess, "tokenizer": tokenizer, "labels": labels}
        limits = {"min-sqnr": min_sqnr, "max-kl": max_kl, "max-drop": max_drop, "limit": limit}
        options += [f"--{flag}={value}" for flag, value in (given | limits).items() if value is not None]
        flags = {"--no-diagnose": not diagnose, "--no-float": no_float, "--transforms": transforms}
        options += [flag for flag, is_set in flags.items() if is_set]
        models = {"baseline": baseline, "candidate": candidate}
        paths = [
            saved_model(model, example_inputs, Path(scratch, f"{name}.pt2"))
            for name, model in models.items()
            if model is not None
        ]
        return Report.from_json(run("diff", *options, "--json=-", "--", *paths))
