"""Steps that cannot be exported."""

from symopt.codegen.printers.arithmetic import RangeCheck, needs_python
from symopt.errors import ExportError
from symopt.graph.node import Node, reachable


def refuse_python(nodes: list[Node]) -> None:
    for node in nodes:
        if node.op == "exchange":
            raise ExportError(
                "This step reduces over several processes through Python, which C cannot call. "
                "Export a step of one process."
            )
        if needs_python(node):
            checks = ((n, n.attr) for n in nodes if isinstance(n.attr, RangeCheck))
            subject = next(
                (check.label for n, check in checks if node in reachable([n])), "This step"
            )
            name = getattr(node.attr, "__name__", type(node.attr).__name__)
            raise ExportError(
                f"{subject} calls the Python function {name!r}, which cannot be exported. Use a "
                "ready schedule such as so.CosineDecay, or a sympy expression of the step."
            )
