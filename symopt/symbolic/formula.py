"""A sympy expression as a list of node operations: converted once, built for every tensor."""

import functools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy

from symopt.errors import GraphError
from symopt.graph import functions as f
from symopt.graph import reductions
from symopt.graph.node import Node, NodeTable, Tier, as_node


def _reduced(operation: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    return lambda *operands: functools.reduce(operation, operands)


def _piecewise(*operands: Node) -> Node:
    *branches, result = operands
    while branches:
        condition, value = branches.pop(), branches.pop()
        result = f.where(condition, value, result)
    return result


def _size(x: Node) -> Node:
    """What `mean` divides by, which for a sparse gradient counts the listed rows only."""
    if any(condition.shape for condition in x.conditions):
        return reductions.sum(f.where(f.isfinite(x), 1.0, 1.0))
    return reductions.size(x) * 1.0


# By the name of sympy's class, or of a function in `symopt.symbolic.functions`.
ELEMENTWISE: dict[str, Callable[..., Node]] = {
    "Abs": f.abs,
    "And": _reduced(operator.and_),
    "atan": f.arctan,
    "atan2": f.arctan2,
    "ceiling": f.ceil,
    "cos": f.cos,
    "Equality": f.equal,
    "exp": f.exp,
    "expm1": f.expm1,
    "finite": lambda x: f.where(f.isfinite(x), 1.0, 0.0),
    "floor": f.floor,
    "GreaterThan": operator.ge,
    "Heaviside": lambda x, at_zero: f.where(f.equal(x, 0), at_zero, (f.sign(x) + 1) * 0.5),
    "ITE": f.where,
    "LessThan": operator.le,
    "log": f.log,
    "log1p": f.log1p,
    "Max": _reduced(f.maximum),
    "Min": _reduced(f.minimum),
    "Mod": operator.mod,
    "Not": operator.invert,
    "Or": _reduced(operator.or_),
    "Piecewise": _piecewise,
    "Pow": operator.pow,
    "sign": f.sign,
    "sin": f.sin,
    "StrictGreaterThan": operator.gt,
    "StrictLessThan": operator.lt,
    "tan": lambda x: f.sin(x) / f.cos(x),
    "tanh": f.tanh,
    "Unequality": f.not_equal,
}
REDUCTIONS: dict[str, Callable[..., Node]] = {
    "sum": reductions.sum,
    "mean": reductions.mean,
    "norm": reductions.norm,
    "max": reductions.max,
    "min": reductions.min,
    "size": _size,
    "row_sum": reductions.row_sum,
    "row_mean": reductions.row_mean,
    "row_max": reductions.row_max,
    "global_sum": reductions.sum,
    "global_mean": reductions.mean,
    "global_norm": reductions.norm,
    "global_max": reductions.max,
}


class _Instruction(NamedTuple):
    name: str
    operands: tuple[int, ...] = ()  # positions of earlier instructions
    detail: Any = None  # a symbol, a number, or which operands are subtracted or divided by


class Formula:
    def __init__(self, expression: Any) -> None:
        if isinstance(expression, numbers.Real) and not isinstance(expression, sympy.Basic):
            expression = sympy.Float(float(expression))
        if not isinstance(expression, sympy.Basic):
            raise GraphError(f"Expected a sympy expression or a number, but got {expression!r}.")
        self.expression = expression
        self._tape: list[_Instruction] = []
        self._convert(expression, {})
        self.symbols = [step.detail for step in self._tape if step.name == "Symbol"]
        self.reduces = any(step.name in REDUCTIONS for step in self._tape)
        self.joint = any(step.name.startswith("global_") for step in self._tape)

    def build(
        self,
        graph: NodeTable,
        values: Mapping[Any, Sequence[Node]],
        before_reducing: Callable[[int, Node], Node] = lambda position, value: value,
    ) -> list[Node]:
        """The expression for each of some tensors; `values` has a node per tensor and symbol."""
        tensors = len(next(iter(values.values())))
        results: list[Sequence[Node]] = []
        for name, operands, detail in self._tape:
            columns = [results[position] for position in operands]
            if name == "Symbol":
                result = values[detail]
            elif name == "Number":
                result = [as_node(detail, graph)] * tensors
            elif name in REDUCTIONS:
                terms, reduce = columns[0], REDUCTIONS[name]
                if not name.startswith("row_"):
                    terms = [before_reducing(position, term) for position, term in enumerate(terms)]
                joint = name.startswith("global_")
                result = [reduce(terms)] * tensors if joint else list(map(reduce, terms))
            elif name in ("Add", "Mul"):
                combine = _sum if name == "Add" else _product
                result = [combine(row, detail) for row in zip(*columns, strict=True)]
            else:
                result = list(map(ELEMENTWISE[name], *columns))
            results.append(result)
        return list(results[-1])

    def _convert(self, expression: Any, done: dict[Any, int]) -> int:
        if expression not in done:
            name, parts, detail = _split(expression)
            operands = tuple(self._convert(part, done) for part in parts)
            done[expression] = len(self._tape)
            self._tape.append(_Instruction(name, operands, detail))
        return done[expression]


def _split(expression: Any) -> tuple[str, Sequence[Any], Any]:
    name, args = type(expression).__name__, expression.args
    if expression.is_Symbol:
        return "Symbol", (), expression
    if expression in (sympy.true, sympy.false):
        return "Number", (), bool(expression)
    if (expression.is_Number or expression.is_NumberSymbol) and expression is not sympy.nan:
        return "Number", (), float(expression)
    if name == "Add":
        negative = [bool(term.as_coeff_Mul()[0].is_negative) for term in args]
        return (
            name,
            [-term if n else term for term, n in zip(args, negative, strict=True)],
            negative,
        )
    if name == "Mul":
        below = [bool(factor.is_Pow and factor.exp.is_Number and factor.exp < 0) for factor in args]
        return name, [_inverse(x) if b else x for x, b in zip(args, below, strict=True)], below
    if name == "Piecewise":
        if args[-1].cond is not sympy.true:
            raise GraphError(f"{expression} needs a last branch whose condition is True.")
        return name, [part for branch in args for part in branch.args][:-1], None
    if name not in ELEMENTWISE and name not in REDUCTIONS:
        known = ", ".join(sorted([*ELEMENTWISE, *REDUCTIONS], key=str.lower))
        raise GraphError(f"{name} is not supported, in {expression}. Supported: {known}.")
    if isinstance(expression, sympy.core.function.AppliedUndef) and len(args) != 1:
        raise GraphError(f"{name} takes one argument, in {expression}.")
    return name, args, None


def _inverse(power: Any) -> Any:
    return power.base if power.exp == -1 else sympy.Pow(power.base, -power.exp, evaluate=False)


def _level(node: Node) -> tuple[bool, bool]:
    return node.tier is not Tier.HOST, bool(node.shape)


def _sum(terms: Sequence[Node], negative: Sequence[bool]) -> Node:
    (total, flipped), *rest = sorted(zip(terms, negative, strict=True), key=lambda term: term[1])
    total = -total if flipped else total
    for term, subtracted in rest:
        total = total - term if subtracted else total + term
    return total


def _product(factors: Sequence[Node], below: Sequence[bool]) -> Node:
    """Scalars first, so that they are combined once and not for every element."""
    ordered = sorted(zip(factors, below, strict=True), key=lambda x: (_level(x[0]), x[1]))
    (product, inverted), *rest = ordered
    product = 1 / product if inverted else product
    for factor, divides in rest:
        product = product / factor if divides else product * factor
    return product
