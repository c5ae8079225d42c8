"""Averages of the weights."""

from collections.abc import Mapping
from typing import Any

from symopt.errors import SettingError
from symopt.graph.functions import equal, floor, minimum, where
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.optimizers.averaging import Averaging
from symopt.optimizers.declarations import FRACTION, NON_NEGATIVE, Hyper, Option
from symopt.optimizers.stages import WeightTransform

_SPILL_PERIOD = 16384


class EMA(Averaging, WeightTransform):
    """An exponential moving average. As in torch, it starts at the weights after the first step."""

    decay = Hyper(0.999, FRACTION)

    def follow(self, new_weight: Node, graph: Graph) -> Node:
        h = self.hyper(new_weight, graph)
        average = graph.state(self, new_weight, "average", kind="exact")
        updates = graph.counter(self, new_weight, "num_updates")
        is_empty = graph.label(equal(updates, 0), "is_empty")
        self.offer_average(new_weight, where(is_empty, graph.lookup(new_weight), average))
        moved = average + graph.label(1 - h.decay, "share") * (new_weight - average)
        update = graph.update(average, where(is_empty, new_weight, moved), {updates: updates + 1})
        return graph.carry(new_weight, [update])


class ModelAverage(Averaging, WeightTransform):
    """Paddle's mean of the weights over the last finished window and the current one.

    A window ends once it holds `min_window` steps, and either `max_window` steps or the share
    `rate` of all steps so far.
    """

    rate = Hyper(within=NON_NEGATIVE)
    min_window = Option(10000, within="[1, inf)")
    max_window = Option(10000, within="[1, inf)")

    def check_together(self, values: Mapping[str, Any]) -> None:
        if values["min_window"] > values["max_window"]:
            raise SettingError(
                f"ModelAverage.min_window ({values['min_window']}) must not exceed max_window "
                f"({values['max_window']})."
            )

    def follow(self, new_weight: Node, graph: Graph) -> Node:
        h = self.hyper(new_weight, graph)
        recent, spilled, finished = (
            graph.state(self, new_weight, name, kind="exact")
            for name in ("sum_1", "sum_2", "sum_3")
        )
        updates, current, previous = (
            graph.counter(self, new_weight, name)
            for name in ("num_updates", "num_accumulates", "old_num_accumulates")
        )
        held = current + previous
        mean = (recent + spilled + finished) / where(held > 0, held, 1)
        self.offer_average(new_weight, where(held > 0, mean, graph.lookup(new_weight)))

        total, length = graph.label(recent + new_weight, "total"), current + 1
        window = minimum(h.max_window, floor((updates + 1) * h.rate))
        ends = graph.label((length >= h.min_window) & (length >= window), "ends")
        # Moving the running sum aside now and then limits its rounding error.
        spills = graph.label(equal((updates + 1) % _SPILL_PERIOD, 0) | ends, "spills")
        counts = {updates: updates + 1, current: where(ends, 0, length)}
        carried = [
            graph.update(recent, where(spills, 0, total), counts),
            graph.update(spilled, where(ends, 0, spilled + total), where=spills),
            graph.update(finished, spilled + total, {previous: length}, where=ends),
        ]
        return graph.carry(new_weight, carried)
