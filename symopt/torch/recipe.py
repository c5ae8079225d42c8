"""What tells symopt's torch optimizers apart."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from symopt.binding.options import Options
from symopt.graph.ranks import Gather
from symopt.graph.settings import Setting
from symopt.optimizers.base import Optimizer
from symopt.optimizers.chain import Chain
from symopt.optimizers.component import Component
from symopt.optimizers.groups import Grouped, checked_rule

ParamGroup = dict[str, Any]


@dataclass
class ScalerFlags:
    """GradScaler's tensors for the coming step, if a device is to read them itself."""

    found_inf: Tensor | None = None
    scales: dict[Setting, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Recipe:
    rule: Optimizer
    options: Options
    keys: tuple[str, ...]  # of a parameter group, which the rule reads
    is_drop_in: bool = False  # it stands for a class of torch's, whose steps count nothing global
    signed: tuple[str, ...] = ("lr", "weight_decay")  # keys that a scheduler may take below zero
    hidden: tuple[str, ...] = ()  # state that torch's class does not have
    sparse_only: bool = False  # dense gradients are refused, and unlisted elements left alone
    momentum_moves_all_rows: bool = False
    first: tuple[Component, ...] = ()  # stages before the rule's own
    partition: Gather | None = None  # reaches the ranks that hold the other parameters
    all_names: frozenset[str] = frozenset()  # of the parameters, if each has a step of its own
    scaler: ScalerFlags = field(default_factory=ScalerFlags)

    @property
    def stages(self) -> tuple[Component, ...]:
        return self.rule.stages if isinstance(self.rule, Chain) else (self.rule,)

    @property
    def core(self) -> Optimizer:
        return core_of(self.rule)

    def rule_of(self, group: ParamGroup) -> Optimizer | None:
        """The rule that a parameter group has in place of `core`."""
        return group.get("optimizer") if "optimizer" in self.keys else None

    def for_group(self, group: ParamGroup) -> "Recipe":
        rule = self.rule_of(group)
        if rule is None:
            return self
        checked_rule("A parameter group's 'optimizer'", rule)
        stages = (rule if stage is self.core else stage for stage in self.stages)
        return replace(self, rule=Chain(*stages), keys=tuple(rule.groups.declared))

    def sparse_modes(self, name: str, group: ParamGroup) -> tuple[str, str]:
        if self.momentum_moves_all_rows and group["momentum"]:
            return "sum", "zero"
        return self.options.sparse_modes(name)


def layers_of(rule: Grouped) -> list[Grouped]:
    """A rule, and then each that the one before wraps."""
    return [rule, *(layers_of(rule.wrapped) if rule.wrapped else ())]


def core_of(rule: Optimizer) -> Optimizer:
    return rule.optimizer if isinstance(rule, Chain) else rule
