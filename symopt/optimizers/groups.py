"""Settings for some of an optimizer's weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from symopt.errors import SettingError, near_matches
from symopt.graph.node import Node
from symopt.graph.settings import Setting
from symopt.nesting import leaves
from symopt.optimizers.component import Component, Composite
from symopt.optimizers.declarations import NON_NEGATIVE, Declaration, Hyper, Option, tensor_name
from symopt.optimizers.stages import Constraint, Regularizer, Transform

Weights = Node | str | int | Iterable[Node | str | int]


def _is_false(value: object) -> bool:
    return isinstance(value, bool | np.bool_) and not value


def _one(kind: type[Transform], label: str, value: object) -> Transform | None:
    if value is None or isinstance(value, kind):
        return value
    raise SettingError(f"{label} must be a {kind.__name__.lower()} or None, but is {value!r}.")


def _several(label: str, value: Any) -> tuple[Transform, ...]:
    transforms = () if value is None else tuple(value) if isinstance(value, Iterable) else (value,)
    for transform in transforms:
        if not isinstance(transform, Transform):
            raise SettingError(f"{label} must be gradient transforms, but holds {transform!r}.")
        if transform.whole_step:
            raise SettingError(f"{transform!r} acts on the whole step: put it in so.chain.")
    return transforms


def checked_rule(label: str, value: object) -> None:
    if isinstance(value, Composite):
        raise SettingError(
            f"{label} must be one rule, not a chain. Put the transforms in the chain around it, or "
            "give them to configure as transforms=[...]."
        )
    if not isinstance(value, Grouped):
        raise SettingError(f"{label} must be a rule such as so.Adam(), but is {value!r:.80}.")


def _rule_or_none(label: str, value: object) -> object:
    if value is not None:
        checked_rule(label, value)
    return value


class GroupOnly(Component):
    """What `configure` accepts beside the optimizer's own values."""

    lr_mult = Hyper(1.0, NON_NEGATIVE)
    decay_mult = Hyper(1.0, NON_NEGATIVE)
    frozen = Option(False)
    optimizer = Option(None, parse=_rule_or_none)
    transforms = Option(None, parse=_several)
    regularizer = Option(None, parse=partial(_one, Regularizer))
    constraint = Option(None, parse=partial(_one, Constraint))


class Groups:
    """The groups of one optimizer, oldest first."""

    def __init__(self, optimizer: Grouped) -> None:
        self.optimizer = optimizer
        owner = type(optimizer).__name__
        self.changes = Setting(f"The number of groups added to or removed from {owner}", 0)
        self._groups: list[Group] = []
        self._by_weight: dict[str, list[Group]] = {}

    @cached_property
    def declared(self) -> dict[str, Declaration]:
        """What a group may set."""
        own = {name: value for name, value in self.optimizer.declared.items() if value.per_weight}
        for name in own.keys() & GroupOnly.declared.keys():
            raise SettingError(f"{name!r} cannot name a hyperparameter: configure uses it.")
        declared = own | dict(GroupOnly.declared)
        if not any(declaration.scaled_by == "lr_mult" for declaration in own.values()):
            del declared["lr_mult"]
        return declared

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "declared"}

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: int) -> Group:
        return self._groups[index]

    def __delitem__(self, index: int) -> None:
        group = self._groups.pop(index)
        for name in group.weights:
            self._by_weight[name].remove(group)
            if not self._by_weight[name]:
                del self._by_weight[name]
        self.changes.assign(self.changes.value + 1)

    def names(self) -> Iterable[str]:
        return self._by_weight.keys()

    def of(self, weight_name: str) -> tuple[Group, ...]:
        return tuple(self._by_weight.get(weight_name, ()))

    def add(self, group: Group) -> Group:
        self._groups.append(group)
        for name in group.weights:
            self._by_weight.setdefault(name, []).append(group)
        self.changes.assign(self.changes.value + 1)
        return group


