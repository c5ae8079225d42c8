"""A weight as a matrix, also where its rows lie with several processes."""

import math
from collections.abc import Callable

from symopt.errors import GraphError
from symopt.graph.layout import reshape
from symopt.graph.lengths import Shape
from symopt.graph.library import library_call
from symopt.graph.node import Node, Routine
from symopt.graph.ranks import Spread, TensorRanks, shard_of
from symopt.graph.tensor import Array


def matrix_shape(x: Node) -> tuple[int, int]:
    """The first axis by all others, of the whole tensor even if `x` is a shard."""
    return _flattened(_whole_shape(x))


def as_matrix(x: Node) -> Node:
    """`x` in its `matrix_shape`, so a vector is one column. A shard is gathered on every rank."""
    if (shard := shard_of(x)) is not None:
        x = _collected(x, shard, None, _next_number(x))
    return reshape(x, _flattened(x.shape))


def shaped_like(matrix: Node, like: Node) -> Node:
    """The inverse of `as_matrix(like)`."""
    whole, shard = reshape(matrix, _whole_shape(like)), shard_of(like)
    if shard is None:
        return whole
    # No slice, which would vanish on a rank with no rows, and with it calls that all must make.
    routine = Routine("shard", _part, (shard.axis, shard.start, like.shape[shard.axis]))
    return _result(routine, whole, like.shape, shard)


def on_one_rank(function: Callable[[Node], Node], x: Node) -> Node:
    """`function(as_matrix(x))` in the shape of `x`. Ranks take the sharded matrices in rotation.

    The others apply `function` to an empty matrix, so that their steps have the same stages.
    """
    shard = shard_of(x)
    if shard is None:
        return shaped_like(function(as_matrix(x)), x)
    ranks = _ranks(x, shard)
    turn, owner = divmod(_next_number(x), ranks.size)
    whole = _collected(x, shard, owner, turn)
    result = function(reshape(whole, _flattened(whole.shape)))
    routine = Routine("scatter", ranks.hand_out, (shard.axis, _whole_shape(x), owner), True, turn)
    return _result(routine, result, x.shape, shard)


def _flattened(shape: Shape) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def _whole_shape(x: Node) -> Shape:
    shape, shard = list(x.shape), shard_of(x)
    if shard is not None and shard.full_shape is not None:
        shape[shard.axis] = shard.full_shape[shard.axis]
    return tuple(shape)


def _next_number(x: Node) -> int:
    return sum(node.op == "library" and node.routine.name == "gather" for node in x.graph.spreads)


def _ranks(x: Node, shard: Spread) -> TensorRanks:
    if shard.ranks is None:
        raise GraphError(
            f"{x!r} is a shard that symopt cannot put together, which a rule on matrices needs. "
            "Shard it along one axis of the mesh, as fully_shard does."
        )
    return shard.ranks


def _collected(x: Node, shard: Spread, owner: int | None, turn: int) -> Node:
    ranks, shape = _ranks(x, shard), _whole_shape(x)
    routine = Routine("gather", ranks.collect, (shard.axis, shape, owner), True, turn)
    return _result(routine, x, shape if owner in (None, ranks.rank) else (0, 0), None)


def _result(routine: Routine, x: Node, shape: Shape, spread: Spread | None) -> Node:
    (result,) = library_call(routine, [x], [shape])
    x.graph.spreads[result] = spread
    return result


def _part(whole: Array, axis: int, start: int, length: int) -> tuple[Array]:
    return (whole[(slice(None),) * axis + (slice(start, start + length),)],)
