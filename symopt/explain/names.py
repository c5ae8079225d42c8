"""What reports and drawings call a kernel's operands and its way through them."""

from collections.abc import Iterable

from symopt.codegen.passes.body import Place
from symopt.codegen.passes.kernel import Kernel

_LONGEST = 40
_SCRATCH = {"partials": "partial results", "reduced": "total", "readback": "value for the host"}


def printable(text: str) -> str:
    """Users' text on one short line, with nothing that a terminal would obey."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: _LONGEST + 1])
    return shown if len(text) <= _LONGEST else f"{shown[: _LONGEST - 3]}..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def operand_name(kernel: Kernel, number: int) -> str:
    return _some(_place_name(binding.places[number]) for binding in kernel.bindings)


def _place_name(place: Place) -> str:
    kind, node, _ = place
    if kind == "temporary":
        return f"t{node.index}"
    if kind not in ("variable", "input"):
        return _SCRATCH.get(kind, kind)
    return node.name if node.tensor.owner is None else node.tensor.role


def _some(names: Iterable[str]) -> str:
    first, *others = dict.fromkeys(names)
    return printable(first) + f" (+{len(others):,})" * bool(others)


def sweep_of(kernel: Kernel) -> str:
    body = kernel.body
    if kernel.combines:
        return "combine"
    if body.product is not None:
        return "column sums" if body.product.attr.left is None else "matrix product"
    return "listed rows" if body.indexed else "rows" if body.by_rows else "elements"
