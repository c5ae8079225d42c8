"""Gradients that are the product of two thin matrices, and are never written out."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from symopt.graph.lengths import is_batched
from symopt.graph.node import FLOAT32, FLOAT64, Node, derive
from symopt.graph.products import product
from symopt.graph.sparse import SparseRows
from symopt.graph.tensor import Array

GRAM_ROWS = 32  # partial sums, each over some of the tokens, for cores to share


@dataclass(frozen=True, eq=False, slots=True)
class Outer:
    """The gradient `left.T @ right`, where both factors have one row for each token.

    `left` is tokens x rows and `right` is tokens x columns. Tokens may also lie along several
    leading axes. `bind` adds `rows` to the product, as an embedding tied to an output layer needs.
    """

    left: Any
    right: Any
    rows: SparseRows | None = None


def formed(outer: Outer) -> Array:
    """The dense gradient, from checked factors on the host."""
    dtype = FLOAT64 if outer.left.dtype == FLOAT64 else FLOAT32
    dense: Array = outer.left.astype(dtype, copy=False).T @ outer.right.astype(dtype, copy=False)
    if outer.rows is not None:
        np.add.at(dense, outer.rows.indices, outer.rows.values.astype(dtype))
    return dense


def most_tokens(rows: int, columns: int) -> int:
    """Past this number, the factors hold more than their product."""
    return rows * columns // max(rows + columns, 1)


def most_gram_tokens(rows: int, columns: int) -> int:
    """Past this number, the Gram matrices take longer than the product."""
    return most_tokens(rows, columns) // 4


def is_thin(node: Node) -> bool:
    """Whether it is a product that is cheaper to compute again than to store."""
    return (
        node.tensor.is_outer
        if node.op == "input"
        else node.op == "product" and node.contraction.thin
    )


def thin_if_cheaper(grad: Node) -> Node:
    """A layer's gradient, treated like an `Outer` if its batch is fixed and small."""
    if grad.op != "product" or (grad.ndim, len(grad.args)) != (2, 2):
        return grad
    how = grad.contraction
    if how[:4] != (1, how.depth, True, False) or is_batched(how.depth, *grad.shape):
        return grad
    if how.depth > most_gram_tokens(*grad.shape):
        return grad
    return grad.graph.label(product(list(grad.args), grad.shape, how._replace(thin=True)), "grad")


def scaled_thin(x: Node) -> tuple[Node, list[Node]] | None:
    """A thin product and the scalars by which `x` is its multiple, up to sign, if it is one."""
    scalars = []
    while not is_thin(x):
        if x.op == "mul" and not all(arg.shape for arg in x.args):
            scalar, x = sorted(x.args, key=lambda arg: bool(arg.shape))
            scalars.append(scalar)
        elif x.op in ("neg", "carry", "when"):
            x = x.args[0]
        else:
            return None
    return x, scalars


def gram_sums(thin: Node, diagonal: bool) -> Node:
    """Parts of `sum((left @ left.T) * (right @ right.T))`, which is the squared norm of `thin`.

    With `diagonal`, only the pairs of a token with itself count. Past `most_gram_tokens` it is NaN.
    """
    return derive("gram", (thin, *thin.args), diagonal, shape=(GRAM_ROWS, 1))


def evaluate_gram(node: Node, left: Array, right: Array) -> Array:
    sums = np.zeros(node.shape, node.dtype)
    if len(left) > most_gram_tokens(*node.args[0].shape):
        return sums + np.nan
    left, right = left.astype(node.dtype), right.astype(node.dtype)
    pairs = (left @ left.T) * (right @ right.T)
    by_token = pairs.diagonal() + (0 if node.attr else 2 * np.tril(pairs, -1).sum(1))
    np.add.at(sums[:, 0], np.arange(len(left)) % GRAM_ROWS, by_token)
    return sums
