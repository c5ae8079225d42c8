"""Any symopt optimizer, chain or rule as a torch optimizer."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.optimizer import ParamsT

from symopt.binding.options import Options
from symopt.codegen.target import Target
from symopt.errors import SettingError
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.optimizers import base
from symopt.optimizers.groups import Grouped
from symopt.program import Program
from symopt.torch.averages import entries_with_weights, marked, put_back_weights, unmark
from symopt.torch.base import NO_MASKS, Compiled
from symopt.torch.binding import Binding, Masks
from symopt.torch.distributed import AllGather, has_peers
from symopt.torch.groups import refuse_chain_keys, refuse_named_rules
from symopt.torch.recipe import Recipe, core_of
from symopt.torch.state import Entry
from symopt.torch.tensors import device_name


class Optimizer(Compiled):
    """A torch optimizer that runs any symopt optimizer, chain or `Rule`.

    The hyperparameters and options of `rule` become the defaults of the parameter groups.

    A group may also hold what `configure` takes, such as `lr_mult` or `transforms`, and under
    "optimizer" a rule of its own, whose values are then its defaults. `values` replace the defaults
    of `rule`. `partitioned` is True, or a process group, where each rank's optimizer has
    other parameters, as under ZeroRedundancyOptimizer. The other keywords are those of `so.bind`.
    """

    _pickled = (*Compiled._pickled, "_inherited", "_group_rules", "_partitioned")
    # Each rule of a group, with the values that it had when the groups last took them.
    _group_rules: Sequence[tuple[base.Optimizer, dict[str, Any]]] = ()
    _partitioned: Any = None
    _state_revision: object = None
    _may_hold_weights = True  # whether `state` may be from a checkpoint taken inside `apply`

    def __init__(
        self,
        params: ParamsT,
        rule: base.Optimizer,
        *,
        device: Any = None,
        threads: int | None = None,
        target: Target | str | None = None,
        duplicates: str | Mapping[Any, str] = "sum",
        unlisted: str | Mapping[Any, str] = "skip",
        report: str | Iterable[str] = (),
        partitioned: Any = None,
        **values: Any,
    ) -> None:
        base.require_optimizer("The second argument, `rule`,", rule)
        core = core_of(rule)
        options = Options.checked(
            device_name(device), threads, target, report, duplicates, unlisted
        )
        self._partitioned = partitioned
        self._recipe = self._recipe_for(rule, options)
        refuse_named_rules(core)
        self._inherited = core.values()
        self.report = {}
        defaults = {k: v for k, v in self._inherited.items() if k in self._recipe.keys}
        super().__init__(params, defaults | core.parsed(values))
        is_wrapped = any(group.get("rule") is rule for group in self.param_groups)
        is_joint = any(stage.joint for stage in (*self._recipe.stages, *self._all_rules()))
        if is_wrapped and is_joint and partitioned is None and has_peers():
            raise SettingError(
                "This rule reduces over all parameters, and a wrapper made the optimizer, so other "
                "ranks may hold some of them. Pass partitioned=True (or the process group) under "
                "ZeroRedundancyOptimizer, and otherwise partitioned=False."
            )
        self._blank_arguments()

    def _recipe_for(self, rule: base.Optimizer, options: Options) -> Recipe:
        group = self._partitioned
        gather = AllGather((None if group is True else group,)) if group else None
        return Recipe(rule, options, tuple(core_of(rule).groups.declared), partition=gather)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            recipe = self._recipe.for_group(param_group)
            refuse_chain_keys(recipe, [param_group])
            if recipe is not self._recipe:
                self._inherit()
                for key, value in recipe.core.values().items():
                    declaration = recipe.core.declared[key]
                    is_left_open = declaration.common and value == declaration.default
                    if key in recipe.keys and not is_left_open:
                        param_group.setdefault(key, value)
                self._group_rules = [*self._group_rules, (recipe.core, recipe.core.values())]
        super().add_param_group(param_group)

    def _all_rules(self) -> list[Grouped]:
        rules = [self.rule, *(rule for rule, _ in self._group_rules)]
        return [each for rule in rules for each in rule.rules()]

    @property
    def rule(self) -> base.Optimizer:
        """The rule that was passed. A value set on it reaches the groups that had the old one."""
        return self._recipe.rule

    @property
    def graph(self) -> Graph:
        """The graph of the present step, for gradients like the last ones."""
        return self._bound().step.graph

    @property
    def program(self) -> Program:
        """The kernels and their cost, for gradients like the last ones."""
        return self._bound().step.executable.program

    def substitute(self, values: Mapping[Node, Node]) -> None:
        binding = self._bound()
        with binding.buffers(binding.tensors):
            binding.step.runtime.substitute(values)
        increment_version(binding.tensors)

    def restore(self) -> None:
        binding = self._bound()
        with binding.buffers(binding.tensors):
            binding.step.runtime.restore()
        increment_version(binding.tensors)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._may_hold_weights:  # before the forward pass, in most loops
            self._may_hold_weights = put_back_weights(self.state, is_last=False)
        super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        self._inherit()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inherit()
        super().load_state_dict(state_dict)
        self._may_hold_weights = put_back_weights(self.state, is_last=False)

    def __getstate__(self) -> dict[str, Any]:
        state = copy.copy(self.state)
        state.update(entries_with_weights(self._binding, self.state))
        return super().__getstate__() | {"state": state}

    def _saved_entries(self) -> dict[Tensor, Entry]:
        swapped = entries_with_weights(self._binding, self.state)
        return super()._saved_entries() | {t: marked(entry) for t, entry in swapped.items()}

    def _load(self, state: dict[Any, Any]) -> None:
        unmark(state)
        super()._load(state)

    def _before_parts(self) -> None:
        self._inherit()
        if self._may_hold_weights:
            self._may_hold_weights = put_back_weights(self.state, is_last=True)

    def _bound(self, masks: Masks = NO_MASKS) -> Binding:
        self._inherit()
        binding = super()._bound(masks)
        if binding.state.revision is not self._state_revision:
            self._may_hold_weights = put_back_weights(self.state, is_last=True)
            self._state_revision = binding.state.revision
        return binding

    def _rebind(self, masks: Masks) -> Binding:
        self._blank_arguments()
        return super()._rebind(masks)

    def _blank_arguments(self) -> None:
        """A wrapper copies our arguments into the groups, where they would have to be pickled."""
        for group in self.param_groups:
            if group.get("rule") is self.rule:
                group.update({key: None for key in ("rule", "partitioned") if key in group})

    def _inherit(self) -> None:
        now = self._recipe.core.values()
        if now != self._inherited:
            for key in now.keys() & self.defaults.keys() & set(self._recipe.keys):
                former = self.defaults[key]
                if now[key] != self._inherited[key]:
                    for group in (*self.param_groups, self.defaults):
                        if group.get(key) == former and self._recipe.rule_of(group) is None:
                            group[key] = now[key]
            self._inherited = now
        for rule, former in self._group_rules:
            if (now := rule.values()) != former:
                for group in self.param_groups:
                    if self._recipe.rule_of(group) is rule:
                        group.update(
                            {k: v for k, v in now.items() if group.get(k, v) == former[k] != v}
                        )
                former.update(now)
