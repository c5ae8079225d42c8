"""One optimizer within one graph: which value each weight gets, and what that assumed."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from symopt.errors import GraphError, SettingError, near_matches
from symopt.graph.functions import checked, maximum
from symopt.graph.graph import Graph
from symopt.graph.node import INT64, Node
from symopt.graph.settings import Setting, whole
from symopt.optimizers.declarations import Epsilon, Hyper, Interval
from symopt.optimizers.schedules import schedule_node

if TYPE_CHECKING:
    from symopt.optimizers.base import Optimizer
    from symopt.optimizers.component import Component
    from symopt.optimizers.groups import Group

LEAST_NORMAL = float(np.finfo(np.float32).tiny)

# The optimizer whose `make` is running.
active_scope: ContextVar[Scope | None] = ContextVar("active_scope", default=None)


class Scope:
    """The graph holds it, among its checks, so that an optimizer keeps no graph alive."""

    def __init__(self, optimizer: Optimizer, graph: Graph) -> None:
        self.optimizer = optimizer
        self.graph = graph
        self.joint_weights: frozenset[str] | None = None  # those that a joint stage has spanned
        self.averages: dict[object, dict[Node, Node]] = {}  # by the stage that keeps them
        self.resolved: dict[tuple[Component, tuple[Group, ...]], Hypers] = {}
        self._pinned: set[Setting] = set()
        graph.assume(optimizer.groups.changes, whole)

    @staticmethod
    def of(optimizer: Optimizer, graph: Graph) -> Scope:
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
            hypers = self.resolved[component, groups] = Hypers(self, component, groups)
        return hypers

    def global_step(self) -> Node:
        name = self.hypers(self.optimizer, None).step_variable
        if name is None:
            return self.graph.counter(self.optimizer, None, "global_step")
        step = self.graph.lookup(name)
        if step.dtype != INT64:
            raise GraphError(f"The global step must be an integer scalar, but is {step!r}.")
        return self.graph.label(step, "global_step")

    def pin(self, component: Component, name: str) -> None:
        """A rule read a value directly, so the graph now holds it as a constant."""
        setting = component.settings[name]
        if setting in self._pinned:
            return
        names = {component.declared[name].scaled_by, name if component is self.optimizer else None}
        for group in self.optimizer.groups:
            self.graph.assume(group.overridden, whole)
            if not names.isdisjoint(group.settings):
                raise GraphError(
                    f"{type(component).__name__} reads self.{name}, which would ignore what "
                    f"configure set. Read self.hyper(weight, graph).{name} instead."
                )
        self.graph.assume(setting, whole)
        self._pinned.add(setting)


class Hypers:
    """The values for the weights that share some groups. Each is resolved when first read."""

    def __init__(self, scope: Scope, component: Component, groups: tuple[Group, ...]) -> None:
        self._scope = scope
        self._component = component
        self._groups = groups

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        declaration, setting = self._component.declaration(name), self._setting(name)
        if isinstance(declaration, Hyper):
            value = self._nodes(declaration, setting)
        else:
            self._scope.graph.assume(setting, whole)
            value = setting.value
        vars(self)[name] = value
        return value

    def is_always(self, name: str, number: float) -> bool:
        """Whether a hyperparameter is this number. The graph then depends on the answer."""
        self._component.declaration(name)
        setting = self._setting(name)
        self._scope.graph.assume(setting, Equals(number))
        return bool(setting.value == number)

    def configured(self, name: str, default: Any) -> Any:
        """The value of an option that only `configure` can set."""
        setting = self._override(name)
        if setting is None:
            return default
        self._scope.graph.assume(setting, whole)
        return setting.value

    def _override(self, name: str) -> Setting | None:
        for group in reversed(self._groups):
            if name in group.settings:
                return group.settings[name]
        return None

    def _setting(self, name: str) -> Setting:
        override = self._override(name) if self._component is self._scope.optimizer else None
        return override or self._component.settings[name]

    def _nodes(self, hyper: Hyper, setting: Setting) -> Node | tuple[Node, ...] | None:
        self._scope.graph.assume(setting, without_numbers)
        if setting.value is None:
            return None
        if hyper.length is None:
            return self._node(hyper, setting, None)
        return tuple(self._node(hyper, setting, position) for position in range(hyper.length))

    def _node(self, hyper: Hyper, setting: Setting, position: int | None) -> Node:
        graph, interval = self._scope.graph, hyper.intervals[position or 0]
        label = hyper.name if position is None else f"{hyper.name.removesuffix('s')}{position + 1}"
        value = setting.value if position is None else setting.value[position]
        if isinstance(value, float):
            node = graph.hyper(setting, position)
        else:
            scheduled = schedule_node(value, self._scope.global_step())
            node = checked(scheduled, Within(f"The scheduled {setting.name}", interval))
        graph.label(node, label)
        if hyper.scaled_by and (multiplier := self._override(hyper.scaled_by)):
            multiplied = self._scope.optimizer.groups.declared[hyper.scaled_by]
            assert isinstance(multiplied, Hyper)
            graph.assume(multiplier, without_numbers)
            node = node * self._node(multiplied, multiplier, None)
            if 0 not in interval:
                node = checked(node, Within(f"{setting.name} * {hyper.scaled_by}", interval))
            graph.label(node, f"scaled_{label}")
        if isinstance(hyper, Epsilon):
            node = graph.label(maximum(node, LEAST_NORMAL), label)
        return node


def without_numbers(value: Any) -> object:
    """A hyperparameter without its numbers, which a compiled step follows by itself."""
    if isinstance(value, float):
        return float
    return tuple(map(without_numbers, value)) if isinstance(value, tuple) else value


@dataclass(frozen=True)
class Equals:
    number: float

    def __call__(self, value: object) -> bool:
        return bool(value == self.number)


@dataclass(frozen=True)
class Within:
    label: str
    interval: Interval

    def __call__(self, number: float) -> None:
        self.interval.check(self.label, number)
