"""What a kernel does, counted from its body and its table."""

from __future__ import annotations

from dataclasses import astuple, dataclass

from symopt.codegen.body import Binding, Level
from symopt.codegen.kernel import Kernel
from symopt.graph.operations import OPERATIONS

_KEY_BYTES = 8


@dataclass(frozen=True)
class Cost:
    """A flop is one arithmetic operation or function on a float. Tables are not counted."""

    flops: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    launches: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(*map(sum, zip(astuple(self), astuple(other), strict=True)))


def kernel_cost(kernel: Kernel, rows: int | None = None) -> Cost:
    """`rows` is the number that each sparse gradient lists; by default, all of its table's."""
    body = kernel.body
    arithmetic = [0] * len(Level)
    for each in body.instructions:
        if each.op == "row_reduce":
            arithmetic[Level.ELEMENT] += 1
        elif each.op in OPERATIONS and OPERATIONS[each.op].kind in ("real", "number"):
            arithmetic[each.level] += 1
    for store in body.stores:
        arithmetic[store.level] += store.reduction is not None
    loaded = {each.attr for each in body.instructions if each.op == "load"}
    merged = {each.attr[1] for each in body.instructions if each.op == "merge"}  # type: ignore[index]

    flops = read = written = 0
    for binding in kernel.bindings:
        listed = binding.size if rows is None else min(rows, binding.size)
        visits = _visits(binding, listed if body.listed is not None else binding.size)
        flops += sum(count * visits[level] for level, count in zip(Level, arithmetic, strict=True))
        for number, (operand, place) in enumerate(zip(body.operands, binding.places, strict=True)):
            if place.kind == "keys":
                read += listed * _KEY_BYTES
            elif number in merged:
                read += listed * binding.width * operand.storage.itemsize
            elif number in loaded:
                elements = place.node.size if operand.strides else visits[operand.level]
                read += elements * operand.storage.itemsize
        for store in body.stores:
            elements = kernel.chunks(binding) if store.reduction else visits[store.level]
            written += elements * body.operands[store.operand].storage.itemsize
    return Cost(flops, read, written, 1)


def _visits(binding: Binding, rows: int) -> dict[Level, int]:
    return {Level.TENSOR: 1, Level.ROW: rows, Level.ELEMENT: rows * binding.width}
