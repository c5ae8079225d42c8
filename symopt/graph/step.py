"""The part of a graph that one step runs."""

from collections.abc import Iterable
from dataclasses import dataclass

from symopt.errors import GraphError
from symopt.graph.graph import Graph
from symopt.graph.node import Node, as_node, reachable, unwrap


@dataclass(frozen=True)
class Step:
    graph: Graph
    nodes: list[Node]  # arguments first
    assignments: dict[Node, Node]  # the last `assign` of each variable
    outputs: list[Node]
    inputs: list[Node]
    variables: list[Node]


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

    nodes = reachable(update_nodes + output_nodes)
    assignments: dict[Node, Node] = {}
    for node in nodes:
        if node.op == "assign":
            variable = node.attr[0]
            if unwrap(node.args[2]) is not assignments.get(variable, variable):
                raise GraphError(f"{variable!r} has two independent updates in one step.")
            assignments[variable] = node
    fed = {node.attr for node in nodes if node.op in ("input", "present", "listed")}
    inputs = [node for node in graph.inputs.values() if node.attr in fed]
    variables = [node for node in nodes if node.op == "variable"]
    return Step(graph, nodes, assignments, output_nodes, inputs, variables)


def _nodes(graph: Graph, given: Node | Iterable[Node]) -> list[Node]:
    return [as_node(node, graph) for node in ([given] if isinstance(given, Node) else given)]
