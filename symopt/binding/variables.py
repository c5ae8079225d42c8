"""Whose state each variable of a graph is, under a key that outlives the graph."""

import itertools
import re
from collections.abc import Mapping, Sequence

from symopt.errors import GraphError
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.graph.tensor import weight_of

COMMON = ""  # in place of a weight's name, for the state of the step as a whole

_UNNAMED = re.compile(r"variable_\d+")


def state_by_weight(
    graph: Graph, weights: Sequence[Node], fed_for: Mapping[Node, Node]
) -> dict[str, dict[str, Node]]:
    """Every variable but the weights. No key depends on the names or order of the weights.

    `fed_for` gives the weight of each input.
    """
    state: dict[str, dict[str, Node]] = {COMMON: {}} | {weight.name: {} for weight in weights}
    free = []  # made with `graph.zeros` or `graph.variable`
    for name, node in graph.variables.items():
        if (owner := node.tensor.owner) is not None and owner.name in state:
            state[owner.name][name.removeprefix(f"{owner.name}/")] = node
        elif owner is None and node.tensor.role != "weight":
            state[COMMON][name] = node
        elif name not in state:
            free.append(node)
    users = _sole_users(graph, free, {**fed_for, **{w: w for w in weights}}) if free else {}
    for node in free:
        user, (head, _, tail) = users.get(node, COMMON), node.name.rpartition("/")
        if _UNNAMED.fullmatch(node.name):
            number = sum(map(bool, map(_UNNAMED.fullmatch, state[user])))
            if number and user == COMMON:
                raise GraphError(
                    "The rule makes several variables that have no name and serve several "
                    "weights, so they cannot be told apart in a checkpoint. Name each, as in "
                    'graph.zeros(shape, name=f"{weight.name}/basis").'
                )
            key = f"variable_{number}"
        elif head and head in state:
            user, key = head, tail
        else:
            word = rf"(?<![^\W_]){re.escape(user)}(?![^\W_])"
            key = re.sub(word, "*", node.name, count=1) if user else node.name
            user = COMMON if key == node.name else user
        state[user][key] = node
    return state


def _sole_users(graph: Graph, free: list[Node], weights: Mapping[Node, Node]) -> dict[Node, str]:
    """For each of `free`, the one weight whose values it is combined with, or COMMON.

    `weights` gives the weight of each gradient, and of each weight itself.
    """
    users: dict[Node, str] = {}
    sources: dict[Node, tuple[set[Node], set[Node]]] = {node: (set(), {node}) for node in free}
    for node in graph.nodes.values():
        if node.op in ("variable", "input") and weight_of(node) in weights:
            sources[node] = ({weights[weight_of(node)]}, set())
        operands = node.args[:1] if node.op == "carry" else node.args
        if known := [sources[arg] for arg in operands if arg in sources]:
            met, variables = (set().union(*sets) for sets in zip(*known, strict=True))
            if len(met) <= 1:  # what spans weights, as a global norm does, tells nothing
                sources[node] = (met, variables)
                for weight, variable in itertools.product(met, variables):
                    if users.setdefault(variable, weight.name) != weight.name:
                        users[variable] = COMMON
    return users
