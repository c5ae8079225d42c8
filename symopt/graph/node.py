"""The node of the update graph, and the typing rules of elementwise operations."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from symopt.errors import GraphError
from symopt.graph.lengths import Batched, broadcast_shapes, monomial
from symopt.graph.lengths import Shape as Shape
from symopt.graph.operations import OPERATIONS
from symopt.graph.settings import Cell

if TYPE_CHECKING:
    from symopt.graph.graph import Graph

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
    role: str  # what kernels and equations call it: "weight", "grad" or a state's slot
    storage: DType
    fill: float = 0  # the initial value, unless there is a snapshot
    snapshot: int | None = None  # where `Snapshots` holds the initial value
    owner: Node | None = None  # the weight whose state this is
    kind: str = "exact"
    duplicates: str | None = None  # for an input fed as `SparseRows`: "sum" or "sequential"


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

    def rows_and_columns(self, shape: Shape) -> tuple[int, int]:
        return math.prod(shape[: self.split]), math.prod(shape[self.split :])


class Assignment(NamedTuple):
    variable: Node
    conditions: tuple[Node, ...]  # it happens where all of them hold


class Reduction(NamedTuple):
    op: str  # the elementwise operation that it repeats
    conditions: tuple[Node, ...] = ()  # which elements there are
    first_axis: int = 0
    gather: Callable[[Any], Any] | None = None  # fetches the values of other processes


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    """An immutable symbolic tensor. Equal expressions in one graph are the same object.

    Besides the elementwise `OPERATIONS`, `op` is one of these, with its `attr`:

    - `variable`, `input` (a `Tensor`), `const` (a hex float), `size` (a number of elements),
      `hyper` (a `Setting` and a position in it), `present` (an input: was it fed?),
      `indexed_rows` (a sparse or integer input: which rows does it name?), `batch` (the batch size)
    - `cast` (a dtype), `call` and `check` (a host function), `stop_gradient`
    - `reshape`, `broadcast`, `transpose` (the order of axes), `product` (a `Contraction`)
    - `lookup` (is its gradient sparse?), `scatter`, `one_hot`: the last argument holds indices
    - `row_reduce` (operation, first reduced axis), `reduce` (operation, conditions) with the
      arguments (tensor, gate), `total` (operation) over scalars, `exchange` (operation, a
      `Gather`) of a reduction over processes
    - `assign` (variable, conditions) with the arguments (gate, value, previous value)
    - `carry`: its first argument, and running it also runs the others
    - `when`: its first argument, with the second added to `conditions`
    - `keyed`: its first argument, stored with the rounding noise of the other two (salt, step)
    - `refined`: its first argument, standing for the narrow variable that is its second
    - `narrowed` (a dtype): the nearest value that the dtype can hold
    """

    graph: Graph
    index: int  # creation order, so sorting by it is a topological order
    op: str
    args: tuple[Node, ...]
    attr: Hashable  # read it through the typed properties below
    shape: Shape
    dtype: DType
    tier: Tier
    precision: DType  # the float dtype of arithmetic on this value, also for booleans and counts
    conditions: tuple[Node, ...]  # an update computed from this value happens where all hold

    __array_ufunc__ = None  # makes `numpy_scalar * node` call `__rmul__`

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
        return len(self.shape)

    @property
    def size(self) -> int:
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

    @property
    def T(self) -> Node:
        return self.transpose()

    def transpose(self, *axes: Any) -> Node:
        from symopt.graph.layout import transpose

        return transpose(self, _sequence(axes) or None)

    def reshape(self, *shape: Any) -> Node:
        from symopt.graph.layout import reshape

        return reshape(self, _sequence(shape))

    def __matmul__(self, other: Node) -> Node:
        from symopt.graph.products import matmul

        return matmul(self, other)

    def __rmatmul__(self, other: Node) -> Node:
        return as_node(other, self.graph) @ self

    def __getitem__(self, indices: Node) -> Node:
        from symopt.graph.indexing import lookup

        if not isinstance(indices, Node):
            raise GraphError(f"{self!r} cannot be sliced: [] looks up rows by an integer input.")
        return lookup(self, indices)

    def sum(self, axis: int | Shape | None = None, *, keepdims: bool = False) -> Node:
        from symopt.graph import reductions

        return reductions.sum(self, axis, keepdims=keepdims)

    def mean(self, axis: int | Shape | None = None, *, keepdims: bool = False) -> Node:
        from symopt.graph import reductions

        return reductions.mean(self, axis, keepdims=keepdims)

    def __repr__(self) -> str:
        return f"{self.name!r} ({self.dtype}, shape {self.shape})"

    def __bool__(self) -> bool:
        raise GraphError(f"{self!r} has no value until the step runs: use so.where, not `if`.")

    def __add__(self, other: Operand) -> Node:
        return elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return elementwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return elementwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return elementwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return elementwise("div", other, self)

    def __floordiv__(self, other: Operand) -> Node:
        return elementwise("floor", self / other)

    def __mod__(self, other: Operand) -> Node:
        return elementwise("mod", self, other)

    def __pow__(self, other: Operand) -> Node:
        return _power(self, as_node(other, self.graph))

    def __rpow__(self, other: Operand) -> Node:
        return elementwise("pow", other, self)

    def __neg__(self) -> Node:
        return elementwise("neg", self)

    def __abs__(self) -> Node:
        return elementwise("abs", self)

    def __lt__(self, other: Operand) -> Node:
        return elementwise("less", self, other)

    def __le__(self, other: Operand) -> Node:
        return elementwise("less_equal", self, other)

    def __gt__(self, other: Operand) -> Node:
        return elementwise("less", other, self)

    def __ge__(self, other: Operand) -> Node:
        return elementwise("less_equal", other, self)

    def __and__(self, other: Operand) -> Node:
        return elementwise("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return elementwise("or", self, other)

    def __invert__(self) -> Node:
        return elementwise("not", self)


def _sequence(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """NumPy's methods take lengths one by one, or as one sequence."""
    packed = len(arguments) == 1 and isinstance(arguments[0], Iterable)
    return tuple(arguments[0]) if packed else arguments


