"""The node of the update graph, and the table that keeps one copy of each."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from symopt.errors import GraphError
from symopt.graph.lengths import Batched, monomial
from symopt.graph.lengths import Shape as Shape
from symopt.graph.operations import OPERATIONS
from symopt.graph.operators import Comparison, Functions, Operators
from symopt.graph.settings import Cell

DType: TypeAlias = np.dtype[Any]
Operand: TypeAlias = "Node | float"

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

# Operations whose value is that of their first argument.
TRANSPARENT = frozenset({"carry", "when", "keyed", "refined", "broadcast", "stop_gradient"})


class Tier(IntEnum):
    """What a value depends on. The operands of the highest tier decide an operation's dtype."""

    HOST = 0  # constants, hyperparameters and counts: known before any kernel runs
    JOINT = 1  # a reduction over many tensors, which may differ in dtype
    DATA = 2


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    role: str  # what kernels and equations call it: "weight", "grad" or the name of state
    storage: DType
    fill: float = 0  # the initial value, unless there is a snapshot
    snapshot: int | None = None  # where `Snapshots` holds the initial value
    owner: Node | None = None  # the weight whose state this is
    kind: str = "exact"
    duplicates: str | None = None  # for an input fed as `SparseRows`: "sum" or "sequential"
    is_outer: bool = False  # for an input fed as `Outer`


class Contraction(NamedTuple):
    """How a `product` sees its arguments and its result, whatever their shapes, as matrices.

    The result's axes before `split` count its rows. The left argument is rows x `depth` and the
    right one `depth` x columns, or the other way round if transposed. With one argument, the left
    one is a row of ones.
    """

    split: int
    depth: int
    left_transposed: bool = False
    right_transposed: bool = False
    thin: bool = False  # a gradient of few tokens: computed wherever it is needed, never stored
    squared: bool = False  # the only argument is squared as it is read

    def rows_and_columns(self, shape: Shape) -> tuple[int, int]:
        return math.prod(shape[: self.split]), math.prod(shape[self.split :])


class Window(NamedTuple):
    axis: int
    start: int  # the position in the argument of the first element; it may lie outside


class Routine(NamedTuple):
    """What the host calls for a `library` node, and which of the results the node is."""

    name: str
    function: Callable[..., tuple[Any, ...]]  # of the arguments as arrays, and then the options
    options: tuple[Any, ...] = ()
    is_collective: bool = False  # every rank must make such calls, and in the same order
    turn: int | None = None  # collective calls of one turn go together, and after all without one
    result: int = 0


class Assignment(NamedTuple):
    variable: Node
    conditions: tuple[Node, ...]  # it happens where all of them hold


class Reduction(NamedTuple):
    op: str  # the elementwise operation that it repeats
    conditions: tuple[Node, ...] = ()  # which elements there are
    first_axis: int = 0
    gather: Callable[[Any], Any] | None = None  # fetches the values of other processes


class NodeTable:
    """The nodes of one graph, and notes on them."""

    def __init__(self, functions: Functions) -> None:
        self.functions = functions
        self.nodes: dict[Hashable, Node] = {}
        self.numbers: dict[Hashable, Node] = {}  # constants, by the Python number and its type
        self.labels: dict[Node, str] = {}
        self.spreads: dict[Node, Any] = {}  # the `Spread` of each distributed tensor
        # For a node that guards against overflow, the formula that it stands for.
        self.unguarded: dict[Node, Node] = {}
        # Nodes that are built so that flushing subnormals changes them no more than rounding does.
        self.flush_safe: set[Node] = set()
        self.rebound: set[Node] = set()  # by `+=` and the like, which change no node
        self.draws: Counter[str] = Counter()  # of random numbers, by the tensor they are for

    def label(self, node: Node, label: str) -> Node:
        """Give `node` a name in kernels and equations."""
        self.labels.setdefault(node, label)
        return node


