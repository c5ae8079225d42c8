"""Python's operators and NumPy's methods on nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

from symopt.errors import GraphError
from symopt.graph.lengths import Shape

# mypy: disable-error-code="no-any-return"


class Functions(NamedTuple):
    """What the operators stand for. These are built on nodes, so each graph supplies them."""

    elementwise: Callable[..., Any]
    power: Callable[..., Any]
    matmul: Callable[..., Any]
    subscript: Callable[..., Any]
    reshape: Callable[..., Any]
    transpose: Callable[..., Any]
    sum: Callable[..., Any]
    mean: Callable[..., Any]


class Operators:
    __slots__ = ()
    __array_ufunc__ = None  # makes `numpy_scalar * node` call `__rmul__`

    graph: Any

    @property
    def T(self) -> Self:
        """The node with its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Self:
        """`so.transpose`, with the axes given one by one or as a sequence."""
        return self.graph.functions.transpose(self, _sequence(axes) or None)

    def reshape(self, *shape: Any) -> Self:
        """`so.reshape`, with the lengths given one by one or as a sequence."""
        return self.graph.functions.reshape(self, _sequence(shape))

    def __matmul__(self, other: Self) -> Self:
        return self.graph.functions.matmul(self, other)

    def __rmatmul__(self, other: Self) -> Self:
        return self.graph.functions.matmul(other, self)

    def __getitem__(self, key: Any) -> Self:
        return self.graph.functions.subscript(self, key)

    __iter__ = None  # or Python would iterate by subscripts

    def sum(self, axis: int | Shape | None = None, *, keepdims: bool = False) -> Self:
        """`so.sum` of this node."""
        return self.graph.functions.sum(self, axis, keepdims=keepdims)

    def mean(self, axis: int | Shape | None = None, *, keepdims: bool = False) -> Self:
        """`so.mean` of this node."""
        return self.graph.functions.mean(self, axis, keepdims=keepdims)

    def __bool__(self) -> bool:
        raise GraphError(f"{self!r} has no value until the step runs: use so.where, not `if`.")

    def __float__(self) -> float:
        raise NotANumberError(
            f"{self!r} has no value until the step runs: use symopt's functions, such as so.sqrt."
        )

    def __eq__(self, other: object) -> Any:
        return Comparison(self, other, True)

    def __ne__(self, other: object) -> Any:
        return Comparison(self, other, False)

    __hash__ = object.__hash__

    def __iadd__(self, other: Self | float) -> Self:
        return self._in_place(self + other)

    def __isub__(self, other: Self | float) -> Self:
        return self._in_place(self - other)

    def __imul__(self, other: Self | float) -> Self:
        return self._in_place(self * other)

    def __itruediv__(self, other: Self | float) -> Self:
        return self._in_place(self / other)

    def _in_place(self, result: Self) -> Self:
        self.graph.rebound.add(self)
        return result

    def __add__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("add", self, other)

    def __radd__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("add", other, self)

    def __sub__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("sub", self, other)

    def __rsub__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("sub", other, self)

    def __mul__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("mul", self, other)

    def __rmul__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("mul", other, self)

    def __truediv__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("div", self, other)

    def __rtruediv__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("div", other, self)

    def __floordiv__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("floor", self / other)

    def __mod__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("mod", self, other)

    def __pow__(self, other: Self | float) -> Self:
        return self.graph.functions.power(self, other)

    def __rpow__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("pow", other, self)

    def __neg__(self) -> Self:
        return self.graph.functions.elementwise("neg", self)

    def __abs__(self) -> Self:
        return self.graph.functions.elementwise("abs", self)

    def __lt__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("less", self, other)

    def __le__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("less_equal", self, other)

    def __gt__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("less", other, self)

    def __ge__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("less_equal", other, self)

    def __and__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("and", self, other)

    def __or__(self, other: Self | float) -> Self:
        return self.graph.functions.elementwise("or", self, other)

    def __invert__(self) -> Self:
        return self.graph.functions.elementwise("not", self)


class NotANumberError(GraphError, TypeError):
    """A `TypeError` too, which is what code that tries `float` expects."""


class Comparison:
    """What `==` and `!=` give. In a graph it compares values. Python's containers need identity."""

    __slots__ = ("_is_equal", "_left", "_right")

    def __init__(self, left: Any, right: object, is_equal: bool) -> None:
        self._left, self._right, self._is_equal = left, right, is_equal

    def node(self) -> Any:
        op = "equal" if self._is_equal else "not_equal"
        return self._left.graph.functions.elementwise(op, self._left, self._right)

    def __bool__(self) -> bool:
        left, right = self._left, self._right
        # A test of a hyperparameter only chooses the general case, which is right for any value.
        if type(right) in (int, float) and (left.shape or left.dtype.kind == "i" or left.tier):
            return bool(left)
        return (left is right) is self._is_equal

    def __and__(self, other: Any) -> Any:
        return self.node() & other

    def __or__(self, other: Any) -> Any:
        return self.node() | other

    def __invert__(self) -> Any:
        return ~self.node()


def _sequence(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """NumPy's methods take lengths one by one, or as one sequence."""
    packed = len(arguments) == 1 and isinstance(arguments[0], Iterable)
    return tuple(arguments[0]) if packed else arguments
