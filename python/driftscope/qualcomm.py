"""A recipe as a PT2E quantizer for ExecuTorch's Qualcomm back end."""

import dataclasses
import functools

import torch
from executorch.backends.qualcomm.quantizer.custom_annotation import annotate_kv_8bit
from executorch.backends.qualcomm.quantizer.quantizer import ModuleQConfig, QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import QuantizationSpec, Quantizer

from driftscope._command import DriftscopeError
from driftscope._diff import File
from driftscope._effects import ANNOTATION, LAYERS, operator
from driftscope._quantizer import OBSERVERS, RecipeQuantizer
from driftscope._recipe import Recipe

__all__ = ["quantizer"]

PRODUCTS = ("matmul", "bmm", "mm", "layer_norm", "rms_norm")
# What the flow does whatever its quantizer is told.
FIXED_OPTIONS = {"recompose_norms": True, "masked_softmax": False}


class _QualcommQuantizer(RecipeQuantizer):
    def block(self, node: Node) -> tuple[int, ...] | None:
        own = self.recipe.of(node)
        if operator(node) not in LAYERS or "transpose" in operator(node) or own["granularity"] != "block":
            return None
        shape = node.args[1].meta["val"].shape
        return (1, own["block_size"], *[1] * (len(shape) - 2)) if shape[1] % own["block_size"] == 0 else None

    def choice(self, node: Node) -> tuple[QuantDtype, str | None, bool]:
        own, is_layer = self.recipe.of(node), operator(node) in LAYERS
        scheme = f"{own['activation_bits']}a{own['weight']['bits'] if is_layer else 8}w" + (
            "_block" if self.block(node) else ""
        )
        if not hasattr(QuantDtype, f"use_{scheme}") or (is_layer and not own["weight"]["symmetric"]):
            weights = "" if own["weight"]["symmetric"] else " with asymmetric weights"
            problem = f"Qualcomm's quantizer has no scheme {scheme}{weights}"
            raise self.recipe.refusal(own, "weight", f"{problem}, at `{self.recipe.name(node)}`")
        if own["activation_symmetric"] and own["activation_bits"] == 16:
            raise self.recipe.refusal(
                own, "activation_symmetric", "Qualcomm's quantizer has no symmetric 16-bit activations"
            )
        return QuantDtype[f"use_{scheme}"], own["granularity"], bool(own["activation_symmetric"])

    def configure(self, model: GraphModule) -> None:
        nodes = [node for node in model.graph.nodes if node.op == "call_function"]
        choices = {node: self.choice(node) for node in nodes if not self.recipe.of(node)["float"]}

        def config(scheme: QuantDtype, granularity: str | None, symmetric: bool) -> ModuleQConfig:
            return ModuleQConfig(
                scheme,
                is_conv_per_channel=granularity != "tensor",
                is_linear_per_channel=granularity in ("channel", "block"),
                act_observer=OBSERVERS[self.recipe.default["observer"]],
                act_symmetric=symmetric,
            )

        is_chosen = [
            functools.partial(lambda own, node: choices.get(node) == own, own) for own in set(choices.values())
        ]
        self.inner.set_submodule_qconfig_list(
            list(zip(is_chosen, (config(*own) for own in set(choices.values())), strict=True))
        )
        self.inner.add_discard_nodes([node.name for node in nodes if node not in choices])
        self.inner.set_block_size_map({node.name: block for node in choices if (block := self.block(node))})

    def adjust(self, model: GraphModule) -> None:
        for node in model.graph.nodes:
            own = self.recipe.of(node)
            if own["second_operand_bits"] and operator(node) in PRODUCTS and ANNOTATION in node.meta:
                operands, limit = node.meta[ANNOTATION].input_qspec_map, 2 ** (own["second_operand_bits"] - 1) - 1
                second = node.args[2 if operator(node).endswith("norm") else 1]
                if (
                    isinstance(spec := operands.get(second), QuantizationSpec)
                    and own["second_operand_bits"] != own["activation_bits"]
                ):
                    dtype = torch.int8 if limit == 127 else torch.int16
                    operands[second] = dataclasses.replace(
                        spec, dtype=dtype, quant_min=-limit, quant_max=limit, qscheme=torch.per_tensor_symmetric
                    )


def quantizer(recipe: File, program: ExportedProgram, target: str, soc: str = "SM8650") -> Quantizer:
    """For `prepare_pt2e(program.module(), ...)`. `target` is that of the recipe, such as `htp:16a4w-block`."""
    resolved, inner = Recipe(recipe, program, target), QnnQuantizer(soc_model=QcomChipset[soc])
    for key, value in FIXED_OPTIONS.items():
        if resolved.options.get(key, value) != value:
            raise DriftscopeError(f"{recipe}: [options]: a quantizer cannot set `{key}`; make that change in the model")
    if resolved.options.get("kv_8bit"):
        inner.add_custom_quant_annotations([annotate_kv_8bit])
    return _QualcommQuantizer(resolved, inner)
