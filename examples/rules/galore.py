"""GaLore (Zhao et al., 2024): Adam on a projection of the gradient, so that its state is small.

It shows a factorisation that runs every few steps, and costs nothing in the others. It is for
matrices, so give it to a group:

    opt = so.AdamW(1e-3)
    opt.configure(matrices, optimizer=GaLore(1e-2, rank=128))
"""

import symopt as so


class GaLore(so.Optimizer):
    lr = so.Hyper(1e-2)
    betas = so.Hyper((0.9, 0.999), "[0, 1)")
    eps = so.Hyper(1e-6, "(0, inf)")
    scale = so.Hyper(0.25, "(0, inf)")
    period = so.Hyper(200, "[1, inf)")
    rank = so.Option(128, within="[1, inf)")

    def make(self, weight, grad, graph):
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        beta1, beta2 = h.betas
        is_tall = weight.shape[0] > weight.shape[1]
        g = grad.T if is_tall else grad  # the shorter side is projected
        rank = min(h.rank, g.shape[0])

        basis = graph.state(self, weight, "basis", shape=(g.shape[0], rank))
        singular = so.eigh(g @ g.T)[1][:, -rank:]
        # A vector's sign is arbitrary, but the moments outlive it, so each keeps to its old side.
        singular = singular * so.where(so.sum(singular * basis, 0) < 0, -1, 1)
        new_basis = so.where(so.equal((t - 1) % h.period, 0), singular, basis)

        small = new_basis.T @ g
        m, v = (graph.state(self, weight, name, like=small) for name in ("exp_avg", "exp_avg_sq"))
        new_m = beta1 * m + (1 - beta1) * small
        new_v = beta2 * v + (1 - beta2) * small * small
        change = new_basis @ (new_m / (so.sqrt(new_v) + h.eps))
        rate = h.lr * h.scale * so.sqrt(1 - beta2**t) / (1 - beta1**t)
        new_weight = weight - rate * (change.T if is_tall else change)
        return graph.update(weight, new_weight, {basis: new_basis, m: new_m, v: new_v})
