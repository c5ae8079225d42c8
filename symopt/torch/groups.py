"""torch's `param_groups`, followed as the groups of a symopt optimizer."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from symopt.optimizers.base import Optimizer
from symopt.optimizers.chain import Chain
from symopt.optimizers.component import Component

ParamGroup = dict[str, Any]


def core_of(rule: Optimizer) -> Optimizer:
    return rule.optimizer if isinstance(rule, Chain) else rule


class GroupLink:
    """`optimizer` is a copy of `rule` that shares its settings, so `rule` gains no groups."""

    def __init__(
        self,
        rule: Optimizer,
        first: Sequence[Component],
        param_groups: list[ParamGroup],
        names: list[list[str]],
        keys: Collection[str],
    ) -> None:
        self._keys = keys
        self.original = original = core_of(rule)
        self.core = core = copy.copy(original)
        vars(core).pop("groups", None)
        stages = rule.stages if isinstance(rule, Chain) else [rule]
        self.optimizer = Chain(*first, *(core if stage is original else stage for stage in stages))
        self._groups = [core.configure(members) for members in names]
        for group in original.groups:  # what the user configured by name takes precedence
            core.groups.add(group)
        self._configured = len(original.groups)
        self._seen: list[ParamGroup] = [{} for _ in param_groups]
        self.follow(param_groups)

    def follow(self, param_groups: list[ParamGroup]) -> bool:
        """Take the groups' present values. Returns False if the rule itself has new groups."""
        if not _equal(param_groups, self._seen):
            for number, given in enumerate(param_groups):
                self._follow_group(number, given)
        return len(self.original.groups) == self._configured

    def _follow_group(self, number: int, given: ParamGroup) -> None:
        seen, group, keys = self._seen[number], self._groups[number], self._keys
        now = given.copy()
        try:
            for key, value in given.items():
                if seen.get(key, seen) is not value and key in keys:
                    if type(value) is not float:
                        now[key] = value = _plain(value)
                    setattr(group, key, value)
        except BaseException:
            self._seen[number] = {}
            raise
        if not seen or seen.keys() != now.keys():
            for key in group.settings.keys() - now.keys():
                delattr(group, key)
        self._seen[number] = now


def _equal(groups: list[ParamGroup], seen: list[ParamGroup]) -> bool:
    try:
        return groups == seen
    except (RuntimeError, ValueError):  # from a tensor or array that a user keeps in a group
        return False


def _plain(value: Any) -> Any:
    """Numbers in place of tensors and lists, which may be changed in place."""
    if isinstance(value, Tensor | np.ndarray):
        return value.item() if value.reshape(-1).shape == (1,) else tuple(value.tolist())
    if isinstance(value, list | tuple):
        is_plain = type(value) is tuple and {float}.issuperset(map(type, value))
        return value if is_plain else tuple(map(_plain, value))
    return value