@dataclass(slots=True, eq=False, repr=False)  # a frozen one takes five times as long to make
class Node(Operators):
    """An immutable symbolic tensor, with a `shape` and a `dtype` but no values until a step runs.

    It takes `+ - * / // % ** @`, `< <= > >= == !=`, `& | ~`, slices and `[indices]`. To Python,
    two nodes are equal only if they are one object, as equal expressions in one graph are.
    """

    # Besides the elementwise `OPERATIONS`, `op` is one of these, with its `attr`:
    # - `variable`, `input` (a `Tensor`), `const` (a hex float), `size` (a number of elements),
    #   `hyper` (a `Setting` and a position in it), `present` (an input: was it fed?),
    #   `indexed_rows` (a sparse or integer input: which rows does it name?), `batch` (batch size)
    # - `cast` (a dtype), `call` and `check` (a host function), `stop_gradient`
    # - `reshape`, `broadcast`, `transpose` (the order of axes), `product` (a `Contraction`)
    # - `window` (a `Window`), `library` (a `Routine`), `random` with the arguments (salt, count)
    # - `lookup` (is its gradient sparse?), `scatter`, `one_hot`: the last argument holds indices
    # - `row_reduce` (operation, first reduced axis), `reduce` (operation, conditions) with the
    #   arguments (tensor, predicate), `total` (operation) over scalars, `exchange` (operation, a
    #   `Gather`) of a reduction over processes
    # - `assign` (variable, conditions) with the arguments (predicate, value, previous value)
    # - `carry`: its first argument, and running it also runs the others
    # - `when`: its first argument, with the second added to `conditions`
    # - `keyed`: its first argument, stored with the rounding noise of the other two (salt, step)
    # - `refined`: its first argument, standing for the variable that is its second
    # - `narrowed` (a dtype): the nearest value that the dtype can hold

    graph: NodeTable
    index: int  # creation order, so sorting by it is a topological order
    op: str
    args: tuple[Node, ...]
    attr: Hashable  # read it through the typed properties below
    shape: Shape
    dtype: DType
    tier: Tier
    precision: DType  # the float dtype of arithmetic on this value, also for booleans and counts
    conditions: tuple[Node, ...]  # an update computed from this value happens where all hold

    @property
    def tensor(self) -> Tensor:
        """Of `variable`, `input`, `present` and `indexed_rows`."""
        assert isinstance(self.attr, Tensor)
        return self.attr

    @property
    def assignment(self) -> Assignment:
        """Of `assign`."""
        assert isinstance(self.attr, Assignment)
        return self.attr

    @property
    def reduction(self) -> Reduction:
        """Of `reduce`, `row_reduce`, `total` and `exchange`."""
        assert isinstance(self.attr, Reduction)
        return self.attr

    @property
    def contraction(self) -> Contraction:
        """Of `product`."""
        assert isinstance(self.attr, Contraction)
        return self.attr

    @property
    def window(self) -> Window:
        """Of `window`."""
        assert isinstance(self.attr, Window)
        return self.attr

    @property
    def routine(self) -> Routine:
        """Of `library`."""
        assert isinstance(self.attr, Routine)
        return self.attr

    @property
    def cell(self) -> Cell:
        """Of `hyper`."""
        assert isinstance(self.attr, Cell)
        return self.attr

    @property
    def axes(self) -> tuple[int, ...]:
        """Of `transpose`."""
        assert isinstance(self.attr, tuple)
        return self.attr

    @property
    def rounded_to(self) -> DType:
        """Of `narrowed`."""
        assert isinstance(self.attr, np.dtype)
        return self.attr

    @property
    def function(self) -> Callable[[Any], Any]:
        """Of `call` and `check`."""
        assert callable(self.attr)
        return self.attr

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        """The name of a variable or input, or of the variable that this node updates."""
        node = unwrap(self)
        if node.op == "assign":
            node = node.assignment.variable
        elif node.op == "refined":
            node = node.args[1]
        return str(node.tensor.name) if node.op in ("variable", "input") else f"<{node.op}>"

    def __repr__(self) -> str:
        return f"{self.name!r} ({self.dtype}, shape {self.shape})"


def intern(
    graph: NodeTable,
    op: str,
    args: tuple[Node, ...],
    attr: Hashable,
    shape: Shape,
    dtype: DType,
    tier: Tier = Tier.HOST,
    precision: DType = FLOAT64,
    conditions: tuple[Node, ...] = (),
) -> Node:
    # The arguments settle the rest for elementwise operations, and short keys hash faster.
    key = (op, args) if op in OPERATIONS else (op, args, attr, shape, dtype)
    nodes = graph.nodes
    node = nodes.get(key)
    if node is None:
        node = nodes[key] = Node(
            graph, len(nodes), op, args, attr, shape, dtype, tier, precision, conditions
        )
    return node


