"""One optimizer within one graph: which value each weight gets, and what that assumed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from symopt.errors import GraphError, SettingError, near_matches
from symopt.graph.graph import Graph
from symopt.graph.node import INT64, Node
from symopt.graph.settings import now, whole
from symopt.optimizers.component import Component
from symopt.optimizers.groups import Grouped
from symopt.optimizers.hypers import Hypers
from symopt.optimizers.routes import Route, StageSettings, route_of


class Scope:
    """The graph holds it, among its checks, so that an optimizer keeps no graph alive."""

    def __init__(self, optimizer: Grouped, graph: Graph) -> None:
        self.optimizer = optimizer
        self.graph = graph
        self.joint_weights: frozenset[str] | None = None  # those that a joint stage has spanned
        self.averages: dict[object, dict[Node, Node]] = {}  # by the stage that keeps them
        self.resolved: dict[tuple[Component, Route], Hypers] = {}
        self.rules = optimizer.rules()
        self._routes: dict[str | None, Route] = {}
        self._running: list[Grouped] = []
        self._joint_calls: set[Grouped] = set()
        for rule in self.rules:
            graph.assume(rule.groups.changes, whole)
            if rule.get("step_variable") not in (None, optimizer.get("step_variable")):
                raise SettingError(
                    f"The {type(rule).__name__} of a group has its own step_variable, but all "
                    f"rules share one global step. Give it to {type(optimizer).__name__}."
                )

    @staticmethod
    def of(optimizer: Grouped, graph: Graph) -> Scope:
        if not isinstance(graph, Graph):
            raise GraphError(f"Expected a so.Graph, got {type(graph).__name__}.")
        if graph.scope is not None and optimizer in graph.scope.rules:
            optimizer = graph.scope.optimizer
        scope = graph.checks.get(optimizer)
        if not isinstance(scope, Scope):
            scope = graph.checks[optimizer] = Scope(optimizer, graph)
        return scope

    def __call__(self) -> None:
        variables = self.graph.variables
        for groups, name in [(r.groups, name) for r in self.rules for name in r.groups.names()]:
            if name not in variables:
                weights = [
                    known for known, node in variables.items() if node.tensor.role == "weight"
                ]
                # From the end, since symopt.torch puts groups of its own before the user's.
                index = list(groups).index(groups.of(name)[-1]) - len(groups)
                raise SettingError(
                    f"configure was given the weight {name!r}, which the graph does not have. "
                    f"{near_matches(name, weights)} `del rule.groups[{index}]` removes that group."
                )

    def route(self, weight: Node | None) -> Route:
        name = None if weight is None else weight.name
        if name not in self._routes:
            route = self._routes[name] = route_of(self.optimizer, name)
            for group in route.groups:
                self.graph.assume(group.overridden, whole)
                if "optimizer" in group.settings:
                    self.graph.assume(group.settings["optimizer"], whole)
        return self._routes[name]

    def hypers(self, component: Component, weight: Node | None) -> Hypers:
        route = self.route(weight)
        if isinstance(component, Grouped) and component not in route.path:
            # A group's rule, asked for the values that it has for no weight in particular.
            route = route_of(component, None)
            route = route._replace(path=(self.optimizer, *route.path))
        if (component, route) not in self.resolved:
            settings = StageSettings(component, route, self.graph)
            self.resolved[component, route] = Hypers(self, settings)
        return self.resolved[component, route]

    def is_running(self, rule: Grouped) -> bool:
        """Whether a call of its `make` or `make_multiple` is under way."""
        return rule in self._running

    def dispatch(
        self, asked: Grouped, weights: Sequence[Node], grads: Sequence[Node]
    ) -> list[Node]:
        """Have `asked` update the weights, but for those that its groups give to other rules."""
        shares: dict[Any, dict[Node, Node]] = {}
        for weight, grad in zip(weights, grads, strict=True):
            acting = self.route(weight).acting_from(asked)
            shares.setdefault(acting[0] if acting else asked, {})[weight] = grad
        updates: dict[Node, Node] = {}
        for rule, share in shares.items():
            if rule.joint and rule in self._joint_calls:
                raise GraphError(
                    f"{type(rule).__name__} acts on all its weights together. A wrapper must pass "
                    "them to one call of its make_multiple."
                )
            self._joint_calls.add(rule)
            self._running.append(rule)
            try:
                results = type(rule).make_multiple(rule, [*share], [*share.values()], self.graph)
            finally:
                self._running.pop()
            updates.update(zip(share, results, strict=True))
        return [updates[weight] for weight in weights]

    def global_step(self) -> Node:
        name = self.hypers(self.optimizer, None).step_variable
        if name is None:
            return self.graph.counter(self.optimizer, None, "global_step")
        step = self.graph.lookup(name)
        if step.dtype != INT64:
            raise GraphError(f"The global step must be an integer scalar, but is {step!r}.")
        return self.graph.label(step, "global_step")

    @contextmanager
    def building(self, stages: Iterable[Component]) -> Iterator[None]:
        """Meanwhile the optimizer and `stages` find this scope as `graph.scope`."""
        self._joint_calls.clear()
        outer, self.graph.scope, start = self.graph.scope, self, now()
        try:
            yield
        finally:
            self.graph.scope = outer
        for stage in dict.fromkeys([*stages, *(component for component, _ in self.resolved)]):
            for name, setting in stage.settings.items():
                if setting.was_read_since(start):
                    self._hold_constant(stage, name)

    def _hold_constant(self, component: Component, name: str) -> None:
        """A rule read a value directly, so the graph now holds it as a constant."""
        is_rule = isinstance(component, Grouped)
        names = {component.declared[name].scaled_by, name if is_rule else None}
        routes = [r for r in self._routes.values() if not is_rule or component in r.rules]
        for group in {group for route in routes for group in route.groups}:
            if not names.isdisjoint(group.settings):
                raise GraphError(
                    f"{type(component).__name__} reads self.{name}, which would ignore what "
                    f"configure set. Read self.hyper(weight, graph).{name} instead."
                )
        self.graph.assume(component.settings[name], whole)
