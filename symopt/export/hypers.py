"""The hyperparameters of a step: which of them a C host may set, and to what."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from symopt.codegen.printers.text import exported_names
from symopt.graph.graph import Graph
from symopt.graph.settings import Cell, Setting
from symopt.graph.step import Step
from symopt.optimizers.declarations import ANY, Hyper, Interval
from symopt.optimizers.hypers import Equals, without_numbers
from symopt.optimizers.scope import Scope


@dataclass(frozen=True)
class Hyperparameter:
    name: str
    cell: Cell
    value: float | None  # None for a schedule, or for one that is turned off
    range: str
    excluded: tuple[float, ...]  # numbers that would need other kernels
    fixed: str | None  # why it cannot be set at all
    flush_floor: float | None = None  # below which subnormals must be kept

    @property
    def bounds(self) -> tuple[float, float]:
        return (interval := Interval(self.range)).least, interval.most


def hyperparameters(step: Step) -> list[Hyperparameter]:
    """Those that the step reads, and those that it was built on, which it must not ignore."""
    read = dict.fromkeys(node.cell for node in step.nodes if node.op == "hyper")
    ranges = dict(_ranges(step.graph))
    views: dict[Setting, list[object]] = {}
    for assumption in step.graph.assumptions.values():
        views.setdefault(assumption.setting, []).append(assumption.view)
    assumed = dict.fromkeys(cell for cell in ranges if cell[0] in views)
    found = [
        _describe(cell, ranges.get(cell, ANY), views.get(cell[0], []), cell in read)
        for cell in assumed | read
    ]
    names = exported_names(each.name for each in found)
    floors = step.flush_floors or {}
    return [
        replace(each, name=name, flush_floor=floors.get(each.cell))
        for each, name in zip(found, names, strict=True)
    ]


def _ranges(graph: Graph) -> Iterator[tuple[Cell, str]]:
    for scope in graph.checks.values():
        if not isinstance(scope, Scope):
            continue
        stages = dict.fromkeys([*(each for each, _ in scope.resolved), *scope.rules])
        owners = [(each.settings, each.declared) for each in stages]
        owners += [
            (group.settings, group.declared) for rule in scope.rules for group in rule.groups
        ]
        for settings, declared in owners:
            for name, setting in settings.items():
                if isinstance(hyper := declared[name], Hyper):
                    for position, interval in enumerate(hyper.intervals):
                        yield (
                            Cell(setting, None if hyper.length is None else position),
                            interval.text,
                        )


def _describe(cell: Cell, within: str, views: list[object], is_read: bool) -> Hyperparameter:
    setting, position = cell
    name, value = setting.name, setting.value
    if position is not None and value is not None:
        name, value = f"{name}[{position}]", value[position]
    if not isinstance(value, int | float):
        reason = "was None when this was exported" if value is None else "follows a schedule"
        return Hyperparameter(name, cell, None, within, (), reason)
    excluded = tuple(float(view.number) for view in views if isinstance(view, Equals))
    followed = all(view is without_numbers or isinstance(view, Equals) for view in views)
    if is_read and followed and value not in excluded and not math.isnan(value):
        return Hyperparameter(name, cell, float(value), within, excluded, None)
    return Hyperparameter(name, cell, float(value), within, (), f"is {value!r} in these kernels")
