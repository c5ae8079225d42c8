"""Newton-Schulz iteration, which moves the singular values of a matrix toward 1."""

from collections.abc import Sequence

from symopt.errors import GraphError
from symopt.graph.functions import maximum, where
from symopt.graph.layout import broadcast_to
from symopt.graph.lengths import is_batched
from symopt.graph.matrices import OneRank, matrix_shape
from symopt.graph.node import Node, Operand, all_of
from symopt.graph.reductions import norm

QUINTIC = (3.4445, -4.7750, 2.0315)
MOST_STEPS = 99
# Each step magnifies the rounding errors of a Gram matrix twelvefold, so it is then formed anew.
_STEPS_ON_ONE_GRAM = 5
_LEAST_ASPECT = 2  # below it, iterating on the Gram matrix saves little and takes more scratch


def orthogonalize(
    x: Node, steps: int = 5, *, coefficients: Sequence[Operand] = QUINTIC, eps: Operand = 1e-7
) -> Node:
    """About `U @ V.T`, where `x = U @ S @ V.T`. A zero matrix stays zero.

    `x` is divided by its norm, or by `eps` if that is larger. Each step then maps every singular
    value s to `a*s + b*s**3 + c*s**5`. Muon's coefficients leave them between about 0.7 and 1.2.
    Any other tensor is taken `as_matrix`, and rows that a sparse gradient leaves out as zeros.
    """
    if not isinstance(x, Node) or is_batched(*x.shape):
        raise GraphError(f"orthogonalize takes a node of a fixed shape, but got {x!r:.80}.")
    if not isinstance(steps, int) or not 0 <= steps <= MOST_STEPS:
        raise GraphError(f"steps must be a whole number from 0 to {MOST_STEPS}, not {steps!r}.")
    if len(coefficients) != 3:
        raise GraphError(f"orthogonalize takes three coefficients, not {len(coefficients)}.")
    if masks := tuple(condition for condition in x.conditions if condition.shape):
        x = broadcast_to(where(all_of(x.graph, masks), x, 0.0), x.shape)
    short, long = sorted(matrix_shape(x))
    at_once = _STEPS_ON_ONE_GRAM if long >= _LEAST_ASPECT * short else 1
    rank = OneRank(x)
    matrix = rank.take(x)
    matrix = x.graph.label(matrix / maximum(norm(matrix), eps), "normalized")
    for done in range(0, steps, at_once):
        matrix = _iterated(matrix, min(at_once, steps - done), *coefficients)
    return rank.give(matrix, x)


def _iterated(x: Node, steps: int, a: Operand, b: Operand, c: Operand) -> Node:
    """A step multiplies `x` by `a + z`, where z is a polynomial of its Gram matrix.

    All of these factors commute. So their product, `scale + rest`, is built from small symmetric
    matrices, and `x` is touched only twice.
    """
    is_wide = x.shape[0] <= x.shape[1]
    gram = x.graph.label(x @ x.T if is_wide else x.T @ x, "gram")
    z = b * gram + c * (gram @ gram)
    scale, rest = a, z
    for _ in range(steps - 1):
        half = a * gram + z @ gram
        gram = a * half + z @ half
        z = b * gram + c * (gram @ gram)
        scale, rest = a * scale, scale * z + a * rest + z @ rest
    return scale * x + (rest @ x if is_wide else x @ rest)
