"""Which values a pass can compute for itself, and how soon."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from symopt.graph.node import TRANSPARENT, Node, Shape, Tier, row_shape, unwrap

# Passes run at even stages; the folds that finish their reductions run at the odd ones between.
STAGE_STRIDE = 2

# Values that a pass reads from memory.
LOADED = frozenset({"variable", "input", "listed", "reduce", "total", "reshape"})


class Rows(NamedTuple):
    """A shape seen as rows: the axes before `split` count them."""

    shape: Shape
    split: int

    @property
    def row_shape(self) -> Shape:
        return row_shape(self.shape, self.split)


def value_args(node: Node) -> tuple[Node, ...]:
    return node.args[:1] if node.op in TRANSPARENT else node.args


def postorder(roots: Iterable[Node], children: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """Arguments first, in an order that depends on structure alone, so equal rules look equal."""
    done: dict[Node, None] = {}
    for root in roots:
        stack = [(root, iter(children(root)))]
        while stack:
            for child in stack[-1][1]:
                if child not in done:
                    stack.append((child, iter(children(child))))
                    break
            else:
                done[stack.pop()[0]] = None
    return list(done)


def reshaped_in_place(reshape: Node) -> Node | None:
    """The tensor whose own memory holds the value of `reshape`, if there is one."""
    source = unwrap(reshape.args[0])
    plain = source.op in ("variable", "input") and source.tier is not Tier.HOST
    return source if plain and source.attr.duplicates is None else None


class Dataflow:
    def __init__(self, nodes: list[Node]) -> None:
        self.ready: dict[Node, int] = {}  # the first stage whose passes can use the value
        self.rows: dict[Node, Rows] = {}  # for values that hold a row reduction within the pass
        self.sweep: dict[Node, Rows] = {}  # the same, and for reductions of such values
        self.family: dict[Node, Node] = {}  # the weight, or else input, that the value is about
        self.first_total: dict[Node, tuple[Node, int]] = {}  # where a reduction is first a term
        for node in nodes:
            if node.tier is Tier.HOST:
                self.ready[node] = 0
            else:
                self._visit(node)

    def is_cut(self, node: Node, arg: Node) -> bool:
        """Whether `node` must read `arg` from a temporary."""
        if node.op == "reshape":
            return reshaped_in_place(node) is None
        return arg in self.rows and self.rows[arg] != self.sweep.get(node)

    def _visit(self, node: Node) -> None:
        args = value_args(node)
        if self.rows or node.op == "row_reduce":
            self._find_rows(node, args)
        may_cut = self.rows or node.op == "reshape"
        ready, family = 0, None
        for arg in args:
            cut = may_cut and self.is_cut(node, arg)
            ready = max(ready, self.ready[arg] + (STAGE_STRIDE if cut else 0))
            if family is None or family.op == "input":
                family = self.family.get(arg, family)
        if node.op == "total":
            # It folds the partial results of its reductions directly; other terms need a pass.
            for position, arg in enumerate(args):
                if arg.op == "reduce" and arg.attr[0] == node.attr:
                    self.first_total.setdefault(arg, (node, position))
                if self.first_total.get(arg) != (node, position):
                    ready = max(ready, self.ready[arg] + STAGE_STRIDE)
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
            self.rows[node] = self.sweep[node] = Rows(args[0].shape, node.attr[1])
        elif node.op == "reduce" or node.op not in LOADED:
            shape = args[0].shape if node.op == "reduce" else node.shape
            for rows in filter(None, map(self.rows.get, args)):
                if shape in (rows.shape, rows.row_shape):
                    self.sweep[node] = rows
                    if node.op != "reduce":
                        self.rows[node] = rows
                    return
