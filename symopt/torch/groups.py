"""torch's `param_groups` as the groups of a symopt optimizer."""

import copy
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from symopt.errors import SettingError
from symopt.graph.settings import Setting
from symopt.optimizers.base import Optimizer
from symopt.optimizers.chain import Chain
from symopt.optimizers.component import Component
from symopt.optimizers.declarations import ANY, NON_NEGATIVE, Declaration, Hyper, Interval
from symopt.optimizers.groups import Group
from symopt.optimizers.wrapper import Wrapper
from symopt.torch.places import Place
from symopt.torch.recipe import ParamGroup, Recipe, layers_of

STORAGE_KEYS = ("state_dtype", "rounding", "seed")

_ABSENT = object()


@dataclass(frozen=True, eq=False)
class _OnDevice:
    tensor: Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OnDevice) and other.tensor is self.tensor


class GroupSettings:
    """`optimizer` is the user's with a copy of each rule, so that the rules are not changed."""

    def __init__(
        self,
        recipe: Recipe,
        param_groups: list[ParamGroup],
        names: list[list[str]],
        varied: Collection[str],
        place: Place,
    ) -> None:
        self._recipe = recipe
        self._rules = list(map(recipe.rule_of, param_groups))
        self._shares: list[tuple[_RuleSettings, list[int]]] = []
        for rule in dict.fromkeys([None, *self._rules]):
            numbers = [k for k, each in enumerate(self._rules) if each is rule]
            groups, members = [param_groups[k] for k in numbers], [names[k] for k in numbers]
            own = recipe if rule is None else recipe.for_group(groups[0])
            # What a group says of these must not give way to the values of the other groups.
            common = [k for k, d in own.core.declared.items() if rule is not None and d.common]
            self._shares.append(
                (_RuleSettings(own, groups, members, {*varied, *common}, place), numbers)
            )
        main, *others = (settings for settings, _ in self._shares)
        self.core, self.varied = main.core, main.varied.union(*(o.varied for o in others))
        self.originals = {c: o for each in (main, *others) for c, o in each.originals.items()}
        for each in others:
            self.core.configure(each.names, optimizer=each.core)
        for each in (main, *others):
            each.add_named_groups()
        stages = (self.core if stage is recipe.core else stage for stage in recipe.stages)
        self.optimizer = Chain(*recipe.first, *stages)

    def on_device(self) -> dict[Setting, Tensor]:
        """The learning rates that are tensors which the device reads itself."""
        return {k: v for settings, _ in self._shares for k, v in settings.on_device.items()}

    def refresh(self, param_groups: list[ParamGroup]) -> bool:
        """Take the groups' present values. Returns False if that needs other groups in the rule."""
        if not self._recipe.is_drop_in:
            if list(map(self._recipe.rule_of, param_groups)) != self._rules:
                return False
            if len(self._shares) > 1:
                return all(s.refresh([param_groups[k] for k in ks]) for s, ks in self._shares)
        return self._shares[0][0].refresh(param_groups)


