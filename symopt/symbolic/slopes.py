"""The derivative of each elementwise operation: sympy's, unless that would compute badly."""

import functools
from collections.abc import Callable

import sympy

from symopt.graph.functions import equal, floor, log, where
from symopt.graph.node import Node, constant_value
from symopt.symbolic.derivative import derivative
from symopt.symbolic.formula import Formula

_A, _B = _OPERANDS = sympy.symbols("a b", real=True)
_IN_SYMPY = {
    "abs": sympy.Abs(_A),
    "add": _A + _B,
    "atan": sympy.atan(_A),
    "atan2": sympy.atan2(_A, _B),
    "ceil": sympy.ceiling(_A),
    "cos": sympy.cos(_A),
    "exp": sympy.exp(_A),
    "expm1": sympy.exp(_A) - 1,
    "floor": sympy.floor(_A),
    "log": sympy.log(_A),
    "log1p": sympy.log(1 + _A),
    "mul": _A * _B,
    "neg": -_A,
    "sign": sympy.sign(_A),
    "sin": sympy.sin(_A),
    "sub": _A - _B,
    "tanh": sympy.tanh(_A),
}


def pulled_back(node: Node, position: int, adjoint: Node) -> Node:
    """`adjoint` times the slope of `node` by its argument at `position`."""
    if node.op in _BY_HAND:
        return _BY_HAND[node.op](node, position, adjoint)
    slope = _slope(node.op, position)
    if slope.expression in (1, -1):
        return adjoint if slope.expression == 1 else -adjoint
    values = {symbol: [arg] for symbol, arg in zip(_OPERANDS, node.args, strict=False)}
    return adjoint * slope.build(node.graph, values)[0]


@functools.cache
def _slope(op: str, position: int) -> Formula:
    return Formula(derivative(_IN_SYMPY[op], _OPERANDS[position]))


def _quotient(node: Node, position: int, adjoint: Node) -> Node:
    """sympy's -a/b**2 overflows long before a/b does."""
    share = adjoint / node.args[1]
    return -share * node if position else share


def _power(node: Node, position: int, adjoint: Node) -> Node:
    """sympy's slopes are NaN at a base of zero."""
    base, exponent = node.args
    if position:
        return where(equal(base, 0) & (exponent >= 0), 0.0, adjoint * node * log(base))
    lower = constant_value(exponent) - 1 if exponent.op == "const" else exponent - 1
    return where(equal(exponent, 0), 0.0, adjoint * exponent * base**lower)


def _root(node: Node, position: int, adjoint: Node) -> Node:
    """A norm has slope zero at zero, as in torch, and so has x**1.5, which is x * sqrt(x)."""
    inner, part = node.args[0], adjoint / (2 * node)
    while inner.op == "reshape":
        inner = inner.args[0]
    is_norm = inner.op in ("reduce", "row_reduce", "total", "product")
    return where(equal(node if is_norm else adjoint, 0), 0.0, part)


def _extreme(node: Node, position: int, adjoint: Node) -> Node:
    """A tie shares the gradient."""
    own, other = node.args[position], node.args[1 - position]
    loses = own < other if node.op == "maximum" else own > other
    return where(loses, 0.0, where(equal(own, other), 0.5 * adjoint, adjoint))


def _remainder(node: Node, position: int, adjoint: Node) -> Node:
    return -adjoint * floor(node.args[0] / node.args[1]) if position else adjoint


def _choice(node: Node, position: int, adjoint: Node) -> Node:
    return where(node.args[0], *((adjoint, 0.0) if position == 1 else (0.0, adjoint)))


_BY_HAND: dict[str, Callable[[Node, int, Node], Node]] = {
    "div": _quotient,
    "maximum": _extreme,
    "minimum": _extreme,
    "mod": _remainder,
    "pow": _power,
    "sqrt": _root,
    "where": _choice,
}
