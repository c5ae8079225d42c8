"""Sophia (Liu et al., 2023): momentum divided by an estimate of the Hessian's diagonal, clipped.

It shows a further input to a step. Give the estimate every few steps, and leave it out between:

    optimizer.step(inputs={"hessian": {param: estimate, ...}})
"""

import symopt as so


class Sophia(so.Optimizer):
    lr = so.Hyper(1e-4)
    betas = so.Hyper((0.965, 0.99), "[0, 1)")
    gamma = so.Hyper(0.05, "(0, inf)")
    eps = so.Hyper(1e-12, "(0, inf)")
    weight_decay = so.Hyper(0.1)

    def make(self, weight, grad, graph):
        h = self.hyper(weight, graph)
        beta1, beta2 = h.betas
        m = graph.state(self, weight, "exp_avg")
        hessian = graph.state(self, weight, "hessian", kind="exact")
        estimate = graph.step_input(weight, "hessian", optional=True)
        # In a step without an estimate this update is skipped, and gives the old value.
        hessian = graph.update(hessian, beta2 * hessian + (1 - beta2) * estimate)
        new_m = beta1 * m + (1 - beta1) * grad
        ratio = so.clip(new_m / so.maximum(h.gamma * hessian, h.eps), -1, 1)
        return graph.update(weight, weight - h.lr * (ratio + h.weight_decay * weight), {m: new_m})
