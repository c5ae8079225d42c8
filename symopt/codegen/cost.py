"""What a step does, counted from its kernels' bodies and tables."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from symopt.codegen.body import Binding, Body, Level, Place
from symopt.codegen.kernel import Kernel
from symopt.errors import InputError, near_matches
from symopt.graph.coding import stored_shape
from symopt.graph.node import Node
from symopt.graph.operations import OPERATIONS
from symopt.graph.step import Step

if TYPE_CHECKING:
    from symopt.codegen.program import Program

# How many different rows the sparse gradients list: one number, or one for each by name.
Rows: TypeAlias = int | Mapping[str, int] | None

_KEY_BYTES = 8


@dataclass(frozen=True)
class Cost:
    """A flop is one arithmetic operation or function on a float. Tables are not counted.

    `state_bytes` is the memory of optimizer state, and `scratch_bytes` that of partial results,
    temporaries and outputs. A kernel's are what it touches, so they do not add up to a step's.
    """

    flops: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    launches: int = 0
    state_bytes: int = 0
    scratch_bytes: int = 0

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written


def program_cost(program: Program, rows: Rows = None) -> Cost:
    listed = _listed_rows(program.step, rows)
    work = [_work(kernel, listed) for kernel in program.kernels]
    flops, read, written = (sum(each[k] for each in work) for k in range(3))
    scratch = sum(program.scratch.sizes.values())
    return Cost(flops, read, written, len(work), _state_bytes(program.step.variables), scratch)


def kernel_costs(program: Program, rows: Rows = None) -> dict[str, Cost]:
    """By the kernels' names, in launch order."""
    listed, costs = _listed_rows(program.step, rows), {}
    for kernel in program.kernels:
        places = {place for binding in kernel.bindings for place in binding.places}
        state = _state_bytes(place.node for place in places if place.kind == "variable")
        regions = {program.scratch.locate(place)[0] for place in places}
        scratch = sum(program.scratch.sizes.get(region, 0) for region in regions)
        costs[kernel.name] = Cost(*_work(kernel, listed), 1, state, scratch)
    return costs


def _listed_rows(step: Step, rows: Rows) -> dict[Node, int]:
    sparse = {node.name: node for node in step.inputs if node.attr.duplicates}
    listed = {node: node.shape[0] for node in sparse.values()}
    if not isinstance(rows, Mapping):
        rows = {} if rows is None else dict.fromkeys(sparse, rows)
    for name, count in rows.items():
        if name not in sparse:
            raise InputError(f"The step has no sparse input {name!r}. {near_matches(name, sparse)}")
        if not isinstance(count, numbers.Integral) or count < 0:
            raise InputError(f"The rows of {name!r} must be a whole number from 0, not {count!r}.")
        listed[sparse[name]] = min(int(count), listed[sparse[name]])
    return listed


def _state_bytes(variables: Iterable[Node]) -> int:
    state = (node for node in variables if node.attr.role != "weight")
    return sum(math.prod(stored_shape(node)) * node.attr.storage.itemsize for node in state)


def _work(kernel: Kernel, listed: dict[Node, int]) -> tuple[int, int, int]:
    """Flops, bytes read and bytes written. A row that is swept twice is read once, from cache."""
    body, arithmetic = kernel.body, _arithmetic(kernel.body)
    loaded = {each.attr for each in body.instructions if each.op == "load"}
    merged = {each.attr[1] for each in body.instructions if each.op == "merge"}  # type: ignore[index]
    flops = read = written = 0
    for binding in kernel.bindings:
        rows = binding.size if body.listed is None else listed[binding.places[body.listed].node]
        visits = {Level.TENSOR: 1, Level.ROW: rows, Level.ELEMENT: rows * binding.width}
        flops += sum(count * visits[level] for level, count in arithmetic.items())
        for number, (operand, place) in enumerate(zip(body.operands, binding.places, strict=True)):
            if place.kind == "keys":
                read += listed[place.node] * _KEY_BYTES
            elif number in merged:
                read += listed[place.node] * binding.width * operand.storage.itemsize
            elif number in loaded:
                elements = visits[operand.level]
                elements = min(elements, place.node.size) if operand.strides else elements
                read += elements * operand.storage.itemsize + _scales(place, binding, rows)
        for store in body.stores:
            elements = kernel.chunks(binding) if store.reduction else visits[store.level]
            written += elements * body.operands[store.operand].storage.itemsize
            written += _scales(binding.places[store.operand], binding, rows)
    return flops, read, written


def _arithmetic(body: Body) -> dict[Level, int]:
    counts = dict.fromkeys(Level, 0)
    for each in body.instructions:
        if each.op == "row_reduce":
            counts[Level.ELEMENT] += 1
        elif each.op in OPERATIONS and OPERATIONS[each.op].kind in ("real", "number"):
            counts[each.level] += 1
    for store in body.stores:
        counts[store.level] += store.reduction is not None
    return counts


def _scales(place: Place, binding: Binding, rows: int) -> int:
    """The bytes beside the codes of 8-bit state, in the rows that are visited."""
    if place.kind != "variable":
        return 0
    scales = math.prod(stored_shape(place.node)) - place.node.size
    return scales and scales * rows // binding.size
