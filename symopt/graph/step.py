"""The part of a graph that one step runs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from symopt.errors import GraphError
from symopt.graph.collector import without_collection
from symopt.graph.graph import Graph
from symopt.graph.indexing import index_limits
from symopt.graph.lengths import BATCH
from symopt.graph.node import Node, as_node, reachable, unwrap
from symopt.graph.repeats import Repeat, find_repeats
from symopt.graph.settings import Cell
from symopt.graph.subnormals import flush_floors


@dataclass(frozen=True)
class Step:
    graph: Graph
    nodes: list[Node]  # arguments first
    assignments: dict[Node, Node]  # the last `assign` of each variable
    outputs: list[Node]
    inputs: list[Node]
    variables: list[Node]

    @cached_property
    def repeats(self) -> list[Repeat]:
        return find_repeats(self.nodes, self.assignments, self.outputs)

    @property
    def without_copies(self) -> "Step":
        """The step that leaves out the updates of the copies in `repeats`."""
        return self._reduced or self

    @cached_property
    def _reduced(self) -> "Step | None":
        copied = {
            variable
            for each in self.repeats
            for node, counterparts in each.counterparts.items()
            if node in self.assignments
            for variable in counterparts
        }
        if not copied:
            return None
        kept = {old: new for old, new in self.assignments.items() if old not in copied}
        return replace(self, nodes=reachable([*kept.values(), *self.outputs]), assignments=kept)

    @cached_property
    def index_limits(self) -> dict[Node, tuple[int, str]]:
        return index_limits(self.without_copies.nodes)

    @cached_property
    def batch_axes(self) -> dict[int, int]:
        """By position among the inputs, the axis that tells the batch size."""
        shapes = enumerate(node.shape for node in self.inputs)
        return {position: shape.index(BATCH) for position, shape in shapes if BATCH in shape}

    @cached_property
    def flush_floors(self) -> dict[Cell, float] | None:
        """The least value of each hyperparameter at which subnormals may be flushed to zero.

        None if they never may. Flushing spares a CPU a tenfold slowdown as moments decay.
        """
        return flush_floors(self.without_copies.nodes)

    def may_flush_subnormals(self) -> bool:
        """Whether, with the present settings, flushing them changes no more than rounding does."""
        if self.flush_floors is None:
            return False
        for (setting, position), least in self.flush_floors.items():
            value = setting.value if position is None else setting.value[position]
            if not isinstance(value, int | float) or value < least:
                return False
        return True

    def batch_size(self, values: Sequence[Any]) -> int:
        """That of the first value which tells one."""
        for position, axis in self.batch_axes.items():
            value = values[position]
            shape = value.shape if hasattr(value, "shape") else np.shape(np.array(value, object))
            if axis < len(shape):
                return int(shape[axis])
        return 0


@without_collection
def select_step(
    graph: Graph, updates: Node | Iterable[Node], outputs: Node | Iterable[Node] = ()
) -> Step:
    update_nodes, output_nodes = _nodes(graph, updates), _nodes(graph, outputs)
    for update in update_nodes:
        if unwrap(update).op != "assign":
            raise GraphError(
                f"{update!r} updates no variable. Pass what `make` or `graph.update` returned, "
                "and ask for other values with `outputs`."
            )
    for check in graph.checks.values():
        check()
    graph.check_assumptions()
    _refuse_lost_changes(graph)

    nodes = reachable(update_nodes + output_nodes)
    assignments: dict[Node, Node] = {}
    variables, fed, uses_batch = [], set(), False
    for node in nodes:
        op = node.op
        if op == "assign":
            variable = node.assignment.variable
            if unwrap(node.args[2]) is not assignments.get(variable, variable):
                raise GraphError(f"{variable!r} has two independent updates in one step.")
            assignments[variable] = node
        elif op == "variable":
            variables.append(node)
        elif op in ("input", "present", "indexed_rows"):
            fed.add(node.tensor)
        elif op == "batch":
            uses_batch = True
    inputs = [node for node in graph.inputs.values() if node.tensor in fed]
    uses_batch = uses_batch or any(BATCH in shape for shape in {node.shape for node in nodes})
    if uses_batch and not any(BATCH in node.shape for node in inputs):
        raise GraphError("This step uses the batch size, but none of the inputs that tell it.")
    return Step(graph, nodes, assignments, output_nodes, inputs, variables)


def _refuse_lost_changes(graph: Graph) -> None:
    state = {x for x in graph.rebound if x.op == "variable" and x.tensor.role != "weight"}
    for lost in state.difference(x.assignment.variable for x in graph.history if state):
        raise GraphError(
            f"The state {lost!r} is never stored: `+=` and the like make a new node. Write "
            "`new = old + ...`, and pass {old: new} to graph.update."
        )


def _nodes(graph: Graph, given: Node | Iterable[Node]) -> list[Node]:
    return [as_node(node, graph) for node in ([given] if isinstance(given, Node) else given)]
