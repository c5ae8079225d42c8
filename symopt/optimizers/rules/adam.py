"""Adam, and the rules that keep its two moments."""

from symopt.graph.functions import maximum, sqrt, where
from symopt.graph.graph import Graph, graph_of
from symopt.graph.node import Node
from symopt.optimizers.base import Optimizer
from symopt.optimizers.declarations import BETA, NON_NEGATIVE, Epsilon, Hyper, Option
from symopt.optimizers.hypers import Hypers
from symopt.optimizers.terms import (
    add_decay,
    bias_correction,
    cautious_mask,
    corrected_root,
    running_mean,
    running_square,
    shrunk,
)


def _decayed(weight: Node, grad: Node, h: Hypers) -> tuple[Node, Node]:
    if h.decoupled_weight_decay:
        return shrunk(weight, h.lr, h.weight_decay), grad
    return weight, add_decay(grad, weight, h.weight_decay)


def adam_moments(
    owner: Optimizer, weight: Node, grad: Node, betas: tuple[Node, ...]
) -> dict[Node, Node]:
    """The two moments, each with its new value."""
    m = graph_of(weight).state(owner, weight, "exp_avg")
    v = graph_of(weight).state(owner, weight, "exp_avg_sq", kind="square")
    return {m: running_mean(m, grad, betas[0]), v: running_square(v, grad, betas[1])}


class Adam(Optimizer):
    """torch.optim.Adam (Kingma and Ba, 2015).

    `eps_before_correction` adds `eps` to the uncorrected root, as torch.optim.SparseAdam and
    Paddle's operator of 2017 do.
    """

    lr = Hyper(1e-3)
    betas = Hyper((0.9, 0.999), BETA)
    eps = Epsilon(1e-8)
    weight_decay = Hyper(0.0)
    amsgrad = Option(False)
    decoupled_weight_decay = Option(False)
    eps_before_correction = Option(False)
    cautious = Option(False)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        w, g = _decayed(weight, grad, h)
        state = adam_moments(self, weight, g, h.betas)
        m, v = state.values()
        if h.amsgrad:
            highest = graph.state(self, weight, "max_exp_avg_sq", kind="square")
            v = state[highest] = maximum(highest, v)
        if h.cautious:
            m = cautious_mask(m, g)
        step_size = h.lr / bias_correction(h.betas[0], t, 1)
        if h.eps_before_correction:
            step_size, root = step_size * sqrt(bias_correction(h.betas[1], t, 2)), sqrt(v)
        else:
            root = corrected_root(v, h.betas[1], t)
        change = graph.label(step_size, "step_size") * m / (root + h.eps)
        return graph.update(weight, w - change, state)


class AdamW(Adam):
    """torch.optim.AdamW: decay shrinks the weight and stays out of the moments."""

    weight_decay = Hyper(1e-2)
    decoupled_weight_decay = Option(True)


class NAdam(Optimizer):
    """torch.optim.NAdam: Adam with Nesterov's momentum (Dozat, 2016)."""

    lr = Hyper(2e-3)
    betas = Hyper((0.9, 0.999), BETA)
    eps = Epsilon(1e-8)
    weight_decay = Hyper(0.0)
    momentum_decay = Hyper(4e-3, NON_NEGATIVE)
    decoupled_weight_decay = Option(False)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        w, g = _decayed(weight, grad, h)
        state = adam_moments(self, weight, g, h.betas)
        m, v = state.values()
        mu, mu_next = (
            graph.label(h.betas[0] * (1 - 0.5 * 0.96 ** (step * h.momentum_decay)), label)
            for step, label in ((t, "mu"), (t + 1, "mu_next"))
        )
        product = graph.state(self, weight, "mu_product", per="step", kind="exact", initial=1)
        state[product] = product * mu
        grad_rate = graph.label(h.lr * (1 - mu) / (1 - state[product]), "grad_rate")
        mean_rate = graph.label(h.lr * mu_next / (1 - state[product] * mu_next), "mean_rate")
        change = (grad_rate * g + mean_rate * m) / (corrected_root(v, h.betas[1], t) + h.eps)
        return graph.update(weight, w - change, state)


class RAdam(Optimizer):
    """torch.optim.RAdam: momentum SGD until the variance can be trusted (Liu et al., 2020)."""

    lr = Hyper(1e-3)
    betas = Hyper((0.9, 0.999), BETA)
    eps = Epsilon(1e-8)
    weight_decay = Hyper(0.0)
    decoupled_weight_decay = Option(False)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        w, g = _decayed(weight, grad, h)
        state = adam_moments(self, weight, g, h.betas)
        m, v = state.values()
        beta1, beta2 = h.betas
        correction2 = bias_correction(beta2, t, 2)
        limit = graph.label(2 / (1 - beta2) - 1, "rho_inf")
        rho = graph.label(limit - 2 * t * beta2**t / correction2, "rho")
        trusted = graph.label(rho > 5, "trusted")
        # Both branches of a `where` are evaluated, so the untrusted one must not divide by zero.
        above = where(trusted, (rho - 4) * (rho - 2) * limit * correction2, 1)
        below = where(trusted, (limit - 4) * (limit - 2) * rho, 1)
        rectifier = graph.label(sqrt(above / below), "rectifier")
        step_size = graph.label(h.lr / bias_correction(beta1, t, 1) * rectifier, "step_size")
        return graph.update(weight, w - step_size * m / where(trusted, sqrt(v) + h.eps, 1), state)


class Adamax(Optimizer):
    """torch.optim.Adamax. `eps_on_history` adds `eps` to the decayed maximum, as Paddle does."""

    lr = Hyper(2e-3)
    betas = Hyper((0.9, 0.999), BETA)
    eps = Epsilon(1e-8)
    weight_decay = Hyper(0.0)
    eps_on_history = Option(False)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        m = graph.state(self, weight, "exp_avg")
        u = graph.state(self, weight, "exp_inf", kind="square")
        beta1, beta2 = h.betas
        g = add_decay(grad, weight, h.weight_decay)
        new_m = running_mean(m, g, beta1)
        if h.eps_on_history:
            new_u = maximum(beta2 * u + h.eps, abs(g))
        else:
            new_u = maximum(beta2 * u, abs(g) + h.eps)
        step_size = graph.label(h.lr / bias_correction(beta1, t, 1), "step_size")
        return graph.update(weight, weight - step_size * new_m / new_u, {m: new_m, u: new_u})


class AdEMAMix(Optimizer):
    """AdamW plus `alpha` times a slow third moment (Pagliardini et al., 2024).

    The paper warms up `alpha` and `betas[2]`; give them schedules for that.
    """

    lr = Hyper(1e-3)
    betas = Hyper((0.9, 0.999, 0.9999), BETA)
    alpha = Hyper(5.0, NON_NEGATIVE)
    eps = Epsilon(1e-8)
    weight_decay = Hyper(0.0)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        state = adam_moments(self, weight, grad, h.betas)
        m, v = state.values()
        slow = graph.state(self, weight, "exp_avg_slow")
        state[slow] = running_mean(slow, grad, h.betas[2])
        fast_rate = graph.label(h.lr / bias_correction(h.betas[0], t, 1), "fast_rate")
        slow_rate = graph.label(h.lr * h.alpha, "slow_rate")
        root = corrected_root(v, h.betas[1], t)
        change = (fast_rate * m + slow_rate * state[slow]) / (root + h.eps)
        return graph.update(weight, shrunk(weight, h.lr, h.weight_decay) - change, state)
