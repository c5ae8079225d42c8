"""A stage's values as a rule sees them: hyperparameters as nodes, and options as they are."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from symopt.graph.functions import checked, maximum
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.graph.settings import Setting, whole
from symopt.optimizers.declarations import Declaration, Epsilon, Hyper, Interval
from symopt.optimizers.schedules import schedule_node

LEAST_NORMAL = float(np.finfo(np.float32).tiny)


class _Settings(Protocol):
    def declaration(self, name: str) -> Declaration: ...

    def setting(self, name: str) -> Setting: ...

    def override(self, name: str) -> Setting | None: ...

    @property
    def multipliers(self) -> Mapping[str, Declaration]: ...


class _Scope(Protocol):
    graph: Graph

    def global_step(self) -> Node: ...


class Hypers:
    """The values for the weights that share some groups. Each is resolved when first read."""

    def __init__(self, scope: _Scope, settings: _Settings) -> None:
        self._scope = scope
        self._settings = settings

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        declaration, setting = self._settings.declaration(name), self._settings.setting(name)
        if isinstance(declaration, Hyper):
            value = self._nodes(declaration, setting)
        else:
            self._scope.graph.assume(setting, whole)
            value = setting.value
        vars(self)[name] = value
        return value

    def is_always(self, name: str, number: float) -> bool:
        """Whether a hyperparameter is this number. The graph then depends on the answer."""
        setting = self._settings.setting(name)
        self._scope.graph.assume(setting, Equals(number))
        return bool(setting.value == number)

    def configured(self, name: str, default: Any) -> Any:
        """The value of an option that only `configure` can set."""
        setting = self._settings.override(name)
        if setting is None:
            return default
        self._scope.graph.assume(setting, whole)
        return setting.value

    def _nodes(self, hyper: Hyper, setting: Setting) -> Node | tuple[Node | None, ...] | None:
        self._scope.graph.assume(setting, without_numbers)
        if setting.value is None:
            return None
        if hyper.length is None:
            return self._node(hyper, setting, None)
        return tuple(
            None if value is None else self._node(hyper, setting, position)
            for position, value in enumerate(setting.value)
        )

    def _node(self, hyper: Hyper, setting: Setting, position: int | None) -> Node:
        graph, interval = self._scope.graph, hyper.intervals[position or 0]
        singular = hyper.name if hyper.name == "eps" else hyper.name.removesuffix("s")
        label = hyper.name if position is None else f"{singular}{position + 1}"
        value = setting.value if position is None else setting.value[position]
        if isinstance(value, float):
            node = graph.hyper(setting, position)
        else:
            scheduled = schedule_node(value, self._scope.global_step())
            node = checked(scheduled, Within(f"The scheduled {setting.name}", interval))
        graph.label(node, label)
        if hyper.scaled_by and (multiplier := self._settings.override(hyper.scaled_by)):
            multiplied = self._settings.multipliers[hyper.scaled_by]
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
    """A hyperparameter without its numbers, which a compiled step reads anew."""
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
