"""Stochastic gradient descent, with and without momentum."""

from collections.abc import Mapping
from typing import Any

from symopt.errors import SettingError
from symopt.graph.functions import equal, where
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.optimizers.base import Optimizer
from symopt.optimizers.declarations import NON_NEGATIVE, Hyper, Option
from symopt.optimizers.terms import add_decay, cautious_mask


class SGD(Optimizer):
    """torch.optim.SGD. `lr_in_velocity` gives SINGA's form, which differs when `lr` changes."""

    lr = Hyper(1e-3)
    momentum = Hyper(0.0, NON_NEGATIVE)
    dampening = Hyper(0.0)
    weight_decay = Hyper(0.0)
    nesterov = Option(False)
    lr_in_velocity = Option(False)
    cautious = Option(False)

    def check_together(self, values: Mapping[str, Any]) -> None:
        if values["nesterov"] and (values["momentum"] == 0 or values["dampening"] != 0):
            raise SettingError("Nesterov momentum requires a momentum and zero dampening.")

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h = self.hyper(weight, graph)
        g = add_decay(grad, weight, h.weight_decay)
        if h.is_always("momentum", 0):
            return graph.update(weight, weight - h.lr * g)

        velocity = graph.state(self, weight, "momentum_buffer")
        gain = graph.label(where(equal(graph.count(self, weight), 1), 1, 1 - h.dampening), "gain")
        push = h.lr * g if h.lr_in_velocity else g
        new_velocity = h.momentum * velocity + gain * push
        direction = push + h.momentum * new_velocity if h.nesterov else new_velocity
        if h.cautious:
            direction = cautious_mask(direction, g)
        change = direction if h.lr_in_velocity else h.lr * direction
        return graph.update(weight, weight - change, {velocity: new_velocity})


class Momentum(SGD):
    """SGD with a momentum of 0.9 by default."""

    momentum = Hyper(0.9, NON_NEGATIVE)


class Nesterov(Momentum):
    """SGD with Nesterov's momentum, 0.9 by default."""

    nesterov = Option(True)
