"""The ONNX and .pte forms of an exported workload."""

from pathlib import Path

import numpy as np
import torch
from executorch.exir import EdgeCompileConfig, to_edge
from torch.utils._pytree import tree_leaves


def export(form: str, folder: Path) -> None:
    """Writes model.FORM beside exported.pt2, and the example inputs in order as inputs.npz.

    The form `fused.onnx` has opset 23, in which the exporter makes each RMS norm one operator. The form `spelled.onnx`
    has each square as a product, since Qualcomm's simulator takes the form with a power for one operator. It also has
    each constant factor in second place, without which the simulator fails to allocate memory.
    """
    program = torch.export.load(folder / "exported.pt2")
    np.savez(folder / "inputs.npz", *(each.contiguous().numpy() for each in tree_leaves(program.example_inputs)))
    if form == "onnx":
        torch.onnx.export(program, (), folder / "model.onnx")
    elif form == "fused.onnx":
        torch.onnx.export(program, (), folder / "model.fused.onnx", opset_version=23)
    elif form == "spelled.onnx":
        exported = torch.onnx.export(program, ())
        for node in exported.model.graph:
            if node.op_type == "Mul" and node.inputs[0].is_initializer():
                for at, operand in enumerate(node.inputs[::-1]):
                    node.replace_input_with(at, operand)
            elif node.op_type == "Pow":
                node.op_type = "Mul"
                node.replace_input_with(1, node.inputs[0])
        exported.save(folder / "model.spelled.onnx")
    else:
        edge = to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False))
        edge.to_executorch().save(str(folder / "model.pte"))
