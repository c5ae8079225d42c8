"""How averages of the weights stand in for the weights during evaluation."""

from collections.abc import Mapping
from typing import ClassVar, Protocol

from symopt.errors import GraphError
from symopt.graph.graph import Graph, graph_of
from symopt.graph.node import Node
from symopt.optimizers.scope import Scope


class Holder(Protocol):
    """What holds the weights: a `Runtime`, or what `so.bind` returns."""

    @property
    def graph(self) -> Graph: ...

    def substitute(self, values: Mapping[Node, Node]) -> None: ...

    def restore(self) -> None: ...


class Applied:
    """At the end of a `with` block, brings back the weights, or an outer block's averages."""

    _open: ClassVar[list["Applied"]] = []

    def __init__(self, target: Holder, averages: Mapping[Node, Node]) -> None:
        self._target, self._averages = target, averages

    def __enter__(self) -> None:
        self._open.append(self)

    def __exit__(self, *exception: object) -> None:
        self._open.remove(self)
        outer = [block for block in self._open if block._target is self._target]
        if outer:
            self._target.substitute(outer[-1]._averages)
        else:
            self._target.restore()


class Averaging:
    """A stage with a second value for each weight, which it exposes as "average"."""

    def offer_average(self, weight: Node, average: Node) -> None:
        """`average` is an expression of variables, as they are between steps."""
        scope = graph_of(weight).scope
        scope.averages.setdefault(self, {})[scope.graph.lookup(weight)] = average
        scope.graph.expose("average", average, weight)

    def apply(self, target: Holder) -> Applied:
        """Put the averages in place of the weights, until `restore` or the end of a `with`.

        `target` holds the weights: a stepper, a `Runtime` or a `symopt.torch.Optimizer`.
        """
        if not hasattr(target, "substitute"):
            kind = type(target).__name__
            raise GraphError(
                f"apply takes a Runtime, a stepper or a symopt.torch.Optimizer, not {kind}."
            )
        scopes = [check for check in target.graph.checks.values() if isinstance(check, Scope)]
        averages = {w: a for scope in scopes for w, a in scope.averages.get(self, {}).items()}
        if not averages:
            raise GraphError(f"This {type(self).__name__} averages no weight of that graph.")
        target.substitute(averages)
        return Applied(target, averages)

    def restore(self, target: Holder) -> None:
        """Put back the weights that `apply` replaced, bit for bit."""
        target.restore()
