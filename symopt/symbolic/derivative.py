"""Derivatives by sympy, corrected where its answer cannot be computed or would give NaN."""

from typing import Any

import sympy

from symopt.errors import GraphError
from symopt.symbolic import functions
from symopt.symbolic.formula import REDUCTIONS

_TENSOR, _ROW, _ELEMENT = range(3)


class _Abs(sympy.Function):  # type: ignore[misc]
    """sympy's own brings in `re` and `im` unless it can prove its argument real."""

    def fdiff(self, argindex: int = 1) -> Any:
        return _Sign(self.args[0])


class _Flat(sympy.Function):  # type: ignore[misc]
    def fdiff(self, argindex: int = 1) -> Any:
        return sympy.S.Zero


class _Sign(_Flat):
    pass


class _Floor(_Flat):
    pass


class _Ceiling(_Flat):
    pass


_STAND_INS = {sympy.Abs: _Abs, sympy.sign: _Sign, sympy.floor: _Floor, sympy.ceiling: _Ceiling}


def derivative(expression: Any, symbol: Any) -> Any:
    """Steps have slope zero, and `Max` and `Min` share a tie equally."""
    reals = {s: sympy.Dummy(s.name, real=True) for s in expression.free_symbols | {symbol}}
    expression = expression.xreplace(reals)
    for function, stand_in in _STAND_INS.items():
        expression = expression.replace(function, stand_in)
    slope = expression.diff(reals[symbol]).replace(sympy.DiracDelta, lambda *_: sympy.S.Zero)
    # The derivative of w**p comes as p*w**p/w, which is NaN at zero.
    slope = sympy.powsimp(slope, combine="exp", deep=True)
    slope = slope.replace(lambda part: part.is_Mul, _without_overflow)
    for function, stand_in in _STAND_INS.items():
        slope = slope.replace(stand_in, function)
    return slope.xreplace({real: original for original, real in reals.items()})


def _without_overflow(product: Any) -> Any:
    """exp(x) / (exp(x) + c) as 1 / (1 + c*exp(-x)), since the first is inf / inf for large x."""
    for growth in product.args:
        for factor in product.args:
            divides = factor.is_Pow and factor.exp == -1 and factor.base.is_Add
            if isinstance(growth, sympy.exp) and divides and growth in factor.base.args:
                rest = [other for other in product.args if other not in (growth, factor)]
                return sympy.Mul(*rest) / sympy.Add(*(term / growth for term in factor.base.args))
    return product


def penalty_gradient(penalty: Any, weight: Any) -> Any:
    """The derivative by each element of the sum of every term of `penalty` over its own shape."""
    return sympy.Add(*(_pull_back(term, 1, weight) for term in sympy.Add.make_args(penalty)))


def _is_reduction(expression: Any) -> bool:
    return type(expression).__name__ in REDUCTIONS


def _extent(expression: Any, weight: Any) -> int:
    if _is_reduction(expression):
        by_row = type(expression).__name__.startswith("row_")
        return min(_ROW, _extent(expression.args[0], weight)) if by_row else _TENSOR
    if expression == weight:
        return _ELEMENT
    return max((_extent(arg, weight) for arg in expression.args), default=_TENSOR)


def _pull_back(expression: Any, seed: Any, weight: Any) -> Any:
    """The derivative of sum(seed * expression), with `seed` held constant."""
    reduced: dict[Any, Any] = {}
    parts = sympy.preorder_traversal(expression, keys=True)
    for part in parts:
        if _is_reduction(part):
            reduced.setdefault(part, sympy.Dummy(real=True))
            parts.skip()
    flat = expression.xreplace(reduced)
    restored = {dummy: reduction for reduction, dummy in reduced.items()}
    gradient = seed * derivative(flat, weight).xreplace(restored)
    for reduction, dummy in reduced.items():
        if type(reduction).__name__ == "size":
            continue
        adjoint = seed * derivative(flat, dummy).xreplace(restored)
        outer, inner = _extent(expression, weight), _extent(reduction, weight)
        if outer > inner:  # the reduction was broadcast, so each of its uses contributes
            adjoint = _sum_over_uses(adjoint, expression, inner, weight)
        gradient += _pull_back(reduction.args[0], adjoint * _slope(reduction), weight)
    return gradient


def _sum_over_uses(adjoint: Any, user: Any, extent: int, weight: Any) -> Any:
    total = functions.row_sum if extent == _ROW else functions.sum
    if _extent(adjoint, weight) == _extent(user, weight):
        return total(adjoint)
    return (
        total(adjoint) * functions.size(user) / functions.size(total(user)) / _terms(total(adjoint))
    )


def _terms(reduction: Any) -> Any:
    """How many elements go into each value of `reduction`."""
    return functions.size(reduction.args[0]) / functions.size(reduction)


def _slope(reduction: Any) -> Any:
    name = type(reduction).__name__
    if name in ("sum", "row_sum"):
        return 1
    if name in ("mean", "row_mean"):
        return 1 / _terms(reduction)
    if name == "norm":
        return reduction.args[0] / reduction
    raise GraphError(f"A penalty cannot be differentiated through {name}, in {reduction}.")
