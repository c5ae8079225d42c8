"""Rules that size each tensor's step by the norm of its weights."""

import operator
from collections.abc import Callable

from symopt.graph.functions import equal, where
from symopt.graph.graph import Graph, graph_of
from symopt.graph.node import Node
from symopt.graph.reductions import norm_to_divide_by
from symopt.optimizers.base import Optimizer
from symopt.optimizers.declarations import BETA, NON_NEGATIVE, POSITIVE, Epsilon, Hyper, Option
from symopt.optimizers.rules.adam import adam_moments
from symopt.optimizers.terms import add_decay, bias_correction, corrected_root, on_rows_of


def _trust_ratio(weight: Node, direction: Node, ratio: Callable[[Node, Node], Node]) -> Node:
    """The `ratio` of the two norms, or 1 where either is zero."""
    graph = graph_of(weight)
    weight_norm = graph.label(norm_to_divide_by(on_rows_of(direction, weight)), "weight_norm")
    direction_norm = graph.label(norm_to_divide_by(direction), "direction_norm")
    undefined = equal(weight_norm, 0) | equal(direction_norm, 0)
    return graph.expose(
        "trust_ratio", where(undefined, 1, ratio(weight_norm, direction_norm)), weight
    )


class LAMB(Optimizer):
    """AdamW's direction, scaled to the norm of the weight (You et al., 2020).

    Exposes each weight's "trust_ratio". `adapt=False` leaves it out, as is usual for biases.
    """

    lr = Hyper(1e-3)
    betas = Hyper((0.9, 0.999), BETA)
    eps = Epsilon(1e-6)
    weight_decay = Hyper(0.0)
    adapt = Option(True)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        state = adam_moments(self, weight, grad, h.betas)
        m, v = state.values()
        mean_scale = graph.label(1 / bias_correction(h.betas[0], t, 1), "mean_correction")
        adam = mean_scale * m / (corrected_root(v, h.betas[1], t) + h.eps)
        direction = add_decay(graph.label(adam, "adam"), weight, h.weight_decay)
        rate = h.lr * _trust_ratio(weight, direction, operator.truediv) if h.adapt else h.lr
        return graph.update(weight, weight - rate * direction, state)


class LARS(Optimizer):
    """Momentum on a gradient scaled to the norm of the weight (You et al., 2017), as in optax.

    Exposes each weight's "trust_ratio". `adapt=False` leaves it out, as is usual for biases.
    """

    momentum = Hyper(0.9, NON_NEGATIVE)
    weight_decay = Hyper(0.0)
    trust_coefficient = Hyper(1e-3, POSITIVE)
    eps = Hyper(0.0, NON_NEGATIVE)
    nesterov = Option(False)
    adapt = Option(True)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h = self.hyper(weight, graph)
        velocity = graph.state(self, weight, "momentum_buffer")
        g = add_decay(grad, weight, h.weight_decay)
        rate = h.lr
        if h.adapt:
            rate *= _trust_ratio(weight, g, lambda w, d: h.trust_coefficient * w / (d + h.eps))
        push = graph.label(rate * g, "push")
        new_velocity = h.momentum * velocity + push
        change = push + h.momentum * new_velocity if h.nesterov else new_velocity
        return graph.update(weight, weight - change, {velocity: new_velocity})
