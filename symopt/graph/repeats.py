"""Weights whose updates are the same expression, so that what is found for one holds for all.

A node is a weight's *own* if only the updates of that weight and its state use it. Two weights are
alike if their own nodes correspond one to one, and all their other operands are the same nodes.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from operator import attrgetter

from symopt.graph.node import INT64, TRANSPARENT, Assignment, Node, Tensor
from symopt.graph.operations import OPERATIONS
from symopt.graph.tensor import weight_of

FEWEST_ALIKE = 8  # below this, comparing takes longer than it saves

# Work that needs no memory but its tensors, and so no pass but the one that stores them.
_LOCAL = TRANSPARENT | {
    *OPERATIONS,
    *("variable", "input", "present", "const", "size", "hyper"),
    *("cast", "call", "check", "narrowed", "assign"),
}
_op, _args, _conditions = map(attrgetter, ("op", "args", "conditions"))
_type = attrgetter("shape", "dtype", "tier")


class Repeat:
    """The own nodes of one weight, the *model*, and their counterparts for each of its copies."""

    def __init__(self, model: list[Node], copies: list[list[Node]]) -> None:
        self.count = len(copies)
        self.counterparts = dict(zip(model, zip(*copies, strict=True), strict=True))

    def column(self, node: Node) -> Iterable[Node]:
        """What stands for `node` in each copy."""
        return self.counterparts.get(node) or repeat(node, self.count)

    def rows(self, nodes: Iterable[Node]) -> Iterator[list[Node]]:
        """For each copy, what stands for `nodes`."""
        columns = list(map(self.column, nodes))
        return map(list, zip(*columns, strict=True) if columns else repeat((), self.count))


def find_repeats(
    nodes: Sequence[Node], assignments: Mapping[Node, Node], outputs: Iterable[Node]
) -> list[Repeat]:
    """The first two weights of a kind are no copies, so what all share still has several users."""
    shapes = Counter(node.shape for node in assignments if node.tensor.owner is None)
    if max(shapes.values(), default=0) < FEWEST_ALIKE:
        return []
    kinds: dict[Hashable, list[list[Node]]] = {}
    for weight, own in _own_nodes(nodes, assignments, outputs).items():
        if shapes[weight.shape] >= FEWEST_ALIKE and (kind := _structure(own)) is not None:
            kinds.setdefault(kind, []).append(own)
    return [Repeat(alike[1], alike[2:]) for alike in kinds.values() if len(alike) >= FEWEST_ALIKE]


def _own_nodes(
    nodes: Sequence[Node], assignments: Mapping[Node, Node], outputs: Iterable[Node]
) -> dict[Node, list[Node]]:
    """By weight, users first. A total reads its terms at an earlier stage, so it is no user."""
    weights: dict[Node, Node | None] = {new: weight_of(old) for old, new in assignments.items()}
    own: dict[Node, list[Node]] = {weight: [] for weight in weights.values() if weight is not None}
    weights.update(dict.fromkeys(outputs))
    for node in reversed(nodes):
        if node not in weights:
            continue
        weight = weights.pop(node)
        if weight is not None:
            own[weight].append(node)
        if node.op != "total":
            for arg in node.args:
                if weights.setdefault(arg, weight) is not weight:
                    weights[arg] = None
    return own


def _structure(own: list[Node]) -> Hashable:
    """Equal for weights that are alike, and None for one that can be no copy."""
    ops = tuple(map(_op, own))
    if not ops or not _LOCAL.issuperset(ops):
        return None
    graph = own[0].graph
    links = [*map(_args, own), *map(_conditions, own)]
    details: list[Hashable] = []
    for node in own:
        attr = node.attr
        if attr is None:
            continue
        if type(attr) is Assignment:
            links += (attr.variable,), attr.conditions
        elif type(attr) is Tensor:
            if attr.duplicates or attr.is_outer:
                return None
            links.append(() if attr.owner is None else (attr.owner,))
            details += attr.role, attr.storage, attr.kind
        elif node.op != "const" or node.dtype != INT64:  # an integer is only ever passed on
            details.append(attr)
    if graph.flush_safe:
        details += map(graph.flush_safe.__contains__, own)
    if graph.unguarded:
        links += [(graph.unguarded.get(node, node),) for node in own]
    linked, positions = (
        list(chain.from_iterable(links)),
        dict(zip(own, range(len(own)), strict=True)),
    )
    places = tuple(map(positions.get, linked, linked))
    return ops, tuple(map(_type, own)), tuple(map(len, links)), places, tuple(details)