class _RuleSettings:
    """`core` is a copy of the recipe's rule, which has the values of the groups that use it.

    A value on which all groups agree is one setting, so that a scheduler costs the same for any
    number of groups. `varied` are the keys on which they have ever differed.
    """

    def __init__(
        self,
        recipe: Recipe,
        param_groups: list[ParamGroup],
        names: list[list[str]],
        varied: Collection[str],
        place: Place,
    ) -> None:
        self._recipe, self._original, self._place = recipe, recipe.core, place
        self.on_device: dict[Setting, Tensor] = {}
        keys = [key for key in recipe.keys if key != "optimizer"]
        self.core = core = _copy_for_groups(recipe.core, recipe)
        self.originals = dict(zip(layers_of(core), layers_of(recipe.core), strict=True))
        self.names = list(chain.from_iterable(names))

        def differs(key: str) -> bool:
            return not _is_uniform(
                [_plain(group.get(key, _ABSENT)) for group in self._unread(param_groups)]
            )

        self.varied = {*varied, *filter(differs, keys)}
        if differs("initial_lr"):  # a warm-up starts them all at zero
            self.varied.add("lr")
        self._common = core.configure(self.names)
        self._groups = [core.configure(members) for members in names] if self.varied else []
        self._changes = [rule.groups.changes for rule in self.originals.values()]
        self._seen_changes = [changes.value for changes in self._changes]
        self._keys = [*keys, *_chain_keys(recipe)]
        self._seen = [object()] * (len(self._keys) * len(param_groups))
        self.refresh(param_groups)

    def add_named_groups(self) -> None:
        """What the user configured by name takes precedence."""
        refuse_named_rules(self._original)
        for rule in reversed(self.originals.values()):
            for group in rule.groups:
                self.core.groups.add(self._own_part(group))

    def _own_part(self, group: Group) -> Group:
        """`group` without the parameters that other steps take. It shares the settings."""
        if not (everyone := self._recipe.all_names):
            return group
        part, names = copy.copy(group), group.weights
        vars(part)["weights"] = tuple(n for n in names if n in self.names or n not in everyone)
        return part

    def refresh(self, param_groups: list[ParamGroup]) -> bool:
        if self._place.by_triton:
            param_groups = self._unread(param_groups)
        now = [group.get(key, _ABSENT) for key in self._keys for group in param_groups]
        if not _equal(now, self._seen):
            count = len(param_groups)
            for number, key in enumerate(self._keys):
                span = slice(number * count, (number + 1) * count)
                if key not in self._recipe.keys:
                    refuse_chain_keys(self._recipe, param_groups)
                    self._seen[span] = map(_plain, now[span])
                elif not (_equal(now[span], self._seen[span]) or self._take(key, now[span], span)):
                    return False
        return [changes.value for changes in self._changes] == self._seen_changes

    def _unread(self, groups: list[ParamGroup]) -> list[ParamGroup]:
        """With each rate that lies on the device wrapped, so that comparing it reads nothing."""

        def is_there(rate: object) -> bool:
            return isinstance(rate, Tensor) and self._place.by_triton and self._place.holds(rate)

        return [g | {"lr": _OnDevice(g["lr"])} if is_there(g.get("lr")) else g for g in groups]

    def _take(self, key: str, given: list[Any], span: slice) -> bool:
        values = [value if type(value) is float else _plain(value) for value in given]
        if key not in self.varied and not _is_uniform(values):
            return False
        self._seen[span] = [object()] * len(values)  # in case a value is refused halfway
        if key in self.varied:
            for group, value in zip(self._groups, values, strict=True):
                _assign(group, key, self._meaning(key, value))
        elif (setting := self.core.settings.get(key)) is None:
            _assign(self._common, key, self._meaning(key, values[0]))
        elif (value := self._meaning(key, values[0])) is _ABSENT:
            setting.assign(self._original.settings[key].value)
        else:
            setting.assign(self.core.declared[key].parse(setting.name, value))
        if key == "lr":
            owners: list[Any] = self._groups if key in self.varied else [self.core]
            pairs = zip(owners, values, strict=False)
            self.on_device = {o.settings[key]: v.tensor for o, v in pairs if type(v) is _OnDevice}
        self._seen[span] = values
        return True

    def _meaning(self, key: str, value: Any) -> Any:
        """A group's value as torch would read it, in the terms of the rule."""
        declaration, is_drop_in = self.core.groups.declared[key], self._recipe.is_drop_in
        if type(value) is _OnDevice:
            value = _plain(value.tensor)
        if is_drop_in and key in STORAGE_KEYS:
            return _storage_value(declaration, value)
        if is_drop_in and (value is _ABSENT or not is_data(value)):
            raise SettingError(
                f"Every parameter group needs a plain value for {key!r}, as in torch."
            )
        if value is _ABSENT or (value is None and not is_drop_in):
            return None if value is None and declaration.default is None else _ABSENT
        if isinstance(declaration.default, bool) and (is_drop_in or isinstance(value, int)):
            return bool(value)
        return float(value) if isinstance(declaration, Hyper) and type(value) is bool else value


