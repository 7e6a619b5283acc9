"""A recipe for ExecuTorch's XNNPACK back end: as a PT2E quantizer, or as torchao's settings for `8da4w`."""

import dataclasses

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torchao.quantization import FqnToConfig, Int8DynamicActivationIntxWeightConfig, PerAxis, PerGroup
from torchao.quantization.pt2e.quantizer import Quantizer

from driftscope._command import DriftscopeError
from driftscope._diff import File
from driftscope._effects import LAYERS, operand_specs, operator
from driftscope._quantizer import RecipeQuantizer
from driftscope._recipe import Recipe, Settings

__all__ = ["quantizer", "torchao_config"]


def _check(recipe: Recipe, own: Settings, node: Node) -> None:
    weight, is_layer = own["weight"], operator(node) in LAYERS
    problems = {
        "float": own["float"] not in (None, "f32", "float32") and "leave a node in float32, and in no other float type",
        "activation_bits": own["activation_bits"] != 8 and "have 8-bit activations only",
        "activation_symmetric": own["activation_symmetric"] and "have asymmetric activations only",
        "weight": is_layer
        and not (weight["symmetric"] and weight["bits"] in (4, 8))
        and "have symmetric weights of 4 or 8 bits only",
        "granularity": is_layer
        and own["granularity"] == ("tensor" if own.get("dynamic") else "block")
        and "have weight scales by tensor in static layers only, and by block in dynamic ones only",
    }
    for key, problem in problems.items():
        if problem and (key == "float" or not own["float"]):
            raise recipe.refusal(own, key, f"XNNPACK can {problem}, at `{recipe.name(node)}`")


class _XnnpackQuantizer(RecipeQuantizer):
    def configure(self, model: GraphModule) -> None:
        for node in model.graph.nodes:
            if node.op == "call_function":
                _check(self.recipe, self.recipe.of(node), node)
        self.inner.set_global(get_symmetric_quantization_config(is_per_channel=True))
        self.inner.set_filter_function(lambda node: node.op != "call_function" or not self.recipe.of(node)["float"])

    def adjust(self, model: GraphModule) -> None:
        """Its settings go by module, and a recipe's by node."""
        for node in model.graph.nodes:
            own, operands = self.recipe.of(node), operand_specs(node)
            if operator(node) in LAYERS and node.args[1] in operands:
                limit, spec = 2 ** (own["weight"]["bits"] - 1) - 1, operands[node.args[1]]
                if own["granularity"] == "tensor":
                    spec = get_symmetric_quantization_config(is_per_channel=False).weight
                operands[node.args[1]] = dataclasses.replace(spec, quant_min=-limit, quant_max=limit)


def quantizer(recipe: File, program: ExportedProgram, target: str = "xnnpack:8a8w") -> Quantizer:
    """For `prepare_pt2e(program.module(), ...)`."""
    resolved = Recipe(recipe, program, target)
    if resolved.default.get("dynamic"):
        raise resolved.refusal(resolved.default, "weight", "dynamic layers are torchao's; use `torchao_config`")
    return _XnnpackQuantizer(resolved, XNNPACKQuantizer())


def torchao_config(recipe: File, program: ExportedProgram) -> FqnToConfig:
    """For `quantize_(model, ..., filter_fn=None)` of the model that `program` was exported from, at `xnnpack:8da4w`."""
    resolved, configs = Recipe(recipe, program, "xnnpack:8da4w"), {}
    if resolved.scales or resolved.amendments:
        raise DriftscopeError(f"{resolved.path}: torchao has no setting for searched scales or for transforms")
    for number, rule in enumerate(resolved.rules, 1):
        if lost := sorted(rule.keys() & {"min_weight_scale", "mask_value"}):
            raise DriftscopeError(f"{resolved.path}: rule {number}: torchao has no setting for `{lost[0]}`")
    for node in program.graph.nodes:
        own = resolved.nodes.get(node.name, resolved.default)
        weight = operator(node) == "linear" and program.graph_signature.inputs_to_parameters.get(node.args[1].name)
        if weight and not own["float"]:
            _check(resolved, own, node)
            has_blocks = own["granularity"] == "block"
            if not has_blocks or node.args[1].meta["val"].shape[1] % own["block_size"] == 0:
                module = list(node.meta["nn_module_stack"].values())[-1][0]
                configs[module] = Int8DynamicActivationIntxWeightConfig(
                    weight_dtype=torch.int4 if own["weight"]["bits"] == 4 else torch.int8,
                    weight_granularity=PerGroup(own["block_size"]) if has_blocks else PerAxis(0),
                )
    return FqnToConfig(configs)
