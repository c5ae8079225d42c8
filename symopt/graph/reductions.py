"""Reductions over axes, over a tensor and over many tensors."""

import math
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from symopt.errors import GraphError
from symopt.graph.functions import equal, isfinite, sqrt, stop_gradient, where
from symopt.graph.layout import broadcast_to, reshape, transpose
from symopt.graph.library import library_call
from symopt.graph.node import (
    FLOAT32,
    FLOAT64,
    Contraction,
    Node,
    Reduction,
    Routine,
    Tier,
    all_of,
    as_node,
    broadcasts_to,
    cast,
    constant_value,
    derive,
    intern,
    is_flag,
    length_node,
    scalar_conditions,
)
from symopt.graph.operations import IDENTITIES, OPERATIONS
from symopt.graph.outer import gram_sums, scaled_thin
from symopt.graph.products import product
from symopt.graph.ranks import Gather, Spread, exchanged, refuse_shard, shard_of, spread_of
from symopt.graph.tensor import Array

# Scaled by these, squares neither overflow nor underflow where the plain ones do. See `norm`.
_SHRINK, _GROW = 2.0**-96, 2.0**80
_SMALL_NORM, _LEAST_NORM = 2.0**-30, 2.0**-75
_MOST_CANCELLED, _LEAST_GRAM = 16, 1e-24

Axis: TypeAlias = int | tuple[int, ...] | None
Tensors: TypeAlias = Node | Iterable[Node]


def sum(x: Tensors, axis: Axis = None, *, keepdims: bool = False) -> Node:
    """The sum of a tensor, over some of its axes, or of every element in a list of tensors.

    In a list, a tensor whose gradient was not given adds nothing.
    """
    return _reduce("add", x, axis, keepdims)


def max(x: Tensors, axis: Axis = None, *, keepdims: bool = False) -> Node:
    """The largest of the elements that `sum` would add. The maximum of nothing is -inf."""
    return _reduce("maximum", x, axis, keepdims)


def min(x: Tensors, axis: Axis = None, *, keepdims: bool = False) -> Node:
    """The smallest of the elements that `sum` would add. The minimum of nothing is inf."""
    return _reduce("minimum", x, axis, keepdims)


def mean(x: Tensors, axis: Axis = None, *, keepdims: bool = False) -> Node:
    """The mean of the elements that `sum` would add."""
    if isinstance(x, Node):
        total = sum(x, axis, keepdims=keepdims)
        axes = _axes(x, axis)
        if 0 in axes and _is_masked(x):
            return total / sum(_ones(x), axis, keepdims=keepdims)
        if len(axes) == x.ndim:
            return total / size(x)
        return total / length_node(x.graph, math.prod(_full_shape(x)[k] for k in axes))
    tensors = list(x)
    total = sum(tensors, axis)
    counts = [
        _whole("add", _ones(t))
        if _is_masked(t)
        else where(_predicate(t, masks=False), length_node(t.graph, t.size), 0.0)
        for t in tensors
    ]
    return total / _joint("add", [cast(count, total.dtype) for count in counts], tensors)


def norm(x: Tensors, axis: Axis = None, *, keepdims: bool = False) -> Node:
    """The Euclidean norm, over the same elements as `sum`. It is finite if the true norm is.

    float32 squares overflow from 2e19, so the same pass also sums the squares of scaled values.
    """
    x = x if isinstance(x, Node) else list(x)
    plain = _scaled_norm(x, 1, axis, keepdims)
    if all(tensor.precision == FLOAT64 for tensor in ([x] if isinstance(x, Node) else x)):
        return plain
    large = stop_gradient(_scaled_norm(x, _SHRINK, axis, keepdims))
    guarded = where(isfinite(plain), plain, large)
    plain.graph.unguarded[guarded] = plain
    return guarded


def norm_to_divide_by(x: Node) -> Node:
    """`norm`, also right where squares underflow. It is zero where float32's would all be zero."""
    usual, graph = norm(x), x.graph
    guarded = usual
    if x.precision != FLOAT64:
        small = _scaled_norm(x, _GROW, None, False)
        is_small, is_zero = usual < _SMALL_NORM, small < _LEAST_NORM
        guarded = where(is_small, where(is_zero, 0, small), usual)
        graph.unguarded[guarded] = graph.unguarded[usual]
        graph.flush_safe.update((is_small, is_zero))
    graph.flush_safe.add(guarded)
    return guarded