class Group:
    """Some weights with settings of their own, as `configure` returns them.

    Assign an attribute to override the optimizer's value, and delete it to inherit that again.
    """

    weights: tuple[str, ...]
    settings: dict[str, Setting]  # the overrides alone
    overridden: Setting  # their names
    _groups: Groups
    _label: str

    def __init__(self, groups: Groups, weights: Weights) -> None:
        single = isinstance(weights, Node | str) or not isinstance(weights, Iterable)
        given: Any = [weights] if single else weights
        if isinstance(weights, Mapping) and not any(isinstance(key, Node) for key in weights):
            given = [path for path, leaf in leaves(weights) if not _is_false(leaf)]
        names = [
            str(weight) if type(weight) is int else tensor_name("A weight to configure", weight)
            for weight in given
        ]
        if None in names:
            raise SettingError("A weight to configure must be a variable or its name, not None.")
        names = list(dict.fromkeys(names))
        label = f"the group of {names[0]!r}" if names else "an empty group"
        overridden = Setting(f"What {label} overrides", [])
        vars(self).update(
            weights=tuple(names), settings={}, overridden=overridden, _groups=groups, _label=label
        )

    def set(self, /, **values: Any) -> None:
        """Override several values at once, or none if one of them is refused."""
        for name, value in self.parsed(values).items():
            if name in self.settings:
                self.settings[name].assign(value)
            else:
                self.settings[name] = Setting(f"{name} of {self._label}", value)
                self.overridden.assign(sorted(self.settings))

    def parsed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        rule = self._rule
        if "optimizer" in values:
            rule = self._checked_rule(values["optimizer"]) or self._groups.optimizer
            for name in self.settings.keys() - values.keys():
                self._declaration(name, rule)
        return {
            name: self._declaration(name, rule).parse(f"{name} of {self._label}", value)
            for name, value in values.items()
        }

    @property
    def declared(self) -> dict[str, Declaration]:
        """What it may set: the values of its own `optimizer`, if it has one."""
        return self._rule.groups.declared

    @property
    def _rule(self) -> Grouped:
        own = self.settings.get("optimizer")
        return (own and own.value) or self._groups.optimizer

    def _checked_rule(self, rule: Any) -> Any:
        label = f"optimizer of {self._label}"
        if _rule_or_none(label, rule) and self._groups.optimizer in rule.rules():
            raise SettingError(
                f"The {label} is or holds the optimizer that is being configured. To give weights "
                "back to that, set optimizer=None."
            )
        return rule

    def values(self) -> dict[str, Any]:
        return {name: setting.value for name, setting in self.settings.items()}

    def _declaration(self, name: str, rule: Grouped | None = None) -> Declaration:
        rule = rule or self._rule
        declared = rule.groups.declared
        if name not in declared:
            owner, hint = type(rule).__name__, near_matches(name, declared)
            raise SettingError(f"{owner} has no setting {name!r} for a group of weights. {hint}")
        return declared[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        default = self._declaration(name).default
        setting = self.settings.get(name) or self._rule.settings.get(name)
        return default if setting is None else setting.value

    def __setattr__(self, name: str, value: Any) -> None:
        setting = self.settings.get(name)
        if setting is None or name == "optimizer":
            self.set(**{name: value})
        else:
            setting.assign(self.declared[name].parse(setting.name, value))

    def __delattr__(self, name: str) -> None:
        if name not in self.settings:
            self._declaration(name)
        elif name == "optimizer":
            self.parsed({name: None})
        self.settings.pop(name, None)
        self.overridden.assign(sorted(self.settings))

    def __repr__(self) -> str:
        values = "".join(f", {name}={value!r}" for name, value in self.values().items())
        return f"Group({list(self.weights)}{values})"


class Grouped(Component):
    """A component whose values may differ from weight to weight: an optimizer."""

    wrapped: Grouped | None = None  # the rule that a `Wrapper` is built around

    @cached_property
    def groups(self) -> Groups:
        """What `configure` has returned, oldest first. `del groups[i]` removes one."""
        return Groups(self)

    def rules(self) -> list[Grouped]:
        """This rule, and all that it wraps or that its groups were given, at any depth."""
        parts = [self.wrapped, *(group.optimizer for group in self.groups)]
        nested = (rule for part in dict.fromkeys(parts) if part for rule in part.rules())
        return list(dict.fromkeys([self, *nested]))

    def configure(self, weights: Weights, /, **values: Any) -> Group:
        """Give some weights values of their own. Later calls take precedence.

        Each is a node, a name, or a position in the list that `so.bind` was given. A dict
        that is nested as the bound one names its leaves, but for those that are False.
        `values` are the optimizer's hyperparameters and options, and `lr_mult`, `decay_mult`,
        `frozen`, `regularizer`, `constraint` and `transforms`. `optimizer` gives the weights
        another rule, and the other values are then that rule's.
        """
        group = Group(self.groups, weights)
        group.set(**values)
        return self.groups.add(group)
