"""Rules that step by a sign alone."""

from collections.abc import Mapping
from typing import Any

from symopt.errors import SettingError
from symopt.graph.functions import clip, sign, where
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.optimizers.base import Optimizer
from symopt.optimizers.declarations import BETA, Hyper, Option
from symopt.optimizers.terms import cautious_mask, running_mean, shrunk


class Lion(Optimizer):
    """The sign of a blend of momentum and gradient, with decoupled decay (Chen et al., 2023)."""

    lr = Hyper(1e-4)
    betas = Hyper((0.9, 0.99), BETA)
    weight_decay = Hyper(0.0)
    cautious = Option(False)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h = self.hyper(weight, graph)
        m = graph.state(self, weight, "exp_avg")
        direction = graph.label(sign(running_mean(m, grad, h.betas[0])), "direction")
        if h.cautious:
            direction = cautious_mask(direction, grad)
        new_weight = shrunk(weight, h.lr, h.weight_decay) - h.lr * direction
        return graph.update(weight, new_weight, {m: running_mean(m, grad, h.betas[1])})


class Rprop(Optimizer):
    """torch.optim.Rprop. Each element has its own step size, of which `lr` is only the first."""

    lr = Hyper(1e-2)
    etas = Hyper((0.5, 1.2), ("(0, 1)", "(1, inf)"))
    step_sizes = Hyper((1e-6, 50.0), "[0, inf]")

    def check_together(self, values: Mapping[str, Any]) -> None:
        least, most = values["step_sizes"]
        if isinstance(least, float) and isinstance(most, float) and least > most:
            raise SettingError(f"Rprop.step_sizes is (least, most), but is ({least}, {most}).")

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h = self.hyper(weight, graph)
        graph.count(self, weight)  # torch's state has one
        previous = graph.state(self, weight, "prev", kind="exact")
        # Negative until the element's first step, which for a sparse row is not the tensor's.
        size = graph.state(self, weight, "step_size", kind="exact", initial=-1)
        agreement = graph.label(grad * previous, "agreement")
        factor = where(agreement > 0, h.etas[1], where(agreement < 0, h.etas[0], 1))
        new_size = clip(where(size < 0, h.lr, size) * factor, *h.step_sizes)
        g = where(agreement < 0, 0, grad)
        # As in torch, an element whose gradient is NaN stays where it is.
        change = where(g > 0, new_size, where(g < 0, -new_size, 0))
        return graph.update(weight, weight - change, {previous: g, size: new_size})
