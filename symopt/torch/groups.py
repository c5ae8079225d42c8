"""torch's `param_groups`, followed as the groups of a symopt optimizer."""

import copy
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from symopt.graph.settings import Setting
from symopt.optimizers.base import Optimizer
from symopt.optimizers.chain import Chain
from symopt.optimizers.component import Component
from symopt.optimizers.groups import Group

ParamGroup = dict[str, Any]

_ABSENT = object()


def core_of(rule: Optimizer) -> Optimizer:
    return rule.optimizer if isinstance(rule, Chain) else rule


class GroupLink:
    """`optimizer` is `rule` with a copy in the middle, so that `rule` itself is not changed.

    A value on which all groups agree is one setting, so that a scheduler costs the same for any
    number of groups. `varied` are the keys on which they have ever differed.
    """

    def __init__(
        self,
        rule: Optimizer,
        first: Sequence[Component],
        param_groups: list[ParamGroup],
        names: list[list[str]],
        keys: Collection[str],
        varied: Collection[str],
    ) -> None:
        self._keys = list(keys)
        self.original = original = core_of(rule)
        self.core = core = copy.copy(original)
        vars(core).pop("groups", None)
        vars(core)["settings"] = {
            name: Setting(setting.name, setting.value) if name in keys else setting
            for name, setting in original.settings.items()
        }
        stages = rule.stages if isinstance(rule, Chain) else [rule]
        self.optimizer = Chain(*first, *(core if stage is original else stage for stage in stages))

        def differs(key: str) -> bool:
            return not _is_uniform([_plain(group.get(key, _ABSENT)) for group in param_groups])

        self.varied = {*varied, *filter(differs, keys)}
        if differs("initial_lr"):  # a warm-up starts them all at zero
            self.varied.add("lr")
        self._common = core.configure(chain.from_iterable(names))
        self._groups = [core.configure(members) for members in names] if self.varied else []
        for group in original.groups:  # what the user configured by name takes precedence
            core.groups.add(group)
        self._changes = original.groups.changes.value
        self._seen = [_ABSENT] * (len(keys) * len(param_groups))
        self.follow(param_groups)

    def follow(self, param_groups: list[ParamGroup]) -> bool:
        """Take the groups' present values. Returns False if that needs other groups in the rule."""
        now = [group.get(key, _ABSENT) for key in self._keys for group in param_groups]
        if not _equal(now, self._seen):
            count = len(param_groups)
            for number, key in enumerate(self._keys):
                span = slice(number * count, (number + 1) * count)
                if not _equal(now[span], self._seen[span]) and not self._take(key, now[span], span):
                    return False
        return bool(self.original.groups.changes.value == self._changes)

    def _take(self, key: str, given: list[Any], span: slice) -> bool:
        values = [value if type(value) is float else _plain(value) for value in given]
        if key not in self.varied and not _is_uniform(values):
            return False
        self._seen[span] = [object()] * len(values)  # in case a value is refused halfway
        if key in self.varied:
            for group, value in zip(self._groups, values, strict=True):
                _assign(group, key, value)
        elif (setting := self.core.settings.get(key)) is None:
            _assign(self._common, key, values[0])
        elif values[0] is _ABSENT:
            setting.assign(self.original.settings[key].value)
        else:
            setting.assign(self.core.declared[key].parse(setting.name, values[0]))
        self._seen[span] = values
        return True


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
    if isinstance(value, list | tuple):
        is_plain = type(value) is tuple and {float}.issuperset(map(type, value))
        return value if is_plain else tuple(map(_plain, value))
    if isinstance(value, Tensor | np.ndarray):
        return value.item() if value.reshape(-1).shape == (1,) else tuple(value.tolist())
    return value
