"""The base class of rules that are built around another rule."""

from collections.abc import Mapping
from typing import Any

from symopt.errors import SettingError
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.optimizers.base import Optimizer
from symopt.optimizers.groups import checked_rule


class Wrapper(Optimizer):
    """An optimizer around another one, such as Lookahead.

    Subclass it, and call `self.inner.make` or `self.inner.make_multiple` in your own method.

    The wrapper has the hyperparameters of `inner` beside its own: as attributes, in `configure`,
    and in torch's parameter groups. The state of `inner` keeps its names.
    """

    wrapped: Optimizer

    def __init__(self, inner: Optimizer, **values: Any) -> None:
        name = type(self).__name__
        checked_rule(f"The rule that {name} wraps", inner)
        own = {k: v for k, v in type(self).declared.items() if k not in Optimizer.declared}
        for key in own.keys() & {*inner.declared, "inner"}:
            raise SettingError(f"{name} and {type(inner).__name__} both use the name {key!r}.")
        vars(self)["declared"] = own
        super().__init__(**{key: value for key, value in values.items() if key in own})
        vars(self).update(
            wrapped=inner,
            declared={**inner.declared, **own},
            settings=inner.settings | self.settings,
        )
        self.set(**values)

    @property
    def inner(self) -> Optimizer:
        """The optimizer that it wraps."""
        return self.wrapped

    def parsed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if self.wrapped is not None:
            self.wrapped.parsed({k: v for k, v in values.items() if k in self.wrapped.declared})
        return super().parsed(values)

    def own_values(self) -> dict[str, Any]:
        return {k: v for k, v in self.values().items() if k not in self.wrapped.declared}

    def _add_named_tensors(self, weight: Node, graph: Graph) -> None:
        self.wrapped._add_named_tensors(weight, graph)

    def __repr__(self) -> str:
        values = "".join(f", {name}={value!r}" for name, value in self.own_values().items())
        return f"{type(self).__name__}({self.wrapped!r}{values})"
