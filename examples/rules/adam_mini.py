"""Adam-mini (Zhang et al., 2024): Adam with one second moment for each block of a weight.

It shows state of any shape. Give the query and key matrices `blocks=heads`, other matrices a block
for each row (the default), and embeddings or vectors whatever suits them:

    opt = AdamMini(1e-3)
    opt.configure(["query.weight", "key.weight"], blocks=12)
"""

import symopt as so


class AdamMini(so.Optimizer):
    lr = so.Hyper(1e-3)
    betas = so.Hyper((0.9, 0.999), "[0, 1)")
    eps = so.Hyper(1e-8, "(0, inf)")
    weight_decay = so.Hyper(0.0)
    blocks = so.Option(0, within="[0, inf)")  # 0: each row of a matrix, or a whole vector

    def make(self, weight, grad, graph):
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        beta1, beta2 = h.betas
        blocks = h.blocks or (weight.shape[0] if weight.ndim > 1 else 1)
        m = graph.state(self, weight, "exp_avg")
        v = graph.state(self, weight, "block_exp_avg_sq", shape=(blocks, 1))
        new_m = beta1 * m + (1 - beta1) * grad
        new_v = beta2 * v + (1 - beta2) * so.row_mean(grad.reshape(blocks, -1) ** 2)
        root = so.sqrt(new_v / (1 - beta2**t)) + h.eps
        direction = (new_m.reshape(blocks, -1) / root).reshape(weight.shape) / (1 - beta1**t)
        new_weight = weight - h.lr * (direction + h.weight_decay * weight)
        return graph.update(weight, new_weight, {m: new_m, v: new_v})
