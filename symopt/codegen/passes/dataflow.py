"""Which values a pass can compute for itself, and how soon."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from symopt.codegen.passes.demand import Demand
from symopt.graph.codecs import GROUP
from symopt.graph.coding import block_rows, is_blocked
from symopt.graph.lengths import is_batched
from symopt.graph.node import TRANSPARENT, Node, Shape, Tier, row_shape
from symopt.graph.outer import is_thin
from symopt.graph.tensor import weight_of

# Passes run at even stages; library calls and the combining of partial results lie between.
STAGE_STRIDE = 2

# Operations that pick elements out of memory, so their arguments must lie there.
ADDRESSING = frozenset(
    {"reshape", "transpose", "window", "product", "lookup", "one_hot", "scatter", "gram"}
)
# Values that a pass reads from memory.
LOADED = ADDRESSING | {
    "variable",
    "input",
    "indexed_rows",
    "reduce",
    "total",
    "exchange",
    "library",
}

_CUTTING = ADDRESSING | {"row_reduce", "library"}


class RowView(NamedTuple):
    """A shape seen as rows: the axes before `split` count them."""

    shape: Shape
    split: int
    product: Node | None = None  # the rows are visited tile by tile, as this is computed

    @property
    def row_shape(self) -> Shape:
        return row_shape(self.shape, self.split)


def is_between_passes(stage: int) -> bool:
    return stage > 0 and stage % STAGE_STRIDE == 1


def keeps_blocks(shape: Shape, split: int) -> bool:
    """Whether these rows cut a tensor into the blocks that 8-bit state of its shape is kept in."""
    if is_batched(*shape):
        return False
    width, stored_width = math.prod(shape[split:]), block_rows(shape)[1]
    return width == stored_width or width % GROUP == stored_width % GROUP == 0


def value_args(node: Node) -> tuple[Node, ...]:
    if (
        node.op in ADDRESSING or node.op == "library"
    ):  # Gram matrices need the factors, and not their product
        return tuple(map(_flat_source, node.args[node.op == "gram" :]))
    return node.args[:1] if node.op in TRANSPARENT else node.args


def _flat_source(node: Node) -> Node:
    while node.op in ("carry", "when", "stop_gradient", "reshape"):
        node = node.args[0]
    return node


def is_resident(node: Node) -> bool:
    """Whether the value lies in memory, in order, without any pass having put it there."""
    plain = node.op in ("variable", "input") and node.tier is not Tier.HOST
    return plain and node.tensor.duplicates is None and not node.tensor.is_outer


def is_addressable(node: Node) -> bool:
    """Whether single elements can be picked from where it is resident."""
    return is_resident(node) and not is_blocked(node)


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


class Dataflow:
    def __init__(self, nodes: list[Node], demand: Demand, stored: Container[Node] = ()) -> None:
        """No work is joined to the products in `stored`."""
        self._demand, self._stored = demand, stored
        self.ready: dict[Node, int] = {}  # the first stage whose passes can use the value
        self.rows: dict[Node, RowView] = {}  # for values that only a pass by those rows can compute
        self.sweep: dict[Node, RowView] = {}  # the same, and for reductions of such values
        self.family: dict[Node, Node] = {}  # the weight, or else input, that the value is about
        self.first_total: dict[Node, tuple[Node, int]] = {}  # where a reduction is first a term
        self.from_library: set[Node] = set()  # values whose pass reads a library call's result
        self._factors = {x for node in nodes if node.op == "product" for x in value_args(node)}
        self._blocked: set[Node] = set()  # values whose pass reads 8-bit state
        for node in nodes:
            if node.tier is Tier.HOST:
                self.ready[node] = 0
            else:
                self._visit(node)

    def is_cut(self, node: Node, arg: Node) -> bool:
        """Whether `node` must read `arg` from a temporary."""
        if node.op == "library":  # the host finds its arguments in scratch, as plain floats
            return True
        if node.op in ADDRESSING:
            return not is_addressable(arg) and arg.op != "library"
        return arg in self.rows and self.rows[arg] != self.sweep.get(node)

    def repeated_products(self, nodes: list[Node]) -> set[Node]:
        """Those that an update would compute in the last stage, after an earlier pass has."""
        early, last = set(), set()
        for node in nodes:
            for arg in value_args(node) if node.tier is not Tier.HOST else ():
                if arg in self.rows and (node.op == "reduce" or self.is_cut(node, arg)):
                    early.add(self.rows[arg].product)
            if node.op == "assign" and node in self.rows:
                last.add(self.rows[node].product)
        return {product for product in early & last if product is not None and not is_thin(product)}

    def _visit(self, node: Node) -> None:
        args = value_args(node)
        may_cut = self.rows or node.op in _CUTTING or is_thin(node)
        if may_cut:
            self._find_rows(node, args)
        ready, family = 0, None
        if is_blocked(node):
            self._blocked.add(node)
        for arg in args:
            cut = may_cut and self.is_cut(node, arg)
            if arg in self._blocked and not cut and node.op not in LOADED:
                self._blocked.add(node)
            if (arg.op == "library" or arg in self.from_library) and node.op not in LOADED:
                self.from_library.add(node)
            ready = max(ready, self.ready[arg] + (STAGE_STRIDE if cut else 0))
            if family is None or family.op == "input":
                family = self.family.get(arg, family)
        if node.op == "total":
            # It combines the partial results of its reductions directly; other terms need a pass.
            for position, arg in enumerate(args):
                if arg.op == "reduce" and arg.reduction.op == node.reduction.op:
                    self.first_total.setdefault(arg, (node, position))
                if self.first_total.get(arg) != (node, position):
                    ready = max(ready, self.ready[arg] + STAGE_STRIDE)
        elif node.op == "reduce":
            ready += STAGE_STRIDE
        self.ready[node] = ready
        if node.op in ("variable", "input"):
            if not _is_shared_scalar(node):
                self.family[node] = weight_of(node)
        elif node.op == "gram":
            self.family[node] = node.args[0]
        elif node.op == "assign":
            self.family[node] = self.family.get(node.assignment.variable, node.assignment.variable)
        elif family is not None and node.op not in ("total", "exchange"):
            self.family[node] = family

    def _find_rows(self, node: Node, args: tuple[Node, ...]) -> None:
        rows = _own_rows(node)
        if rows is None and (node.op == "reduce" or node.op not in LOADED):
            shape = args[0].shape if node.op == "reduce" else node.shape
            fitting = [
                rows
                for rows in filter(None, map(self.rows.get, args))
                if self._continues(rows, shape, args) and self._may_join(node, rows.product)
            ]
            rows = min(fitting, key=lambda rows: rows.product is None, default=None)
        if rows is not None:
            self.sweep[node] = rows
            if node.op != "reduce":
                self.rows[node] = rows

    def _may_join(self, node: Node, product: Node | None) -> bool:
        """Work that every step needs must not make a product run that only some steps do."""
        if product is None or is_thin(product):
            return True
        is_multiple = node.op == "mul" and not all(arg.shape for arg in node.args)
        if is_multiple and node not in self._factors and not self._factors.isdisjoint(node.args):
            return False  # what it multiplies is stored anyway, so it needs no temporary
        flags = self._demand.get(node, ())
        if node.op == "assign":
            flags += node.assignment.conditions
        return product not in self._stored and set(self._demand.get(product, ())) <= set(flags)

    def _continues(self, rows: RowView, shape: Shape, args: tuple[Node, ...]) -> bool:
        reads_blocks = not self._blocked.isdisjoint(args)
        if reads_blocks and not (shape == rows.shape and keeps_blocks(shape, rows.split)):
            return False
        if rows.product is None:
            return shape in (rows.shape, rows.row_shape)
        if is_thin(rows.product):
            return shape == rows.shape
        # A product is too dear to compute twice, so it is stored rather than kept waiting.
        return shape == rows.shape and all(
            self.ready[arg] + STAGE_STRIDE * (self.rows.get(arg, rows) != rows)
            <= self.ready[rows.product]
            for arg in args
        )


def _is_shared_scalar(node: Node) -> bool:
    is_state = node.op == "variable" and node.tensor.role != "weight"
    return is_state and node.tensor.owner is None and not node.shape


def _own_rows(node: Node) -> RowView | None:
    match node.op:
        case "row_reduce":
            return RowView(node.args[0].shape, node.reduction.first_axis)
        case "product":
            return RowView(node.shape, node.contraction.split, node)
        case "lookup" | "one_hot":
            return RowView(node.shape, node.args[-1].ndim)
        case "input" if node.tensor.is_outer:
            return RowView(node.shape, 1, node)
        case "scatter" | "gram":
            return RowView(node.shape, 1)
    return None
