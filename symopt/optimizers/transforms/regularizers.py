"""Penalties on the weights, whose derivatives are added to the gradients."""

from collections.abc import Mapping
from typing import Any

from symopt.errors import SettingError
from symopt.graph.functions import equal, isfinite, sign, where
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.optimizers.declarations import NON_NEGATIVE, REQUIRED, Hyper
from symopt.optimizers.stages import Regularizer
from symopt.optimizers.symbols import declare_symbols, require_plain_symbol
from symopt.optimizers.terms import add_decay, on_rows_of


def _coefficient(default: Any = REQUIRED) -> Hyper:
    return Hyper(default, NON_NEGATIVE, scaled_by="decay_mult")


class L2(Regularizer):
    """Adds `coefficient * w`, the derivative of `coefficient * w**2 / 2`."""

    coefficient = _coefficient()

    def transform(self, weight: Node, grad: Node, graph: Graph) -> Node:
        return add_decay(grad, weight, self.hyper(weight, graph).coefficient)


class L1(Regularizer):
    """Adds `coefficient * sign(w)`. Unlike `ProximalGD`, it does not stop weights at zero."""

    coefficient = _coefficient()

    def transform(self, weight: Node, grad: Node, graph: Graph) -> Node:
        return add_decay(grad, sign(weight), self.hyper(weight, graph).coefficient)


class Penalty(Regularizer):
    """Adds `coefficient` times the derivative of a sympy `expression` of the weight.

    Each of its terms is summed over the tensor. `hyper` gives values to its other symbols, which
    become attributes. Where a weight of zero has no finite derivative, zero is used.
    """

    coefficient = _coefficient(1.0)

    def __init__(
        self, expression: Any, coefficient: Any = 1.0, *, hyper: Mapping[Any, Any] | None = None
    ) -> None:
        from symopt.symbolic.derivative import penalty_gradient
        from symopt.symbolic.formula import Formula

        hyper = dict(hyper or {})
        self._declare({**type(self).declared, **declare_symbols(hyper, type(self).declared)})
        weights = [symbol for symbol in Formula(expression).symbols if symbol not in hyper]
        if len(weights) != 1:
            raise SettingError(
                f"A penalty has one symbol beside those in `hyper`, the weight; {expression} has "
                f"{', '.join(map(str, weights)) or 'none'}."
            )
        require_plain_symbol("The weight of a penalty", weights[0])
        self._expression, self._weight, self._hyper = expression, weights[0], tuple(hyper)
        self._gradient = Formula(penalty_gradient(expression, weights[0]))
        super().__init__(coefficient=coefficient, **{s.name: value for s, value in hyper.items()})

    def definition(self) -> dict[str, Any]:
        return {"expression": self._expression, "hyper": self._hyper}

    def transform(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h = self.hyper(weight, graph)
        values = {symbol: [getattr(h, symbol.name)] for symbol in self._hyper}
        values[self._weight] = [on_rows_of(grad, weight) if self._gradient.reduces else weight]
        [slope] = self._gradient.build(graph, values)
        slope = graph.label(where(equal(weight, 0) & ~isfinite(slope), 0, slope), "slope")
        return add_decay(grad, slope, h.coefficient)
