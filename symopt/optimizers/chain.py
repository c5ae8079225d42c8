"""Gradient transforms, one optimizer and weight transforms, as one optimizer."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from symopt.errors import SettingError, near_matches
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.optimizers.base import Optimizer
from symopt.optimizers.component import Component, Composite
from symopt.optimizers.groups import Grouped, Groups
from symopt.optimizers.hypers import Hypers
from symopt.optimizers.pipeline import build_updates
from symopt.optimizers.stages import Transform, WeightTransform


class Chain(Optimizer, Composite):
    """Gradient transforms, an optimizer and averages that act as one optimizer. See `chain`.

    An attribute such as `lr` is the optimizer's, or else that of the one other stage that has it.
    """

    optimizer: Optimizer

    def __init__(self, *stages: Component) -> None:
        flat = tuple(_flatten(stages))
        optimizers = [stage for stage in flat if isinstance(stage, Optimizer)]
        if len(optimizers) != 1:
            raise SettingError(f"A chain holds exactly one optimizer, not {len(optimizers)}.")
        middle = flat.index(optimizers[0])
        uses = Counter(flat)
        for position, stage in enumerate(flat):
            if uses[stage] > 1:
                raise SettingError(f"{stage!r} is in the chain twice. Make a second one.")
            expected = Transform if position < middle else WeightTransform
            if position != middle and not isinstance(stage, expected):
                raise SettingError(
                    f"{stage!r} must come {'after' if position < middle else 'before'} the "
                    "optimizer: a chain is gradient transforms, one optimizer, then averages."
                )
        vars(self).update(stages=flat, optimizer=optimizers[0], settings={}, declared={})

    def _build(self, weights: Iterable[Node], grads: Iterable[Node], graph: Graph) -> list[Node]:
        before = [stage for stage in self.stages if isinstance(stage, Transform)]
        after = [stage for stage in self.stages if isinstance(stage, WeightTransform)]
        return build_updates(self.optimizer, weights, grads, graph, before, after)

    def _add_named_tensors(self, weight: Node, graph: Graph) -> None:
        self.optimizer._add_named_tensors(weight, graph)

    @property
    def stage(self) -> str:
        return self.optimizer.stage

    @property
    def groups(self) -> Groups:
        return self.optimizer.groups

    def rules(self) -> list[Grouped]:
        return self.optimizer.rules()

    def hyper(self, weight: Node | None, graph: Graph) -> Hypers:
        return self.optimizer.hyper(weight, graph)

    def global_step(self, graph: Graph) -> Node:
        return self.optimizer.global_step(graph)

    def get(self, name: str) -> Any:
        return getattr(self._owner(name), name)

    def set(self, /, **values: Any) -> None:
        by_stage: dict[Component, dict[str, Any]] = {}
        for name, value in values.items():
            by_stage.setdefault(self._owner(name), {})[name] = value
        for stage, parsed in [(stage, stage.parsed(own)) for stage, own in by_stage.items()]:
            stage.set(**parsed)

    def _owner(self, name: str) -> Component:
        owners = [s for s in self.stages if name in s.declared or hasattr(type(s), name)]
        if self.optimizer in owners and name != "apply":
            return self.optimizer
        if len(owners) == 1:
            return owners[0]
        if owners:
            names = " and ".join(type(owner).__name__ for owner in owners)
            raise SettingError(f"{names} each have {name!r}: use one of them, from chain.stages.")
        hint = near_matches(name, [known for stage in self.stages for known in stage.declared])
        raise SettingError(f"No stage of the chain has a hyperparameter {name!r}. {hint}")

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.stages))})"


def chain(*stages: Component) -> Chain:
    """Join gradient transforms, in the order written, then exactly one optimizer, then averages."""
    return Chain(*stages)


def _flatten(stages: Iterable[object]) -> Iterator[Component]:
    for stage in stages:
        if not isinstance(stage, Component):
            given = f"{stage!r:.80}"
            if isinstance(stage, type):
                given = f"the class {stage.__name__}: call it to make one"
            elif isinstance(stage, list | tuple):
                given = "a list: pass each stage by itself, as in so.chain(*stages)"
            raise SettingError(f"A chain holds optimizers and transforms, but was given {given}.")
        yield from stage.stages if isinstance(stage, Chain) else [stage]