def intern(
    graph: Graph,
    op: str,
    args: tuple[Node, ...],
    attr: Hashable,
    shape: Shape,
    dtype: DType,
    tier: Tier = Tier.HOST,
    precision: DType = FLOAT64,
    conditions: tuple[Node, ...] = (),
) -> Node:
    key = (op, args, attr, shape, dtype)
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


def constant(graph: Graph, value: float, dtype: DType) -> Node:
    # Keyed by spelling, so that 0.0 and -0.0 stay apart and NaN equals itself.
    return intern(graph, "const", (), float(value).hex(), (), dtype)


def constant_value(node: Node) -> float:
    """The number in a `const` or `size` node."""
    return float.fromhex(node.attr) if isinstance(node.attr, str) else float(str(node.attr))


def length_node(graph: Graph, length: Any) -> Node:
    """A number of elements, as a value that never enters kernel source."""
    factor, power = monomial(length)
    node = intern(graph, "size", (), factor, (), INT64)
    for _ in range(power):
        node = node * intern(graph, "batch", (), None, (), INT64)
    return node


def as_node(value: object, graph: Graph) -> Node:
    if isinstance(value, Node):
        if value.graph is not graph:
            raise GraphError(f"{value!r} belongs to another graph.")
        return value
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
    raise GraphError(
        f"Expected a node or a real number, got {type(value).__name__}. "
        "Arrays enter a graph through graph.variable or graph.input."
    )


def cast(node: Node, dtype: DType) -> Node:
    if node.dtype == dtype:
        return node
    if node.op == "const":
        return constant(node.graph, constant_value(node), dtype)
    precision = dtype if dtype.kind == "f" else node.precision
    return derive("cast", (node,), dtype, dtype=dtype, precision=precision)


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


def all_of(graph: Graph, conditions: tuple[Node, ...]) -> Node:
    gate = conditions[0] if conditions else constant(graph, True, BOOL)
    for condition in conditions[1:]:
        gate = gate & condition
    return gate


def row_shape(shape: Shape, split: int = 1) -> Shape:
    """The shape of one value for each row, where the axes before `split` count the rows."""
    return shape[:split] + (1,) * (len(shape) - split)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    if not shape or shape == target:
        return True
    trailing = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(have in (1, want) for have, want in trailing)


def elementwise(op: str, *operands: object) -> Node:
    graph = next((x.graph for x in operands if isinstance(x, Node)), None)
    if graph is None:
        raise GraphError(f"{op} needs at least one node; in a Rule, use sympy's functions.")
    args = [as_node(operand, graph) for operand in operands]
    shape = _broadcast(op, args)
    kind = OPERATIONS[op].kind
    tier, precision = Tier.HOST, FLOAT64
    for arg in args:
        if arg.tier > tier:
            tier, precision = arg.tier, arg.precision
        elif arg.tier == tier and arg.precision is FLOAT64:
            precision = FLOAT64

    first = int(kind == "select")
    for arg in args if kind == "logic" else args[:first]:
        if arg.dtype != BOOL:
            raise GraphError(f"{op} needs a boolean, such as a comparison, but got {arg!r}.")
    values = args[first:]
    if kind == "logic" or (kind == "select" and all(arg.dtype == BOOL for arg in values)):
        working = BOOL
    elif kind != "real" and not shape and all(arg.dtype == INT64 for arg in values):
        working = INT64
    else:
        working = precision
    typed = (*args[:first], *[cast(arg, working) for arg in values])
    dtype = BOOL if kind == "test" else working
    return intern(graph, op, typed, None, shape, dtype, tier, precision, joint_conditions(args))


def _broadcast(op: str, args: list[Node]) -> Shape:
    shape: Shape = ()
    for arg in args:
        if not shape:
            shape = arg.shape
        elif arg.shape and arg.shape != shape:
            joint = broadcast_shapes(shape, arg.shape)
            if joint is None:
                operands = " and ".join(map(repr, args))
                raise GraphError(f"Cannot {op} {operands}: the shapes do not broadcast.")
            shape = joint
    return shape


def _power(base: Node, exponent: Node) -> Node:
    """Small constant powers become products and roots: a driver's `pow` is 100 times slower."""
    if exponent.op != "const" or base.tier is Tier.HOST:
        return elementwise("pow", base, exponent)
    power = constant_value(exponent)
    if power == 0 or abs(power) > 8 or not (power.is_integer() or abs(power) in (0.25, 0.5, 1.5)):
        return elementwise("pow", base, exponent)
    base = cast(base, base.precision)
    if power < 0:
        return 1 / base**-power
    if power == 1:
        return base
    if power < 1:
        return elementwise("sqrt", base ** (2 * power))
    if power % 2:
        return base ** (power - 1) * base
    half = base ** (power / 2)
    return half * half


def reachable(roots: Iterable[Node]) -> list[Node]:
    """Every node that `roots` depend on, arguments first. Works at any depth."""
    seen = dict.fromkeys(roots)
    stack = list(seen)
    while stack:
        for arg in stack.pop().args:
            if arg not in seen:
                seen[arg] = None
                stack.append(arg)
    return sorted(seen, key=lambda node: node.index)
