"""Steps that cannot be exported. The C library would get these wrong, or needs Python for them."""

from collections.abc import Callable

from symopt.codegen.printers.arithmetic import RangeCheck, needs_python
from symopt.errors import ExportError
from symopt.graph.node import Node, reachable
from symopt.graph.step import Step

# Each test of a node, with what the error says of it. `{node}` is the first that it finds.
REFUSED: list[tuple[Callable[[Node], bool], str]] = [
    (
        lambda node: node.op == "exchange",
        "This step reduces over several processes through Python, which C cannot call. "
        "Export a step of one process.",
    ),
    (
        lambda node: node.op == "input" and node.tensor.is_outer,
        "The input {node.name!r} is fed as `Outer`, which the C library does not take. "
        "Make it with `graph.input`, and feed the product.",
    ),
    (
        lambda node: node.op == "library",
        "This step uses {node.routine.name}, for which the host calls a library, as SOAP and "
        "Shampoo do. An export stands alone, so it cannot hold such a rule.",
    ),
]


def refuse_unexportable(step: Step) -> None:
    for is_refused, message in REFUSED:
        for node in filter(is_refused, step.nodes):
            raise ExportError(message.format(node=node))
    for node in filter(needs_python, step.nodes):
        checks = ((n, n.attr) for n in step.nodes if isinstance(n.attr, RangeCheck))
        subject = next((check.label for n, check in checks if node in reachable([n])), "This step")
        name = getattr(node.attr, "__name__", type(node.attr).__name__)
        raise ExportError(
            f"{subject} calls the Python function {name!r}, which cannot be exported. Use a "
            "ready schedule such as so.CosineDecay, or a sympy expression of the step."
        )
