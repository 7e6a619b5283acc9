"""Repeats on a module the amendments that the command has worked out for a recipe's transforms."""

import copy
import functools
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from driftscope._command import DriftscopeError
from driftscope._effects import LAYERS, operator
from driftscope._recipe import TAG, Recipe

SAME_DB = 80
# Where each norm has its epsilon among its arguments. In one that is spelled out, the sum has it.
EPSILONS = {"layer_norm": 4, "native_layer_norm": 4, "rms_norm": 3}
Step = tuple[str, int, int | None]


def _stored(node: Node) -> Any:
    """The value of a node that depends on no input."""
    if node.op == "get_attr":
        return functools.reduce(getattr, str(node.target).split("."), node.graph.owning_module).detach()
    return node.target(*map_arg(node.args, _stored), **map_arg(node.kwargs, _stored))  # type: ignore[operator]


def _along(vector: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    return vector.reshape([-1 if own == axis else 1 for own in range(rank)]) if vector.dim() else vector


class _Amender:
    def __init__(self, recipe: Recipe, model: GraphModule) -> None:
        self.recipe, self.model = recipe, model
        self.nodes = {recipe.name(node): node for node in model.graph.nodes if recipe.name(node)}

    def find(self, name: str) -> Node:
        """`prepare_pt2e` folds batch norms before a quantizer sees the graph, so a layer may stand for one."""
        if name not in self.nodes and name not in self.recipe.folded_into:
            problem = f"the module has no node `{name}`; prepare `program.module()` of the program that was given"
            raise DriftscopeError(f"{self.recipe.path}: {problem}")
        return self.nodes[name] if name in self.nodes else self.find(self.recipe.folded_into[name])

    def stepped(self, tensor: torch.Tensor, steps: list[Step]) -> torch.Tensor:
        values = tensor.float()
        for kind, axis, number in steps:
            if number is None:
                values = torch.ones_like(values)
            elif kind == "multiply":
                values = values * _along(self.recipe.tensors[number], axis, values.dim())
            else:
                matrix, last = self.recipe.tensors[number], values.movedim(axis, -1)
                values = (last.reshape(-1, len(matrix)) @ matrix).reshape(last.shape).movedim(-1, axis)
        return values.to(tensor.dtype).contiguous()

    def store(self, name: str, tensor: torch.Tensor, like: Node, before: Node) -> Node:
        """A new stored tensor, which follows the rules for `like`."""
        attribute = f"{name}_{len(self.nodes)}"
        is_parameter = like.op == "get_attr" and like.target in dict(
            self.model.named_parameters(remove_duplicate=False)
        )
        if is_parameter:
            self.model.register_parameter(attribute, torch.nn.Parameter(tensor, requires_grad=False))
        else:
            self.model.register_buffer(attribute, tensor)
        with self.model.graph.inserting_before(before):
            node = self.nodes[name] = self.model.graph.get_attr(attribute)
        node.meta = self.meta(like, like.meta["val"].fake_mode.from_tensor(tensor, static_shapes=True))
        return node

    def meta(self, like: Node, value: Any) -> dict[str, Any]:
        kept = {key: like.meta[key] for key in ("nn_module_stack", "stack_trace") if key in like.meta}
        return kept | {"val": value, "custom": {TAG: self.recipe.name(like)}}

    def restore(self, name: str, reader: Node, operand: Node, steps: list[Step]) -> None:
        reader.replace_input_with(operand, self.store(name, self.stepped(_stored(operand), steps), operand, reader))

    def amend_stored(self, name: str, operand: str, reader: str, steps: list[Step]) -> None:
        if reader in self.nodes:
            self.restore(name, self.nodes[reader], self.find(operand), steps)
        elif operand in self.recipe.gains:
            # A folded batch norm's factors are those of its layer's weights and bias.
            layer = self.find(reader)
            self.recipe.gains.add(name)
            for at, stored in enumerate(layer.all_input_nodes[1:]):
                axis = int(at == 0 and "transpose" in operator(layer))
                self.restore(f"{name}_{at}", layer, stored, [(kind, axis, number) for kind, _, number in steps])

    def multiply(self, name: str, operand: str, readers: list[str], owner: str, steps: list[Step]) -> None:
        x, nodes = self.find(operand), [self.find(reader) for reader in readers]
        first, factors = min(nodes), torch.ones((), dtype=x.meta["val"].dtype)
        if any(self.recipe.tensors[number or 0].dim() for *_, number in steps):
            factors = factors.reshape([1] * x.meta["val"].dim())
        with self.model.graph.inserting_before(first):
            product = self.nodes[name] = self.model.graph.call_function(torch.ops.aten.mul.Tensor)
        product.meta = self.meta(self.find(owner), x.meta["val"])
        product.args = (x, self.store(f"{name}_factors", self.stepped(factors, steps), product, product))
        for node in nodes:
            node.replace_input_with(x, product)

    def set_epsilon(self, norm: Node, epsilon: float) -> None:
        if operator(norm) not in EPSILONS:
            is_first = isinstance(norm.args[0], Node) and norm.args[0].meta["val"].dim() == 0
            norm.args = (norm.args[int(is_first)], epsilon)
            return
        at = EPSILONS[operator(norm)]
        arguments: list[Any] = [*norm.args, *[None] * (at + 1 - len(norm.args))]
        arguments[at] = epsilon
        norm.args, norm.kwargs = tuple(arguments), {key: own for key, own in norm.kwargs.items() if key != "eps"}

    def finish(self) -> None:
        for node in list(self.model.graph.nodes):
            if node.op == "get_attr" and not node.users:
                self.model.graph.erase_node(node)
        self.model.recompile()


def amend(recipe: Recipe, model: GraphModule) -> None:
    """For a model that `recipe` has marked."""
    amender = _Amender(recipe, model)
    for own in recipe.amendments:
        name, operand, readers, steps = own["name"], own["operand"], own["readers"], own["steps"]
        if own["owner"]:
            amender.multiply(name, operand, readers, own["owner"], steps)
        else:
            amender.amend_stored(name, operand, readers[0], steps)
    for name, epsilon in recipe.epsilons.items():
        amender.set_epsilon(amender.find(name), epsilon)
    amender.finish()


def correct_biases(recipe: Recipe, model: GraphModule) -> None:
    amender = _Amender(recipe, model)
    for layer in list(model.graph.nodes):
        bias = layer.args[2] if operator(layer) in LAYERS and len(layer.args) > 2 else None
        if isinstance(bias, Node) and recipe.of(layer)["correct_bias"]:
            name = recipe.name(layer)
            if (correction := recipe.scales.get(f"{name}/correct_bias/{len(values := _stored(bias))}")) is not None:
                layer.replace_input_with(bias, amender.store(f"{name}_bias", values + correction, bias, layer))
                recipe.note_applied(recipe.of(layer), "correct_bias")
    amender.finish()


def check_same(recipe: Recipe, original: torch.nn.Module, model: torch.nn.Module) -> None:
    if recipe.program.example_inputs is None:
        raise DriftscopeError("the program has no example inputs to check the transforms on; export it again")
    arguments, keywords = recipe.program.example_inputs
    with torch.no_grad():
        # Copies, since a run may write to a model's buffers.
        both = [copy.deepcopy(own)(*arguments, **keywords) for own in (original, model)]
    for expected, got in zip(*map(tree_leaves, both), strict=True):
        if isinstance(expected, torch.Tensor) and expected.is_floating_point():
            finite = expected.isfinite()
            signal, noise = (own[finite].double().square().sum() for own in (expected, expected - got))
            if not noise <= signal * 10 ** (-SAME_DB / 10):
                raise DriftscopeError(f"{recipe.path}: with its transforms the model agrees to less than {SAME_DB} dB")
