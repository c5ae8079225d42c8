"""A weight as a matrix, also where its rows lie with several processes."""

import math

import numpy as np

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


class OneRank:
    """Has one rank do the matrix arithmetic that belongs to the tensor `x`, if that is a shard.

    Ranks get such tensors in rotation. The others do the same arithmetic on empty matrices, so
    that all steps have the same stages. Where `x` is whole, `take` and `give` only reshape.
    """

    def __init__(self, x: Node) -> None:
        shard = shard_of(x)
        self._ranks = None if shard is None else _ranks(x, shard)
        self._turn, self._owner = (
            divmod(_next_number(x), self._ranks.size) if self._ranks else (0, 0)
        )

    def take(self, x: Node) -> Node:
        """`as_matrix(x)` on that rank, and an empty matrix elsewhere. `x` may be replicated."""
        if self._ranks is None:
            return as_matrix(x)
        if (shard := shard_of(x)) is not None:
            whole = _collected(x, shard, self._owner, self._turn)
        else:
            shape = x.shape if self._ranks.rank == self._owner else (0, 0)
            whole = _result(Routine("own", _own, (shape,)), x, shape, None)
        return reshape(whole, _flattened(whole.shape))

    def give(self, matrix: Node, like: Node) -> Node:
        """That rank's `matrix` on every rank, in the shape of `like` and sharded as that is."""
        if self._ranks is None:
            return shaped_like(matrix, like)
        if (shard := shard_of(like)) is not None:
            options = (shard.axis, _whole_shape(like), self._owner)
            routine = Routine("scatter", self._ranks.hand_out, options, True, self._turn)
        else:
            routine = Routine(
                "share", self._ranks.share, (like.shape, self._owner), True, self._turn
            )
        return _result(routine, matrix, like.shape, shard)


def _flattened(shape: Shape) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def _whole_shape(x: Node) -> Shape:
    shape, shard = list(x.shape), shard_of(x)
    if shard is not None and shard.full_shape is not None:
        shape[shard.axis] = shard.full_shape[shard.axis]
    return tuple(shape)


def _next_number(x: Node) -> int:
    calls = (node.routine for node in x.graph.spreads if node.op == "library")
    return len({(call.turn, call.options[-1]) for call in calls if call.name == "gather"})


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


def _own(x: Array, shape: Shape) -> tuple[Array]:
    return (x if x.shape == shape else np.empty(shape, x.dtype),)
