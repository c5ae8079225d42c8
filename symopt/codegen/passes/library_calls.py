"""Library calls: what the host does between two stages, on temporaries."""

from dataclasses import dataclass

from symopt.codegen.passes.body import Place
from symopt.codegen.passes.dataflow import value_args
from symopt.codegen.passes.fusion import Fusion
from symopt.graph.node import Node, Routine, all_of


@dataclass(eq=False)
class LibraryCall:
    stage: int  # an odd one
    results: list[Node]  # those that something reads
    flags: tuple[Node, ...]  # of the host; the call is made where all of them hold

    @property
    def predicate(self) -> Node:
        return all_of(self.results[0].graph, self.flags)

    @property
    def routine(self) -> Routine:
        return self.results[0].routine

    @property
    def arguments(self) -> tuple[Node, ...]:
        return self.results[0].args

    @property
    def reads(self) -> list[Place]:
        return [Place("temporary", node) for node in value_args(self.results[0])]

    @property
    def writes(self) -> list[Place]:
        return [Place("temporary", node) for node in self.results]

    @property
    def places(self) -> list[Place]:
        return self.reads + self.writes


def library_calls(fusion: Fusion) -> list[LibraryCall]:
    """One call gives all results of a routine. It is made where any of them is needed."""
    by_call: dict[object, list[Node]] = {}
    for node in reversed(fusion.library):
        by_call.setdefault((node.routine._replace(result=0), node.args), []).append(node)
    calls = []
    for results in by_call.values():
        first, demands = results[0], [fusion.demand.get(node, ()) for node in results]
        flags = [flag for flag in demands[0] if all(flag in each for each in demands)]
        flags += [condition for condition in first.conditions if condition.op == "present"]
        calls.append(LibraryCall(fusion.flow.ready[first] - 1, results, tuple(flags)))
    return sorted(calls, key=lambda call: call.results[0].index)