def _scaled_norm(x: Node | list[Node], scale: float, axis: Axis, keepdims: bool) -> Node:
    def square(tensor: Node) -> Node:
        scaled = tensor if scale == 1 else tensor * scale
        return scaled * scaled

    squares = square(x) if isinstance(x, Node) else list(map(square, x))
    root = sqrt(sum(squares, axis, keepdims=keepdims))
    return root if scale == 1 else root * (1 / scale)


def row_sum(x: Node) -> Node:
    """One sum for each index on the first axis, in the shape of per-row state."""
    return sum(x, tuple(range(1, x.ndim)), keepdims=True)


def row_mean(x: Node) -> Node:
    """One mean for each index on the first axis, in the shape of per-row state."""
    return mean(x, tuple(range(1, x.ndim)), keepdims=True)


def row_max(x: Node) -> Node:
    """One maximum for each index on the first axis, in the shape of per-row state."""
    return max(x, tuple(range(1, x.ndim)), keepdims=True)


def size(x: Node) -> Node:
    """The number of elements, as a node. Unlike `x.size`, it can follow the batch size.

    The number never enters a kernel's source, so tensors of different sizes share a kernel.
    """
    return length_node(x.graph, math.prod(_full_shape(x)))


def _full_shape(x: Node) -> list[int]:
    shape, shard = list(x.shape), shard_of(x)
    if shard is not None and shard.full_shape is not None:
        shape[shard.axis] = shard.full_shape[shard.axis]
    return shape


def _is_masked(x: Node) -> bool:
    return any(condition.shape for condition in _selecting(x, masks=True))


def _ones(x: Node) -> Node:
    """Ones, under the masks of `x`."""
    return where(equal(x, x), 1.0, 1.0)


def _axes(x: Node, axis: Axis) -> list[int]:
    try:
        return sorted(normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim))
    except (TypeError, ValueError) as error:
        raise GraphError(f"Cannot reduce {x!r}: {error}.") from None


def _reduce(op: str, x: Tensors, axis: Axis, keepdims: bool, of_shard: bool = False) -> Node:
    if not isinstance(x, Node):
        tensors = list(x)
        if not tensors or axis is not None or not isinstance(tensors[0], Node):
            raise GraphError("A reduction over a list takes at least one node, and no axis.")
        tensors = [as_node(tensor, tensors[0].graph) for tensor in tensors]
        return _joint(op, [_whole(op, tensor) for tensor in tensors], tensors)
    axes, shard = _axes(x, axis), shard_of(x)
    x = cast(x, x.precision)
    if axis is not None and not axes:
        return x
    kept = tuple(1 if k in axes else n for k, n in enumerate(x.shape))
    shape = kept if keepdims else tuple(n for k, n in enumerate(x.shape) if k not in axes)
    if len(axes) == x.ndim:
        reduced = _whole(op, x)
        return reshape(reduced if shard is None else exchanged(reduced, op, shard), shape)
    if shard is not None and shard.axis == 0 and axes[0] != x.ndim - len(axes):
        return _reduce_shard(op, x, axes, keepdims, shard)
    if shard is not None and (shard.axis in axes or (not keepdims and axes[0] < shard.axis)):
        refuse_shard(x, f"reduce axis {axis} of")
    # As in a 1 x 1 convolution. A rank with a single row must keep to the stages of the others.
    if all(x.shape[k] == 1 for k in axes) and not (_is_masked(x) or of_shard):
        return reshape(x, shape)
    if axes[0] == x.ndim - len(axes):
        return reshape(
            derive("row_reduce", (x,), Reduction(op, first_axis=axes[0]), shape=kept), shape
        )
    if 0 in axes and _is_masked(x):
        x = broadcast_to(where(_predicate(x, masks=True), x, IDENTITIES[op]), x.shape)
    if op == "add" and axes[-1] == len(axes) - 1:
        squared = x.op == "mul" and x.args[0] is x.args[1]  # which then needs no temporary
        how = Contraction(0, math.prod(x.shape[: len(axes)]), squared=squared)
        return product([x.args[0] if squared else x], shape, how)
    first = x.ndim - len(axes)
    moved = transpose(x, [k for k in range(x.ndim) if k not in axes] + axes)
    return reshape(_reduce(op, moved, tuple(range(first, x.ndim)), True, of_shard), shape)


