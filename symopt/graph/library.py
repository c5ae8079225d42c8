"""Operations that no kernel does: the host calls LAPACK or NumPy for them, between two stages."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from symopt.errors import GraphError
from symopt.graph.lengths import Shape, is_batched
from symopt.graph.node import Node, Routine, Tier, as_node, cast, derive, scalar_conditions
from symopt.graph.ranks import refuse_shard
from symopt.graph.tensor import Array

_OWN_COPY = {"overwrite_a": True, "check_finite": False}


def eigh(x: Node) -> tuple[Node, Node]:
    """The eigenvalues of a symmetric matrix in ascending order, and its eigenvectors as columns.

    Only the lower triangle is read. If `x` is not finite, or LAPACK fails in float64 too, the
    results are zeros and the identity.
    """
    rows, columns = _matrix_shape("eigh", x)
    if rows != columns:
        raise GraphError(f"eigh takes a square matrix, but got {x!r}.")
    values, vectors = library_call(Routine("eigh", _eigh), [x], [(rows,), x.shape])
    return values, vectors


def qr(x: Node) -> tuple[Node, Node]:
    """The reduced QR factorisation, with no negative number on the diagonal of R.

    If `x` is not finite, the results are the first columns of the identity, and zeros.
    """
    rows, columns = _matrix_shape("qr", x)
    q, r = library_call(
        Routine("qr", _qr), [x], [(rows, min(rows, columns)), (min(rows, columns), columns)]
    )
    return q, r


def sort_by(x: Node, keys: Node, axis: int = -1) -> Node:
    """`x` with `axis` in the order that sorts the vector `keys`. Equal keys keep their order."""
    if not isinstance(x, Node):
        raise GraphError(f"sort_by takes a node, not {type(x).__name__}.")
    try:
        axis = normalize_axis_index(axis, x.ndim)
    except (TypeError, ValueError) as error:
        raise GraphError(f"Cannot sort {x!r}: {error}.") from None
    if as_node(keys, x.graph).shape != (x.shape[axis],):
        raise GraphError(f"Axis {axis} of {x!r} needs one key for each position, not {keys!r}.")
    return library_call(Routine("sort_by", _sort_by, (axis,)), [x, keys], [x.shape])[0]


def _matrix_shape(name: str, x: Node) -> Shape:
    if not isinstance(x, Node) or x.ndim != 2:
        raise GraphError(f"{name} takes a matrix, but got {x!r:.80}.")
    return x.shape


def library_call(routine: Routine, args: list[Node], shapes: list[Shape]) -> list[Node]:
    """The results of `routine`, with these shapes and the precision of the first argument."""
    name = routine.name
    for arg in args:
        if not routine.is_collective:
            refuse_shard(arg, f"apply {name} to")
        if is_batched(*arg.shape):
            raise GraphError(f"Cannot apply {name} to {arg!r}: its size follows the batch size.")
    floats = tuple(cast(arg, arg.precision) for arg in args)
    traits = {"tier": Tier.DATA, "conditions": scalar_conditions(*floats)}
    return [
        derive("library", floats, routine._replace(result=result), shape=shape, **traits)
        for result, shape in enumerate(shapes)
    ]


def run_routine(routine: Routine, arrays: list[Array]) -> tuple[Array, ...]:
    """All of its results. It never raises for what the arrays hold."""
    return routine.function(*arrays, *routine.options)


def _lapack() -> Any:
    import scipy.linalg  # late, as it is slow to import; NumPy's would work in float64 throughout

    return scipy.linalg


def _eigh(x: Array) -> tuple[Array, ...]:
    if x.size and np.isfinite(x).all():
        for dtype in dict.fromkeys([x.dtype, np.dtype(np.float64)]):
            try:
                # LAPACK goes by columns, so the transpose spares it a reordering.
                found = _lapack().eigh(x.T.astype(dtype), lower=False, driver="evd", **_OWN_COPY)
            except np.linalg.LinAlgError:
                continue
            with np.errstate(over="ignore"):
                values, vectors = (each.astype(x.dtype, copy=False) for each in found)
            if np.isfinite(values).all() and np.isfinite(vectors).all():
                return values, vectors
    return np.zeros(len(x), x.dtype), np.eye(len(x), dtype=x.dtype)


def _qr(x: Array) -> tuple[Array, ...]:
    (rows, columns), rank = x.shape, min(x.shape)
    if x.size and np.isfinite(x).all():
        q, r = _lapack().qr(np.array(x, order="F"), mode="economic", **_OWN_COPY)
        if np.isfinite(r.diagonal()).all() and np.isfinite(q).all():
            signs = np.where(r.diagonal() < 0, -1, 1).astype(x.dtype)
            q *= signs
            r *= signs[:, None]
            return q, r
    return np.eye(rows, rank, dtype=x.dtype), np.zeros((rank, columns), x.dtype)


def _sort_by(x: Array, keys: Array, axis: int) -> tuple[Array, ...]:
    return (np.take(x, np.argsort(keys, kind="stable"), axis),)


def routine_flops(name: str, shape: Shape) -> int:
    """The textbook count for a first argument of this shape."""
    short, long = min(shape, default=0), max(shape, default=0)
    return {"eigh": 9 * long**3, "qr": 4 * short**2 * (3 * long - short) // 3}.get(name, 0)
