"""The same elements in another arrangement."""

import math
import operator
from collections.abc import Iterable
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from symopt.errors import GraphError
from symopt.graph.lengths import BATCH, Shape, is_batched, monomial, quotient
from symopt.graph.node import Node, Tier, broadcasts_to, cast, derive, scalar_conditions
from symopt.graph.ranks import refuse_shard, shard_of


def reshape(x: Node, shape: int | Iterable[int | None]) -> Node:
    """The elements of `x` in another shape. One length may be -1, and None is the batch size."""
    given: list[Any] = list(shape) if isinstance(shape, Iterable) else [shape]
    try:
        lengths = [BATCH if n is None else n if is_batched(n) else operator.index(n) for n in given]
    except TypeError:
        raise GraphError(f"Cannot reshape {x!r} to {shape}: lengths are whole numbers.") from None
    if lengths.count(-1) == 1:
        rest = quotient(x.size, -1 * math.prod(lengths))
        lengths[lengths.index(-1)] = -1 if rest is None else rest
    if math.prod(lengths) != x.size or any(monomial(length)[0] < 0 for length in lengths):
        raise GraphError(f"Cannot reshape {x!r} to {shape}.")
    if tuple(lengths) == x.shape:
        return x
    if not lengths and x.dtype.kind == "i":  # an integer scalar would be taken for a count
        x = cast(x, x.precision)
    return _rearranged("reshape", x, None, tuple(lengths))


def transpose(x: Node, axes: Iterable[int] | None = None) -> Node:
    """`x` with its axes in the order given, by default reversed."""
    try:
        order = normalize_axis_tuple(range(x.ndim)[::-1] if axes is None else tuple(axes), x.ndim)
    except (TypeError, ValueError) as error:
        raise GraphError(f"Cannot transpose {x!r}: {error}.") from None
    if len(order) != x.ndim:
        raise GraphError(f"Cannot transpose {x!r}: {axes} does not name each axis once.")
    if x.op == "transpose":
        return transpose(x.args[0], [x.axes[axis] for axis in order])
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    return (
        reshape(x, shape) if moved == sorted(moved) else _rearranged("transpose", x, order, shape)
    )


def broadcast_to(x: Node, shape: Shape) -> Node:
    """`x` repeated to fill `shape`, free of any row mask."""
    if not broadcasts_to(x.shape, tuple(shape)):
        raise GraphError(f"Cannot broadcast {x!r} to {shape}.")
    if x.shape == tuple(shape) and x.conditions == scalar_conditions(x):
        return x
    return _rearranged("broadcast", x if x.dtype.kind != "i" else x * 1.0, None, tuple(shape))


def _rearranged(op: str, x: Node, attr: tuple[int, ...] | None, shape: Shape) -> Node:
    if op != "broadcast" and x.graph.spreads and not _keeps_shard_axis(x, op, shape):
        refuse_shard(x, op)
    return derive(op, (x,), attr, shape=shape, conditions=scalar_conditions(x), tier=Tier.DATA)


def _keeps_shard_axis(x: Node, op: str, shape: Shape) -> bool:
    shard = shard_of(x)
    kept = 0 if shard is None else shard.axis + 1
    return op == "reshape" and shape[:kept] == x.shape[:kept]
