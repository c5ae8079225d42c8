"""Small torch models, for real training loops and for shapes that nothing was tuned to."""

from collections.abc import Callable
from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

Model = tuple[nn.Module, Tensor]  # with a batch


def mlp(*widths: int, batch: int) -> Model:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]), torch.randn(batch, widths[0])


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + reduce(lambda value, layer: layer(value), self, input)


def adapters(count: int, width: int, rank: int) -> Model:
    """A stack of low-rank pairs, as LoRA trains them."""
    blocks = [
        Residual(nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False))
        for _ in range(count)
    ]
    for block in blocks:
        nn.init.zeros_(block.get_parameter("1.weight"))
    return nn.Sequential(*blocks), torch.randn(16, width)


def vit(width: int = 384, depth: int = 12) -> Model:
    """ViT-S/16, on one 64 x 64 image."""
    blocks = (
        nn.TransformerEncoderLayer(
            width, 6, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        for _ in range(depth)
    )
    head = nn.LayerNorm(width), nn.Linear(width, 1000)
    return nn.Sequential(nn.Linear(768, width), *blocks, *head), torch.randn(1, 16, 768)


def mobilenet() -> Model:
    """MobileNetV2, on two 64 x 64 images."""

    def unit(given: int, made: int, size: int = 1, stride: int = 1) -> list[nn.Module]:
        groups = given if given == made and size > 1 else 1
        convolution = nn.Conv2d(given, made, size, stride, size // 2, groups=groups, bias=False)
        return [convolution, nn.BatchNorm2d(made), nn.ReLU6()]

    layers, channels = [*unit(3, 32, 3, 2), *unit(32, 32, 3), *unit(32, 16)[:2]], 16
    stages = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for made, blocks, stride in stages:
        for block in range(blocks):
            wide = 6 * channels
            parts = unit(channels, wide) + unit(wide, wide, 3, 1 if block else stride)
            layers.append((Residual if block else nn.Sequential)(*parts, *unit(wide, made)[:2]))
            channels = made
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, *unit(channels, 1280), *head), torch.randn(2, 3, 64, 64)


class LlamaBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = width * 43 // 16
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norms[0](x)
        x = x + self.out(scaled_dot_product_attention(self.query(h), self.key(h), self.value(h)))
        h = self.norms[1](x)
        return x.add(self.down(silu(self.gate(h)) * self.up(h)))


def llama(width: int, depth: int, vocabulary: int) -> Model:
    blocks = (LlamaBlock(width) for _ in range(depth))
    head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)
    tokens = torch.randint(vocabulary, (1, 16))
    return nn.Sequential(nn.Embedding(vocabulary, width), *blocks, *head), tokens


MODELS: dict[str, Callable[[], Model]] = {
    "14 elements": lambda: mlp(6, 2, batch=32),
    "MLP 235k": lambda: mlp(784, 256, 128, 10, batch=128),
    "192 LoRA tensors": lambda: adapters(96, 768, 8),
    "1,000 tensors": lambda: adapters(500, 250, 4),
    "MobileNetV2": mobilenet,
    "ViT-S": vit,
    "Llama 26M": lambda: llama(768, 2, 8000),
    "Llama 500M": lambda: llama(2048, 7, 35000),
}
