"""Sharpness-aware minimization (Foret et al., 2021) around any rule.

It shows a wrapper that takes a norm over all weights. Call `step` twice for each batch, each time
with fresh gradients. The first call climbs to the worst point nearby. The second goes back, and
has the inner rule step on the gradient from there. A schedule counts both calls.

    optimizer = symopt.torch.Optimizer(model.parameters(), SAM(so.Momentum(0.1), rho=0.05))
"""

import symopt as so


class SAM(so.Wrapper):
    rho = so.Hyper(0.05, "[0, inf)")

    def make_multiple(self, weights, grads, graph):
        climbs = so.equal(graph.count(self, None) % 2, 1)
        norm = so.norm(grads) + 1e-12
        moved = []
        for weight, grad in zip(weights, grads, strict=True):
            origin = graph.state(self, weight, "origin", kind="exact")
            worst = weight + self.hyper(weight, graph).rho / norm * grad
            moved.append(graph.update(weight, so.where(climbs, worst, origin), {origin: weight}))
        return self.inner.make_multiple(moved, [graph.when(g, ~climbs) for g in grads], graph)
