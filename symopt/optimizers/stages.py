"""The kinds of stage that can stand before and after the optimizer in a chain."""

from collections.abc import Sequence

from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.optimizers.component import Component


class Transform(Component):
    """Changes gradients before the optimizer sees them. Implement one of the two methods."""

    whole_step = False  # whether it must see every gradient, whatever `configure` says

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._refuse_unused("transform", "transform_multiple", Transform)
        if "transform_multiple" in vars(cls) and "joint" not in vars(cls):
            cls.joint = True

    def transform(self, weight: Node, grad: Node, graph: Graph) -> Node:
        """Return the gradient that the next stage is to see in place of `grad`."""
        raise NotImplementedError(f"{type(self).__name__} must implement transform.")

    def transform_multiple(
        self, weights: Sequence[Node], grads: Sequence[Node], graph: Graph
    ) -> list[Node]:
        """`transform` for all gradients at once. Override it if they interact, as in a norm."""
        return [self.transform(w, g, graph) for w, g in zip(weights, grads, strict=True)]


class Regularizer(Transform):
    """A transform that `configure(regularizer=...)` replaces."""


class Constraint(Transform):
    """A transform that `configure(constraint=...)` replaces."""


class WeightTransform(Component):
    """A stage after the optimizer, which sees the updated weights. Implement `follow`."""

    def follow(self, new_weight: Node, graph: Graph) -> Node:
        """Update this stage's state from `new_weight`, and return `new_weight` carrying that."""
        raise NotImplementedError(f"{type(self).__name__} must implement follow.")
