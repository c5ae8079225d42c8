"""The shape, dtype and tier of an elementwise operation."""

from collections.abc import Sequence

from symopt.errors import GraphError
from symopt.graph.lengths import Shape, broadcast_shapes
from symopt.graph.node import (
    BOOL,
    FLOAT64,
    INT64,
    Node,
    Tier,
    as_node,
    cast,
    constant_value,
    intern,
    joint_conditions,
)
from symopt.graph.operations import OPERATIONS
from symopt.graph.operators import Comparison

_HOST = Tier.HOST


def elementwise(op: str, *operands: object) -> Node:
    """Most nodes are made here, so it takes one loop over the operands where it can."""
    for operand in operands:
        if isinstance(operand, Node):
            graph = operand.graph
            break
    else:
        if any(isinstance(operand, Comparison) for operand in operands):
            return elementwise(
                op, *(x.node() if isinstance(x, Comparison) else x for x in operands)
            )
        raise GraphError(f"{op} needs at least one node; in a Rule, use sympy's functions.")
    args: list[Node] = []
    shape: Shape = ()
    conditions: tuple[Node, ...] = ()
    tier, precision = _HOST, FLOAT64
    for operand in operands:
        is_ours = isinstance(operand, Node) and operand.graph is graph
        arg: Node = operand if is_ours else as_node(operand, graph)  # type: ignore[assignment]
        args.append(arg)
        if arg.shape and arg.shape != shape:
            shape = _broadcast(op, args, shape) if shape else arg.shape
        if arg.conditions and arg.conditions != conditions:
            conditions = joint_conditions(args) if conditions else arg.conditions
        if arg.tier > tier:
            tier, precision = arg.tier, arg.precision
        elif arg.precision is FLOAT64 and arg.tier == tier:
            precision = FLOAT64

    kind, first, working = OPERATIONS[op].kind, 0, precision
    if kind == "logic":
        working = BOOL
        _require_booleans(op, args)
    elif kind == "select":
        first = 1
        _require_booleans(op, args[:1])
        if args[1].dtype == args[2].dtype == BOOL:
            working = BOOL
    if not shape and kind != "real" and args[first].dtype == INT64 == args[-1].dtype:
        working = INT64  # no operation has more than two values
    for position in range(first, len(args)):
        if args[position].dtype is not working:
            args[position] = cast(args[position], working)
    dtype = BOOL if kind == "test" else working
    return intern(graph, op, tuple(args), None, shape, dtype, tier, precision, conditions)


def _require_booleans(op: str, args: Sequence[Node]) -> None:
    for arg in args:
        if arg.dtype != BOOL:
            raise GraphError(f"{op} needs a boolean, such as a comparison, but got {arg!r}.")


def _broadcast(op: str, args: Sequence[Node], shape: Shape) -> Shape:
    """The joint shape of the last of `args` and of the others, which is `shape`."""
    joint = broadcast_shapes(shape, args[-1].shape)
    if joint is None:
        operands = " and ".join(map(repr, args))
        raise GraphError(f"Cannot {op} {operands}: the shapes do not broadcast.")
    return joint


def raised(base: Node, to: object) -> Node:
    """Small constant powers become products and roots: a driver's `pow` is 100 times slower."""
    exponent = as_node(to, base.graph)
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
