"""Shampoo and SOAP, which keep running means of `G @ G.T` and `G.T @ G` for each matrix."""

from symopt.errors import GraphError
from symopt.graph import reductions
from symopt.graph.functions import equal, maximum, sqrt, where
from symopt.graph.graph import Graph, graph_of
from symopt.graph.library import eigh, qr, sort_by
from symopt.graph.matrices import OneRank, matrix_shape
from symopt.graph.node import Node
from symopt.optimizers.base import Optimizer
from symopt.optimizers.declarations import BETA, Epsilon, Hyper, Option
from symopt.optimizers.rules.adam import adam_moments
from symopt.optimizers.terms import (
    bias_correction,
    corrected_root,
    running_mean,
    running_square,
    shrunk,
)

_SIDES = ("left", "right")
_LEAST_NORMAL = 2.0**-126


def _factors(
    rule: Optimizer, weight: Node, grad: Node, rank: OneRank
) -> dict[int, tuple[Node, Node]]:
    """For each axis that is preconditioned, the running mean of Gram matrices and its update."""
    graph, shape = graph_of(weight), matrix_shape(weight)
    h = rule.hyper(weight, graph)
    axes = [k for k in (0, 1) if min(shape) > 1 and shape[k] <= h.max_precondition_dim]
    if axes and any(condition.shape for condition in grad.conditions):
        raise GraphError(
            f"{type(rule).__name__} mixes the rows of {weight!r}, so its gradient cannot be "
            "sparse. Give it a dense one, or give this weight another rule with configure."
        )
    g, factors = rank.take(grad) if axes else grad, {}
    for axis in axes:
        factor = graph.state(rule, weight, _SIDES[axis], shape=(shape[axis], shape[axis]))
        new = running_mean(factor, rank.give(g.T @ g if axis else g @ g.T, factor), h.betas[1])
        graph.update(factor, new)
        factors[axis] = factor, new
    return factors


def _multiplied(x: Node, matrices: dict[int, Node], rank: OneRank, back: bool = False) -> Node:
    """`left.T @ x @ right`, or going `back`, `left @ x @ right.T`. Either may be missing."""
    if not matrices:
        return x
    y, matrices = rank.take(x), {axis: rank.take(each) for axis, each in matrices.items()}
    if 0 in matrices:
        y = (matrices[0] if back else matrices[0].T) @ y
    if 1 in matrices:
        y = y @ (matrices[1].T if back else matrices[1])
    return rank.give(y, x)


class Shampoo(Optimizer):
    """Momentum times the inverse fourth roots of both factors (Gupta et al., 2018).

    The step takes its length from Adam's (Agarwal et al., 2020). The roots are computed at the
    first step and then every `precondition_frequency` steps, with each eigenvalue raised by
    `matrix_eps` times the largest. A vector gets AdamW. An axis longer than
    `max_precondition_dim` has no factor, and the other then takes the inverse square root.
    """

    lr = Hyper(1e-3)
    betas = Hyper((0.9, 0.999), BETA)
    eps = Epsilon(1e-8)
    matrix_eps = Epsilon(1e-6)
    weight_decay = Hyper(0.0)
    precondition_frequency = Option(10, within="[1, inf)")
    max_precondition_dim = Option(8192, within="[0, inf)")

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        state = adam_moments(self, weight, grad, h.betas)
        m, v = state.values()
        direction = graph.label(m / (corrected_root(v, h.betas[1], t) + h.eps), "adam")
        is_due = graph.label(equal((t - 1) % h.precondition_frequency, 0), "is_due")
        rank = OneRank(weight)
        factors, roots = _factors(self, weight, grad, rank), {}
        for axis, (_, factor) in factors.items():
            root = graph.state(self, weight, f"{_SIDES[axis]}_root", shape=factor.shape)
            values, vectors = eigh(rank.take(factor))
            relative = maximum(values, 0) / maximum(reductions.max(values), _LEAST_NORMAL)
            half = vectors * (relative + h.matrix_eps) ** (-0.25 / len(factors))
            roots[axis] = state[root] = where(is_due, rank.give(half @ half.T, root), root)
        if roots:
            shampoo = graph.label(_multiplied(m, roots, rank), "shampoo")
            length = maximum(reductions.norm(shampoo), _LEAST_NORMAL)
            direction = shampoo / length * reductions.norm(direction)
        step_size = graph.label(h.lr / bias_correction(h.betas[0], t, 1), "step_size")
        new = shrunk(weight, h.lr, h.weight_decay) - step_size * direction
        return graph.update(weight, new, state)


class SOAP(Optimizer):
    """Adam in the eigenbases of Shampoo's factors (Vyas et al., 2024).

    As in the authors' code, the first step only starts the factors and moves no weight. The bases
    begin as their eigenvectors, and take one step of power iteration every
    `precondition_frequency` steps. A vector, or an axis longer than `max_precondition_dim`, is not
    rotated.
    """

    lr = Hyper(3e-3)
    betas = Hyper((0.95, 0.95), BETA)
    eps = Epsilon(1e-8)
    weight_decay = Hyper(0.01)
    precondition_frequency = Option(10, within="[1, inf)")
    max_precondition_dim = Option(10000, within="[0, inf)")

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h, t = self.hyper(weight, graph), graph.count(self, weight) - 1
        beta1, beta2 = h.betas
        m = exp_avg = graph.state(self, weight, "exp_avg")  # both moments are kept rotated
        v = exp_avg_sq = graph.state(self, weight, "exp_avg_sq", kind="square")
        is_first = graph.label(equal(t, 1), "is_first")
        is_due = graph.label(equal((t - 1) % h.precondition_frequency, 0) & (t > 1), "is_due")
        state: dict[Node, Node] = {}
        rank = OneRank(weight)
        old, bases, orders = {}, {}, {}
        for axis, (factor, _) in _factors(self, weight, grad, rank).items():
            old[axis] = graph.state(self, weight, f"{_SIDES[axis]}_basis", shape=factor.shape)
            gram, previous = rank.take(factor), rank.take(old[axis])
            power = gram @ previous
            orders[axis] = -reductions.sum(previous * power, 0)  # by estimated eigenvalue
            source = where(is_due, sort_by(power, orders[axis]), -gram)  # one temporary for both
            basis = rank.give(where(is_due, qr(source)[0], eigh(source)[1]), factor)
            bases[axis] = state[old[axis]] = where(is_first | is_due, basis, old[axis])
        if bases:
            reordered = rank.take(v)
            for axis, keys in orders.items():
                reordered = sort_by(reordered, keys, axis)
            m = where(is_due, _multiplied(_multiplied(m, old, rank, back=True), bases, rank), m)
            v = where(is_due, rank.give(reordered, v), v)
        rotated = graph.label(_multiplied(grad, bases, rank), "rotated")
        m, v = running_mean(m, rotated, beta1), running_square(v, rotated, beta2)
        direction = _multiplied(m / (sqrt(v) + h.eps), bases, rank, back=True)
        step_size = h.lr * sqrt(bias_correction(beta2, t, 2)) / bias_correction(beta1, t, 1)
        moved = weight - graph.label(step_size, "step_size") * direction
        new = shrunk(moved, h.lr, h.weight_decay)
        return graph.update(weight, new, state | {exp_avg: m, exp_avg_sq: v}, where=t > 0)
