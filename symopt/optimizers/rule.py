"""An optimizer from a list of sympy assignments."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from symopt.errors import GraphError, SettingError
from symopt.graph.graph import Graph
from symopt.graph.node import FLOAT64, Node, cast
from symopt.optimizers.base import Optimizer
from symopt.optimizers.symbols import State, declare_symbols, require_plain_symbol, require_symbol
from symopt.optimizers.terms import on_rows_of


class Rule(Optimizer):
    """An optimizer written as sympy equations, in the symbols `weight` and `grad`.

    `steps` are (symbol, expression) pairs that run in order, each seeing those before it.

    `state` and `hyper` map symbols to their first values; hyperparameters become attributes.
    `count` names the number of the step, from 1. Any other symbol that a step assigns is a
    temporary, exposed under its name. Within one expression sympy's algebra applies.
    """

    def __init__(
        self,
        *,
        weight: Any,
        grad: Any,
        steps: Iterable[tuple[Any, Any]],
        state: Mapping[Any, Any] | None = None,
        hyper: Mapping[Any, Any] | None = None,
        count: Any = None,
        **options: Any,
    ) -> None:
        from symopt.symbolic.formula import Formula
        from symopt.symbolic.kinds import cancelling, infer_kind

        state, hyper = _first_values("state", state), _first_values("hyper", hyper)
        inherited = {name: value for name, value in type(self).declared.items() if name != "lr"}
        self._declare({**declare_symbols(hyper, inherited), **inherited})
        self._weight, self._grad, self._count, self._hyper = weight, grad, count, tuple(hyper)
        self._steps = [(target, Formula(value)) for target, value in _pairs(steps)]
        self._state = {
            symbol: given if isinstance(given, State) else State(given)
            for symbol, given in state.items()
        }
        self._initial = {symbol: Formula(given.initial) for symbol, given in self._state.items()}
        self._check_symbols()
        assignments = [(target, formula.expression) for target, formula in self._steps]
        fragile = cancelling(self._state, assignments)
        for symbol, given in self._state.items():
            initial = self._initial[symbol]
            if initial.symbols:
                self._state[symbol] = replace(given, kind="exact")
            else:
                value = float(initial.expression)
                kind = given.kind or (
                    "exact"
                    if symbol in fragile
                    else infer_kind(symbol, value, assignments, grad, hyper)
                )
                self._state[symbol] = replace(given, initial=value, kind=kind)
        vars(self)["joint"] = any(f.joint for _, f in [*self._initial.items(), *self._steps])
        super().__init__(**{symbol.name: value for symbol, value in hyper.items()}, **options)

    def definition(self) -> dict[str, Any]:
        return {
            "weight": self._weight,
            "grad": self._grad,
            "count": self._count,
            "hyper": self._hyper,
            "state": tuple(self._state.items()),
            "steps": tuple((target, formula.expression) for target, formula in self._steps),
        }

    def _check_symbols(self) -> None:
        fixed = [*self._hyper, *([] if self._count is None else [self._count])]
        if self._count is not None:
            require_symbol("The count of a rule", self._count)
        targets = dict.fromkeys(target for target, _ in self._steps)
        for target in targets:
            if target in fixed:
                raise SettingError(f"A rule cannot assign {target}: give the result a new name.")
        given = [self._weight, self._grad, *self._state]
        for symbol in [*given, *targets]:
            require_plain_symbol("Each weight, gradient, state and target of a rule", symbol)
        names = [s.name for s in [*fixed, *given, *(t for t in targets if t not in given)]]
        if len(set(names)) < len(names):
            raise SettingError(f"A rule has two uses for {max(names, key=names.count)!r}.")
        for symbol in [self._weight, *self._state]:
            if symbol not in targets:
                raise SettingError(f"No step of the rule assigns {symbol}.")
            if symbol.name == "step" and symbol != self._weight:
                raise SettingError("State cannot be named 'step', which is the name of the count.")
        known = {self._weight, self._grad, *fixed}
        for target, formula in [*self._initial.items(), *self._steps]:
            for symbol in formula.symbols:
                if symbol not in known and symbol.name in {each.name for each in known}:
                    raise SettingError(
                        f"The expression for {target} uses {symbol}, but the rule has another "
                        "symbol of that name. sympy tells them apart by their assumptions."
                    )
                if symbol not in known:
                    raise SettingError(
                        f"The expression for {target} uses {symbol}, which is not the weight, the "
                        "gradient, state, a hyperparameter, the count or an earlier target."
                    )
            known.add(target)

    def make_multiple(
        self, weights: Sequence[Node], grads: Sequence[Node], graph: Graph
    ) -> list[Node]:
        hypers = [self.hyper(weight, graph) for weight in weights]
        values = {symbol: [getattr(h, symbol.name) for h in hypers] for symbol in self._hyper}
        values |= {self._weight: list(weights), self._grad: list(grads)}
        if self._count is not None:
            values[self._count] = [cast(graph.count(self, weight), FLOAT64) for weight in weights]
        variables = {}
        for symbol, state in self._state.items():
            first = self._initial[symbol]
            initial = first.build(graph, values) if first.symbols else [state.initial] * len(grads)
            values[symbol] = variables[symbol] = [
                graph.state(self, w, symbol.name, per=state.per, kind=state.kind, initial=value)
                for w, value in zip(weights, initial, strict=True)
            ]

        def on_gradient_rows(position: int, value: Node) -> Node:
            grad = grads[position]
            return on_rows_of(grad, value) if value.shape[:1] == grad.shape[:1] else value

        for target, formula in self._steps:
            values[target] = formula.build(graph, values, on_gradient_rows)
            if target != self._weight and target not in self._state:
                for weight, value in zip(weights, values[target], strict=True):
                    graph.expose(target.name, value, weight)
        return [
            graph.update(
                w, values[self._weight][i], {v[i]: values[s][i] for s, v in variables.items()}
            )
            for i, w in enumerate(weights)
        ]


def _first_values(label: str, given: Any) -> dict[Any, Any]:
    try:
        return {} if given is None else dict(given)
    except (TypeError, ValueError):
        raise SettingError(
            f"`{label}` maps symbols to their first values, as in {{m: 0}}, but is {given!r:.80}."
        ) from None


def _pairs(steps: Any) -> list[tuple[Any, Any]]:
    pairs = list(steps.items() if isinstance(steps, Mapping) else steps)
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise GraphError(f"Each step of a rule is a (symbol, expression) pair, not {pair!r}.")
    return pairs
