"""Any symopt optimizer, chain or rule as a torch optimizer."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch._C import _increment_version
from torch.optim.optimizer import ParamsT

from symopt.binding.plan import Options
from symopt.codegen.program import Program
from symopt.codegen.target import Target
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.optimizers import base
from symopt.torch.base import _NO_MASKS, Compiled
from symopt.torch.distributed import AllGather, enclosing_zero
from symopt.torch.groups import core_of
from symopt.torch.link import Link, Masks
from symopt.torch.tensors import device_name


class Optimizer(Compiled):
    """The hyperparameters and options of `rule` become the defaults of the parameter groups.

    A group may also hold what `configure` takes, such as `lr_mult` or `transforms`. `values`
    replace defaults, and the other keywords are those of `so.bind`.
    """

    _shows_all = True
    _pickled = (*Compiled._pickled, "_inherited")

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
        **values: Any,
    ) -> None:
        base.require_optimizer("The second argument, `rule`,", rule)
        core = core_of(rule)
        self._rule = rule
        self._options = Options.checked(
            device_name(device), threads, target, report, duplicates, unlisted
        )
        self._inherited = core.values()
        self.report = {}
        defaults = {k: v for k, v in self._inherited.items() if k in self._keys()}
        super().__init__(params, defaults | core.parsed(values))
        zero = enclosing_zero()
        if zero is not None:
            self._owners = AllGather((zero.process_group,))
            # It copies our arguments into its groups, where this one would have to be pickled.
            for group in (zero.defaults, *zero.param_groups, *self.param_groups):
                group.pop("rule", None)

    @property
    def rule(self) -> base.Optimizer:
        """What was passed. A value set on it reaches the groups that still have the former one."""
        return self._rule

    @property
    def graph(self) -> Graph:
        return self._linked().plan.graph

    @property
    def program(self) -> Program:
        """The kernels and their cost, for gradients like the last ones."""
        return self._linked().plan.executable.program

    def substitute(self, values: Mapping[Node, Node]) -> None:
        link = self._linked()
        link.plan.runtime.substitute(values)
        _increment_version(link.params)

    def restore(self) -> None:
        link = self._linked()
        link.plan.runtime.restore()
        _increment_version(link.params)

    def state_dict(self) -> dict[str, Any]:
        self._follow_rule()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._follow_rule()
        super().load_state_dict(state_dict)

    def _keys(self) -> Collection[str]:
        return core_of(self._rule).groups.declared

    def _linked(self, masks: Masks = _NO_MASKS) -> Link:
        self._follow_rule()
        return super()._linked(masks)

    def _follow_rule(self) -> None:
        now = core_of(self._rule).values()
        if now != self._inherited:
            for key in now.keys() & self.defaults.keys():
                former = self.defaults[key]
                if now[key] != self._inherited[key]:
                    for group in (*self.param_groups, self.defaults):
                        if group.get(key) == former:
                            group[key] = now[key]
            self._inherited = now
