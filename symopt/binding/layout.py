"""Tensors that are dense but permuted, which a step may take in the order in which they lie."""

from collections.abc import Mapping, Sequence

from symopt.graph.coding import is_blocked
from symopt.graph.graph import Graph
from symopt.graph.node import TRANSPARENT, Node, Shape
from symopt.graph.operations import OPERATIONS
from symopt.graph.tensor import weight_of

Order = tuple[int, ...]

_POSITION_BLIND = {*OPERATIONS, *TRANSPARENT, "variable", "input", "cast", "narrowed", "assign"}


def memory_order(shape: Shape, strides: Sequence[int], itemsize: int = 1) -> Order | None:
    """The axes, outermost first, of a tensor without gaps. None if they are in order, or it has."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    long_axes = [axis for axis in order if shape[axis] != 1]
    if 0 in shape or long_axes == sorted(long_axes):
        return None
    for axis in reversed(long_axes):
        if strides[axis] != itemsize:
            return None
        itemsize *= shape[axis]
    return tuple(order)


def order_bound(graph: Graph, fed_for: Mapping[Node, Node]) -> set[Node | None]:
    """The weights whose update depends on where an element is, as one that goes by rows does.

    `fed_for` gives the weight of each input.
    """
    bound: set[Node | None] = set()
    weights_of: dict[Node, set[Node | None]] = {}
    for node in graph.nodes.values():
        weights = {weight for arg in node.args if arg.shape for weight in weights_of[arg]}
        if node.op == "variable":
            weights = {weight_of(node)}
        elif node.op in ("input", "indexed_rows"):
            weights = {fed_for.get(graph.inputs[node.tensor.name])}
        weights_of[node] = weights or {None}
        if node.shape:
            (weight, *others) = weights_of[node]
            whole = not others and weight is not None and node.shape == weight.shape
            is_sparse = node.op == "input" and (node.tensor.duplicates or node.tensor.is_outer)
            blind = whole and node.op in _POSITION_BLIND and not is_sparse and not is_blocked(node)
            blind = blind and not (node.op == "variable" and node.tensor.snapshot is not None)
        else:
            blind = node.op in ("reduce", "carry", "variable")
        if not blind:
            bound |= weights
    return bound
