"""Adafactor, whose second moment of a matrix is a product of two vectors."""

from symopt.graph.functions import maximum, minimum, sqrt, where
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.graph.reductions import mean, size
from symopt.optimizers.base import Optimizer
from symopt.optimizers.declarations import NON_NEGATIVE, Hyper
from symopt.optimizers.hypers import LEAST_NORMAL
from symopt.optimizers.terms import on_rows_of, shrunk

_EPSILONS = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-23, "float64": 2**-52}


def _mean(x: Node, axis: int | None = None) -> Node:
    """Zero for an empty tensor."""
    result = mean(x, axis, keepdims=axis is not None)
    return result if x.size else where(size(x) > 0, result, 0)


class Adafactor(Optimizer):
    """torch.optim.Adafactor (Shazeer and Stern, 2018).

    The last two axes of a tensor are factored. A step is `lr` times the weight's root mean square,
    or times `eps[1]` if that is more. `eps[0]` is by default the epsilon of the weight's dtype.
    """

    lr = Hyper(1e-2)
    beta2_decay = Hyper(-0.8, "[-inf, 0]")
    eps = Hyper((None, 1e-3), NON_NEGATIVE)
    d = Hyper(1.0, "[1, inf]")
    weight_decay = Hyper(0.0)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        eps1, eps2 = h.eps
        if eps1 is None:
            eps1 = _EPSILONS[graph.lookup(weight).tensor.storage.name]
        floor = eps1 * eps1 + LEAST_NORMAL  # so that 0/0 cannot occur
        share = graph.label(t**h.beta2_decay, "share")
        if weight.ndim > 1:
            row_means, column_means = (_mean(grad * grad, axis) for axis in (-1, -2))
            rows = graph.state(self, weight, "row_var", like=row_means)
            columns = graph.state(self, weight, "col_var", like=column_means)
            state = {
                rows: (1 - share) * rows + share * row_means,
                columns: (1 - share) * columns + share * column_means,
            }
            overall = _mean(state[rows], -2 if weight.ndim > 2 else None)
            row_scale = state[rows] / maximum(overall, eps1 + LEAST_NORMAL)
            variance = graph.label(row_scale * state[columns], "variance")
        else:
            v = graph.state(self, weight, "variance", kind="square")
            state = {v: (1 - share) * v + share * grad * grad}
            variance = state[v]
        u = graph.label(grad / sqrt(maximum(variance, floor)), "u")
        weight_rms = graph.label(sqrt(_mean(on_rows_of(grad, weight * weight))), "weight_rms")
        alpha = graph.label(maximum(eps2, weight_rms) * minimum(h.lr, t**-0.5), "alpha")
        step_size = graph.label(alpha / maximum(1, sqrt(_mean(u * u)) / h.d), "step_size")
        return graph.update(weight, shrunk(weight, h.lr, h.weight_decay) - step_size * u, state)