def derive(op: str, args: tuple[Node, ...], attr: Hashable = None, **changes: Any) -> Node:
    """A node that is like its first argument, but for `changes`."""
    like = args[0]
    traits: dict[str, Any] = {
        "shape": like.shape,
        "dtype": like.dtype,
        "tier": like.tier,
        "precision": like.precision,
        "conditions": like.conditions,
    }
    return intern(like.graph, op, args, attr, **(traits | changes))


def constant(graph: NodeTable, value: float, dtype: DType) -> Node:
    # Keyed by spelling, so that 0.0 and -0.0 stay apart and NaN equals itself.
    return intern(graph, "const", (), float(value).hex(), (), dtype)


def constant_value(node: Node) -> float:
    """The number in a `const` or `size` node."""
    return float.fromhex(node.attr) if isinstance(node.attr, str) else float(str(node.attr))


def length_node(graph: NodeTable, length: Any) -> Node:
    """A number of elements, as a value that never enters kernel source."""
    factor, power = monomial(length)
    node = intern(graph, "size", (), factor, (), INT64)
    for _ in range(power):
        node = node * intern(graph, "batch", (), None, (), INT64)
    return node


def as_node(value: object, graph: NodeTable) -> Node:
    if isinstance(value, Node):
        if value.graph is not graph:
            raise GraphError(f"{value!r} belongs to another graph.")
        return value
    if type(value) in (int, float) and value:  # but not zero, which equals minus zero
        key = (value, type(value))
        if key not in graph.numbers:
            graph.numbers[key] = _number(value, graph)
        return graph.numbers[key]
    return _number(value, graph)


def _number(value: object, graph: NodeTable) -> Node:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, bool | np.bool_):
        return constant(graph, bool(value), BOOL)
    if isinstance(value, numbers.Integral):
        return constant(graph, int(value), INT64 if abs(int(value)) < 2**53 else FLOAT64)
    if isinstance(value, numbers.Real):
        return constant(graph, float(value), FLOAT64)
    if isinstance(value, Batched):
        return length_node(graph, value)
    if isinstance(value, Comparison):
        return as_node(value.node(), graph)
    raise GraphError(
        f"Expected a node or a real number, got {type(value).__name__}. "
        "Arrays enter a graph through graph.variable or graph.input."
    )


def cast(node: Node, dtype: DType) -> Node:
    if node.dtype is dtype or node.dtype == dtype:
        return node
    if node.op == "const":
        return constant(node.graph, constant_value(node), dtype)
    precision = dtype if dtype.kind == "f" else node.precision
    shape, tier, conditions = node.shape, node.tier, node.conditions
    return intern(node.graph, "cast", (node,), dtype, shape, dtype, tier, precision, conditions)


def unwrap(node: Node) -> Node:
    """The node that holds the value, below any `carry` and `when`."""
    while node.op in ("carry", "when"):
        node = node.args[0]
    return node


def joint_conditions(nodes: Iterable[Node]) -> tuple[Node, ...]:
    joint: tuple[Node, ...] = ()
    for node in nodes:
        if node.conditions and node.conditions != joint:
            joint = tuple(dict.fromkeys(joint + node.conditions)) if joint else node.conditions
    return joint


def scalar_conditions(*nodes: Node) -> tuple[Node, ...]:
    """What is left of their conditions once elements move, so that masks no longer fit."""
    return tuple(condition for condition in joint_conditions(nodes) if not condition.shape)


def is_flag(condition: Node) -> bool:
    """A flag decides a whole step, where the others say which gradients and rows there are."""
    return condition.op != "present" and not condition.shape


def all_of(graph: NodeTable, conditions: tuple[Node, ...]) -> Node:
    predicate = conditions[0] if conditions else constant(graph, True, BOOL)
    for condition in conditions[1:]:
        predicate = predicate & condition
    return predicate


def row_shape(shape: Shape, split: int = 1) -> Shape:
    """The shape of one value for each row, where the axes before `split` count the rows."""
    return shape[:split] + (1,) * (len(shape) - split)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    if not shape or shape == target:
        return True
    trailing = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(have in (1, want) for have, want in trailing)


def reachable(roots: Iterable[Node]) -> list[Node]:
    """Every node that `roots` depend on, arguments first. Works at any depth."""
    seen: dict[Node, None] = {}
    stack = list(roots)  # depth first, since the nodes of one tensor lie together in memory
    while stack:
        if (node := stack.pop()) not in seen:
            seen[node] = None
            stack += node.args
    return sorted(seen, key=attrgetter("index"))
