"""Rules that divide by the root of a running mean of squared gradients."""

from symopt.graph.functions import maximum, sqrt
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.optimizers.base import Optimizer
from symopt.optimizers.declarations import FRACTION, NON_NEGATIVE, Epsilon, Hyper, Option
from symopt.optimizers.terms import add_decay, guarded_root, running_mean, running_square


class RMSprop(Optimizer):
    """torch.optim.RMSprop. `eps_inside_root` gives SINGA's form."""

    lr = Hyper(1e-2)
    alpha = Hyper(0.99, FRACTION)
    eps = Epsilon(1e-8)
    weight_decay = Hyper(0.0)
    momentum = Hyper(0.0, NON_NEGATIVE)
    centered = Option(False)
    eps_inside_root = Option(False)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h = self.hyper(weight, graph)
        graph.count(self, weight)  # torch's state has one
        g = add_decay(grad, weight, h.weight_decay)
        s = graph.state(self, weight, "square_avg", kind="exact" if h.centered else "square")
        state = {s: running_square(s, g, h.alpha)}
        variance = state[s]
        if h.centered:
            # The difference cancels, so neither side may be narrowed, and may round below zero.
            mean = graph.state(self, weight, "grad_avg", kind="exact")
            state[mean] = running_mean(mean, g, h.alpha)
            variance = graph.label(maximum(variance - state[mean] * state[mean], 0), "variance")
        direction = g / guarded_root(variance, h.eps, h.eps_inside_root)
        if not h.is_always("momentum", 0):
            velocity = graph.state(self, weight, "momentum_buffer")
            direction = state[velocity] = h.momentum * velocity + direction
        return graph.update(weight, weight - h.lr * direction, state)


class DecayedAdagrad(Optimizer):
    """Paddle's name for RMSprop with `alpha=decay`."""

    decay = Hyper(0.95, FRACTION)
    eps = Epsilon(1e-6)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h = self.hyper(weight, graph)
        s = graph.state(self, weight, "square_avg", kind="square")
        new_s = running_square(s, grad, h.decay)
        return graph.update(weight, weight - h.lr * grad / (sqrt(new_s) + h.eps), {s: new_s})


class Adadelta(Optimizer):
    """torch.optim.Adadelta (Zeiler, 2012)."""

    lr = Hyper(1.0)
    rho = Hyper(0.9, FRACTION)
    eps = Epsilon(1e-6)
    weight_decay = Hyper(0.0)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h = self.hyper(weight, graph)
        graph.count(self, weight)  # torch's state has one
        s = graph.state(self, weight, "square_avg", kind="square")
        a = graph.state(self, weight, "acc_delta", kind="square")
        g = add_decay(grad, weight, h.weight_decay)
        new_s = running_square(s, g, h.rho)
        delta = graph.label(sqrt((a + h.eps) / (new_s + h.eps)) * g, "delta")
        new_a = running_square(a, delta, h.rho)
        return graph.update(weight, weight - h.lr * delta, {s: new_s, a: new_a})
