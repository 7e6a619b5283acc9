"""Exports pretrained MobileNetV3-small as exported.pt2, with ResNet-18's eight photographs in samples/."""

from pathlib import Path

import numpy as np
import timm
import torch

from benches.workloads.resnet18 import photo_crops


def export(out: Path) -> None:
    (out / "samples").mkdir(parents=True, exist_ok=True)
    model, crops = timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True).eval(), photo_crops()
    for index, crop in enumerate(crops):
        np.save(out / f"samples/{index}.npy", crop)
    torch.export.save(torch.export.export(model, (torch.from_numpy(crops[0]),)), out / "exported.pt2")
