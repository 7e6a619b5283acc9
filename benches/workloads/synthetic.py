"""Models with random weights, in any size, for the benchmarks of growth."""

from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benches.workloads.smollm2 import WholeSequence

HEAD_WIDTH = 32


def llama(data: Path, layers: int, width: int, dtype: torch.dtype = torch.float32, tokens: int = 32) -> Path:
    if not (path := data / f"llama-{layers}x{width}x{tokens}.pt2").exists():
        sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": 16 * width}
        config = LlamaConfig(num_hidden_layers=layers, num_attention_heads=width // 32, **sizes)
        with torch.device("meta"):
            model = LlamaForCausalLM(config).to(dtype)
        model.to_empty(device="cpu")
        torch.manual_seed(0)
        noise = (torch.randn(1 << 20) * width**-0.5).to(dtype)
        for tensor in (*model.parameters(), *model.buffers()):
            values = noise.roll(int(torch.randint(len(noise), ()))).repeat(tensor.numel() // len(noise) + 1)
            tensor.data = values[: tensor.numel()].view(tensor.shape) + (tensor.ndim == 1)
        torch.export.save(torch.export.export(WholeSequence(model).eval(), (torch.arange(tokens)[None],)), path)
    return path


class Heads(torch.nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.heads = torch.nn.ModuleList(torch.nn.Linear(HEAD_WIDTH, HEAD_WIDTH) for _ in range(count))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(head(x) for head in self.heads)


@torch.no_grad()
def heads(data: Path, count: int) -> Path:
    """A folder with `right.pt2`, `wrong.pt2` in which one head's weight is transposed, and `samples`."""
    if not (folder := data / f"heads-{count}").exists():
        (folder / "samples").mkdir(parents=True)
        torch.manual_seed(0)
        model, samples = Heads(count).eval(), [torch.randn(16, HEAD_WIDTH) for _ in range(4)]
        for index, sample in enumerate(samples):
            np.save(folder / "samples" / f"{index}.npy", sample.numpy())
        torch.export.save(torch.export.export(model, (samples[0],)), folder / "right.pt2")
        weight = model.heads[2 * count // 3].get_parameter("weight")
        weight.copy_(weight.T.clone())
        torch.export.save(torch.export.export(model, (samples[0],)), folder / "wrong.pt2")
    return folder
