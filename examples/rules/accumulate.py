"""Accumulation: the rest of the chain steps once in `k` calls, on the mean of their gradients.

It shows a transform that decides whether the step happens. In the other calls, clipping, averages
and schedules stand still. Every weight that trains needs a gradient in the last of the `k` calls.

    opt = so.chain(Accumulate(8), so.ClipByGlobalNorm(1.0), so.AdamW(1e-3))
"""

import symopt as so


class Accumulate(so.Transform):
    whole_step = True
    k = so.Option(1, within="[1, inf)")

    def transform_multiple(self, weights, grads, graph):
        k = self.hyper(None, graph).k
        is_last = so.equal(graph.count(self, None) % k, 0)
        means = []
        for weight, grad in zip(weights, grads, strict=True):
            total = graph.state(self, weight, "total", kind="exact")
            graph.update(total, so.where(is_last, 0, total + grad))
            means.append(graph.when((total + grad) / k, is_last))
        return means
