"""How far the state of a sympy rule may be narrowed, judged from its update."""

from collections.abc import Sequence
from typing import Any

import sympy

from symopt.graph.graph import Kind


def infer_kind(
    state: Any, steps: Sequence[tuple[Any, Any]], weight: Any, hyper: Sequence[Any]
) -> Kind:
    """Only a running mean of something other than the weight forgets its rounding errors."""
    [update, *later] = [value for target, value in steps if target == state]
    if later or update.has(weight):
        return "exact"
    old = sympy.Dummy(nonnegative=True)
    typical = {symbol: sympy.Dummy(real=True) for symbol in update.free_symbols}
    typical |= dict.fromkeys(hyper, sympy.Rational(1, 2))
    update = update.xreplace(typical | {state: old})
    fresh, kept = update.as_independent(old, as_Add=True)
    decay = kept / old
    if not (decay.is_Number and 0 < decay < 1):
        return "exact"
    if fresh.is_nonnegative:
        return "square"
    # A temporary may hold a square, which the signed coding could round to zero.
    targets = {target for target, _ in steps}
    used = {symbol for symbol, dummy in typical.items() if fresh.has(dummy)}
    return "exact" if used & (targets - {state}) else "signed"
