"""Hyperparameters as functions of the global step, which is 0 during the first step."""

from __future__ import annotations

import dataclasses
import math
import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from symopt.errors import GraphError, SettingError
from symopt.graph.evaluate import evaluate
from symopt.graph.functions import call, cos, floor, maximum, minimum, where
from symopt.graph.graph import Graph
from symopt.graph.node import FLOAT64, INT64, Node, as_node, cast
from symopt.graph.step import select_step


class Schedule:
    """A ready schedule. Call it with a step to see its value there."""

    _positive: ClassVar[tuple[str, ...]] = ("steps", "factor", "power")

    def at(self, step: Node) -> Node:
        raise NotImplementedError

    def __call__(self, step: int) -> float:
        graph = Graph()
        value = self.at(as_node(step, graph))
        _, outputs = evaluate(select_step(graph, (), value), lambda _: np.empty(()), {})
        return float(np.asarray(outputs[0]))

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            label, value = f"{type(self).__name__}.{field.name}", getattr(self, field.name)
            number = as_number(value)
            if field.name == "then" and number is None:
                number = checked_schedule(label, value)
            elif number is None or not math.isfinite(number):
                raise SettingError(f"{label} must be a finite number, but is {value!r}.")
            elif field.name in self._positive and number <= 0:
                raise SettingError(f"{label} must be positive, but is {value!r}.")
            elif field.name == "steps" and number < 0:
                raise SettingError(f"{label} must not be negative, but is {value!r}.")
            object.__setattr__(self, field.name, number)


@dataclass(frozen=True)
class Warmup(Schedule):
    """A straight line from `start` over `steps`. A number or schedule `then` begins at its end."""

    then: Any
    steps: float
    start: float = 0.0

    _positive = ()

    def at(self, step: Node) -> Node:
        later = schedule_node(self.then, maximum(step - self.steps, 0))
        if not self.steps:
            return later
        rising = self.start + (later - self.start) * (step / self.steps)
        return where(step < self.steps, rising, later)


@dataclass(frozen=True)
class StepDecay(Schedule):
    """`initial`, multiplied by `factor` after every `steps` steps."""

    initial: float
    steps: float
    factor: float = 0.1

    def at(self, step: Node) -> Node:
        return self.initial * self.factor ** floor(step / self.steps)


@dataclass(frozen=True)
class ExponentialDecay(Schedule):
    """`initial`, falling smoothly by `factor` in every `steps` steps."""

    initial: float
    factor: float
    steps: float = 1

    def at(self, step: Node) -> Node:
        return self.initial * self.factor ** (step / self.steps)


@dataclass(frozen=True)
class PolynomialDecay(Schedule):
    """From `initial` to `final` over `steps`, and then constant. `power=1` is a straight line."""

    initial: float
    steps: float
    final: float = 0.0
    power: float = 1.0

    def at(self, step: Node) -> Node:
        remaining = 1 - minimum(step / self.steps, 1)
        return self.final + (self.initial - self.final) * remaining**self.power


@dataclass(frozen=True)
class CosineDecay(Schedule):
    """Half a cosine wave from `initial` to `final` over `steps`, and then constant."""

    initial: float
    steps: float
    final: float = 0.0

    def at(self, step: Node) -> Node:
        remaining = (1 + cos(math.pi * minimum(step / self.steps, 1))) / 2
        return self.final + (self.initial - self.final) * remaining


def as_number(value: object) -> float | None:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        return None
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf


def is_sympy(value: object) -> bool:
    # Whoever holds a sympy expression has imported sympy; nobody else should pay for that.
    sympy = sys.modules.get("sympy")
    return sympy is not None and isinstance(value, sympy.Basic)


def checked_schedule(label: str, value: Any) -> Any:
    """`value` if it is a schedule, or a float for a sympy expression that is constant."""
    if not is_sympy(value):
        if callable(value) and not isinstance(value, type):
            return value
        raise SettingError(
            f"{label} must be a number or a schedule (a ready one, a function of the step or a "
            f"sympy expression), but is {value!r}."
        )
    from symopt.symbolic.formula import Formula

    try:
        symbols = Formula(value).symbols
        if not symbols:
            return float(value)
    except (GraphError, TypeError) as error:
        raise SettingError(f"{label}: {error}") from None
    if len(symbols) > 1:
        names = ", ".join(map(str, symbols))
        raise SettingError(f"{label} may hold one symbol, the step, but holds {names}.")
    return value


def schedule_node(schedule: Any, step: Node) -> Node:
    """The value of a number or of any kind of schedule at `step`."""
    if isinstance(schedule, float):
        return as_node(schedule, step.graph)
    if isinstance(schedule, Schedule):
        return schedule.at(step)
    if is_sympy(schedule):
        from symopt.symbolic.formula import Formula

        formula = Formula(schedule)
        [value] = formula.build(step.graph, {formula.symbols[0]: [cast(step, FLOAT64)]})
        return cast(value, FLOAT64)
    return call(_PythonSchedule(schedule), cast(step, INT64))


class _PythonSchedule:
    """Equal for one function, hashable or not, so that groups that share it call it once."""

    def __init__(self, function: Callable[[int], Any]) -> None:
        self._function = function
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    def __hash__(self) -> int:
        return id(self._function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _PythonSchedule) and other._function is self._function

    def __call__(self, step: int) -> float:
        value = self._function(int(step))
        if not hasattr(value, "__float__"):
            raise SettingError(
                f"The schedule {self.__name__} must return a number, but gave {value!r} for step "
                f"{step}."
            )
        return float(value)
