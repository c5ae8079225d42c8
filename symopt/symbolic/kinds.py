"""How far the state of a sympy rule may be narrowed, judged from its update."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sympy

from symopt.graph.state import Kind


def infer_kind(
    state: Any,
    initial: float,
    steps: Sequence[tuple[Any, Any]],
    grad: Any,
    hyper: Mapping[Any, Any],
) -> Kind:
    """Only a running mean of the gradient, or of squares, forgets its rounding errors.

    What cannot be shown to be one is "exact": a square in the signed coding could round to zero,
    and a negative number in the square one would lose its sign.
    """
    [update, *later] = [value for target, value in steps if target == state]
    if later:
        return "exact"
    others = update.free_symbols - {state, grad, *hyper}
    old, g = sympy.Dummy(nonnegative=True), sympy.Dummy(real=True)
    typical = {symbol: sympy.Dummy(real=True) for symbol in others} | {
        symbol: sympy.Float(-0.5 if isinstance(value, int | float) and value < 0 else 0.5)
        for symbol, value in hyper.items()
    }
    fresh, kept = update.xreplace(typical | {state: old, grad: g}).as_independent(old, as_Add=True)
    decay = kept / old
    if not (decay.is_Number and decay.is_positive and (1 - decay).is_positive):
        return "exact"
    if fresh.is_nonnegative:
        return "square" if initial >= 0 else "exact"
    return "signed" if not others and fresh.xreplace({g: -g}) == -fresh else "exact"


def cancelling(states: Collection[Any], steps: Sequence[tuple[Any, Any]]) -> set[Any]:
    """States that are subtracted from one another, as in a variance, which magnifies rounding."""
    sources = {state: {state} for state in states}  # of each symbol, through temporaries

    def behind(expression: Any) -> set[Any]:
        return {state for symbol in expression.free_symbols for state in sources.get(symbol, ())}

    found: set[Any] = set()
    for target, value in steps:
        for total in value.atoms(sympy.Add):
            sides: tuple[set[Any], set[Any]] = (set(), set())
            for term in total.args:
                sides[bool(term.as_coeff_Mul()[0].is_negative)].update(behind(term))
            if all(sides) and len(sides[0] | sides[1]) > 1:
                found |= sides[0] | sides[1]
        if target not in states:
            sources[target] = behind(value)
    return found
