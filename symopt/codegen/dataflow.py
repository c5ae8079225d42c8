"""Which values a pass can compute for itself, and how soon."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from symopt.graph.node import Node, Shape, Tier, unwrap

# Passes run at even stages; the folds that finish their reductions run at the odd ones between.
STAGE_STRIDE = 2

# Values that a pass reads from memory.
LOADED = frozenset({"variable", "input", "reduce", "total", "reshape"})


class Rows(NamedTuple):
    """A shape seen as rows: the axes before `split` count them."""

    shape: Shape
    split: int

    @property
    def row_shape(self) -> Shape:
        return self.shape[: self.split] + (1,) * (len(self.shape) - self.split)


def value_args(node: Node) -> tuple[Node, ...]:
    return node.args[:1] if node.op in ("carry", "when") else node.args


def postorder(roots: Iterable[Node], children: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """Arguments first, in an order that depends on structure alone, so equal rules look equal."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack += [(child, False) for child in reversed(children(node))]
    return list(done)


class Dataflow:
    def __init__(self, nodes: list[Node]) -> None:
        self.ready: dict[Node, int] = {}  # the first stage whose passes can use the value
        self.rows: dict[Node, Rows] = {}  # for values that hold a row reduction within the pass
        self.family: dict[Node, Node] = {}  # the weight, or else input, that the value is about
        for node in nodes:
            if node.tier is Tier.HOST:
                self.ready[node] = 0
            else:
                self._visit(node)

    def is_cut(self, node: Node, arg: Node) -> bool:
        """Whether `node` must read `arg` from a temporary."""
        if node.op == "reshape":
            return unwrap(arg).op not in ("variable", "input") or arg.tier is Tier.HOST
        return arg in self.rows and self.rows[arg] != self.rows.get(node)

    def _visit(self, node: Node) -> None:
        args = value_args(node)
        if self.rows or node.op == "row_reduce":
            self._find_rows(node, args)
        ready, family = 0, None
        for arg in args:
            cut = (self.rows or node.op == "reshape") and self.is_cut(node, arg)
            ready = max(ready, self.ready[arg] + (STAGE_STRIDE if cut else 0))
            if family is None or family.op == "input":
                family = self.family.get(arg, family)
        if node.op == "total":
            # Its terms are reductions, whose partial results it folds directly.
            ready += STAGE_STRIDE * (not all(is_term(node, arg) for arg in args))
        elif node.op == "reduce":
            ready += STAGE_STRIDE
        self.ready[node] = ready
        if node.op in ("variable", "input"):
            self.family[node] = node if node.attr.owner is None else node.attr.owner
        elif node.op == "assign":
            self.family[node] = self.family.get(node.attr[0], node.attr[0])
        elif family is not None and node.op != "total":
            self.family[node] = family

    def _find_rows(self, node: Node, args: tuple[Node, ...]) -> None:
        if node.op == "row_reduce":
            self.rows[node] = Rows(args[0].shape, node.attr[1])
        elif node.op not in LOADED:
            for rows in filter(None, map(self.rows.get, args)):
                if node.shape in (rows.shape, rows.row_shape):
                    self.rows[node] = rows
                    return


def is_term(total: Node, arg: Node) -> bool:
    return arg.op == "reduce" and arg.attr[0] == total.attr
