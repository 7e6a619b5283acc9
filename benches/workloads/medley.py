"""A seeded network with each common operator, on sizes so alike that most wrong attributes leave the shapes right."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH = 16


class Medley(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, WIDTH, 3, 2, 1), nn.BatchNorm2d(WIDTH)
        self.depthwise, self.groups = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH), nn.GroupNorm(4, WIDTH)
        self.plain, self.gate = nn.Conv2d(WIDTH, WIDTH, 3), nn.Conv2d(WIDTH, WIDTH, 1)
        self.down, self.up = nn.Conv2d(WIDTH, WIDTH, 3, 2, 1), nn.ConvTranspose2d(WIDTH, 4, 2, 2)
        self.join = nn.Conv2d(WIDTH + 8, WIDTH, 4, 4)
        self.layer_norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.hidden, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(5))

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.norm(self.stem(x))), 3, 1, 1)
        x = x + F.leaky_relu(self.groups(self.depthwise(x)), 0.2)
        x = F.hardtanh(self.plain(F.pad(x, (1, 1, 1, 1), value=1.0)), -0.5, 0.5)
        x = x * F.hardsigmoid(8 * self.gate(x.mean((2, 3), keepdim=True))) - F.avg_pool2d(x, 3, 1, 1) * 0.25
        low = F.elu(8 * self.down(x))
        parts = [F.interpolate(low, scale_factor=2, mode="bilinear"), F.pixel_shuffle(low, 2), self.up(low)]
        tokens = self.layer_norm(self.join(torch.cat(parts, 1)).flatten(2).transpose(1, 2))
        scores = self.query(tokens) @ self.key(tokens).transpose(1, 2) * 1.5
        tokens = tokens + scores.softmax(-1) @ self.value(tokens) * 4.0
        return self.head(F.gelu(self.hidden(tokens)) * torch.sigmoid(tokens) + torch.tanh(tokens) * 0.25)
