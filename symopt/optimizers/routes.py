"""Which of an optimizer's rules update a weight, and which groups give them their values."""

from collections.abc import Mapping
from typing import NamedTuple

from symopt.errors import SettingError
from symopt.graph.graph import Graph
from symopt.graph.settings import Setting, whole
from symopt.optimizers.component import Component
from symopt.optimizers.declarations import Declaration
from symopt.optimizers.groups import Group, Grouped, GroupOnly


class Route(NamedTuple):
    """The way from an optimizer to a weight's rule, through `optimizer=` and through wrappers."""

    path: tuple[Grouped, ...]  # every rule on the way, outermost first
    rules: tuple[Grouped, ...]  # those that act: any wrappers, then the rule that they wrap
    groups: tuple[Group, ...]  # those of the weight; a later one takes precedence
    superseded: tuple[Group, ...]  # those that were made for a rule which was then replaced

    def acting_from(self, rule: Component) -> tuple[Grouped, ...]:
        """The rules that act when `rule` is asked to update the weight."""
        later = self.path[self.path.index(rule) :] if rule in self.path else ()
        return tuple(each for each in self.rules if each in later)


def route_of(optimizer: Grouped, weight_name: str | None) -> Route:
    path, rules, superseded = [], [], []
    groups: list[Group] = []
    rule: Grouped | None = optimizer
    while rule is not None:
        own = () if weight_name is None else rule.groups.of(weight_name)
        last = max((k for k, g in enumerate(own) if "optimizer" in g.settings), default=None)
        replacement = None if last is None else own[last].optimizer
        path.append(rule)
        groups[:0] = own
        if replacement is None:
            rules.append(rule)
            superseded += [g for g in own[:last] if g.optimizer is not None]
        else:
            superseded += own[:last]
        rule = replacement or rule.wrapped
    return Route(tuple(path), tuple(rules), tuple(groups), tuple(superseded))


class StageSettings:
    """Where one stage's values come from, for the weights that share a route."""

    def __init__(self, stage: Component, route: Route, graph: Graph) -> None:
        self._route, self._graph = route, graph
        self._is_rule = stage in route.path
        self._stages = route.acting_from(stage) or (stage,)

    def declaration(self, name: str) -> Declaration:
        return self._owner(name).declaration(name)

    def setting(self, name: str) -> Setting:
        owner = self._owner(name)
        declaration = owner.declaration(name)
        if self._is_rule and (override := self.override(name)):
            if len(self._route.path) > 1:  # a group checked it for another rule
                _require_valid(declaration, override, owner)
            return override
        for rule in reversed(self._route.path[1:]) if self._is_rule and declaration.common else ():
            self._graph.assume(rule.settings[name], whole)
            if rule.settings[name].value != declaration.default:
                return rule.settings[name]
        return (self._route.path[0] if self._is_rule and declaration.common else owner).settings[
            name
        ]

    def override(self, name: str) -> Setting | None:
        outer = self._route.path[0].declared.get(name)
        fits_any_rule = name in GroupOnly.declared or (outer is not None and outer.common)
        for group in reversed(self._route.groups):
            if name in group.settings and (fits_any_rule or group not in self._route.superseded):
                return group.settings[name]
        return None

    @property
    def multipliers(self) -> Mapping[str, Declaration]:
        return GroupOnly.declared

    def _owner(self, name: str) -> Component:
        return next((s for s in self._stages if name in s.own_values()), self._stages[-1])


def _require_valid(declaration: Declaration, setting: Setting, rule: Component) -> None:
    try:
        declaration.parse(setting.name, setting.value)
    except SettingError as error:
        raise SettingError(f"{error} Some of its weights use {type(rule).__name__}.") from None
