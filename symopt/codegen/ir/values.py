"""The values of the kernel IR: typed expressions that are scalars, or blocks of lanes.

Operators and functions have NumPy's names and meaning, so that `graph/codecs.py` runs on both.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from symopt.graph.node import BOOL, INT32, INT64, DType

UINT32: DType = np.dtype(np.uint32)

# What a value varies along, as bits. Lanes lie within groups of 16, so LANES includes GROUPS.
UNIFORM, ROWS, GROUPS, LANES = 0, 1, 2, 6
# The depth of a product, in place of the lanes of its left factor and the rows of its right one.
STEPS_ACROSS, STEPS_DOWN = 8, 16

_TESTS = frozenset({"less", "less_equal", "equal", "not_equal"})
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "quotient": 1}
_WHOLE = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}

Operand: TypeAlias = "Value | float"


class Buffer(NamedTuple):
    """Memory. Loads widen 8-bit and 16-bit integers to uint32, and stores narrow them again."""

    name: str
    dtype: DType
    space: Literal["global", "local", "private"] = "global"
    writable: bool = True
    # What its index follows, so that a schedule knows what to prefetch.
    walk: Literal["elements", "rows", "keys"] | None = None
    axes: int = UNIFORM  # LANES for an array of blocks

    @property
    def elements(self) -> Buffer:
        """An array of blocks, indexed element by element."""
        return self._replace(axes=UNIFORM)


class Access(NamedTuple):
    buffer: Buffer
    aligned: bool = False  # a whole block starts at a multiple of its size, or of 16 bytes


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An elementwise operation, or one of these, with its arguments and then its `attr`:

    - `const` (a number), `variable` (a name), `cast`, `bitcast`
    - `column` (row, further columns; a name) of the tensor table, `field` (row; a name) of scalars
    - `load` (index, predicate; an `Access`), and `load_block` (first index, predicate, count) of
      neighbouring elements. What the predicate or the count leaves out is zero, and is not read
    - `lane` (each lane's number), `lanes` (how many), `inside` (count): the lanes below it
    - `call` (arguments; the name of a function, and its buffer)

    Only schedules read `group` (index: its group of 16) and `tile` (row, column). They write
    `across` (a block; an operation and the axes that it reduces), `group_max`, `group_start`,
    `row_number`, `step_number`, `evens` and `odds` (of two blocks), `first_lane`, `fma`, `dot`,
    `transpose`, `register_bytes`, `free_registers`, `thread`, `worker`, `workers`, `take_ticket`,
    `reset_tickets`, `barrier` and `prefetch`.
    """

    op: str
    args: tuple[Value, ...]
    dtype: DType
    axes: int = UNIFORM
    attr: Hashable = None

    __array_ufunc__ = None

    @property
    def access(self) -> Access:
        assert isinstance(self.attr, Access)
        return self.attr

    @property
    def has_lanes(self) -> bool:
        return self.axes & LANES == LANES

    def astype(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return not_equal(self, 0)
        if self.op == "const":
            return const(self.attr, dtype)
        if self.dtype == BOOL:
            return where(self, const(1, dtype), 0)
        return Value("cast", (self,), dtype, self.axes)

    def view(self, dtype: DType) -> Value:
        source = self.args[0] if self.op == "bitcast" else self
        return source if source.dtype == dtype else Value("bitcast", (source,), dtype, self.axes)

    def __bool__(self) -> bool:
        raise TypeError("A value of the IR is not known until its kernel runs.")

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __floordiv__(self, other: Operand) -> Value:
        """Of integers that are not negative, like `%`."""
        return apply("quotient", self, other)

    def __mod__(self, other: Operand) -> Value:
        return apply("remainder", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return apply("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return apply("shift_right", self, other)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("xor", self, other)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __lt__(self, other: Operand) -> Value:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("less", other, self)


def const(number: Any, dtype: DType) -> Value:
    return Value("const", (), dtype, UNIFORM, number)


def variable(name: str, dtype: DType = INT64, axes: int = UNIFORM) -> Value:
    return Value("variable", (), dtype, axes, name)


TRUE = const(True, BOOL)
ZERO = const(0, INT64)
LANE = Value("lane", (), INT32, LANES)
GROUP_START = Value("group_start", (), INT32, GROUPS)  # the first lane of each group
LANE_COUNT = Value("lanes", (), INT64)
WHOLE = const(-1, INT32)  # the count of a block that has all of its lanes


def is_const(value: Value, number: object) -> bool:
    return value.op == "const" and value.attr == number


def _typed(operands: tuple[Operand, ...]) -> tuple[Value, ...]:
    """Numbers take the type of the values beside them, which must all have one."""
    (dtype,) = {x.dtype for x in operands if isinstance(x, Value)}
    return tuple([x if isinstance(x, Value) else const(x, dtype) for x in operands])


def _axes(args: tuple[Value, ...]) -> int:
    axes = UNIFORM
    for arg in args:
        axes |= arg.axes
    return axes


def apply(op: str, *operands: Operand) -> Value:
    """Arithmetic on floats is never simplified."""
    args = _typed(operands)
    first, last = args[0], args[-1]
    if op == "and" and first.dtype == BOOL and (is_const(first, True) or is_const(last, True)):
        return last if is_const(first, True) else first
    if first.dtype.kind == "i":
        if op in _WHOLE and first.op == last.op == "const":
            return const(_WHOLE[op](first.attr, last.attr), first.dtype)
        if op in _NEUTRAL and is_const(last, _NEUTRAL[op]):
            return first
        if op == "add" and is_const(first, 0):
            return last
    return Value(op, args, BOOL if op in _TESTS else first.dtype, _axes(args))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    args = (condition, *_typed((if_true, if_false)))
    if condition.op == "const":
        return args[1] if condition.attr else args[2]
    return Value("where", args, args[1].dtype, _axes(args))


def equal(a: Operand, b: Operand) -> Value:
    return apply("equal", a, b)


def not_equal(a: Operand, b: Operand) -> Value:
    return apply("not_equal", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    x, y = _typed((a, b))
    return where((x < y) | not_equal(x, x), x, y) if x.dtype.kind == "f" else apply("min", x, y)


def maximum(a: Operand, b: Operand) -> Value:
    x, y = _typed((a, b))
    return where((x > y) | not_equal(x, x), x, y) if x.dtype.kind == "f" else apply("max", x, y)


# How a reduction joins two values.
COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "add": operator.add,
    "maximum": maximum,
    "minimum": minimum,
}


def all_of(*conditions: Value) -> Value:
    joint = TRUE
    for condition in conditions:
        joint = joint & condition
    return joint


def ceiling(numerator: Value, denominator: Operand) -> Value:
    return (numerator + (denominator - 1)) // denominator


def column(name: str, row: Value, further: Value = ZERO) -> Value:
    return Value("column", (row, further), INT64, further.axes, name)


def inside(count: Value, *lane: Value) -> Value:
    """Of each lane, or of the given one."""
    axes = (_axes(lane) or LANES) | count.axes
    return TRUE if count is WHOLE else Value("inside", (count, *lane), BOOL, axes)


def across(op: str, x: Value, axes: int) -> Value:
    return Value("across", (x,), x.dtype, x.axes & ~axes, (op, axes))


def _loaded_type(buffer: Buffer) -> DType:
    return UINT32 if buffer.dtype.itemsize < 4 else buffer.dtype


def load(buffer: Buffer, index: Value, predicate: Value = TRUE) -> Value:
    axes = index.axes | predicate.axes | buffer.axes
    return Value("load", (index, predicate), _loaded_type(buffer), axes, Access(buffer))


def load_block(buffer: Buffer, first: Value, count: Value, predicate: Value = TRUE) -> Value:
    args = (first, predicate, count)
    return Value("load_block", args, _loaded_type(buffer), LANES | _axes(args), Access(buffer))


def with_args(value: Value, args: tuple[Value, ...]) -> Value:
    """The same operation on other arguments."""
    match value.op:
        case "where":
            return where(*args)
        case "and" | "add" | "sub" | "mul":
            return apply(value.op, *args)
        case "inside":
            return inside(*args)
        case "across" | "dot" | "first_lane" | "group" | "group_max" | "tile":
            axes = value.axes
        case "load" | "load_block":
            axes = value.axes | _axes(args)
        case _:
            axes = _axes(args)
    return Value(value.op, args, value.dtype, axes, value.attr)


def rewritten(value: Value, rule: Callable[[Value], Value], done: dict[Value, Value]) -> Value:
    """`rule` applied to each part, innermost first. `done` holds what is already replaced."""
    if value not in done:
        args = tuple([rewritten(arg, rule, done) for arg in value.args])
        is_same = all(map(operator.is_, args, value.args))
        done[value] = rule(value if is_same else with_args(value, args))
    return done[value]


def substituted(value: Value, replacements: dict[Value, Value]) -> Value:
    return rewritten(value, lambda part: part, dict(replacements))


def guarded(value: Value, condition: Value) -> Value:
    """`value`, with its loads reading nothing unless `condition` holds."""

    def rule(part: Value) -> Value:
        if part.op not in ("load", "load_block"):
            return part
        return with_args(part, (part.args[0], part.args[1] & condition, *part.args[2:]))

    return rewritten(value, rule, {})


def parts_of(*values: Value) -> Iterator[Value]:
    """Each value once, with all that it is made of."""
    seen, stack = set(values), list(reversed(values))
    while stack:
        yield (value := stack.pop())
        fresh = [arg for arg in dict.fromkeys(reversed(value.args)) if arg not in seen]
        seen.update(fresh)
        stack += fresh
