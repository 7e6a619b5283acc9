"""Checks that each rule of a recipe shows in what a vendor's quantizer has made of the model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import SharedQuantizationSpec

from driftscope._command import DriftscopeError
from driftscope._recipe import KEYS, Recipe, Settings

ANNOTATION = "quantization_annotation"
LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "convolution", "conv_transpose1d", "conv_transpose2d")
# These have no tensor of their own to quantize.
CASTS = ("to", "_to_copy", "type_as", "clone", "contiguous", "alias", "detach")


def operator(node: Node) -> str:
    return str(node.target).split(".")[1] if str(node.target).startswith("aten.") else ""


def operand_specs(node: Node) -> dict[Node, Any]:
    return node.meta[ANNOTATION].input_qspec_map if ANNOTATION in node.meta else {}


def result_spec(node: Node) -> Any:
    return node.meta[ANNOTATION].output_qspec if ANNOTATION in node.meta else None


def bits_of(spec: Any) -> int | None:
    """The width of the codes, also where they are shared with another tensor."""
    seen = set()
    while isinstance(spec, SharedQuantizationSpec) and (shared := spec.edge_or_node) not in seen:
        seen.add(shared)
        spec = operand_specs(shared[1]).get(shared[0]) if isinstance(shared, tuple) else result_spec(shared)
    if getattr(spec, "quant_max", None) is None:
        return None
    return int(spec.quant_max - spec.quant_min).bit_length()


def _activation_specs(node: Node) -> Iterator[Any]:
    yield result_spec(node)
    yield from (spec for operand, spec in operand_specs(node).items() if operand.op != "get_attr")
    if node.op != "call_function":
        yield from (operand_specs(reader).get(node) for reader in node.users)


def _weight_spec(layer: Node) -> Any:
    return operand_specs(layer).get(layer.args[1])  # type: ignore[arg-type]


def _is_grouped(layer: Node, own: Settings) -> bool:
    by_channel = getattr(_weight_spec(layer), "qscheme", None) in (
        torch.per_channel_symmetric,
        torch.per_channel_affine,
    )
    return bool(by_channel == (own["granularity"] != "tensor"))


# By a field of the settings: whether a node shows it.
SHOWN: dict[str, Callable[[Node, Settings], bool]] = {
    "float": lambda node, own: (result_spec(node) is None) == bool(own["float"]),
    "activation_bits": lambda node, own: own["activation_bits"] in map(bits_of, _activation_specs(node)),
    "weight": lambda node, own: bits_of(_weight_spec(node)) == own["weight"]["bits"],
    "granularity": _is_grouped,
}
# Those that driftscope's own code carries out, and notes in `Recipe.applied`.
APPLIED = ("mask_value", "observer", "percentile", "encoding", "min_weight_scale", "correct_bias")
OF_LAYERS = ("weight", "granularity", "min_weight_scale", "correct_bias")


def _concerns(field: str, node: Node, own: Settings, default: Settings) -> bool:
    if (field in OF_LAYERS and operator(node) not in LAYERS) or operator(node) in CASTS:
        return False
    return bool(own[field] != default[field] and (field in ("float", "mask_value") or not own["float"]))


def check_effects(recipe: Recipe, model: GraphModule) -> None:
    """A setting has taken effect if it shows at one of the nodes for which its rule has the last word."""
    shown: dict[tuple[int, str], bool] = {}
    examples: dict[tuple[int, str], str] = {}
    for node in model.graph.nodes:
        own = recipe.of(node)
        for field in (*SHOWN, *APPLIED):
            if (number := recipe.last_rule(own, field)) and _concerns(field, node, own, recipe.default):
                holds = SHOWN[field](node, own) if field in SHOWN else (number, field) in recipe.applied
                shown[number, field] = shown.get((number, field), False) or holds
                examples.setdefault((number, field), recipe.name(node))
    for number, field in sorted(key for key, holds in shown.items() if not holds):
        key = next(key for key in KEYS.get(field, (field,)) if key in recipe.rules[number - 1])
        raise DriftscopeError(
            f"{recipe.path}: rule {number}: `{key}` has no effect in this quantizer, at `{examples[number, field]}` "
            "or any other of its nodes; select the nodes around it too, or drop the rule"
        )
