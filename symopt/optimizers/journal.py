"""The updates that an optimizer's stages make. All of them run, and none on a skipped step."""

from collections.abc import Iterable, Mapping

from symopt.graph.graph import Graph
from symopt.graph.node import Node, all_of
from symopt.graph.state import Owner
from symopt.graph.tensor import weight_of


class Journal:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._start = len(graph.history)
        # What the whole step depends on, each with the updates of the stage that decides it.
        self.flags: dict[Node, frozenset[Node]] = {}

    def start_stage(self, grads: Mapping[Node, Node]) -> None:
        """What the stage computes from a gradient then changes only the rows that it covers."""
        self.graph.masked_gradients = {
            self.graph.lookup(weight): grad.conditions
            for weight, grad in grads.items()
            if any(condition.shape for condition in grad.conditions)
        }

    def finish_stage(self, grads: Mapping[Node, Node], owner: Owner | None = None) -> None:
        """`grads` are those that the stage was given, by weight."""
        self.graph.masked_gradients = {}
        self.graph.update_implied(grads, self._start, owner)

    def add_flags(self, flags: Iterable[Node], since: int) -> None:
        self.flags.update(dict.fromkeys(flags, frozenset(self.graph.history[since:])))

    def left_out_of(self, results: Iterable[Node]) -> dict[Node, list[Node]]:
        """The updates that `results` do not carry, by the weight that each belongs to."""
        if self.flags:
            self._undo_on_skipped_steps()
        carried, stack = set(), list(results)
        while stack:
            node = stack.pop()
            if node.op != "carry":
                carried.add(node)
            else:
                stack += node.args
        left_out: dict[Node, list[Node]] = {}
        for assign in dict.fromkeys(self.graph.history[self._start :]):
            if assign not in carried:
                left_out.setdefault(weight_of(assign.assignment.variable), []).append(assign)
        return left_out

    def _undo_on_skipped_steps(self) -> None:
        """An update may have been made before a flag existed, or from values that lack it."""
        last: dict[Node, Node] = {}
        ignored: dict[Node, dict[Node, None]] = {}
        for assign in self.graph.history[self._start :]:
            variable, conditions = assign.assignment
            last[variable] = assign
            for flag, exempt in self.flags.items():
                if flag not in conditions and assign not in exempt:
                    ignored.setdefault(variable, {})[flag] = None
        for variable, flags in ignored.items():
            self.graph.undo(last[variable], ~all_of(self.graph, tuple(flags)))
