"""Mutations of an exported program, in float or after PT2E."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from benches.mutations import Mutation, other_values

aten = torch.ops.aten
Fault = Mutation[ExportedProgram]
OTHER_OPERATORS = {
    "relu": aten.silu.default,
    "silu": aten.gelu.default,
    "gelu": aten.relu.default,
    "sigmoid": aten.hardsigmoid.default,
    "hardsigmoid": aten.sigmoid.default,
    "tanh": aten.sigmoid.default,
    "rsqrt": aten.sqrt.default,
    "add": aten.sub.Tensor,
    "sub": aten.add.Tensor,
}
IDLE = ("to", "dropout", "contiguous", "clone", "alias", "detach", "view", "reshape", "expand", "slice", "type_as")
MOVES = ("transpose", "permute", "cat", "flip", "roll", "slice")


def operator(node: Node) -> str:
    return str(node.target).split(".")[1].strip("_") if isinstance(node.target, torch._ops.OpOverload) else ""


def find(program: ExportedProgram, name: str) -> Node:
    return next(node for node in program.graph.nodes if node.name == name)


def arguments(node: Node) -> dict[str, Any]:
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((each.name for each in schema), node.args, strict=False)) | dict(node.kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in schema}


def set_arguments(name: str, changes: dict[str, Any], program: ExportedProgram) -> None:
    node = find(program, name)
    schema, values = node.target._schema.arguments, arguments(node) | changes  # type: ignore[union-attr]
    node.args = tuple(values[each.name] for each in schema if not each.kwarg_only)
    node.kwargs = {own.name: values[own.name] for own in schema if own.kwarg_only and values[own.name] is not None}


def set_operator(name: str, target: Any, program: ExportedProgram) -> None:
    node = find(program, name)
    node.target, node.args, node.kwargs = target, node.args[: 2 if target._overloadname == "Tensor" else 1], {}


def drop(name: str, program: ExportedProgram) -> None:
    node = find(program, name)
    node.replace_all_uses_with(node.all_input_nodes[0])
    program.graph.erase_node(node)


def double(name: str, program: ExportedProgram) -> None:
    node = find(program, name)
    with program.graph.inserting_after(node):
        again = program.graph.node_copy(node)
    again._rename(f"{name}_again")
    again.meta = copy.copy(node.meta)
    node.replace_all_uses_with(again)
    again.replace_input_with(node.all_input_nodes[0], node)


def change_constant(key: str, change: Any, program: ExportedProgram) -> None:
    old = program.state_dict[key]
    new = change(old.detach()).contiguous()
    program.state_dict[key] = torch.nn.Parameter(new) if isinstance(old, torch.nn.Parameter) else new


def attributes(node: Node) -> Iterator[Fault]:
    op, values, rank = operator(node), arguments(node), node.all_input_nodes[0].meta["val"].dim()
    changes = [{name: new} for name, old in values.items() for new in other_values(name, old, rank) if new != old]
    if op.startswith("conv") and "dilation" in values and any(values["padding"]):
        changes.append({name: [2 * each for each in values[name]] for name in ("dilation", "padding")})
    if op.endswith("pool2d") and values.get("padding") and any(values["padding"]):
        changes.append({"kernel_size": [each + 2 for each in values["kernel_size"]], "padding": [2, 2]})
    if op == "scaled_dot_product_attention" and values["scale"] is None:
        changes.append({"scale": 1.0})
    for change in changes:
        whats: tuple[str, ...] = ("attribute", "order") if op in MOVES else ("attribute",)
        # Without its mask, or with a factor on one operand, an operator is as truly one with other nodes.
        whats += {"is_causal": ("missing-node", "extra-node"), "alpha": ("extra-node",)}.get(next(iter(change)), ())
        # An extra node lies between two, and may be reported at either.
        names = (node.name, node.all_input_nodes[-1].name) if "alpha" in change else (node.name,)
        yield Mutation(f"{op} {next(iter(change))}", names, whats, partial(set_arguments, node.name, change))
    if isinstance(values.get("other"), float):
        change = {"other": 1e-2 if values["other"] < 1e-4 else 2 * values["other"]}
        yield Mutation(
            f"{op} number", (node.name,), ("constant", "attribute"), partial(set_arguments, node.name, change)
        )


def constants(program: ExportedProgram, node: Node) -> Iterator[Fault]:
    signature = program.graph_signature
    keys = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    for operand in node.all_input_nodes[1:]:
        is_codes = operator(operand).startswith("dequantize")
        stored = operand.all_input_nodes[0] if is_codes else operand
        if keys.get(stored.name) not in program.state_dict or len(stored.users) > 1:
            continue
        shape, names = stored.meta["val"].shape, (node.name, stored.name, operand.name)
        # Codes that move to another channel get its scale, and are then other values.
        changes = {"reversed": lambda each: each.flip(-1)} if len(shape) > 1 or not is_codes else {}
        if len(shape) > 1 and shape[-1] == shape[-2] > 1 and not (is_codes and len(shape) == 2):
            changes["transposed"] = lambda each: each.transpose(-1, -2)
        if not is_codes:
            changes["rolled"] = lambda each: each.roll(1, 0)
        for sort, change in changes.items():
            mutate = partial(change_constant, keys[stored.name], change)
            yield Mutation(f"constant {sort}", names, ("order", "constant"), mutate)


def encodings(node: Node) -> Iterator[Fault]:
    """The codes are read with another encoding than they are written with."""
    values, writer = arguments(node), node.all_input_nodes[0]
    names = (node.name, writer.name, *(each.name for each in (*writer.all_input_nodes[:1], *node.users)))
    zero_point = values["zero_point"] + (20 if values["zero_point"] < 0 else -20)
    for change in ({"scale": 2 * values["scale"]}, {"zero_point": zero_point}):
        sort = f"encoding {next(iter(change))}"
        yield Mutation(sort, names, ("encoding",), partial(set_arguments, node.name, change))


def mutations(program: ExportedProgram) -> Iterator[Fault]:
    for node in program.graph.nodes:
        op, result = operator(node), node.meta.get("val")
        if not op or not isinstance(result, torch.Tensor) or not result.is_floating_point() or not node.all_input_nodes:
            continue
        first = node.all_input_nodes[0].meta.get("val")
        # A lowering leaves the output's encoding to its caller.
        if op == "dequantize_per_tensor" and all(user.op != "output" for user in node.users):
            yield from encodings(node)
        if "quantize" in op or op in IDLE or not isinstance(first, torch.Tensor):
            continue
        yield from attributes(node)
        yield from constants(program, node)
        if op in OTHER_OPERATORS and not isinstance(arguments(node).get("other"), int | float):
            mutate = partial(set_operator, node.name, OTHER_OPERATORS[op])
            yield Mutation(f"{op} replaced", (node.name,), ("operator",), mutate)
        if first.shape == result.shape and all(user.op != "output" for user in node.users):
            also = ("order",) if op in MOVES else ()
            yield Mutation(f"{op} dropped", (node.name,), ("missing-node", *also), partial(drop, node.name))
            names = (node.name, f"{node.name}_again")
            yield Mutation(f"{op} doubled", names, ("extra-node", *also), partial(double, node.name))


class Recorder(torch.fx.Interpreter):
    """Runs a program as it stands, and keeps each operator's result. A result of another shape is an error."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program.graph_module, graph=program.graph)
        self.program = program
        self.tensors: dict[str, torch.Tensor] = {}

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if node.op == "call_function" and isinstance(result, torch.Tensor):
            if result.shape != node.meta["val"].shape:
                raise ValueError(f"{node.name} has another shape")
            self.tensors[node.name] = result.clone()
        return result

    def result(self, sample: torch.Tensor) -> torch.Tensor:
        return self.run(*self.program._graph_module_flat_inputs((sample,), {}))[-1]