def _reduce_shard(op: str, x: Node, axes: list[int], keepdims: bool, shard: Spread) -> Node:
    """Each rank reduces its own rows. If the rows are among `axes`, all then share the results."""
    own = derive("carry", (x,))
    x.graph.spreads[own] = None
    result = _reduce(op, own, tuple(axes), keepdims, of_shard=True)
    if 0 in axes and result.size:
        name, options = f"{op}_over_ranks", (op, shard.gather)
        routine = Routine(name, _over_ranks, options, is_collective=True)
        (result,) = library_call(routine, [result], [result.shape])
    x.graph.spreads[result] = None if 0 in axes else shard
    return result


def _over_ranks(local: Array, op: str, gather: Gather) -> tuple[Array]:
    with np.errstate(all="ignore"):
        joined = OPERATIONS[op].numpy.reduce(gather(local.astype(np.float64).ravel()))  # type: ignore[attr-defined]
        return (joined.astype(local.dtype).reshape(local.shape),)


def _whole(op: str, x: Node) -> Node:
    """Over the elements that this process holds."""
    x = cast(x, x.precision)
    if x.tier is Tier.HOST:
        return x
    shortcut = _from_gram_matrices(x) if op == "add" and not _is_masked(x) else None
    if shortcut is None:
        return _sweep(op, x)
    is_exact, total = shortcut
    guarded = where(is_exact, total, _sweep(op, x, ~is_exact))
    x.graph.unguarded[guarded] = _sweep(op, x)
    return guarded


def _sweep(op: str, x: Node, *only_if: Node) -> Node:
    conditions = (*_selecting(x, masks=True), *only_if)
    args, attr = (x, all_of(x.graph, conditions)), Reduction(op, conditions)
    return derive("reduce", args, attr, shape=(), conditions=scalar_conditions(x))


def _from_gram_matrices(x: Node) -> tuple[Node, Node] | None:
    """Whether a sum over a thin product can do without the product, and its value if so.

    That holds for its squares, and for its multiple of zero, by which a rule looks for NaN. It does
    not where the tokens' gradients nearly cancel, since the Gram matrices then lose digits.
    """
    if x.op != "mul":
        return None
    a, b = x.args
    found = scaled_thin(a) if a is b or (b.op == "const" and constant_value(b) == 0) else None
    if found is None:
        return None
    product, scalars = found
    squares, uncancelled = (_sweep("add", gram_sums(product, each)) for each in (False, True))
    tests = (squares * _MOST_CANCELLED >= uncancelled, uncancelled > _LEAST_GRAM)
    x.graph.flush_safe.update(tests)
    is_exact = tests[0] & tests[1] & isfinite(squares + uncancelled)
    for scalar in scalars:
        squares = squares * scalar * scalar
    return (is_exact, squares) if a is b else (is_exact & isfinite(squares), b)


def _selecting(x: Node, masks: bool) -> tuple[Node, ...]:
    """The conditions that say which of the elements of `x` there are.

    A mask of elements says nothing about the sums of their rows.
    """
    fitting = (
        c for c in x.conditions if not c.shape or (masks and broadcasts_to(c.shape, x.shape))
    )
    return tuple(c for c in fitting if not is_flag(c))


def _predicate(x: Node, masks: bool) -> Node:
    return all_of(x.graph, _selecting(x, masks))


def _joint(op: str, terms: list[Node], tensors: list[Node]) -> Node:
    """The total of one term for each tensor. Only those that are spread cross ranks."""
    groups: dict[Spread | None, list[Node]] = {}
    for term, spread in zip(terms, map(spread_of, tensors), strict=True):
        groups.setdefault(spread and Spread(spread.gather), []).append(term)
    replicated = groups.pop(None, [])
    shared = [exchanged(_total(op, each), op, spread) for spread, each in groups.items() if spread]
    return shared[0] if len(shared) == 1 and not replicated else _total(op, replicated + shared)


def _total(op: str, terms: list[Node]) -> Node:
    dtype = FLOAT64 if any(term.dtype == FLOAT64 for term in terms) else FLOAT32
    args = tuple(cast(term, dtype) for term in terms)
    flags = {c: None for term in terms for c in term.conditions if is_flag(c)}
    return intern(
        terms[0].graph, "total", args, Reduction(op), (), dtype, Tier.JOINT, dtype, tuple(flags)
    )
