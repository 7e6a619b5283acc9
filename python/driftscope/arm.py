"""A recipe as a PT2E quantizer for ExecuTorch's Arm back end."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from executorch.backends.arm import quantizer as arm
from executorch.backends.arm.quantizer.arm_quantizer_utils import NodeFinder
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import Quantizer, SharedQuantizationSpec

from driftscope._diff import File
from driftscope._effects import ANNOTATION, LAYERS, bits_of, operand_specs, operator, result_spec
from driftscope._quantizer import RecipeQuantizer
from driftscope._recipe import Recipe, Settings

__all__ = ["quantizer"]

# Activation bits, weight bits and whether weights are by channel, or none for float.
Choice = tuple[int, int, bool] | None


class _Chosen(NodeFinder):
    def __init__(self, owner: "_ArmQuantizer", choice: Choice) -> None:
        self.owner, self.choice = owner, choice

    def find_nodes(self, model: GraphModule) -> Iterator[Node]:
        return (
            node for node in model.graph.nodes if node.op == "call_function" and self.owner.choice(node) == self.choice
        )


def _config(choice: Choice) -> Any:
    if choice is None:
        return None
    activation_bits, weight_bits, by_channel = choice
    make = (
        arm.get_symmetric_quantization_config if activation_bits == 8 else arm.get_symmetric_a16w8_quantization_config
    )
    limit = 2 ** (weight_bits - 1) - 1
    return make(is_per_channel=by_channel, weight_qmin=-limit, weight_qmax=limit)


class _ArmQuantizer(RecipeQuantizer):
    def __init__(self, recipe: Recipe, compile_spec: Any) -> None:
        super().__init__(recipe, arm.TOSAQuantizer(compile_spec))
        self.spec, self.known = compile_spec.tosa_spec, set[Choice]()

    def check(self, own: Settings, node: Node) -> None:
        is_layer, bits, weight = operator(node) in LAYERS, own["activation_bits"], own["weight"]
        is_product = is_layer or operator(node) in ("matmul", "bmm", "mm", "scaled_dot_product_attention")
        problems = {
            "float": own["float"] not in (None, "f32", "float32")
            and "leave a node in float32, and in no other float type",
            "activation_bits": bits == 16
            and not self.spec.support_extension("int16")
            and "have 16 bits only with +int16 in the compile spec",
            "activation_symmetric": own["activation_symmetric"] == (bits == 8)
            and "have asymmetric 8-bit or symmetric 16-bit activations only",
            "second_operand_bits": is_product
            and own["second_operand_bits"] not in (None, bits)
            and "give both operands the same width only",
            "weight": is_layer
            and not (weight["symmetric"] and weight["bits"] <= 8)
            and "have symmetric weights of up to 8 bits only",
            "granularity": is_layer
            and own["granularity"] == "block"
            and "have weight scales by tensor or by channel only",
        }
        for key, problem in problems.items():
            if problem and (key == "float" or not own["float"]):
                raise self.recipe.refusal(own, key, f"Arm's quantizer can {problem}, at `{self.recipe.name(node)}`")

    def choice(self, node: Node) -> Choice:
        own = self.recipe.of(node)
        weights = (own["weight"]["bits"], own["granularity"] != "tensor") if operator(node) in LAYERS else (8, True)
        return None if own["float"] else (own["activation_bits"], *weights)

    def configure(self, model: GraphModule) -> None:
        nodes = [node for node in model.graph.nodes if node.op == "call_function"]
        for node in nodes:
            self.check(self.recipe.of(node), node)
        # The commonest is the global setting, which Arm's rewrites and shared encodings go by.
        for choice, _ in Counter(map(self.choice, nodes)).most_common():
            if not self.known:
                self.inner.set_global(_config(choice))
            elif choice not in self.known:
                self.inner.set_node_finder(_config(choice), _Chosen(self, choice))
            self.known.add(choice)

    def adjust(self, model: GraphModule) -> None:
        """A node that shares an encoding has its neighbours' width whatever it is told. A wider one gets its own."""
        for node in model.graph.nodes:
            choice = self.choice(node)
            if choice and isinstance(result_spec(node), SharedQuantizationSpec):
                operands = operand_specs(node)
                if operands and choice[0] > (bits_of(result_spec(node)) or 0):
                    first = next(iter(operands))
                    is_wide = bits_of(result_spec(first)) == choice[0]
                    shared = SharedQuantizationSpec((first, node))
                    operands.update(dict.fromkeys(operands, shared))
                    operands[first] = SharedQuantizationSpec(first) if is_wide else _config(choice).input_activation
                    node.meta[ANNOTATION].output_qspec = shared


def quantizer(recipe: File, program: ExportedProgram, target: str, compile_spec: Any) -> Quantizer:
    """For `prepare_pt2e(program.module(), ...)`. `target` is that of the recipe, such as `tosa:8a8w`."""
    return _ArmQuantizer(Recipe(recipe, program, target), compile_spec)
