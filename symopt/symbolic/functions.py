"""Reductions and tests for sympy expressions. sympy treats each as opaque."""

from typing import Any

import sympy


def opaque(name: str) -> Any:
    return sympy.Function(name, real=True)


# Over one tensor.
sum = opaque("sum")
mean = opaque("mean")
norm = opaque("norm")
max = opaque("max")
min = opaque("min")
size = opaque("size")

# One value for each index on the first axis.
row_sum = opaque("row_sum")
row_mean = opaque("row_mean")
row_max = opaque("row_max")

# Over every tensor of the step.
global_sum = opaque("global_sum")
global_mean = opaque("global_mean")
global_norm = opaque("global_norm")
global_max = opaque("global_max")


def isfinite(x: Any) -> Any:
    """A condition for `Piecewise`. sympy would take `x < oo` to be true of any real `x`."""
    return sympy.Ne(opaque("finite")(x), 0)
