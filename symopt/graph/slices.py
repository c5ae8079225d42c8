"""Parts of a tensor, and tensors put together from parts. Both are windows along one axis."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from symopt.errors import GraphError
from symopt.graph.indexing import lookup
from symopt.graph.layout import reshape
from symopt.graph.lengths import Shape, is_batched
from symopt.graph.node import Node, Tier, Window, as_node, cast, constant, derive, scalar_conditions
from symopt.graph.ranks import refuse_shard


def window(x: Node, axis: int, start: int, length: int) -> Node:
    """`length` positions of `axis`, from `start` on. Those outside `x` hold -0.0.

    Adding -0.0 changes no number, so a sum of windows is an exact concatenation.
    """
    shape = _with_length(x.shape, axis, length)
    if (start, shape) == (0, x.shape):
        return x
    refuse_shard(x, "slice or concatenate")
    conditions = scalar_conditions(x)
    if not math.prod(shape) or not x.size:
        traits = {"tier": Tier.DATA, "precision": x.precision, "conditions": conditions}
        return derive("broadcast", (constant(x.graph, -0.0, x.dtype),), shape=shape, **traits)
    return derive("window", (x,), Window(axis, start), shape=shape, conditions=conditions)


def subscript(x: Node, key: Any) -> Node:
    """`x[key]`: NumPy's basic indexing with positive steps, or rows by an integer input."""
    if isinstance(key, Node):
        return lookup(x, key)
    items = list(key) if isinstance(key, tuple) else [key]
    named = sum(item is not None and item is not Ellipsis for item in items)
    dots = [k for k, item in enumerate(items) if item is Ellipsis]
    if named > x.ndim or len(dots) > 1:
        raise GraphError(f"Cannot index {x!r} with {key!r}: there are too many indices.")
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [slice(None)] * (x.ndim - named)
    part, axis = x * 1.0 if x.dtype.kind == "i" else x, 0
    shape: list[int] = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        if not (isinstance(item, slice) and item == slice(None)):
            part = _strided(part, axis, _positions(x, axis, item))
        if isinstance(item, slice):
            shape.append(part.shape[axis])
        axis += 1
    return reshape(part, shape)


def _positions(x: Node, axis: int, item: Any) -> range:
    if is_batched(x.shape[axis]):
        raise GraphError(f"Cannot slice axis {axis} of {x!r}: its length follows the batch size.")
    whole = range(x.shape[axis])
    try:
        if isinstance(item, bool):
            raise TypeError("a boolean is no index")
        found = whole[item]
    except (IndexError, TypeError, ValueError) as error:
        raise GraphError(f"Cannot index axis {axis} of {x!r} with {item!r}: {error}.") from None
    if isinstance(found, range) and found.step < 0:
        raise GraphError(f"Cannot index {x!r} with {item!r}: steps must be positive.")
    return found if isinstance(found, range) else range(found, found + 1)


def _strided(x: Node, axis: int, positions: range) -> Node:
    start, step, count = positions.start, positions.step, len(positions)
    if step == 1 or count < 2:
        return window(x, axis, start, count)
    runs = (*x.shape[:axis], count, step, *x.shape[axis + 1 :])
    firsts = window(reshape(window(x, axis, start, count * step), runs), axis + 1, 0, 1)
    return reshape(firsts, _with_length(x.shape, axis, count))


def concatenate(parts: Iterable[Node], axis: int = 0) -> Node:
    """The parts, one after another along `axis`."""
    given = [] if isinstance(parts, Node) else list(parts)
    if not given or not isinstance(given[0], Node):
        raise GraphError("concatenate takes a list of at least one node.")
    first, *_ = nodes = [as_node(part, given[0].graph) for part in given]
    try:
        axis = normalize_axis_index(axis, first.ndim)
    except (TypeError, ValueError) as error:
        raise GraphError(f"Cannot concatenate {first!r}: {error}.") from None
    for node in nodes:
        if node.ndim != first.ndim or _with_length(node.shape, axis, 0) != _with_length(
            first.shape, axis, 0
        ):
            raise GraphError(f"Cannot concatenate {first!r} and {node!r} along axis {axis}.")
        if is_batched(node.shape[axis]):
            raise GraphError(f"Cannot concatenate {node!r} along the axis of the batch.")
    total, start, padded = sum(node.shape[axis] for node in nodes), 0, []
    for node in nodes:
        padded.append(window(cast(node, node.precision), axis, -start, total))
        start += node.shape[axis]
    return functools.reduce(operator.add, padded)


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
