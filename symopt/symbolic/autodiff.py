"""Reverse-mode differentiation on the graph.

An adjoint may have fewer elements than its node, standing for its own broadcast.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from symopt.errors import GraphError
from symopt.graph import reductions
from symopt.graph.functions import equal, where
from symopt.graph.graph import graph_of
from symopt.graph.indexing import indexed_rows, lookup, scatter
from symopt.graph.layout import broadcast_to, reshape, transpose
from symopt.graph.lengths import Shape
from symopt.graph.node import BOOL, Contraction, Node, Tier, as_node, cast, constant, reachable
from symopt.graph.operations import OPERATIONS
from symopt.graph.products import product
from symopt.graph.slices import window


def grad(loss: Node, variables: Iterable[Node | str]) -> list[Node]:
    """The gradients of the scalar `loss` with respect to `variables`, which may include inputs."""
    path, graph = _differentiable(loss), graph_of(loss)
    if isinstance(variables, Node | str):
        raise GraphError(f"grad takes a list of variables: pass [{variables!r}].")
    wanted = [graph.lookup(v) if isinstance(v, str) else as_node(v, graph) for v in variables]
    for variable in wanted:
        if variable not in path:
            raise GraphError(
                f"The loss has no gradient by {variable!r}: it does not use it, or only through "
                "stop_gradient or a comparison."
            )
    active = set(wanted)
    for node in path:
        if not active.isdisjoint(_varying(node)):
            active.add(node)
    adjoints = {loss: constant(graph, 1, loss.dtype)}
    users: dict[Node, list[Node]] = {variable: [] for variable in wanted}
    for node in (node for node in reversed(path) if node in active):
        for position, arg in enumerate(_varying(node)):
            if arg in active:
                part = cast(_pull(node, position, adjoints[node]), arg.dtype)
                adjoints[arg] = adjoints[arg] + part if arg in adjoints else part
                users.get(arg, []).append(node)
    grads = [_finished(adjoints[v], v, users[v], loss) for v in wanted]
    # Which side of a kink a subnormal activation falls on is as arbitrary as any rounding.
    kinks = (node for node in reachable([loss, *grads]) if node.dtype == BOOL or node.op == "sign")
    graph.flush_safe.update(kinks)
    return grads


def trainable(loss: Node) -> list[Node]:
    """The weights that `loss` has a gradient by, in the order in which they were made."""
    path = _differentiable(loss)
    return [node for node in path if node.op == "variable" and node.tensor.owner is None]


def _differentiable(loss: Node) -> dict[Node, None]:
    if not isinstance(loss, Node) or loss.shape or loss.dtype.kind != "f":
        raise GraphError(f"A loss is one number, such as so.mean gives, but got {loss!r}.")
    nodes, reached = reachable([loss]), {loss}
    for node in reversed(nodes):
        if node in reached:
            reached.update(_varying(node))
    return {n: None for n in nodes if n in reached and n.dtype.kind == "f" and n.tier > Tier.HOST}


def _varying(node: Node) -> Sequence[Node]:
    if node.op == "stop_gradient" or node.dtype.kind != "f":
        return ()
    return node.args[:1] if node.op in ("carry", "when") else node.args


def _finished(adjoint: Node, variable: Node, users: list[Node], loss: Node) -> Node:
    graph, gradient = graph_of(loss), broadcast_to(adjoint, variable.shape)
    if gradient.tier is Tier.HOST:
        gradient = reshape(broadcast_to(gradient, (1,)), ())
    conditions = [c for c in loss.conditions if c not in gradient.conditions]
    if users and all(user.op == "lookup" and user.attr for user in users):
        masks = dict.fromkeys(indexed_rows(user.args[1], variable.shape) for user in users)
        conditions.append(functools.reduce(operator.or_, masks))
    return graph.label(functools.reduce(graph.when, conditions, gradient), "grad")


def _pull(node: Node, position: int, adjoint: Node) -> Node:
    from symopt.symbolic.slopes import pulled_back  # late, as sympy takes long to import

    if node.op in OPERATIONS or node.op == "broadcast":
        part = adjoint if node.op == "broadcast" else pulled_back(node, position, adjoint)
        return _unbroadcast(part, node.shape, node.args[position].shape)
    if node.op not in _PULLS:
        kind = node.routine.name if node.op == "library" else node.op.replace("assign", "an update")
        raise GraphError(f"There is no gradient through {kind}, at {node!r}. Use stop_gradient.")
    return _PULLS[node.op](node, position, adjoint)


def _unbroadcast(adjoint: Node, full: Shape, shape: Shape) -> Node:
    if shape == full:
        return adjoint
    adjoint, extra = broadcast_to(adjoint, full), len(full) - len(shape)
    axes = tuple(k for k, n in enumerate(full) if k < extra or shape[k - extra] != n)
    leading = axes == tuple(range(extra))
    return reshape(reductions.sum(adjoint, axes, keepdims=not leading), shape)


def _reduction(node: Node, position: int, adjoint: Node) -> Node:
    """Equal extremes share the gradient, as in torch.amax."""
    x = node.args[0]
    is_masked = node.op == "reduce" and any(c.shape for c in node.reduction.conditions)
    chosen = node.args[1] if is_masked else None
    if node.reduction.op != "add":
        chosen = equal(x, node) if chosen is None else equal(x, node) & chosen
        axes = None if node.op == "reduce" else tuple(range(node.reduction.first_axis, x.ndim))
        adjoint = adjoint / reductions.sum(chosen, axes, keepdims=axes is not None)
    return adjoint if chosen is None else where(chosen, adjoint, 0.0)


def _total(node: Node, position: int, adjoint: Node) -> Node:
    if node.reduction.op == "add":  # a term whose input is absent has no gradient
        return functools.reduce(graph_of(node).when, node.args[position].conditions, adjoint)
    ties = reductions.sum([equal(term, node) for term in node.args])
    return where(equal(node.args[position], node), adjoint / ties, 0.0)


def _product(node: Node, position: int, adjoint: Node) -> Node:
    shape, adjoint = node.args[position].shape, broadcast_to(adjoint, node.shape)
    _, depth, left_transposed, right_transposed = node.contraction[:4]
    rows, columns = node.contraction.rows_and_columns(node.shape)
    if len(node.args) == 1:
        of_row = reshape(adjoint, shape[_split(shape, depth) :])
        return 2 * node.args[0] * of_row if node.contraction.squared else of_row
    # Each factor is (node, whether to transpose it); the gradient has `outer` rows.
    if position == 0:
        factors = [(adjoint, False), (node.args[1], not right_transposed)]
        outer, inner, other, flipped = rows, columns, depth, left_transposed
    else:
        factors = [(node.args[0], not left_transposed), (adjoint, False)]
        outer, inner, other, flipped = depth, rows, columns, right_transposed
    if flipped or other == 1:  # a single column is computed as a single row
        factors, outer = [(factor, not flip) for factor, flip in reversed(factors)], other
    (left, flip_left), (right, flip_right) = factors
    split = _split(shape, outer)
    return product([left, right], shape, Contraction(split, inner, flip_left, flip_right))


def _split(shape: Shape, rows: int) -> int:
    """How many leading axes hold `rows`."""
    products = [1, *np.multiply.accumulate(np.array(shape, object))]
    return products.index(rows)


def _full(node: Node, adjoint: Node) -> Node:
    return broadcast_to(adjoint, node.shape)


def _lookup(node: Node, position: int, adjoint: Node) -> Node:
    return scatter(_full(node, adjoint), node.args[1], node.args[0].shape)


def _reshape(node: Node, position: int, adjoint: Node) -> Node:
    return reshape(_full(node, adjoint), node.args[0].shape) if adjoint.shape else adjoint


def _transpose(node: Node, position: int, adjoint: Node) -> Node:
    return transpose(_full(node, adjoint), np.argsort(node.axes)) if adjoint.shape else adjoint


def _window(node: Node, position: int, adjoint: Node) -> Node:
    axis, start = node.window
    return window(_full(node, adjoint), axis, -start, node.args[0].shape[axis])


_PULLS: dict[str, Callable[[Node, int, Node], Node]] = {
    **dict.fromkeys(("cast", "carry", "when"), lambda node, position, adjoint: adjoint),
    "lookup": _lookup,
    "product": _product,
    "reduce": _reduction,
    "reshape": _reshape,
    "row_reduce": _reduction,
    "scatter": lambda node, position, adjoint: lookup(_full(node, adjoint), node.args[1]),
    "total": _total,
    "transpose": _transpose,
    "window": _window,
}
