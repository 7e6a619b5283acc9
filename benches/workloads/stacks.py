"""Small stacks, each around one operator, for the agreement tables."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benches.workloads.resnet18 import export_onnx
from benches.workloads.small_transformers import through_arm

WIDTH, LENGTH = 32, 16
SEQUENCE, IMAGE = (1, LENGTH, WIDTH), (1, 8, 12, 12)


class Between(nn.Module):
    """A function of two projections of the input, which gives its operands different encodings."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.first, self.second, self.function = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self.first(x), 2 * self.second(x))


class Attention(nn.Module):
    def __init__(self, mask_value: float | None = None) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        mask = None if mask_value is None else torch.full((LENGTH, LENGTH), mask_value).triu(1)
        self.register_buffer("mask", mask)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            each(x).view(1, LENGTH, 2, -1).transpose(1, 2) for each in (self.query, self.key, self.value)
        )
        scores = query @ key.transpose(2, 3)
        weights = (scores if self.mask is None else scores + self.mask).softmax(-1)
        return self.out((weights @ value).transpose(1, 2).reshape(SEQUENCE))


class Faint(nn.Module):
    """Makes the first token so small that its variance is near a norm's epsilon."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("gains", torch.tensor([0.05] + [1.0] * (LENGTH - 1)).view(LENGTH, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gains


def rms_norm(x: Tensor, _: Tensor) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


STACKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "linear": (lambda: nn.Linear(WIDTH, WIDTH), SEQUENCE),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()), IMAGE),
    "depthwise": (lambda: nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.ReLU6()), IMAGE),
    "transposed": (lambda: nn.ConvTranspose2d(8, 4, 2, 2), IMAGE),
    "max-pool": (lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.MaxPool2d(3, 2, 1)), IMAGE),
    "average-pool": (lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.AvgPool2d(2)), IMAGE),
    "padded-average-pool": (lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.AvgPool2d(3, 1, 1)), IMAGE),
    "nearest-resize": (lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.Upsample(scale_factor=2)), IMAGE),
    "bilinear-resize": (lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.Upsample(scale_factor=2, mode="bilinear")), IMAGE),
    "group-norm": (lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8)), IMAGE),
    "add": (lambda: Between(lambda a, b: a + b - a), SEQUENCE),
    "multiply": (lambda: Between(torch.mul), SEQUENCE),
    "divide": (lambda: Between(lambda a, b: a / (b.abs() + 1)), SEQUENCE),
    "maximum": (lambda: Between(torch.maximum), SEQUENCE),
    "concatenate": (lambda: Between(lambda a, b: torch.cat([a, b], -1)), SEQUENCE),
    "matmul": (lambda: Between(lambda a, b: a @ b.transpose(1, 2)), SEQUENCE),
    "mean": (lambda: Between(lambda a, b: a - b.mean(-1, keepdim=True)), SEQUENCE),
    "sigmoid": (lambda: Between(lambda _, b: b.sigmoid()), SEQUENCE),
    "tanh": (lambda: Between(lambda _, b: b.tanh()), SEQUENCE),
    "gelu": (lambda: Between(lambda _, b: functional.gelu(b)), SEQUENCE),
    "silu": (lambda: Between(lambda a, b: a * functional.silu(b)), SEQUENCE),
    "hardswish": (lambda: Between(lambda _, b: functional.hardswish(b)), SEQUENCE),
    "leaky-relu": (lambda: Between(lambda _, b: functional.leaky_relu(b, 0.1)), SEQUENCE),
    "softmax": (lambda: Between(lambda _, b: b.softmax(-1)), SEQUENCE),
    "log-softmax": (lambda: Between(lambda _, b: b.log_softmax(-1)), SEQUENCE),
    "layer-norm": (lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)), SEQUENCE),
    "rms-norm": (lambda: Between(rms_norm), SEQUENCE),
    "attention": (Attention, SEQUENCE),
    "large-mask": (lambda: Attention(-3000.0), SEQUENCE),
    "faint-token": (lambda: nn.Sequential(Faint(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)), SEQUENCE),
}


@torch.no_grad()
def export(out: Path) -> None:
    """For each stack, NAME-8a8w/ and NAME-16a8w/ from Arm's flow, and NAME-onnx/ from ONNX Runtime's."""
    for name, (make, shape) in STACKS.items():
        torch.manual_seed(0)
        model, samples, folder = make().eval(), [torch.randn(shape) for _ in range(8)], out / f"{name}-onnx"
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "in.npy", samples[0].numpy())
        np.save(folder / "expected_0.npy", model(samples[0]).numpy())
        export_onnx(model, [sample.numpy() for sample in samples], folder)
        through_arm(name, model, samples, out)
