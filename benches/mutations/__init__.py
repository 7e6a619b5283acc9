"""Faults that a converter might make, each with the answer that it must get."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Model = TypeVar("Model")


@dataclass(frozen=True)
class Mutation(Generic[Model]):
    # The same for all faults of one sort, such as "avg_pool2d count_include_pad", so that each sort is drawn as often.
    sort: str
    # The nodes that may be blamed: the one that is changed first, and then its constants or its copy.
    nodes: tuple[str, ...]
    # The right `difference.what`, and others that describe the same change as truly.
    whats: tuple[str, ...]
    apply: Callable[[Model], object]


def other_values(name: str, value: Any, rank: int) -> Iterator[Any]:
    """Other values for an attribute, by its name in PyTorch or ONNX. Those that change a shape are dropped later."""
    choices = {
        "approximate": ["none", "tanh"],
        "coordinate_transformation_mode": ["half_pixel", "asymmetric", "align_corners"],
        "nearest_mode": ["floor", "ceil", "round_prefer_ceil"],
        "mode": ["constant", "reflect", "replicate", "edge", "nearest", "linear", "cubic", "DCR", "CRD"],
    }
    if name in choices:
        yield from choices[name]
    elif name in ("eps", "epsilon"):
        yield from (1e-3, 0.1)
    elif name in ("dim", "axis", "dim0", "dim1") and isinstance(value, int):
        yield from (axis for axis in range(rank) if axis != value % rank)
    elif name in ("dims", "perm") and isinstance(value, list) and len(value) > 1:
        yield from ([*value[:at], value[at + 1], value[at], *value[at + 2 :]] for at in range(len(value) - 1))
    elif name == "pads" and any(value):
        half = len(value) // 2
        yield [0] * half + [a + b for a, b in zip(value[:half], value[half:], strict=True)]
    elif name == "pad" and any(value):
        yield [amount for a, b in zip(value[::2], value[1::2], strict=True) for amount in (0, a + b)]
    elif isinstance(value, bool) and name != "training":
        yield not value
    elif name in ("count_include_pad", "ceil_mode", "transA", "transB", "upper", "exclusive", "reverse"):
        yield 1 - value
    elif name in ("diagonal", "shifts") and isinstance(value, int):
        yield value + 1
    elif name in ("alpha", "beta", "negative_slope", "scale", "min_val", "max_val", "min", "max", "value"):
        yield from ([value / 2 or 0.5] if isinstance(value, int | float) else [])
