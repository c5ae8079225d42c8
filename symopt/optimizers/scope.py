"""One optimizer within one graph: which value each weight gets, and what that assumed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from symopt.errors import GraphError, SettingError, near_matches
from symopt.graph.graph import Graph
from symopt.graph.node import INT64, Node
from symopt.graph.settings import now, whole
from symopt.optimizers.component import Component
from symopt.optimizers.groups import Group, Grouped
from symopt.optimizers.hypers import Hypers


class Scope:
    """The graph holds it, among its checks, so that an optimizer keeps no graph alive."""

    def __init__(self, optimizer: Grouped, graph: Graph) -> None:
        self.optimizer = optimizer
        self.graph = graph
        self.joint_weights: frozenset[str] | None = None  # those that a joint stage has spanned
        self.averages: dict[object, dict[Node, Node]] = {}  # by the stage that keeps them
        self.resolved: dict[tuple[Component, tuple[Group, ...]], Hypers] = {}
        graph.assume(optimizer.groups.changes, whole)

    @staticmethod
    def of(optimizer: Grouped, graph: Graph) -> Scope:
        if not isinstance(graph, Graph):
            raise GraphError(f"Expected a so.Graph, got {type(graph).__name__}.")
        scope = graph.checks.get(optimizer)
        if not isinstance(scope, Scope):
            scope = graph.checks[optimizer] = Scope(optimizer, graph)
        return scope

    def __call__(self) -> None:
        variables, groups = self.graph.variables, self.optimizer.groups
        for name in groups.names():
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

    def hypers(self, component: Component, weight: Node | None) -> Hypers:
        groups = () if weight is None else self.optimizer.groups.of(weight.name)
        hypers = self.resolved.get((component, groups))
        if hypers is None:
            for group in groups:
                self.graph.assume(group.overridden, whole)
            hypers = self.resolved[component, groups] = Hypers(
                self, component, [g.settings for g in groups]
            )
        return hypers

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
        names = {component.declared[name].scaled_by, name if component is self.optimizer else None}
        for group in self.optimizer.groups:
            self.graph.assume(group.overridden, whole)
            if not names.isdisjoint(group.settings):
                raise GraphError(
                    f"{type(component).__name__} reads self.{name}, which would ignore what "
                    f"configure set. Read self.hyper(weight, graph).{name} instead."
                )
        self.graph.assume(component.settings[name], whole)
