"""Matrix products."""

from symopt.errors import GraphError
from symopt.graph.lengths import Shape
from symopt.graph.node import (
    FLOAT32,
    FLOAT64,
    Contraction,
    Node,
    Tier,
    as_node,
    cast,
    intern,
    scalar_conditions,
)
from symopt.graph.ranks import refuse_shard


def matmul(a: Node, b: Node) -> Node:
    """`a @ b` as in NumPy, where `b` is a matrix or a vector."""
    graph = (a if isinstance(a, Node) else b).graph
    a, b = as_node(a, graph), as_node(b, graph)
    if not a.shape or b.ndim not in (1, 2):
        raise GraphError(
            f"Cannot multiply {a!r} by {b!r}: matmul takes a tensor and a matrix or vector."
        )
    if a.shape[-1] != b.shape[0]:
        raise GraphError(f"Cannot multiply {a!r} by {b!r}: {a.shape[-1]} is not {b.shape[0]}.")
    flipped = [x.op == "transpose" and x.ndim == 2 for x in (a, b)]
    stored = [x.args[0] if flip else x for x, flip in zip((a, b), flipped, strict=True)]
    return product(
        stored, a.shape[:-1] + b.shape[1:], Contraction(a.ndim - 1, b.shape[0], *flipped)
    )


def product(factors: list[Node], shape: Shape, contraction: Contraction) -> Node:
    for factor in factors:
        refuse_shard(factor, "take a matrix product or column sums of")
    dtype = FLOAT64 if any(factor.precision == FLOAT64 for factor in factors) else FLOAT32
    args = tuple(cast(factor, dtype) for factor in factors)
    conditions = scalar_conditions(*args)
    graph = args[0].graph
    return intern(graph, "product", args, contraction, shape, dtype, Tier.DATA, dtype, conditions)
