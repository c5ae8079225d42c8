"""Optimizers of which an average of the weights is a part."""

from symopt.graph.functions import equal, maximum, minimum, where
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.optimizers.averaging import Applied, Averaging, Holder
from symopt.optimizers.base import Optimizer
from symopt.optimizers.declarations import BETA, NON_NEGATIVE, Epsilon, Hyper
from symopt.optimizers.terms import add_decay, corrected_root, running_square


class ASGD(Optimizer):
    """torch.optim.ASGD. Its state `ax` is the mean of the weights since step `t0`."""

    lr = Hyper(1e-2)
    lambd = Hyper(1e-4, NON_NEGATIVE)
    alpha = Hyper(0.75)
    t0 = Hyper(1e6, "[-inf, inf]")
    weight_decay = Hyper(0.0)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        average = graph.state(self, weight, "ax", kind="exact")
        eta = graph.state(self, weight, "eta", per="step", kind="exact")
        mu = graph.state(self, weight, "mu", per="step", kind="exact", initial=1)
        rate = graph.label(where(equal(t, 1), h.lr, eta), "rate")
        g = add_decay(grad, weight, h.weight_decay)
        new_weight = weight * graph.label(1 - h.lambd * rate, "shrink") - rate * g
        state = {
            average: where(equal(mu, 1), new_weight, average + (new_weight - average) * mu),
            eta: h.lr / (1 + h.lambd * h.lr * t) ** h.alpha,
            mu: 1 / maximum(t - h.t0, 1),
        }
        return graph.update(weight, new_weight, state)


class ScheduleFreeAdamW(Averaging, Optimizer):
    """AdamW that needs no decay of its rate (Defazio et al., 2024).

    The weight is the paper's y, where gradients are taken. Call `eval` before validating or
    exporting, for the average x, and `train` before the next step.
    """

    lr = Hyper(2.5e-3)
    betas = Hyper((0.9, 0.999), ("(0, 1)", BETA))
    eps = Epsilon(1e-8)
    weight_decay = Hyper(0.0)
    warmup_steps = Hyper(0.0, NON_NEGATIVE)
    r = Hyper(0.0)
    weight_lr_power = Hyper(2.0, NON_NEGATIVE)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        beta1, beta2 = h.betas
        # The paper's z is kept as z - y, which starts at zero whatever the weight is.
        offset = graph.state(self, weight, "z_offset", kind="exact")
        v = graph.state(self, weight, "exp_avg_sq", kind="square")
        highest, total, old_beta1 = (
            graph.state(self, weight, name, per="step", kind="exact", initial=initial)
            for name, initial in (("lr_max", 0), ("weight_sum", 0), ("last_beta1", 1))
        )
        self.offer_average(weight, graph.lookup(weight) + (1 - 1 / old_beta1) * offset)

        lr = graph.label(h.lr * minimum(t / maximum(h.warmup_steps, 1), 1), "rate")
        state = {v: running_square(v, grad, beta2), highest: maximum(highest, lr), old_beta1: beta1}
        vote = graph.label(t**h.r * state[highest] ** h.weight_lr_power, "vote")
        state[total] = total + vote
        share = graph.label(vote / where(state[total] > 0, state[total], 1), "share")
        adam = graph.label(grad / (corrected_root(state[v], beta2, t) + h.eps), "adam")
        descent = graph.label(lr * add_decay(adam, weight, h.weight_decay), "descent")
        kept = graph.label(beta1 * (1 - share), "kept")
        state[offset] = graph.label(kept / old_beta1, "offset_kept") * offset - kept * descent
        return graph.update(weight, weight + (offset - descent - state[offset]), state)

    def eval(self, target: Holder) -> Applied:
        """Put the average in place of the weights, until `train` or the end of a `with`."""
        return self.apply(target)

    def train(self, target: Holder) -> None:
        """Put back the training weights that `eval` replaced."""
        self.restore(target)
