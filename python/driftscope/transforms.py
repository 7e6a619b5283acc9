"""Makes the changes of a recipe that leave a model's float function as it is."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from driftscope._command import DriftscopeError
from driftscope._diff import File
from driftscope._effects import CASTS, operator
from driftscope._recipe import Recipe

__all__ = ["transformed"]

SAME_DB = 80
# Where each whole norm has its epsilon, and the default.
EPSILONS = {"layer_norm": (4, 1e-5), "native_layer_norm": (4, 1e-5), "rms_norm": (3, torch.finfo(torch.float32).eps)}


def _scaled(x: Node, reader: Node, factor: float) -> Node:
    with reader.graph.inserting_before(reader):
        product = reader.graph.call_function(torch.ops.aten.mul.Tensor, (x, factor))
    product.meta = reader.meta | {"val": x.meta["val"]}
    return product


def _rescale_whole(norm: Node, factor: float) -> None:
    at, default = EPSILONS[operator(norm)]
    arguments: list[Any] = [*norm.args, *[None] * (at + 1 - len(norm.args))]
    epsilon = norm.kwargs.get("eps", arguments[at])
    arguments[0] = _scaled(arguments[0], norm, factor)
    arguments[at] = (default if epsilon is None else epsilon) * factor**2  # type: ignore[operator]
    norm.args, norm.kwargs = tuple(arguments), {key: own for key, own in norm.kwargs.items() if key != "eps"}


def _reader(node: Node | None, is_wanted: Callable[[Node], bool]) -> Node | None:
    for reader in node.users if node else ():
        if found := (_reader(reader, is_wanted) if operator(reader) in CASTS else is_wanted(reader) and reader):
            return found
    return None


def _source(node: Node) -> Node:
    return _source(node.all_input_nodes[0]) if operator(node) in CASTS else node


def _rescale_spelled_out(square: Node, factor: float) -> bool:
    """Says whether this is the square of a norm."""

    def is_one_of(*names: str) -> Callable[[Node], bool]:
        return lambda node: operator(node).strip("_") in names

    total = _reader(_reader(square, is_one_of("mean")), is_one_of("add"))
    last = _reader(_reader(total, is_one_of("rsqrt", "sqrt", "pow")), is_one_of("mul", "div"))
    if not (total and last and len(square.all_input_nodes) == 1 and isinstance(epsilon := total.args[1], float)):
        return False
    (x,) = square.all_input_nodes
    again = [operand for operand in last.all_input_nodes if _source(operand) is _source(x)]
    if not again:
        return False
    scaled = _scaled(x, square, factor)
    square.replace_input_with(x, scaled)
    last.replace_input_with(again[0], scaled if again[0] is x else _scaled(again[0], last, factor))
    total.update_arg(1, epsilon * factor**2)
    return True


def rescale_norms(recipe: Recipe, model: GraphModule) -> None:
    """For a model that `recipe` has marked."""
    for node in list(model.graph.nodes):
        if factor := (own := recipe.of(node))["norm_scale"]:
            if operator(node) in EPSILONS:
                _rescale_whole(node, factor)
            elif not (operator(node) in ("pow", "mul", "square") and _rescale_spelled_out(node, factor)):
                continue
            recipe.note_applied(own, "norm_scale")
    model.recompile()
    wanted = {recipe.last_rule(own, "norm_scale") for own in recipe.nodes.values() if own["norm_scale"]}
    for number in sorted(number for number in wanted if number and (number, "norm_scale") not in recipe.applied):
        raise DriftscopeError(f"{recipe.path}: rule {number}: `norm_scale` finds no norm in this module")


def transformed(recipe: File, program: ExportedProgram, target: str) -> GraphModule:
    """`program.module()` with the recipe's transforms, checked against the program on its example inputs."""
    resolved, model = Recipe(recipe, program, target), copy.deepcopy(program).module()
    resolved.mark(model)
    rescale_norms(resolved, model)
    if program.example_inputs is None:
        raise DriftscopeError("the program has no example inputs to check the transforms on; export it again")
    arguments, keywords = program.example_inputs
    with torch.no_grad():
        # Copies, since a run may write to a model's buffers.
        both = [copy.deepcopy(own)(*arguments, **keywords) for own in (program.module(), model)]
    for expected, got in zip(*map(tree_leaves, both), strict=True):
        if isinstance(expected, torch.Tensor) and expected.is_floating_point():
            finite = expected.isfinite()
            signal, noise = (own[finite].double().square().sum() for own in (expected, expected - got))
            if not noise <= signal * 10 ** (-SAME_DB / 10):
                raise DriftscopeError(f"{recipe}: with its transforms the model agrees to less than {SAME_DB} dB")
    return model
