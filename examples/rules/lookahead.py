"""Lookahead (Zhang et al., 2019): after every `k` steps of any rule, go part of the way back.

It shows a wrapper. The result has the inner rule's hyperparameters, groups and state:

    opt = Lookahead(so.AdamW(1e-3), k=5)
    opt.configure(biases, weight_decay=0, pull=0.8)
"""

import symopt as so


class Lookahead(so.Wrapper):
    k = so.Hyper(5, "[1, inf)")
    pull = so.Hyper(0.5, "[0, 1]")

    def make_multiple(self, weights, grads, graph):
        updates = []
        for weight, fast in zip(
            weights, self.inner.make_multiple(weights, grads, graph), strict=True
        ):
            h, t = self.hyper(weight, graph), graph.count(self, weight)
            slow = graph.state(self, weight, "slow", initial=weight)
            merged = slow + h.pull * (fast - slow)
            updates.append(graph.update(fast, merged, {slow: merged}, where=so.equal(t % h.k, 0)))
        return updates
