"""Mutations of an ONNX model, in float or QDQ."""

import ast
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper

from benches.mutations import Mutation, other_values

Fault = Mutation[ModelProto]
OTHER_OPERATORS = {
    "Relu": "Softplus",
    "Sigmoid": "HardSigmoid",
    "Gelu": "Relu",
    "Tanh": "Sigmoid",
    "Add": "Sub",
    "Sub": "Add",
    "Softmax": "LogSoftmax",
    "ReduceMean": "ReduceMax",
    "MaxPool": "AveragePool",
}
IDLE = ("Cast", "Identity", "Reshape", "Expand", "Slice", "QuantizeLinear", "DequantizeLinear", "Constant", "Where")
MOVES = ("Transpose", "Concat", "DepthToSpace")


def find(model: ModelProto, name: str) -> NodeProto:
    return next(node for node in model.graph.node if node.name == name)


def sources(path: Path) -> dict[str, str]:
    """For each node, the node of the program that PyTorch's exporter made it from."""
    nodes = onnx.load(path, load_external_data=False).graph.node
    scopes = {node.name: own.value for node in nodes for own in node.metadata_props if own.key.endswith("name_scopes")}
    return {name: ast.literal_eval(written)[-1] for name, written in scopes.items()}


def attribute_values(model: ModelProto, node: NodeProto) -> dict[str, Any]:
    opset = next(each.version for each in model.opset_import if not each.domain)
    defaults = [each.default_value for each in onnx.defs.get_schema(node.op_type, opset).attributes.values()]
    values = {each.name: helper.get_attribute_value(each) for each in [*defaults, *node.attribute] if each.name}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def set_attributes(name: str, changes: dict[str, Any], model: ModelProto) -> None:
    node = find(model, name)
    kept = [each for each in node.attribute if each.name not in changes]
    node.ClearField("attribute")
    node.attribute.extend(kept + [helper.make_attribute(*change) for change in changes.items()])


def set_operator(name: str, op: str, model: ModelProto) -> None:
    node = find(model, name)
    kept = [each for each in node.attribute if each.name in onnx.defs.get_schema(op).attributes]
    node.op_type = op
    node.ClearField("attribute")
    node.attribute.extend(kept)


def drop(name: str, model: ModelProto) -> None:
    node = find(model, name)
    for reader in model.graph.node:
        reader.input[:] = [node.input[0] if each == node.output[0] else each for each in reader.input]
    model.graph.node.remove(node)


def double(name: str, model: ModelProto) -> None:
    node, again = find(model, name), NodeProto()
    again.CopyFrom(node)
    node.output[0] = again.input[0] = f"{node.output[0]}_once"
    again.name = f"{name}_again"
    model.graph.node.insert(list(model.graph.node).index(node) + 1, again)


def change_constant(name: str, position: int, change: Callable[[np.ndarray], Any], model: ModelProto) -> None:
    """For this node alone, since exporters share constants."""
    node = find(model, name)
    old = numpy_helper.to_array(next(each for each in model.graph.initializer if each.name == node.input[position]))
    node.input[position] += "_changed"
    model.graph.initializer.append(numpy_helper.from_array(np.array(change(old), old.dtype), node.input[position]))


def attributes(model: ModelProto, node: NodeProto, rank: int) -> Iterator[Fault]:
    values = attribute_values(model, node)
    changes = [{name: new} for name, old in values.items() for new in other_values(name, old, rank) if new != old]
    if node.op_type == "Conv" and any(values.get("pads", [])):
        changes.append({name: [2 * each for each in values[name]] for name in ("dilations", "pads")})
    if node.op_type.endswith("Pool") and any(values.get("pads", [])):
        changes.append(
            {name: [each + more for each in values[name]] for name, more in (("kernel_shape", 2), ("pads", 1))}
        )
    for change in changes:
        whats = ("attribute", "order") if node.op_type in MOVES else ("attribute",)
        mutate = partial(set_attributes, node.name, change)
        yield Mutation(f"{node.op_type} {next(iter(change))}", (node.name,), whats, mutate)


def constants(node: NodeProto, shapes: dict[str, tuple[int, ...]], makers: dict[str, NodeProto]) -> Iterator[Fault]:
    for position, operand in enumerate(node.input):
        maker = makers.get(operand)
        is_codes = maker is not None and maker.op_type == "DequantizeLinear"
        reader, at = (maker, 0) if maker and is_codes else (node, position)
        shape = shapes.get(reader.input[at])
        if shape is None or node.op_type not in ("Conv", "Gemm", "MatMul", "LayerNormalization", "Mul", "Add"):
            continue
        changes: dict[str, Callable[[np.ndarray], Any]] = {}
        if (len(shape) > 1 and shape[-1] > 1 and not is_codes) or len(shape) > 2:
            changes["reversed"] = lambda each: each[..., ::-1]
        if len(shape) > 1 and shape[-1] == shape[-2] > 1 and not (is_codes and len(shape) == 2):
            changes["transposed"] = lambda each: each.swapaxes(-1, -2)
        if shape and shape[0] > 1 and not is_codes:
            changes["rolled"] = lambda each: np.roll(each, 1, 0)
        if not shape and not is_codes:
            changes["doubled"] = lambda each: 2 * each
        names = (node.name, reader.name, reader.input[at], f"{reader.input[at]}_changed")
        for sort, change in changes.items():
            whats = ("order", "constant") if shape else ("constant", "attribute")
            yield Mutation(f"constant {sort}", names, whats, partial(change_constant, reader.name, at, change))


def encodings(model: ModelProto, node: NodeProto, makers: dict[str, NodeProto]) -> Iterator[Fault]:
    """The codes are read with another encoding than they are written with."""
    writer = makers.get(node.input[0])
    source = makers.get(writer.input[0]) if writer else None
    readers = [each for each in model.graph.node if node.output[0] in each.input]
    names = (node.name, *node.input[:1], *(each.name for each in (writer, source, *readers) if each))
    yield Mutation("encoding scale", names, ("encoding",), partial(change_constant, node.name, 1, lambda old: 2 * old))
    moved = partial(change_constant, node.name, 2, lambda old: np.where(old > 60, old - 20, old + 20))
    yield Mutation("encoding zero_point", names, ("encoding",), moved)


def mutations(model: ModelProto) -> Iterator[Fault]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    stored = {each.name: tuple(each.dims) for each in graph.initializer if each.data_type != onnx.TensorProto.INT64}
    types = {each.name: each.type.tensor_type for each in (*graph.input, *graph.value_info)}
    makers = {node.output[0]: node for node in graph.node}
    for node in graph.node:
        if node.op_type == "DequantizeLinear":
            yield from encodings(model, node, makers)
        if node.op_type in IDLE or node.output[0] not in types or not node.input:
            continue
        yield from constants(node, stored, makers)
        own, first = types[node.output[0]], types.get(node.input[0])
        if first is None or own.elem_type != onnx.TensorProto.FLOAT:
            continue
        yield from attributes(model, node, len(first.shape.dim))
        if node.op_type in OTHER_OPERATORS:
            mutate = partial(set_operator, node.name, OTHER_OPERATORS[node.op_type])
            yield Mutation(f"{node.op_type} replaced", (node.name,), ("operator",), mutate)
        if own == first and node.input[0] not in stored:
            also = ("order",) if node.op_type in MOVES else ()
            yield Mutation(f"{node.op_type} dropped", (node.name,), ("missing-node", *also), partial(drop, node.name))
            names = (node.name, f"{node.name}_again")
            yield Mutation(f"{node.op_type} doubled", names, ("extra-node", *also), partial(double, node.name))
