"""Muon: momentum, orthogonalised."""

import math

from symopt.graph.graph import Graph
from symopt.graph.matrices import matrix_shape
from symopt.graph.node import Node
from symopt.graph.orthogonal import MOST_STEPS, QUINTIC, orthogonalize
from symopt.optimizers.base import Optimizer
from symopt.optimizers.declarations import ANY, NON_NEGATIVE, Epsilon, Hyper, Option
from symopt.optimizers.terms import running_mean, shrunk


class Muon(Optimizer):
    """torch.optim.Muon (Jordan et al., 2024), with the iteration in float32.

    A weight with more axes is a matrix of its first axis by the rest, and a vector is one column.
    `adjust_lr_fn="match_rms_adamw"` sizes steps so that AdamW's rates fit (Liu et al., 2025).
    """

    lr = Hyper(1e-3)
    weight_decay = Hyper(0.1)
    momentum = Hyper(0.95, NON_NEGATIVE)
    nesterov = Option(True)
    ns_coefficients = Hyper(QUINTIC, ANY)
    eps = Epsilon(1e-7)
    ns_steps = Option(5, within=f"[0, {MOST_STEPS}]")
    adjust_lr_fn = Option(None, choices=(None, "original", "match_rms_adamw"))

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h, (rows, columns) = self.hyper(weight, graph), matrix_shape(weight)
        buffer = graph.state(self, weight, "momentum_buffer")
        momentum = running_mean(buffer, grad, h.momentum)
        ahead = running_mean(momentum, grad, h.momentum) if h.nesterov else momentum
        direction = orthogonalize(ahead, h.ns_steps, coefficients=h.ns_coefficients, eps=h.eps)
        if h.adjust_lr_fn == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(max(1, rows / max(columns, 1)))
        change = graph.label(h.lr * scale, "step_size") * graph.label(direction, "direction")
        new = shrunk(weight, h.lr, h.weight_decay) - change
        return graph.update(weight, new, {buffer: momentum})
