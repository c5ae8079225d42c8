"""Demand: the flags of the host under which a value is used, so that it is skipped otherwise."""

from symopt.graph.node import Node, Tier, is_flag
from symopt.graph.step import Step

Demand = dict[Node, tuple[Node, ...]]


def demand_of(step: Step) -> Demand:
    """For each value that has any, the flags that hold wherever something uses it."""
    if not any(map(_flags_by_argument, step.nodes)):
        return {}
    demand: Demand = dict.fromkeys([*step.assignments.values(), *step.outputs], ())
    for node in reversed(step.nodes):
        own, further = demand.get(node, ()), _flags_by_argument(node)
        for position, arg in enumerate(node.args):
            flags = tuple(dict.fromkeys(own + further[position])) if further else own
            known = demand.setdefault(arg, flags)
            if known and known != flags:
                demand[arg] = tuple(flag for flag in known if flag in flags)
    return {node: flags for node, flags in demand.items() if flags}


def _flags_by_argument(node: Node) -> tuple[tuple[Node, ...], ...]:
    if node.op == "where" and node.tier is not Tier.HOST and node.args[0].tier is Tier.HOST:
        return (), (node.args[0],), (~node.args[0],)
    if node.op == "assign":
        conditions = node.assignment.conditions
        if flags := tuple(c for c in conditions if c.tier is Tier.HOST and is_flag(c)):
            return (), flags, ()
    return ()
