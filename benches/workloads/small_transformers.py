"""A small ViT and a small Llama through Arm's real flow, at 8a8w and 16a8w.

Each folder gets float.pt2, quantized.pt2, graph.tosa, tosa.pte and calibration/, and for the first sample the output of
each stage: float.npy, fakequant.npy and tosa.npy (the reference model's, dequantized).
"""

from pathlib import Path

import numpy as np
import torch
from timm.models.vision_transformer import VisionTransformer

from fixtures import arm_flow
from fixtures.networks import LENGTH, VOCABULARY, Llama


@torch.no_grad()
def through_arm(name: str, model: torch.nn.Module, samples: list[torch.Tensor], root: Path) -> None:
    x = samples[0]
    program = torch.export.export(model.eval(), (x,))
    for scheme in arm_flow.SCHEMES:
        out = root / f"{name}-{scheme}"
        (out / "calibration").mkdir(parents=True, exist_ok=True)
        for index, sample in enumerate(samples):
            np.save(out / f"calibration/{index}.npy", sample.numpy())
        quantized = arm_flow.quantize(program, samples, scheme)
        torch.export.save(program, out / "float.pt2")
        torch.export.save(quantized, out / "quantized.pt2")
        arm_flow.lower(quantized, scheme, out)
        np.save(out / "float.npy", model(x).numpy())
        np.save(out / "fakequant.npy", quantized.module()(x).numpy())
        np.save(out / "tosa.npy", arm_flow.run_reference_model(quantized, x, out).numpy())


def export(out: Path) -> None:
    torch.manual_seed(0)
    vit = VisionTransformer(img_size=16, patch_size=4, embed_dim=32, depth=2, num_heads=2, num_classes=10)
    through_arm("vit", vit, [torch.randn(1, 3, 16, 16) for _ in range(8)], out)
    torch.manual_seed(0)
    llama = Llama()
    through_arm("llama", llama, [torch.randint(0, VOCABULARY, (1, LENGTH), dtype=torch.int32) for _ in range(8)], out)
