"""The graph of one optimizer over some tensors, for one form of their gradients."""

import functools
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from symopt.binding.layout import Order, order_bound
from symopt.codegen.target import Target
from symopt.errors import GraphError, StructureError, near_matches
from symopt.graph.graph import Graph
from symopt.graph.node import BOOL, DType, Node, Shape
from symopt.graph.ranks import Spread
from symopt.graph.settings import Setting
from symopt.optimizers.base import Optimizer
from symopt.runtime.devices import ENVIRONMENT_VARIABLE
from symopt.runtime.executable import Executable
from symopt.runtime.feeds import is_device_array
from symopt.runtime.runtime import Runtime


class Form(NamedTuple):
    """How the gradient of a tensor comes."""

    dtype: DType
    sparse: tuple[str, str] | None = None  # what is done about duplicates, and unlisted rows
    mask: Shape | None = None
    terms: int = 1  # dense gradients that are added up


class Slot(NamedTuple):
    name: str
    shape: Shape
    dtype: DType
    order: Order | None
    form: Form
    spread: Spread | None = None


@dataclass(frozen=True)
class Options:
    device: Any = None
    threads: int | None = None
    target: Target | str | None = None
    report: tuple[str, ...] = ()  # values exposed for each weight that a step returns
    duplicates: str | Mapping[str, str] = "sum"  # these two for all tables, or by name
    unlisted: str | Mapping[str, str] = "skip"

    @staticmethod
    def checked(
        device: Any, threads: int | None, target: Any, report: str | Iterable[str], *modes: Any
    ) -> "Options":
        names = (report,) if isinstance(report, str) else tuple(report)
        by_name: list[Any] = [
            {str(k): v for k, v in m.items()} if isinstance(m, Mapping) else m for m in modes
        ]
        options = Options(device, threads, target, names, *by_name)
        for name in (*options.named_tables(), "a table"):
            duplicates: Any
            unlisted: Any
            duplicates, unlisted = options.sparse_modes(name)
            Graph().sparse_input(1, name=name, duplicates=duplicates, unlisted=unlisted)
        return options

    def named_tables(self) -> list[str]:
        modes = (self.duplicates, self.unlisted)
        return [name for mode in modes if isinstance(mode, Mapping) for name in mode]

    def sparse_modes(self, name: str) -> tuple[str, str]:
        duplicates, unlisted = self.duplicates, self.unlisted
        return (
            duplicates.get(name, "sum") if isinstance(duplicates, Mapping) else duplicates,
            unlisted.get(name, "skip") if isinstance(unlisted, Mapping) else unlisted,
        )

    def runtime(self, graph: Graph) -> Runtime:
        # Host arrays stay on the CPU unless the user says otherwise, so that none crosses a bus.
        default = os.environ.get(ENVIRONMENT_VARIABLE) or "cpu"
        device = default if self.device is None else self.device
        return Runtime(graph, device, threads=self.threads, target=self.target)


class Plan:
    """Building the graph needs no device; the runtime and its kernels come when first used.

    With `parts`, each gradient is a sum of that many, and the rule sees their mean.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        slots: Sequence[Slot],
        options: Options,
        parts: Setting | None = None,
    ) -> None:
        self.slots, self.options, self.parts = list(slots), options, parts
        self.graph = graph = Graph()
        self._revision = Setting.structure_revision
        self.weights = [graph.zeros(slot.shape, slot.dtype, slot.name) for slot in slots]
        self._fed_for: dict[Node, Node] = {}  # each input, in order, with its weight
        grads = [self._gradient(w, slot) for w, slot in zip(self.weights, slots, strict=True)]
        self.updates = optimizer.make_multiple(self.weights, grads, graph)
        self._outputs = self._wanted_outputs()

    def _gradient(self, weight: Node, slot: Slot) -> Node:
        graph, form, name = self.graph, slot.form, f"gradient of {weight.name}"
        if form.sparse:
            modes: dict[str, Any] = {"duplicates": form.sparse[0], "unlisted": form.sparse[1]}
            inputs = [graph.sparse_input(weight.shape, form.dtype, name, **modes)]
        else:
            names = [f"{name} from worker {k}" for k in range(form.terms)]
            names = names if form.terms > 1 else [name]
            inputs = [graph.input(weight.shape, form.dtype, each) for each in names]
        if slot.spread is not None:
            graph.distribute([weight, *inputs], slot.spread)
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
        orders = {w: s.order for w, s in zip(self.weights, self.slots, strict=True) if s.order}
        if orders and runtime.device.runs_kernels:
            bound = self.order_bound
            runtime.store.orders = {w: order for w, order in orders.items() if w not in bound}
        return runtime

    @cached_property
    def executable(self) -> Executable:
        executable = self.runtime.compile(self.updates, [node for *_, node in self._outputs])
        positions = {node: position for position, node in enumerate(self._fed_for)}
        inputs, orders = executable.step.inputs, self.runtime.store.orders
        # A frozen weight has no use for its gradient.
        self.used = None if len(inputs) == len(positions) else [positions[n] for n in inputs]
        self._permuted = [
            (position, node, orders[self._fed_for[node]])
            for position, node in enumerate(inputs)
            if self._fed_for[node] in orders and node.shape
        ]
        return executable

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

    def run(self, values: list[Any]) -> dict[str, Any]:
        """Step on each slot's gradients followed by its mask. Returns what the rules expose."""
        executable = self.executable
        if self.used is not None:
            values = [values[position] for position in self.used]
        if self._permuted:
            values = list(values)
            for position, node, order in self._permuted:
                values[position] = _packed(values[position], node, order)
        outputs = executable.run(values)
        return self.report(outputs) if outputs else {}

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

    def keep_originals(self, earlier: "Plan") -> None:
        """Carry on from a plan whose weights may be swapped for their averages."""
        for weight, original in earlier.runtime.originals.items():
            successor = self.graph.variables.get(weight.name)
            if successor is not None and successor.shape == weight.shape:
                self.runtime.originals[successor] = original.astype(
                    successor.tensor.storage, copy=False
                )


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
