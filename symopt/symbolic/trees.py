"""sympy expressions as JSON data. Reading one parses no text and evaluates nothing."""

import math
from typing import Any

import sympy
from sympy.codegen import cfunctions
from sympy.functions.elementary.piecewise import ExprCondPair

from symopt.errors import SettingError
from symopt.symbolic.formula import ELEMENTWISE, REDUCTIONS
from symopt.symbolic.functions import opaque

_CONSTANTS = {
    str(constant): constant
    for constant in (
        *(sympy.true, sympy.false, sympy.oo, -sympy.oo, sympy.pi, sympy.E, sympy.EulerGamma),
        *(sympy.GoldenRatio, sympy.Catalan, sympy.TribonacciConstant),
    )
}
_OPAQUE = (*REDUCTIONS, "finite")
_CLASSES = {
    name: opaque(name)
    if name in _OPAQUE
    else getattr(sympy, name, None) or getattr(cfunctions, name)
    for name in ("Add", "Mul", *ELEMENTWISE, *REDUCTIONS)
} | {"ExprCondPair": ExprCondPair}
_LOGICAL = ("And", "Or", "Not", "ITE", "Equality", "Unequality", "Piecewise", "ExprCondPair")
_ASSUMPTIONS = ("real", "integer", "positive", "nonnegative")
_LARGEST_POWER = 1024


def to_tree(expression: Any) -> Any:
    if expression.is_Symbol:
        assumed = [name for name in _ASSUMPTIONS if expression.assumptions0.get(name)]
        return ["Symbol", expression.name, *assumed]
    if expression.is_Float:
        return ["Float", float(expression)]
    if expression.is_Rational:
        return ["Rational", int(expression.p), int(expression.q)]
    if not expression.args:
        return ["Constant", str(expression)]
    return [type(expression).__name__, *map(to_tree, expression.args)]


def from_tree(tree: Any) -> Any:
    try:
        return _read(tree)
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
        raise SettingError(f"A stored sympy expression cannot be read: {error}") from None


def _read(tree: Any) -> Any:
    match tree:
        case ["Symbol", str(name), *assumed] if set(assumed) <= set(_ASSUMPTIONS):
            return sympy.Symbol(name, **dict.fromkeys(assumed, True))
        case ["Float", float(number) | int(number)]:
            return sympy.Float(float(number))
        case ["Rational", int(above), int(below)]:
            return sympy.Rational(above, below)
        case ["Constant", str(name)] if name in _CONSTANTS:
            return _CONSTANTS[name]
        case [str(name), *args] if name in _CLASSES:
            operands = [_read(arg) for arg in args]
            if name not in _LOGICAL and not all(isinstance(x, sympy.Expr) for x in operands):
                raise ValueError(f"{name} takes numbers, not conditions.")
            if name == "ExprCondPair":
                return ExprCondPair(*operands)
            return _bounded(_CLASSES[name](*operands, evaluate=False))
    raise ValueError(f"{tree!r:.80} is no supported function, symbol or number.")


def _bounded(expression: Any) -> Any:
    """sympy computes with numbers of any size, so a short tower of powers would never finish."""
    if expression.is_Pow and expression.exp.is_Rational and abs(expression.exp) > _LARGEST_POWER:
        raise ValueError(f"an exact exponent may be at most {_LARGEST_POWER}.")
    if expression.is_number and not math.isfinite(expression):
        raise ValueError("a constant in it is not finite.")
    return expression
