"""Exports pretrained MobileNetV2 as exported.pt2 and float.onnx."""

from pathlib import Path

import timm
import torch

from benches.workloads.resnet18 import photo_crops


def export(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    model, x = timm.create_model("mobilenetv2_100.ra_in1k", pretrained=True).eval(), torch.from_numpy(photo_crops()[0])
    torch.export.save(torch.export.export(model, (x,)), out / "exported.pt2")
    torch.onnx.export(model, (x,), out / "float.onnx", input_names=["x"], opset_version=21, external_data=False)
