"""Elementwise functions of nodes, under NumPy's names and with its treatment of NaN."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from symopt.errors import GraphError
from symopt.graph.elementwise import elementwise
from symopt.graph.node import FLOAT32, FLOAT64, Node, Operand, Tier, cast, derive


def _describe(function: Callable[..., Node], name: str) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`numpy.{name}` of each element."


def _unary(op: str, name: str = "") -> Callable[[Node], Node]:
    def function(x: Node) -> Node:
        return elementwise(op, x)

    _describe(function, name or op)
    return function


def _binary(op: str, name: str = "") -> Callable[[Operand, Operand], Node]:
    def function(a: Operand, b: Operand) -> Node:
        return elementwise(op, a, b)

    _describe(function, name or op)
    return function


abs = _unary("abs")
arctan = _unary("atan", "arctan")
ceil = _unary("ceil")
cos = _unary("cos")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
isfinite = _unary("isfinite")
log = _unary("log")
log1p = _unary("log1p")
sign = _unary("sign")
sin = _unary("sin")
sqrt = _unary("sqrt")
tanh = _unary("tanh")

arctan2 = _binary("atan2", "arctan2")
equal = _binary("equal")
maximum = _binary("maximum")
minimum = _binary("minimum")
not_equal = _binary("not_equal")


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    """`if_true` where the boolean `condition` holds, and `if_false` elsewhere."""
    return elementwise("where", condition, if_true, if_false)


def clip(x: Node, low: Operand, high: Operand) -> Node:
    """`x`, limited to the range from `low` to `high`."""
    return minimum(maximum(x, low), high)


def astype(x: Node, dtype: DTypeLike) -> Node:
    """`x` in float32 or float64."""
    for target in (FLOAT32, FLOAT64):
        if np.dtype(dtype) == target:
            return cast(x, target)
    raise GraphError(f"Cannot convert {x!r} to {dtype}: arithmetic is float32 or float64.")


def stop_gradient(x: Node) -> Node:
    """`x`, which `grad` treats as a constant, like torch's `detach`."""
    return x if x.tier is Tier.HOST else derive("stop_gradient", (x,))


def call(function: Callable[[int], float], count: Node) -> Node:
    """A Python function of a count, evaluated on the host before each step."""
    if count.tier is not Tier.HOST:
        raise GraphError(f"A Python function can take a count, but not the data in {count!r}.")
    return derive("call", (count,), function, dtype=FLOAT64, precision=FLOAT64)


def checked(value: Node, check: Callable[[float], object]) -> Node:
    """The host scalar `value`; `check` sees it before each step and may raise to refuse it."""
    return derive("check", (value,), check)
