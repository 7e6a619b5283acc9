"""Exports PyTorch's own samples of its operators, and runs them: python -m benches.opinfo DRIFTSCOPE DATA

Exits 1 if any result differs, or fewer than 95% of the samples that export are run.
"""

import collections
import itertools
import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as trees

SAMPLES_OF_EACH, RELATIVE, ABSOLUTE, LEAST_SHARE = 2, 1e-3, 1e-4, 0.95


class Sample(torch.nn.Module):
    """One call, with its tensors as the inputs."""

    def __init__(self, operator: Callable[..., Any], call: Any) -> None:
        super().__init__()
        self.operator, (self.leaves, self.tree) = operator, trees.tree_flatten(call)

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        arguments, keywords = trees.tree_unflatten(leaves, self.tree)
        return [torch.view_as_real(own) if own.is_complex() else own for own in self.results(arguments, keywords)]

    def results(self, arguments: Any, keywords: Any) -> list[torch.Tensor]:
        return list(trees.tree_leaves(self.operator(*arguments, **keywords)))


def export_all(folder: Path) -> None:
    """Leaves out what has no one answer: operators that draw at random, or give memory as they find it."""
    from torch.testing._internal.common_methods_invocations import op_db

    folder.mkdir(parents=True, exist_ok=True)
    for info in op_db:
        if torch.float32 not in info.supported_dtypes("cpu") or "empty" in info.name:
            continue
        torch.manual_seed(0)
        samples = (own for own in info.sample_inputs("cpu", torch.float32) if all(map(is_filled, leaves_of(own))))
        for index, sample in enumerate(itertools.islice(samples, SAMPLES_OF_EACH)):
            model = Sample(info.op, ([sample.input, *sample.args], sample.kwargs))
            tensors = [leaf for leaf in model.leaves if torch.is_tensor(leaf)]
            try:
                expected = [own.numpy() for own in model(*(own.clone() for own in tensors))]
                program = torch.export.export(model, tuple(own.clone() for own in tensors))
                tags = (getattr(node.target, "tags", ()) for node in program.graph.nodes)
                if not any(torch.Tag.nondeterministic_seeded in own for own in tags):
                    torch.export.save(program, folder / f"{info.formatted_name}-{index}.pt2")
                    np.savez(folder / f"{info.formatted_name}-{index}.npz", *expected)
            except Exception as error:
                print(f"{info.formatted_name} does not export: {type(error).__name__}", file=sys.stderr)
    (folder / "complete").touch()


def leaves_of(sample: Any) -> list[Any]:
    return list(trees.tree_leaves((sample.input, sample.args)))


def is_filled(leaf: Any) -> bool:
    """Empty tensors come first among the samples, and show little."""
    return not torch.is_tensor(leaf) or leaf.numel() > 0


def outcome(driftscope: str, program: Path, expected: list[np.ndarray]) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as out:
        done = subprocess.run([driftscope, "run", program, "--out", out], capture_output=True, text=True)
        if done.returncode != 0:
            return "refused" if done.returncode == 2 else "differ", " ".join(done.stderr.split()[2:])
        got = [np.load(path) for path in done.stdout.split()]
    if are_alike(got, expected):
        return "agree", ""
    if are_alike(got, in_float64(program)):
        return "disputed", "PyTorch gives our result when it computes in float64"
    return "differ", ""


def are_alike(got: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    return len(got) == len(expected) and all(
        (own.shape, own.dtype) == (other.shape, other.dtype) and np.allclose(own, other, RELATIVE, ABSOLUTE, True)
        for own, other in zip(got, expected, strict=True)
    )


def in_float64(path: Path) -> list[np.ndarray]:
    program = torch.export.load(path)
    results = program.module()(*(own.double() if own.is_floating_point() else own for own in program.example_inputs[0]))
    return [(own.float() if own.is_floating_point() else own).numpy() for own in results]


@torch.no_grad()
def main() -> int:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    warnings.filterwarnings("ignore")
    logging.disable(logging.ERROR)
    folder, counts = Path(sys.argv[2]) / "opinfo", collections.Counter[str]()
    if not (folder / "complete").exists():
        export_all(folder)
    for path in sorted(folder.glob("*.npz")):
        verdict, message = outcome(sys.argv[1], path.with_suffix(".pt2"), list(np.load(path).values()))
        counts[verdict] += 1
        if verdict != "agree":
            print(f"{path.stem}: {verdict} {message[:160]}")
    print(", ".join(f"{counts[each]} {each}" for each in ("agree", "refused", "disputed", "differ")))
    return 0 if counts["agree"] >= LEAST_SHARE * counts.total() and not counts["differ"] else 1


if __name__ == "__main__":
    sys.exit(main())
