"""Terms that several rules have in common."""

from symopt.graph.functions import maximum, not_equal, sqrt, where
from symopt.graph.graph import graph_of
from symopt.graph.node import Node
from symopt.graph.reductions import mean


def running_mean(old: Node, new: Node, beta: Node) -> Node:
    return beta * old + (1 - beta) * new


def running_square(old: Node, new: Node, beta: Node) -> Node:
    return beta * old + (1 - beta) * new * new


def bias_correction(beta: Node, count: Node, moment: int) -> Node:
    return count.graph.label(1 - beta**count, f"bias_correction{moment}")


def corrected_root(v: Node, beta2: Node, count: Node) -> Node:
    """sqrt(v / (1 - beta2^t)), with no division for each element."""
    scale = count.graph.label(bias_correction(beta2, count, 2) ** -0.5, "root_correction")
    return sqrt(v) * scale


def guarded_root(squares: Node, eps: Node, inside: bool) -> Node:
    return sqrt(squares + eps) if inside else sqrt(squares) + eps


def add_decay(grad: Node, weight: Node, decay: Node, scale: Node | None = None) -> Node:
    """`grad + decay * weight`. With no decay, an infinite weight does not make that NaN."""
    decayed = grad + (decay if scale is None else decay * scale) * weight
    return grad.graph.label(where(not_equal(decay, 0), decayed, grad), "decayed")


def shrunk(weight: Node, lr: Node, decay: Node) -> Node:
    """`weight` after decoupled decay."""
    return weight * weight.graph.label(1 - lr * decay, "shrink")


def cautious_mask(direction: Node, grad: Node) -> Node:
    """`direction` where it agrees in sign with `grad`, scaled up by the share that is dropped."""
    agrees = grad.graph.label(where(direction * grad > 0, 1.0, 0.0), "agrees")
    return direction * agrees * (1 / maximum(mean(agrees), 1e-3))


def on_rows_of(grad: Node, value: Node) -> Node:
    """`value` on the rows that `grad` lists, so that a reduction of it leaves out the others."""
    for condition in grad.conditions:
        if condition.shape:
            value = graph_of(grad).when(value, condition)
    return value
