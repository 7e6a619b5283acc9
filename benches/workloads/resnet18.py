"""Exports pretrained ResNet-18 at every stage of Arm's and ONNX Runtime's flows.

exported.pt2, decomposed.pt2   in float, before and after `run_decompositions()`
int8.pt2, graph.tosa           after PT2E with Arm's quantizer, and lowered
tosa.pte                       the same as a TOSA delegate
float.onnx, 8a8w.onnx, 16a8w.onnx
samples/                       eight crops of the two photographs that scikit-learn ships
expected_0.npy                 PyTorch's logits for the first; in.npy and out.npy are the TOSA reference model's
"""

from pathlib import Path

import numpy as np
import timm
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config
from sklearn.datasets import load_sample_images

from fixtures import arm_flow

CORNERS = [(100, 200), (0, 0), (200, 400), (150, 60)]


def photo_crops() -> list[np.ndarray]:
    mean, std = np.array([0.485, 0.456, 0.406], "f4"), np.array([0.229, 0.224, 0.225], "f4")
    crops = [photo[y : y + 224, x : x + 224] for y, x in CORNERS for photo in load_sample_images().images]
    return [np.ascontiguousarray(((c / np.float32(255) - mean) / std).transpose(2, 0, 1)[None]) for c in crops]


class Reader(CalibrationDataReader):
    def __init__(self, samples: list[np.ndarray]) -> None:
        self.samples = iter(samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"x": sample} for sample in self.samples), None)


def export_onnx(model: torch.nn.Module, samples: list[np.ndarray], out: Path) -> None:
    source = str(out / "float.onnx")
    torch.onnx.export(
        model, (torch.from_numpy(samples[0]),), source, input_names=["x"], opset_version=21, external_data=False
    )
    for scheme, activations in (("8a8w", QuantType.QUInt8), ("16a8w", QuantType.QUInt16)):
        config = get_qnn_qdq_config(
            source, Reader(samples), activation_type=activations, weight_type=QuantType.QInt8, per_channel=True
        )
        quantize(source, str(out / f"{scheme}.onnx"), config)


@torch.no_grad()
def export(out: Path) -> None:
    (out / "samples").mkdir(parents=True, exist_ok=True)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    crops = photo_crops()
    tensors = [torch.from_numpy(crop) for crop in crops]
    for index, crop in enumerate(crops):
        np.save(out / f"samples/{index}.npy", crop)
    np.save(out / "expected_0.npy", model(tensors[0]).numpy())

    program = torch.export.export(model, (tensors[0],))
    torch.export.save(program, out / "exported.pt2")
    torch.export.save(program.run_decompositions(), out / "decomposed.pt2")
    quantized = arm_flow.quantize(program, tensors, "8a8w")
    torch.export.save(quantized, out / "int8.pt2")
    arm_flow.lower(quantized, "8a8w", out)
    arm_flow.run_reference_model(quantized, tensors[0], out)
    export_onnx(model, crops, out)
