"""Prodigy, which finds its own learning rate."""

from collections.abc import Sequence

from symopt.graph.functions import equal, maximum, minimum, not_equal, sqrt, where
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.graph.reductions import sum
from symopt.optimizers.base import Optimizer
from symopt.optimizers.declarations import BETA, POSITIVE, Epsilon, Hyper, Option
from symopt.optimizers.hypers import LEAST_NORMAL, Hypers
from symopt.optimizers.terms import add_decay, bias_correction, running_mean, running_square, shrunk


def _beta3(h: Hypers) -> Node:
    return sqrt(h.betas[1]) if h.beta3 is None else h.beta3


class Prodigy(Optimizer):
    """Adam whose rate is `lr` times `d`, an estimate of the distance to the solution.

    It is by Mishchenko and Defazio (2024), with the names and results of their prodigyopt. All
    weights share `d`, which is exposed. Leave `lr` at 1, or schedule it down from there.
    """

    lr = Hyper(1.0)
    betas = Hyper((0.9, 0.999), BETA)
    beta3 = Hyper(None, BETA)
    eps = Epsilon(1e-8)
    weight_decay = Hyper(0.0)
    decouple = Option(True)
    use_bias_correction = Option(False)
    safeguard_warmup = Option(False)
    d0 = Hyper(1e-6, POSITIVE, per_weight=False)
    d_coef = Hyper(1.0, POSITIVE, per_weight=False)
    growth_rate = Hyper(float("inf"), "[1, inf]", per_weight=False)

    def make_multiple(
        self, weights: Sequence[Node], grads: Sequence[Node], graph: Graph
    ) -> list[Node]:
        first = self.hyper(weights[0], graph)
        d, d_max = (graph.state(self, None, name, initial=first.d0) for name in ("d", "d_max"))
        numerator = graph.state(self, None, "d_numerator")
        growth = graph.label(d / first.d0, "growth")  # keeps the sums in the range of float32

        gains, sums, steps = [], [], []
        for w, g in zip(weights, grads, strict=True):
            h, t = self.hyper(w, graph), graph.count(self, w)
            (beta1, beta2), rate = h.betas, h.lr
            if h.use_bias_correction:
                rate *= sqrt(bias_correction(beta2, t, 2)) / bias_correction(beta1, t, 1)
            rate = graph.label(d * rate, "rate")
            g = g if h.decouple else add_decay(g, w, h.weight_decay)
            start = graph.state(self, w, "p0", initial=w)
            s = graph.state(self, w, "s", kind="exact")
            m = graph.state(self, w, "exp_avg")
            v = graph.state(self, w, "exp_avg_sq", kind="square")
            scaled = graph.label(d * g, "scaled")
            state = {
                s: _beta3(h) * s + growth * (d if h.safeguard_warmup else rate) * g,
                m: running_mean(m, scaled, beta1),
                v: running_square(v, scaled, beta2),
            }
            state = {old: where(h.lr > 0, new, old) for old, new in state.items()}
            gains.append(growth * rate * g * (start - w))
            sums.append(where(h.lr > 0, abs(state[s]), 0))
            steps.append((w, h, rate, state))

        gain = graph.label(sum(gains), "gain")
        denominator = graph.label(sum(sums), "d_denom")
        has_signal = graph.label(not_equal(denominator, 0), "has_signal")
        new_numerator = where(has_signal, _beta3(first) * numerator + gain, numerator)
        d_hat = where(has_signal, first.d_coef * new_numerator / denominator, 0)
        new_d_max = maximum(d_max, graph.label(d_hat, "d_hat"))
        limit = where(equal(d, first.d0), maximum(d, d_hat), d) * first.growth_rate
        new_d = graph.expose("d", minimum(new_d_max, graph.label(limit, "limit")))
        graph.update(d, new_d, {d_max: new_d_max, numerator: new_numerator})

        updates = []
        for w, h, rate, state in steps:
            _, m, v = state.values()
            kept = shrunk(w, rate, h.weight_decay) if h.decouple else w
            new = kept - rate * m / (sqrt(v) + maximum(new_d * h.eps, LEAST_NORMAL))
            updates.append(graph.update(w, new, state, where=has_signal))
        return updates
