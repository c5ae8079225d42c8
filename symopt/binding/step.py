"""The graph of one optimizer over some tensors, for one form of their gradients."""

import functools
import operator
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from symopt.binding.arrays import FLOATS, one_for_each
from symopt.binding.inputs import further_values
from symopt.binding.layout import Order, order_bound
from symopt.binding.options import Options
from symopt.binding.specs import WeightSpec
from symopt.binding.variables import state_by_weight
from symopt.errors import GraphError, StructureError, near_matches
from symopt.graph.graph import Graph
from symopt.graph.node import BOOL, Node
from symopt.graph.settings import Setting
from symopt.optimizers.base import Optimizer
from symopt.runtime.executable import Executable
from symopt.runtime.feeds import checked_feed, is_device_array
from symopt.runtime.runtime import Runtime


class BoundStep:
    """Building the graph needs no device; the runtime and its kernels come when first used.

    With `parts`, each gradient is a sum of that many, and the rule sees their mean.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        specs: Sequence[WeightSpec],
        options: Options,
        parts: Setting | None = None,
    ) -> None:
        self.specs, self.options, self.parts = list(specs), options, parts
        self.optimizer = optimizer
        self.graph = graph = Graph()
        self._revision = Setting.structure_revision
        self.weights = [graph.zeros(spec.shape, spec.dtype, spec.name) for spec in specs]
        self.names = [spec.name for spec in specs]  # `bind` gives ones that know their nesting
        self._fed_for: dict[Node, Node] = {}  # each input, in order, with its weight
        grads = [self._gradient(w, spec) for w, spec in zip(self.weights, specs, strict=True)]
        self.updates = optimizer.make_multiple(self.weights, grads, graph)
        for name, node in graph.inputs.items():
            if node not in self._fed_for and node not in graph.step_inputs:
                raise GraphError(
                    f"The rule makes the input {name!r}, but only gradients are fed here, and what "
                    "graph.step_input makes. Use that, or a so.Hyper for a number that changes."
                )
        self._inputs = [*self._fed_for, *graph.step_inputs]
        self._fed_for |= {
            n: n.tensor.owner for n in graph.step_inputs if n.tensor.owner is not None
        }
        self.state = state_by_weight(graph, self.weights, self._fed_for)
        self._outputs = self._wanted_outputs()

    def _gradient(self, weight: Node, spec: WeightSpec) -> Node:
        graph, form, name = self.graph, spec.form, f"gradient of {weight.name}"
        inputs = [graph.outer_input(weight.shape, form.dtype, name)] if form.outer else []
        if form.sparse:
            modes: dict[str, Any] = {"duplicates": form.sparse[0], "unlisted": form.sparse[1]}
            name = f"rows of the {name}" if form.outer else name
            inputs.append(graph.sparse_input(weight.shape, form.dtype, name, **modes))
        elif not form.outer:
            names = [f"{name} from worker {k}" for k in range(form.terms)]
            names = names if form.terms > 1 else [name]
            inputs = [graph.input(weight.shape, form.dtype, each) for each in names]
        if spec.spread is not None:
            graph.distribute([weight, *inputs], spec.spread)
        grad = functools.reduce(operator.add, inputs)
        if self.parts is not None:
            grad = graph.label(grad * graph.label(1 / graph.hyper(self.parts), "share"), "mean")
        if form.mask is not None:
            inputs.append(graph.input(form.mask, BOOL, f"mask of {weight.name}"))
            grad = graph.when(grad, inputs[-1])
        self._fed_for.update(dict.fromkeys(inputs, weight))
        return grad

    def _wanted_outputs(self) -> list[tuple[str, Node | None, Node]]:
        exposures = self.graph.exposures
        for name in self.options.report:
            if name not in exposures and self.weights:
                raise GraphError(f"No rule exposes {name!r}. {near_matches(name, exposures)}")
        return [
            (name, weight, node)
            for name, offered in exposures.items()
            for weight, node in offered.items()
            if weight is None or name in self.options.report
        ]

    @cached_property
    def order_bound(self) -> set[Node | None]:
        return order_bound(self.graph, self._fed_for)

    @cached_property
    def runtime(self) -> Runtime:
        runtime = self.options.runtime(self.graph)
        orders = {w: s.order for w, s in zip(self.weights, self.specs, strict=True) if s.order}
        if orders and runtime.device.runs_kernels:
            bound = self.order_bound
            runtime.store.orders = {w: order for w, order in orders.items() if w not in bound}
        return runtime

    @cached_property
    def executable(self) -> Executable:
        executable = self.runtime.compile(self.updates, [node for *_, node in self._outputs])
        inputs, orders = executable.step.inputs, self.runtime.store.orders
        self._permuted = [
            (position, node, orders[self._fed_for[node]])
            for position, node in enumerate(inputs)
            if self._fed_for.get(node) in orders and node.shape
        ]
        return executable

    @cached_property
    def used(self) -> list[int] | None:
        """The positions of the inputs that the step reads, if not all: a frozen weight's is not."""
        positions = {node: position for position, node in enumerate(self._inputs)}
        inputs = self.executable.step.inputs
        return None if len(inputs) == len(positions) else [positions[node] for node in inputs]

    def is_current(self) -> bool:
        """Whether the graph still fits the optimizer's settings."""
        revision = Setting.structure_revision
        if self._revision != revision:
            try:
                self.graph.check_assumptions()
            except StructureError:
                return False
            self._revision = revision
        return True

    def run(self, values: list[Any], inputs: Any = None) -> dict[str, Any]:
        """Step on each weight's gradients followed by its mask. Returns what the rules expose."""
        executable = self.executable
        if inputs is not None or self.graph.step_inputs:
            pairs = zip(self._inputs, values, strict=False)
            fed = {self._fed_for[n] for n, value in pairs if value is not None and n.dtype != BOOL}
            values = [*values, *self.further_feeds(inputs, fed)]
        if self.used is not None:
            values = [values[position] for position in self.used]
        if self._permuted:
            values = list(values)
            for position, node, order in self._permuted:
                values[position] = _packed(values[position], node, order)
        outputs = executable.run(values)
        return self.report(outputs) if outputs else {}

    def further_feeds(self, inputs: Any, stepped: Collection[Node]) -> list[Any]:
        """What follows the gradients, checked, from the `inputs` of `Stepper.step`."""
        names = self.names

        def by_weight(values: Any, what: str) -> dict[str, Any]:
            return dict(zip(names, one_for_each(names, values, what), strict=True))

        feeds = []
        for node, value in further_values(self.graph, inputs, by_weight, stepped).items():
            if isinstance(value, np.ndarray | np.generic) and value.dtype in FLOATS:
                value = np.asanyarray(value, node.dtype)  # unlike a gradient's, its dtype is fixed
            feeds.append(None if value is None else checked_feed(node, value))
        return feeds

    def report(self, outputs: list[Any]) -> dict[str, Any]:
        report: dict[str, Any] = {}
        for (name, weight, node), value in zip(self._outputs, outputs, strict=True):
            if value is not None and not node.shape:
                value = value.item()
            elif value is not None and weight is not None and node.shape == weight.shape:
                value = self.runtime.store.in_axis_order(weight, value)
            if weight is None:
                report[name] = value
            else:
                report.setdefault(name, {})[weight.name] = value
        return report


def _packed(grad: Any, node: Node, order: Order) -> Any:
    """`grad` with its elements in the order in which those of its weight lie."""
    if isinstance(grad, list | tuple):
        grad = np.asarray(grad, node.tensor.storage)
    if getattr(grad, "shape", None) != node.shape:
        return grad  # None, or for the runtime to refuse
    if not is_device_array(grad):
        grad = np.asanyarray(grad)
    elif not grad.transpose(order).flags.c_contiguous:
        if not grad.flags.forc:
            return grad
        grad = grad.get()
    return grad.transpose(order).reshape(node.shape)
