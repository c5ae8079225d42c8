"""Rules that divide by the root of a sum of squared gradients."""

import math

from symopt.errors import GraphError, near_matches
from symopt.graph.functions import expm1, floor, maximum, sqrt, where
from symopt.graph.graph import Graph
from symopt.graph.layout import reshape
from symopt.graph.node import Node, cast, row_shape
from symopt.graph.reductions import row_mean
from symopt.optimizers.base import Optimizer
from symopt.optimizers.declarations import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Epsilon,
    Hyper,
    Option,
    tensor_name,
)
from symopt.optimizers.hypers import Hypers
from symopt.optimizers.terms import add_decay, guarded_root

# A step is kept for each row as two digits of this base, each of which float32 holds exactly.
_STEP_BASE = 2**22


class Adagrad(Optimizer):
    """torch.optim.Adagrad. Exposes each weight's "effective_lr" and the "update" added to it.

    `accumulator_decay` is Caffe2's `decay`, and `eps_inside_root` SINGA's and MegEngine's form.
    """

    lr = Hyper(1e-2)
    lr_decay = Hyper(0.0, NON_NEGATIVE)
    weight_decay = Hyper(0.0)
    initial_accumulator_value = Option(0.0, within=NON_NEGATIVE)
    eps = Epsilon(1e-10)
    accumulator_decay = Hyper(1.0, FRACTION)
    eps_inside_root = Option(False)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h, t = self.hyper(weight, graph), graph.count(self, weight)
        s = graph.state(self, weight, "sum", kind="exact", initial=h.initial_accumulator_value)
        g = add_decay(grad, weight, h.weight_decay)
        new_s = h.accumulator_decay * s + g * g
        step_size = graph.label(h.lr / (1 + (t - 1) * h.lr_decay), "step_size")
        root = guarded_root(new_s, h.eps, h.eps_inside_root)
        graph.expose("effective_lr", step_size / root, weight)
        update = graph.expose("update", -step_size * g / root, weight)
        return graph.update(weight, weight + update, {s: new_s})


class RowWiseAdagrad(Optimizer):
    """Adagrad with one accumulator for each row, as in Caffe2 and FBGEMM.

    With `counter_halflife`, a row's decay is multiplied by `counter_halflife / counter`, where
    the counter is the number of recent steps that listed the row. `counter` supplies it from a
    variable or input; `update_counter=False` leaves the rule's own counter for you to write.
    """

    lr = Hyper(1e-2)
    eps = Epsilon(1e-5)
    weight_decay = Hyper(0.0)
    counter_halflife = Hyper(None, POSITIVE)
    counter = Option(None, parse=tensor_name)
    update_counter = Option(True)

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        h = self.hyper(weight, graph)
        s = graph.state(self, weight, "sum", per="row", kind="exact")
        counter, state = self._counter(weight, h, graph)
        if counter is None:
            g = add_decay(grad, weight, h.weight_decay)
        else:
            rarity = graph.label(where(counter > 0, h.counter_halflife / counter, 1), "rarity")
            g = add_decay(grad, weight, h.weight_decay, rarity)
        state[s] = s + row_mean(g * g)
        # An untouched row's rate could overflow, and turn its zero gradient into NaN.
        rate = graph.label(where(state[s] <= 0, 0, h.lr / (sqrt(state[s]) + h.eps)), "row_rate")
        return graph.update(weight, weight - rate * g, state)

    def _add_named_tensors(self, weight: Node, graph: Graph) -> None:
        super()._add_named_tensors(weight, graph)
        if self.counter is not None:
            graph.input(row_shape(weight.shape), name=self.counter)

    def _counter(
        self, weight: Node, h: Hypers, graph: Graph
    ) -> tuple[Node | None, dict[Node, Node]]:
        """The counter as it is before this step, and the updates that keep it."""
        if h.counter_halflife is None:
            if h.counter is not None:
                raise GraphError(f"The counter {h.counter!r} has no use without counter_halflife.")
            return None, {}
        if h.counter is not None:
            return _supplied_counter(h.counter, weight, graph), {}
        counter = graph.state(self, weight, "counter", per="row", kind="exact")
        if not h.update_counter:
            return counter, {}
        high = graph.state(self, weight, "last_seen_high", per="row", kind="exact")
        low = graph.state(self, weight, "last_seen_low", per="row", kind="exact")
        now = self.global_step(graph)
        now_high = graph.label(floor(now / _STEP_BASE), "now_high")
        now_low = graph.label(now - now_high * _STEP_BASE, "now_low")
        gap = graph.label(maximum((now_high - high) * _STEP_BASE + (now_low - low), 0), "gap")
        forgetting = graph.label(-math.log(2) / h.counter_halflife, "forgetting")
        return counter, {
            counter: counter + (1 + counter * expm1(gap * forgetting)),
            high: where(gap > 0, now_high, high),
            low: where(gap > 0, now_low, low),
        }


def _supplied_counter(name: str, weight: Node, graph: Graph) -> Node:
    counter = graph.inputs[name] if name in graph.inputs else graph.variables.get(name)
    if counter is None:
        hint = near_matches(name, [*graph.inputs, *graph.variables])
        raise GraphError(f"The graph has no counter {name!r} for {weight!r}. {hint}")
    rows = row_shape(weight.shape)
    if counter.shape not in (rows, weight.shape[:1]):
        raise GraphError(f"The counter {counter!r} must have one value for each row of {weight!r}.")
    return cast(reshape(counter, rows), weight.precision)
