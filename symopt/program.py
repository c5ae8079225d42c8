"""A lowered step as users get it, who can also have it explained or exported."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from symopt.codegen.cost import RowCounts
from symopt.codegen.program import LoweredStep
from symopt.codegen.target import Target, as_target
from symopt.explain import Explanation
from symopt.export import export
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.graph.step import select_step


class Program(LoweredStep):
    """The kernels of one step, with their source and their cost."""

    def explain(self, rows: RowCounts = None, batch: int = 1, *, show: bool = True) -> Explanation:
        """Print the equations, kernels and costs. A notebook shows the result as a drawing."""
        explanation = Explanation(self, rows, batch)
        if show:
            explanation.show()
        return explanation

    def export(
        self,
        folder: str | PathLike[str],
        *,
        check_steps: int = 3,
        target: Target | str | None = None,
    ) -> Path:
        """Write the kernels, a manifest and a C library. `make check` there runs `check_steps`.

        The kernels are written for `target`, or else for the program's own.
        """
        return export(self, folder, check_steps, target)


def lower(
    graph: Graph,
    updates: Node | Iterable[Node],
    outputs: Node | Iterable[Node] = (),
    *,
    target: Target | str = "cpu",
) -> Program:
    """Plan the `Program` that `Runtime.compile` would run, without a device or a compiler."""
    return Program(select_step(graph, updates, outputs), as_target(target))
