"""The weights and gradients of a dense row."""

import math
import os
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np
import torch

from benchmarks.models import MODELS
from benchmarks.row import Setup
from symopt import shapes as real
from symopt.graph.tensor import Array

Shape = tuple[int, ...]


def _shapes_of(model: str) -> list[Shape]:
    with torch.device("meta"):
        return [tuple(param.shape) for param in MODELS[model]()[0].parameters()]


_PRIMES = (3, 17, 127, 509, 1021, 2039, 4093)
SHAPES: dict[str, Callable[[], list[Shape]]] = {
    "GPT-2": lambda: list(real.gpt2().values()),
    "ResNet-50": lambda: list(real.resnet50().values()),
    **{name: partial(_shapes_of, name) for name in MODELS},
    "prime sizes": lambda: [(a, b) for a in _PRIMES for b in _PRIMES if a <= b] + [(1_000_003,)],
    "one huge, 3,000 tiny": lambda: [(30_011, 1009), *((1 + k % 61,) for k in range(3000))],
}


class Tensors:
    """Random values in the form that each library takes.

    `layout` is "contiguous", "transposed" (weights and gradients alike) or "misaligned" (weights
    two bytes off, as a mapped checkpoint leaves them).
    """

    def __init__(
        self, shapes: str, setup: Setup, dtype: str = "float32", layout: str = "contiguous"
    ) -> None:
        self.shapes = SHAPES[shapes]()
        if setup.quick:
            self.shapes = [tuple(min(n, 96) for n in shape) for shape in self.shapes[:4]]
        self.elements = sum(map(math.prod, self.shapes))
        self.setup, self.layout = setup, layout
        self.dtype = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)

    def weights(self) -> list[Array]:
        return [self._array(shape, 0, self.layout) for shape in self.shapes]

    @cached_property
    def grads(self) -> list[Array]:
        """Shared, since those who take NumPy arrays do not write their gradients."""
        layout = "contiguous" if self.layout == "misaligned" else self.layout
        return [self._array(shape, 1, layout) for shape in self.shapes]

    @cached_property
    def params(self) -> list[torch.Tensor]:
        """Shared by all torch optimizers, each of which has state of its own."""
        params = []
        for shape, grad in zip(self.shapes, self.grads, strict=True):
            param = as_torch(self._array(shape, 0, self.layout))
            if self.layout != "misaligned":
                param = param.to(torch_device(self.setup), copy=True)  # torch's own allocator
            param.requires_grad_().grad = as_torch(grad).to(param.device, copy=True)
            params.append(param)
        return params

    def _array(self, shape: Shape, seed: int, layout: str) -> Array:
        size, offset = math.prod(shape), 2 * (layout == "misaligned")
        flat = np.empty(offset + size * self.dtype.itemsize, np.uint8)[offset:].view(self.dtype)
        fill(flat, seed)
        return flat.reshape(shape[::-1]).T if layout == "transposed" else flat.reshape(shape)


def fill(flat: Array, seed: int) -> Array:
    """Repeats one long random sample, which is ten times quicker than drawing every element."""
    sample = _sample(seed, flat.dtype)
    for start in range(0, flat.size, sample.size):
        flat[start : start + sample.size] = sample[: flat.size - start]
    return flat


@cache
def _sample(seed: int, dtype: np.dtype[Any]) -> Array:
    return np.random.default_rng(seed).normal(0, 0.02, 100_003).astype(dtype)


def as_torch(array: Array) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def torch_device(setup: Setup) -> str:
    is_interpreted = setup.device == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    return "cuda" if setup.on_gpu and not is_interpreted else "cpu"
