"""What a rule takes at each step beside gradients, such as the loss or a Hessian estimate."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from symopt.errors import InputError, near_matches
from symopt.graph.graph import Graph
from symopt.graph.node import Node


def further_values(
    graph: Graph,
    given: Mapping[str, Any] | None,
    by_weight: Callable[[Any, str], Mapping[str, Any]],
    stepped: Collection[Node],
) -> dict[Node, Any]:
    """The value, or None, of each input that the rules made with `graph.step_input`.

    `by_weight(values, what)` finds each weight's value, by its name, in what the user gave.
    The `stepped` weights have a gradient, and so need the inputs that are not optional.
    """
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise InputError(f"inputs must be a dict by name, not {type(given).__name__}.")
    names = dict.fromkeys(node.tensor.role for node in graph.step_inputs)
    for name in given.keys() - names.keys():
        raise InputError(f"No rule takes the input {name!r}. {near_matches(name, names)}")
    spread: dict[str, Mapping[str, Any]] = {}
    values = {}
    for node, is_optional in graph.step_inputs.items():
        name, weight = node.tensor.role, node.tensor.owner
        value = given.get(name)
        if weight is not None and value is not None:
            if name not in spread:
                spread[name] = by_weight(value, f"values of {name!r}")
            value = spread[name].get(weight.name)
        is_needed = bool(stepped) if weight is None else weight in stepped
        if value is None and is_needed and not is_optional:
            of = "" if weight is None else f" for {weight.name!r}"
            raise InputError(f"The rule needs {name!r}{of}: pass step(inputs={{{name!r}: ...}}).")
        values[node] = value
    return values
