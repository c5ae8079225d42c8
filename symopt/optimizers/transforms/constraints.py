"""Transforms that limit gradients, and those for training with a scaled loss."""

from collections.abc import Mapping, Sequence
from typing import Any

from symopt.errors import SettingError
from symopt.graph import reductions
from symopt.graph.functions import clip, isfinite, minimum
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.optimizers.declarations import POSITIVE, Epsilon, Hyper
from symopt.optimizers.hypers import Hypers
from symopt.optimizers.stages import Constraint, Transform


def _clip_scale(norm: Node, h: Hypers) -> Node:
    return norm.graph.label(minimum(h.max_norm / (norm + h.eps), 1), "clip_scale")


class ClipByValue(Constraint):
    """Limits each element to [-limit, limit], or to [low, limit]."""

    limit = Hyper(within="(-inf, inf]")
    low = Hyper(None, "[-inf, inf)")

    @classmethod
    def _is_positional(cls, name: str) -> bool:
        return name == "limit"

    def check_together(self, values: Mapping[str, Any]) -> None:
        limit, low = values["limit"], values["low"]
        if isinstance(limit, float):
            low = -limit if low is None else low
            if isinstance(low, float) and low > limit:
                raise SettingError(f"ClipByValue cannot clip to the empty range [{low}, {limit}].")

    def transform(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h = self.hyper(weight, graph)
        return graph.label(clip(grad, -h.limit if h.low is None else h.low, h.limit), "clipped")


class ClipByNorm(Constraint):
    """Scales each gradient down to a norm of `max_norm`. Exposes "grad_norm" for each weight."""

    max_norm = Hyper(within="[0, inf]")
    eps = Epsilon(1e-6)

    def transform(self, weight: Node, grad: Node, graph: Graph) -> Node:
        norm = graph.expose("grad_norm", reductions.norm(grad), weight)
        return graph.label(grad * _clip_scale(norm, self.hyper(weight, graph)), "clipped")


class ClipByGlobalNorm(Constraint):
    """torch's `clip_grad_norm_`, over all gradients together. Exposes "grad_norm"."""

    max_norm = Hyper(within="[0, inf]")
    eps = Epsilon(1e-6)

    def transform_multiple(
        self, weights: Sequence[Node], grads: Sequence[Node], graph: Graph
    ) -> list[Node]:
        norm = graph.expose("grad_norm", reductions.norm(grads))
        scale = _clip_scale(norm, self.hyper(None, graph))
        return [graph.label(grad * scale, "clipped") for grad in grads]


class Unscale(Transform):
    """Divides gradients by the `scale` that the loss was multiplied by."""

    whole_step = True
    scale = Hyper(within=POSITIVE)

    def transform(self, weight: Node, grad: Node, graph: Graph) -> Node:
        inverse = graph.label(1 / self.hyper(None, graph).scale, "inverse_scale")
        return graph.label(grad * inverse, "unscaled")


class SkipNonFinite(Transform):
    """Changes no weight, state or count when a gradient holds inf or NaN. Exposes "skipped"."""

    whole_step = True

    def transform_multiple(
        self, weights: Sequence[Node], grads: Sequence[Node], graph: Graph
    ) -> list[Node]:
        # Unlike a norm, this sum cannot overflow: it is NaN or zero.
        finite = graph.label(isfinite(reductions.sum([grad * 0 for grad in grads])), "finite")
        graph.expose("skipped", ~finite)
        return [graph.when(grad, finite) for grad in grads]
