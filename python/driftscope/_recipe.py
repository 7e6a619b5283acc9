"""What a recipe sets for each node of a program. The command resolves the rules, so both agree on what they select."""

import json
import struct
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from driftscope._command import DriftscopeError, run
from driftscope._diff import File, saved_model

Settings = dict[str, Any]
# By a field of the settings: the keys of a rule that set it.
KEYS = {
    "float": ("float", "scheme", "split_output"),
    "activation_bits": ("activation_bits", "scheme"),
    "weight": ("weight_bits", "weight_symmetric", "scheme"),
    "granularity": ("granularity", "block_size", "scheme"),
}
MASK_THRESHOLD = -255.0
TAG = "driftscope_node"


def read_scales(path: Path) -> dict[str, torch.Tensor]:
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    places = {key: own["data_offsets"] for key, own in json.loads(data[8:start]).items() if key != "__metadata__"}
    return {
        key: torch.frombuffer(bytearray(data[start + a : start + b]), dtype=torch.float32)
        for key, (a, b) in places.items()
    }


def _gives_floats(node: Node) -> bool:
    return isinstance(result := node.meta.get("val"), torch.Tensor) and result.is_floating_point()


def _is_mask(argument: object) -> bool:
    """`masked_fill(mask, -10000)` has an integer."""
    return isinstance(argument, int | float) and argument <= MASK_THRESHOLD


class Recipe:
    def __init__(self, path: File, program: ExportedProgram, target: str) -> None:
        self.path, self.program = Path(path), program
        with tempfile.TemporaryDirectory() as scratch:
            model, out = saved_model(program, None, Path(scratch, "model.pt2")), Path(scratch, "settings.json")
            run("export", model, f"--target={target}", f"--recipe={self.path}", f"--settings={out}")
            resolved = json.loads(out.read_text(encoding="utf-8"))
        text = tomllib.loads(self.path.read_text(encoding="utf-8-sig"))
        self.rules: list[dict[str, Any]] = text.get("rule", [])
        self.options = {key: value for key, value in resolved["options"].items() if value is not None}
        self.default: Settings = resolved["default"] | {"rules": []}
        self.nodes: dict[str, Settings] = resolved["nodes"]
        self.scales = read_scales(self.path.with_name(text["scales"])) if "scales" in text else {}
        # In a module, a parameter or a buffer goes by its path.
        self.stored = {spec.target: spec.arg.name for spec in program.graph_signature.input_specs if spec.target}
        self.names = {node.name for node in program.graph.nodes}
        self.operands = {
            node.name: {operand.name for operand in node.all_input_nodes if operand.op == "call_function"}
            for node in program.graph.nodes
        }
        self.amendments: list[dict[str, Any]] = resolved["amendments"]
        self.epsilons: dict[str, float] = resolved["epsilons"]
        self.tensors = [torch.tensor(own["values"]).reshape(own["shape"]) for own in resolved["tensors"]]
        norms = [node for node in program.graph.nodes if "batch_norm" in node.name and node.op == "call_function"]
        picks = [reader for node in norms for reader in node.users if reader.name.startswith("getitem")]
        # By a batch norm, or what picks its result: the node that stands for it once it is folded.
        self.folded_into = {node.name: node.all_input_nodes[0].name for node in (*norms, *picks)}
        self.gains = {node.all_input_nodes[1].name for node in norms}
        # The rules' numbers, each with a field of the settings that was carried out.
        self.applied: set[tuple[int, str]] = set()

    def last_rule(self, settings: Settings, field: str) -> int | None:
        """The number of the last rule that sets this."""
        keys = KEYS.get(field, (field,))
        numbers = [number for number in settings["rules"] if any(own in self.rules[number - 1] for own in keys)]
        return int(numbers[-1]) if numbers else None

    def refusal(self, settings: Settings, field: str, problem: str) -> DriftscopeError:
        number = self.last_rule(settings, field)
        return DriftscopeError(f"{self.path}: {f'rule {number}' if number else 'the target'}: {problem}")

    def note_applied(self, settings: Settings, *fields: str) -> None:
        self.applied |= {(number, field) for field in fields if (number := self.last_rule(settings, field))}

    def name(self, node: Node) -> str:
        """That of the program's node which this one is, or is a step of."""
        return str(node.meta.get(TAG) or node.meta.get("custom", {}).get(TAG, ""))

    def of(self, node: Node) -> Settings:
        return self.nodes.get(self.name(node), self.default)

    def mark(self, model: GraphModule) -> None:
        """Gives each node its name in a form that the vendors' rewrites hand on."""
        for node in model.graph.nodes:
            # An input that is called like a builtin has another name in the module.
            name = {"get_attr": self.stored.get(node.target, ""), "placeholder": node.target}.get(node.op, node.name)
            node.meta["custom"] = node.meta.get("custom", {}) | {TAG: name}
        wanted = {name for name, own in self.nodes.items() if name in self.names and self._is_special(own)}
        if lost := wanted - {self.name(node) for node in model.graph.nodes} - self._folded(model):
            problem = f"the module has no node `{min(lost)}`; prepare `program.module()` of the program that was given"
            raise DriftscopeError(f"{self.path}: rule {self.nodes[min(lost)]['rules'][-1]}: {problem}")

    def _is_special(self, settings: Settings) -> bool:
        selectors = ("node", "module", "op", "layers")
        return any(key in self.rules[number - 1] for number in settings["rules"] for key in selectors)

    def _folded(self, model: GraphModule) -> set[str]:
        """`prepare_pt2e` folds batch norms before a quantizer sees the graph."""
        return {name for name in self.names if "batch_norm" in name or name.startswith("getitem")} | set(
            self.stored.values()
        )

    def mark_new_nodes(self, model: GraphModule) -> None:
        """An unmarked node is a step of the node that a rewrite took from before its reader, or else of the reader."""
        kept = {node: self.name(node) for node in model.graph.nodes if self.name(node)}
        gone = self.names - set(kept.values())
        for node in reversed(model.graph.nodes):
            if node not in kept and node.users:
                reader = next(iter(node.users))
                lost = gone & self.operands.get(kept.get(reader, ""), set())
                node.meta[TAG] = lost.pop() if len(lost) == 1 else self.name(reader)

    def replace_masks(self, model: GraphModule) -> None:
        for node in model.graph.nodes:
            if (value := self.of(node)["mask_value"]) is None:
                continue
            if node.op == "get_attr":
                owner, _, attribute = str(node.target).rpartition(".")
                tensor = getattr(holder := model.get_submodule(owner), attribute)
                if (
                    isinstance(tensor, torch.Tensor)
                    and tensor.is_floating_point()
                    and not isinstance(tensor, torch.nn.Parameter)
                    and (tensor <= MASK_THRESHOLD).any()
                ):
                    self.note_applied(self.of(node), "mask_value")
                    setattr(holder, attribute, torch.where(tensor <= MASK_THRESHOLD, value, tensor))
            elif node.op == "placeholder" and node.meta["val"].is_floating_point():
                raise self.refusal(
                    self.of(node),
                    "mask_value",
                    f"a quantizer cannot change input `{node.name}`; feed it {value} and drop the rule",
                )
            elif _gives_floats(node) and any(map(_is_mask, (*node.args, *node.kwargs.values()))):
                node.args = tuple(value if _is_mask(each) else each for each in node.args)
                node.kwargs = {name: value if _is_mask(each) else each for name, each in node.kwargs.items()}
                self.note_applied(self.of(node), "mask_value")
        model.recompile()
