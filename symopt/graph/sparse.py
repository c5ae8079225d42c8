"""A gradient that lists the rows it touches."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from symopt.graph.node import Node
from symopt.graph.tensor import Array


@dataclass(frozen=True, eq=False, slots=True)
class SparseRows:
    """A sparse gradient, in which `values[i]` is the gradient of row `indices[i]`.

    `indices` holds integers in any shape, and may repeat. `values` has that shape followed by the
    shape of one row. Both are NumPy arrays, or both pyopencl arrays.
    """

    indices: Any
    values: Any


def densified(rows: SparseRows, like: Node) -> Array:
    """The dense gradient, with repeated rows added in the order given."""
    dense = np.zeros(like.shape, like.dtype)
    np.add.at(dense, rows.indices, rows.values.astype(like.dtype))
    return dense


def row_mask(indices: Array, like: Node) -> Array:
    mask = np.zeros(like.shape, bool)
    mask[indices] = True
    return mask


def without_repeats(rows: SparseRows) -> list[SparseRows]:
    """Every row's first occurrence, then every second one, and so on."""
    order = np.argsort(rows.indices, kind="stable")
    ordered = rows.indices[order]
    occurrence = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    rounds = [order[occurrence == k] for k in range(occurrence.max(initial=0) + 1)]
    return [SparseRows(rows.indices[chosen], rows.values[chosen]) for chosen in rounds]
