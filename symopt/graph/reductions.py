"""Reductions over rows, over a tensor and over many tensors."""

import math
from collections.abc import Iterable
from typing import TypeAlias

from numpy.lib.array_utils import normalize_axis_tuple

from symopt.errors import GraphError
from symopt.graph.functions import equal, reshape, sqrt, where
from symopt.graph.node import (
    FLOAT32,
    FLOAT64,
    INT64,
    Node,
    Tier,
    all_of,
    as_node,
    cast,
    derive,
    intern,
    is_flag,
)

Axis: TypeAlias = int | tuple[int, ...] | None
Tensors: TypeAlias = Node | Iterable[Node]


def sum(x: Tensors, axis: Axis = None, *, keepdims: bool = False) -> Node:
    """The sum of a tensor, of its trailing axes, or of every element in a list of tensors.

    In a list, a tensor whose gradient was not given adds nothing.
    """
    return _reduce("add", x, axis, keepdims)


def max(x: Tensors, axis: Axis = None, *, keepdims: bool = False) -> Node:
    """Like `sum`. The maximum of nothing is -inf."""
    return _reduce("maximum", x, axis, keepdims)


def min(x: Tensors, axis: Axis = None, *, keepdims: bool = False) -> Node:
    """Like `sum`. The minimum of nothing is inf."""
    return _reduce("minimum", x, axis, keepdims)


def mean(x: Tensors, axis: Axis = None, *, keepdims: bool = False) -> Node:
    """Like `sum`, divided by the number of elements."""
    if isinstance(x, Node):
        return sum(x, axis, keepdims=keepdims) / _count(x, _first_axis(x, axis))
    tensors = list(x)
    total = sum(tensors, axis)
    counts = [where(_gate(tensor, masks=False), _count(tensor, 0), 0.0) for tensor in tensors]
    return total / _total("add", [cast(count, total.dtype) for count in counts])


def norm(x: Tensors, axis: Axis = None, *, keepdims: bool = False) -> Node:
    """The Euclidean norm, over the same elements as `sum`."""
    squares = x * x if isinstance(x, Node) else [tensor * tensor for tensor in x]
    return sqrt(sum(squares, axis, keepdims=keepdims))


def row_sum(x: Node) -> Node:
    """One sum for each index on the first axis, in the shape of per-row state."""
    return sum(x, tuple(range(1, x.ndim)), keepdims=True)


def row_mean(x: Node) -> Node:
    return mean(x, tuple(range(1, x.ndim)), keepdims=True)


def row_max(x: Node) -> Node:
    return max(x, tuple(range(1, x.ndim)), keepdims=True)


def size(x: Node) -> Node:
    """The number of elements, as a value that never enters kernel source."""
    return intern(x.graph, "size", (), x.size, (), INT64)


def _count(x: Node, first: int) -> Node:
    """How many elements of `x` a reduction from the axis `first` takes."""
    if first == 0 and any(condition.shape for condition in x.conditions):
        return sum(where(equal(x, x), 1.0, 1.0))  # ones, under the masks of `x`
    return intern(x.graph, "size", (), math.prod(x.shape[first:]), (), INT64)


def _first_axis(x: Node, axis: Axis) -> int:
    if axis is None:
        return 0
    try:
        axes = sorted(normalize_axis_tuple(axis, x.ndim))
    except (TypeError, ValueError) as error:
        raise GraphError(f"Cannot reduce {x!r}: {error}.") from None
    first = x.ndim - len(axes)
    if axes != list(range(first, x.ndim)):
        raise GraphError(f"Cannot reduce {x!r} over axis {axis}: only trailing axes reduce.")
    return first


def _reduce(op: str, x: Tensors, axis: Axis, keepdims: bool) -> Node:
    if not isinstance(x, Node):
        tensors = list(x)
        if not tensors or axis is not None or not isinstance(tensors[0], Node):
            raise GraphError("A reduction over a list takes at least one node, and no axis.")
        graph = tensors[0].graph
        return _total(op, [_reduce(op, as_node(t, graph), None, False) for t in tensors])
    first = _first_axis(x, axis)
    x = cast(x, x.precision)
    kept = x.shape[:first] + (1,) * (x.ndim - first)
    if axis is not None and first == x.ndim:
        return x
    if first:
        reduced = derive("row_reduce", (x,), (op, first), shape=kept)
    elif x.tier is Tier.HOST:
        return x
    else:
        reduced = derive(
            "reduce",
            (x, _gate(x, masks=True)),
            (op, _selecting(x, masks=True)),
            shape=(),
            conditions=tuple(condition for condition in x.conditions if not condition.shape),
        )
    return reshape(reduced, kept if keepdims else x.shape[:first])


def _selecting(x: Node, masks: bool) -> tuple[Node, ...]:
    """The conditions that say which of the elements of `x` there are."""
    return tuple(c for c in x.conditions if not is_flag(c) and (masks or not c.shape))


def _gate(x: Node, masks: bool) -> Node:
    return all_of(x.graph, _selecting(x, masks))


def _total(op: str, terms: list[Node]) -> Node:
    dtype = FLOAT64 if any(term.dtype == FLOAT64 for term in terms) else FLOAT32
    args = tuple(cast(term, dtype) for term in terms)
    flags = {c: None for term in terms for c in term.conditions if is_flag(c)}
    return intern(terms[0].graph, "total", args, op, (), dtype, Tier.JOINT, dtype, tuple(flags))
