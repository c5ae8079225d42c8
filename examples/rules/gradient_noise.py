"""Gaussian noise on the gradients, whose variance decays (Neelakantan et al., 2015).

It shows random numbers. They follow the optimizer's `seed`, and a resumed run draws the same ones.

    opt = so.chain(GradientNoise(eta=0.01), so.Adam(1e-3, seed=7))
"""

import symopt as so


class GradientNoise(so.Transform):
    eta = so.Hyper(0.01, "[0, inf)")
    gamma = so.Hyper(0.55, "[0, inf)")

    def transform(self, weight, grad, graph):
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        return grad + so.sqrt(h.eta / t**h.gamma) * so.random_normal(grad)