def _copy_for_groups(rule: Optimizer, recipe: Recipe) -> Optimizer:
    """`rule` with no groups, and with settings of its own for the keys of parameter groups."""
    twin = copy.copy(rule)
    vars(twin).pop("groups", None)
    vars(twin)["declared"] = {
        name: _signed(declaration) if name in recipe.signed else declaration
        for name, declaration in rule.declared.items()
    }
    vars(twin)["settings"] = {
        name: Setting(setting.name, setting.value) if name in recipe.keys else setting
        for name, setting in rule.settings.items()
    }
    if isinstance(rule, Wrapper):
        vars(twin)["wrapped"] = inner = _copy_for_groups(rule.inner, recipe)
        twin.settings.update(inner.settings)
    return twin


def refuse_named_rules(rule: Optimizer) -> None:
    for group in (group for layer in layers_of(rule) for group in layer.groups):
        if group.optimizer is not None:
            raise SettingError(
                f"configure gave {type(group.optimizer).__name__} to {list(group.weights)[:3]}, "
                "where torch's schedulers would not reach it. Give the rule to a parameter group "
                'instead: {"params": ..., "optimizer": rule}.'
            )


def refuse_chain_keys(recipe: Recipe, param_groups: Sequence[ParamGroup]) -> None:
    for key, stage in _chain_keys(recipe).items():
        for group in param_groups:
            if key in group and _plain(group[key]) != stage.get(key):
                remedy = f"Set it for all groups with rule.{key} = ..."
                if not getattr(stage, "whole_step", True):
                    remedy += ', or give the group its own stages under the key "transforms"'
                raise SettingError(
                    f"A parameter group has {key!r}, which belongs to {type(stage).__name__}, but "
                    f"groups set only the values of {type(recipe.core).__name__}. {remedy}."
                )


def is_data(value: object) -> bool:
    """Whether a checkpoint can hold it, which it cannot a schedule or a transform."""
    if isinstance(value, list | tuple):
        return all(map(is_data, value))
    is_code = callable(value) or isinstance(value, Component)
    return not is_code and not type(value).__module__.startswith(("symopt", "sympy"))


def _chain_keys(recipe: Recipe) -> dict[str, Any]:
    """The names of the other stages' settings, each with its stage."""
    others = [stage for stage in recipe.stages if stage is not recipe.core]
    return {key: stage for stage in others for key in stage.declared if key not in recipe.keys}


def _signed(declaration: Declaration) -> Declaration:
    if isinstance(declaration, Hyper) and [i.text for i in declaration.intervals] == [NON_NEGATIVE]:
        declaration = copy.copy(declaration)
        declaration.intervals = [Interval(ANY)]
    return declaration


def _storage_value(declaration: Declaration, value: Any) -> Any:
    """torch ignores these keys, so other libraries may use them for something else."""
    if value is None or value is _ABSENT:
        return _ABSENT
    try:
        return declaration.parse(f"A group's {declaration.name}", value)
    except SettingError as error:
        warnings.warn(f"{error} It is ignored, as it is by torch.", stacklevel=1)
        return _ABSENT


def _assign(group: Group, key: str, value: Any) -> None:
    if value is not _ABSENT:
        setattr(group, key, value)
    elif key in group.settings:
        delattr(group, key)


def _is_uniform(values: list[Any]) -> bool:
    return values[1:] == values[:-1]


def _equal(given: list[Any], seen: list[Any]) -> bool:
    try:
        return given == seen
    except (RuntimeError, ValueError):  # from a tensor or an array of several values
        return False


def _plain(value: Any) -> Any:
    """Numbers and tuples in place of tensors and lists, which may be changed in place."""
    if type(value) is tuple and {float}.issuperset(map(type, value)):
        return value
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.item() if value.reshape(-1).shape == (1,) else tuple(value.tolist())
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(map(_plain, value))
    return value
