"""A matrix as a product of two thin ones, plus some rows."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from symopt.torch.lazy.cost import Cost
from symopt.torch.tensors import FLOATS, HOST, as_tensor

Pair = tuple[Tensor, Tensor]

# For factors of each dtype: the dtypes in which to try Gram matrices, each with how many times
# larger than their sum the terms of the squared norm may be.
_GRAM_ATTEMPTS = {
    torch.float32: ((torch.float32, 32.0), (torch.float64, 1e8)),
    torch.float64: ((torch.float64, 1e3),),
}


class Factors(NamedTuple):
    """`left.T @ right`, with `values[k]` added to row `indices[k]`.

    The tensors are contiguous, belong to no one else and are never written, so copies share them.
    """

    shape: tuple[int, int]
    dtype: torch.dtype  # of the tensors: float32 or float64
    cost: Cost
    product: Pair | None = None  # left and right, with a row for each token
    rows: Pair | None = None  # indices and values

    def is_cheaper(self) -> bool:
        counts = (0 if pair is None else pair[0].shape[0] for pair in (self.product, self.rows))
        return self.cost.prefers_factors(self.shape, *counts)

    def transposed(self) -> "Factors | None":
        if self.product is None or self.rows is not None:
            return None
        return self._replace(shape=self.shape[::-1], product=self.product[::-1])

    def scaled(self, scale: float) -> "Factors | None":
        """None if a factor might leave its range, or the zeros between rows would not stay zero."""
        if scale == 1:
            return self
        if not 2**-40 < abs(scale) < 2**40:
            return None
        product, rows = self.product, self.rows
        if product is not None:
            left, right = product
            is_tall = self.shape[0] >= self.shape[1]
            product = (left, right * scale) if is_tall else (left * scale, right)
        return self._replace(product=product, rows=rows and (rows[0], rows[1] * scale))

    def plus(self, other: "Factors") -> "Factors":
        product, rows = _joined(self.product, other.product), _joined(self.rows, other.rows)
        return self._replace(product=product, rows=rows)

    def zeroed(self) -> "Factors":
        product, rows = (
            p and (p[0][:0].clone(), p[1][:0].clone()) for p in (self.product, self.rows)
        )
        return self._replace(product=product, rows=rows)

    def padded(self, above: int, height: int) -> "Factors":
        """As the rows from `above` of a taller matrix."""
        product, rows, below = self.product, self.rows, height - above - self.shape[0]
        return self._replace(
            shape=(height, self.shape[1]),
            product=product and (torch.nn.functional.pad(product[0], (above, below)), product[1]),
            rows=rows and (rows[0] + above, rows[1]),
        )

    def add_to(self, dense: Tensor) -> Tensor:
        if self.product is not None:
            dense.addmm_(self.product[0].T, self.product[1])
        return dense if self.rows is None else dense.index_add_(0, *self.rows)

    def dense(self) -> Tensor:
        dense = new_matrix(self.shape, self.dtype)
        if self.product is None:
            return self.add_to(dense.zero_())
        torch.mm(self.product[0].T, self.product[1], out=dense)
        return dense if self.rows is None else dense.index_add_(0, *self.rows)

    def bound(self) -> float:
        """No element is larger. It is not finite unless all factors are."""
        bound = 0.0 if self.rows is None else self.rows[1].abs().sum().item()
        if self.product is not None:
            bound += math.prod(torch.linalg.vector_norm(each).item() for each in self.product)
        return bound

    def norm(self) -> float | None:
        """None where tokens cancel so nearly that only the product itself can tell."""
        for dtype, most in _GRAM_ATTEMPTS[self.dtype]:
            terms = self._terms_of_square(dtype)
            square, size = terms.sum().item(), torch.linalg.vector_norm(terms, 1).item()
            may_underflow = dtype == torch.float32 and size < 1e-16
            if size <= most * square < math.inf and not may_underflow:
                return math.sqrt(square)
        return None

    def _terms_of_square(self, dtype: torch.dtype) -> Tensor:
        terms = []
        if self.product is not None:
            left, right = (each.to(dtype) for each in self.product)
            terms.append((left @ left.T).mul_(right @ right.T).view(-1))
        if self.rows is not None:
            indices, places = torch.unique(self.rows[0], return_inverse=True)
            sums = self.rows[1].new_zeros(len(indices), self.shape[1])
            sums = sums.index_add_(0, places, self.rows[1]).to(dtype)
            terms.append(sums.square().sum(1))
            if self.product is not None:
                terms.append((right @ sums.T).mul_(2 * left[:, indices]).view(-1))
        return terms[0] if len(terms) == 1 else torch.cat(terms)


def new_matrix(shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """Uninitialized. NumPy asks for huge pages, whose first use costs a fraction of torch's."""
    count, alignment = shape[0] * shape[1], 64
    size = count * dtype.itemsize
    if size < 4 << 20:  # below which NumPy does not ask
        return torch.empty(shape, dtype=dtype, device=HOST)
    memory = np.empty(size + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return as_tensor(memory[start : start + size].view(FLOATS[dtype]).reshape(shape))


def factor_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def private_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """No version counter sees a write through NumPy, so only a copy is safe to keep."""
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _joined(first: Pair | None, second: Pair | None) -> Pair | None:
    if first is None or second is None:
        return first or second
    return torch.cat([first[0], second[0]]), torch.cat([first[1], second[1]])
