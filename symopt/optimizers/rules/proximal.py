"""Rules whose L1 term sets weights to exactly zero, as Paddle defines them."""

from symopt.graph.functions import equal, maximum, sign, sqrt, where
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.optimizers.base import Optimizer
from symopt.optimizers.declarations import NON_NEGATIVE, POSITIVE, Hyper
from symopt.optimizers.hypers import Hypers


def _shrink(proposed: Node, h: Hypers) -> Node:
    label = proposed.graph.label
    threshold, divisor = label(h.lr * h.l1, "threshold"), label(1 + h.lr * h.l2, "divisor")
    return sign(label(proposed, "proposed")) * maximum(abs(proposed) - threshold, 0) / divisor


class ProximalGD(Optimizer):
    """A gradient step, then soft thresholding by `l1` and shrinking by `l2`."""

    l1 = Hyper(0.0, NON_NEGATIVE, scaled_by="decay_mult")
    l2 = Hyper(0.0, NON_NEGATIVE, scaled_by="decay_mult")

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h = self.hyper(weight, graph)
        return graph.update(weight, _shrink(weight - h.lr * grad, h))


class ProximalAdagrad(Optimizer):
    """An Adagrad step with no epsilon, then the shrinking of `ProximalGD` at the plain `lr`."""

    l1 = Hyper(0.0, NON_NEGATIVE, scaled_by="decay_mult")
    l2 = Hyper(0.0, NON_NEGATIVE, scaled_by="decay_mult")

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h = self.hyper(weight, graph)
        s = graph.state(self, weight, "sum", kind="exact")
        new_s = s + grad * grad
        change = where(equal(new_s, 0), 0, h.lr * grad / sqrt(new_s))
        return graph.update(weight, _shrink(weight - change, h), {s: new_s})


class FTRL(Optimizer):
    """Follow the regularized leader (McMahan et al., 2013).

    The weight is recomputed from the state, so a first gradient of zero sets it to zero. `l2`
    counts twice, unlike that of `ProximalGD`.
    """

    lr = Hyper(within=POSITIVE)
    l1 = Hyper(0.0, NON_NEGATIVE, scaled_by="decay_mult")
    l2 = Hyper(0.0, NON_NEGATIVE, scaled_by="decay_mult")
    lr_power = Hyper(-0.5, "(-inf, 0]")

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h = self.hyper(weight, graph)
        n = graph.state(self, weight, "sum", kind="exact")
        z = graph.state(self, weight, "linear", kind="exact")
        power = 0.5 if h.is_always("lr_power", -0.5) else graph.label(-h.lr_power, "power")
        inverse_lr = graph.label(1 / h.lr, "inverse_lr")
        new_n = n + grad * grad
        new_z = z + grad - weight * (new_n**power - n**power) * inverse_lr
        curvature = graph.label(new_n**power * inverse_lr + 2 * h.l2, "curvature")
        is_zero = (abs(new_z) <= h.l1) | equal(curvature, 0)
        new_weight = where(is_zero, 0, (h.l1 * sign(new_z) - new_z) / curvature)
        return graph.update(weight, new_weight, {n: new_n, z: new_z})
