"""A tensor that is larger than the device's largest buffer lies in several, as parts.

Each part's table entry is where the tensor would begin if all of it lay in that buffer, so kernels
index as ever, and only choose their pointer for each chunk or row.
"""

import math

from symopt.codegen.passes.body import Binding, Body, Level, Operand, Place
from symopt.codegen.target import Target
from symopt.errors import DeviceError
from symopt.graph.coding import block_rows, is_blocked, stored_bytes
from symopt.graph.node import Node
from symopt.graph.tensor import has_fixed_size

_WHOLE_CHUNKS = Target("cpu").chunk  # and a multiple of every GPU chunk


def part_length(tensor: Node, largest: int) -> int:
    """Elements in each part: whole rows and whole chunks. 0 if it need not or cannot be cut."""
    if not has_fixed_size(tensor) or stored_bytes(tensor) <= largest:
        return 0
    unit = math.lcm(block_rows(tensor.shape)[1] if tensor.ndim > 1 else 1, _WHOLE_CHUNKS)
    return int(largest // tensor.tensor.storage.itemsize // unit * unit)


def part_starts(tensor: Node, largest: int) -> list[int]:
    """In bytes. The scales of 8-bit state are a part of their own."""
    length, itemsize = part_length(tensor, largest), tensor.tensor.storage.itemsize
    if not length:
        return [0]
    return [
        *range(0, tensor.size * itemsize, length * itemsize),
        *[tensor.size] * is_blocked(tensor),
    ]


def with_parts(body: Body, binding: Binding, largest: int) -> Body:
    """Adds an operand for each part of a tensor that has them, and its length to `binding`."""
    operands = list(body.operands)
    for number, operand in enumerate(body.operands):
        kind, node, _ = binding.places[number]
        if kind not in ("variable", "input") or not (length := part_length(node, largest)):
            continue
        looked_up = any(each.op == "lookup" and each.attr == number for each in body.instructions)
        visited = {Level.ELEMENT: binding.size * binding.width, Level.ROW: binding.size}
        in_order = visited.get(operand.level) == node.size and not operand.strides
        whole_rows = operand.level is Level.ROW or length % binding.width == 0
        if not (looked_up or (in_order and whole_rows and not operand.columns)):
            raise DeviceError(
                f"{node!r} is larger than this device's largest buffer ({largest:,} bytes), so it "
                "can be updated and looked up, but not transposed, broadcast or multiplied."
            )
        count = -(-node.size // length)
        operands[number] = operand._replace(first_part=len(operands))
        operands += [Operand(operand.storage, Level.TENSOR)] * count
        binding.places += [Place("part", node, part) for part in range(count)]
        binding.strides.append(length)
        if operand.blocks:
            binding.places[number + 1] = Place("scales", node, count)
    return body._replace(operands=tuple(operands))
