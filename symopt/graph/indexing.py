"""Operations on integer inputs. Their values are checked before a step writes anything."""

import numbers

from symopt.errors import GraphError
from symopt.graph.lengths import Shape, is_batched
from symopt.graph.node import (
    BOOL,
    FLOAT32,
    Node,
    Tier,
    as_node,
    cast,
    derive,
    intern,
    row_shape,
    scalar_conditions,
)


def lookup(table: Node, indices: Node, *, sparse: bool = False) -> Node:
    """`table[indices]`: one row for each index.

    With `sparse`, the table's gradient acts as `SparseRows` does, on the rows looked up only.
    """
    index_input(as_node(indices, table.graph))
    if not table.shape or is_batched(table.shape[0]) or not table.shape[0]:
        raise GraphError(f"Cannot look up rows of {table!r}: it needs a fixed number of them.")
    return derive(
        "lookup",
        (cast(table, table.precision), indices),
        bool(sparse),
        shape=indices.shape + table.shape[1:],
        conditions=scalar_conditions(table, indices),
    )


def one_hot(labels: Node, classes: int) -> Node:
    """Booleans with one more axis, true at each label."""
    index_input(labels)
    if not isinstance(classes, numbers.Integral) or not 0 < classes < 2**31:
        raise GraphError(f"The labels {labels!r} need a fixed number of classes, not {classes!r}.")
    return derive("one_hot", (labels,), shape=(*labels.shape, int(classes)), dtype=BOOL)


def scatter(values: Node, indices: Node, shape: Shape) -> Node:
    """Zeros, with each row of `values` added at its index: the gradient of `lookup`."""
    conditions = scalar_conditions(values, indices)
    return derive("scatter", (values, indices), shape=shape, conditions=conditions)


def indexed_rows(indices: Node, shape: Shape) -> Node:
    """The mask of the rows that `indices` names."""
    tensor = index_input(indices).tensor
    return intern(
        indices.graph, "indexed_rows", (), tensor, row_shape(shape), BOOL, Tier.DATA, FLOAT32
    )


def row_lists(mask: Node) -> list[Node]:
    """The `indexed_rows` of which `mask` is the union. It is empty for any other mask."""
    found, pending = [], [mask]
    while pending:
        if (node := pending.pop()).op == "or":
            pending += reversed(node.args)
        elif node.op == "indexed_rows" and node.shape == mask.shape:
            found.append(node)
        else:
            return []
    return found


def index_input(indices: Node) -> Node:
    """The input that `indices` is, perhaps reshaped."""
    source = indices
    while isinstance(source, Node) and source.op == "reshape":
        source = source.args[0]
    if not isinstance(source, Node) or source.op != "input" or source.dtype.kind != "i":
        raise GraphError(
            f"Indices and labels come from graph.input(shape, 'int64'), but got {indices!r}."
        )
    return source


def index_limits(nodes: list[Node]) -> dict[Node, tuple[int, str]]:
    """For each integer input, the number that its values must stay below, and what that counts."""
    limits: dict[Node, tuple[int, str]] = {}
    for node in nodes:
        if node.op == "one_hot":
            limit = (node.shape[-1], "classes")
        elif node.op in ("lookup", "scatter"):
            table = node.args[0] if node.op == "lookup" else node
            limit = (table.shape[0], f"rows of {table.name!r}")
        else:
            continue
        source = index_input(node.args[-1])
        if source not in limits or limit[0] < limits[source][0]:
            limits[source] = limit
    return limits
