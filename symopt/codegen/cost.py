"""What a step does, counted from its kernels' bodies and tables."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from symopt.codegen.passes.body import Binding, Body, Instruction, Level, Place, Product
from symopt.codegen.passes.kernel import Kernel
from symopt.codegen.passes.library_calls import LibraryCall
from symopt.codegen.passes.scratch import Scratch
from symopt.codegen.passes.workspace import size_in_bytes
from symopt.errors import InputError, near_matches
from symopt.graph.coding import stored_bytes, stored_shape
from symopt.graph.lengths import length_at
from symopt.graph.library import routine_flops
from symopt.graph.node import Node
from symopt.graph.operations import OPERATIONS
from symopt.graph.step import Step

# How many different rows the sparse and integer inputs name: one number, or one for each by name.
RowCounts: TypeAlias = int | Mapping[str, int] | None

_KEY_BYTES = 8


@dataclass(frozen=True)
class Cost:
    """A flop is one arithmetic operation or function on a float. Tables are not counted.

    Work that runs only at some steps is counted as at a step where all of it runs.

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


class _Indexed(NamedTuple):
    """What a sparse or integer input names."""

    indices: int
    rows: int  # different ones


def program_cost(
    step: Step,
    kernels: list[Kernel],
    calls: list[LibraryCall],
    scratch: Scratch,
    rows: RowCounts,
    batch: int,
) -> Cost:
    indexed = _indexed(step, rows, batch)
    work = [_work(kernel, indexed, batch) for kernel in kernels] + list(map(call_work, calls))
    flops, read, written = (sum(each[k] for each in work) for k in range(3))
    scratch_bytes = sum(scratch.sizes_at(batch).values())
    return Cost(flops, read, written, len(kernels), _state_bytes(step.variables), scratch_bytes)


def kernel_costs(
    step: Step, kernels: list[Kernel], scratch: Scratch, rows: RowCounts, batch: int
) -> dict[str, Cost]:
    """By the kernels' names, in launch order."""
    indexed, costs = _indexed(step, rows, batch), {}
    sizes = scratch.sizes_at(batch)
    for kernel, launches in Counter(kernel.function for kernel in kernels).items():
        places = {place for binding in kernel.bindings for place in binding.places}
        state = _state_bytes(place.node for place in places if place.kind == "variable")
        regions = {scratch.locate(place)[0] for place in places}
        scratch_bytes = sum(sizes.get(region, 0) for region in regions)
        costs[kernel.name] = Cost(*_work(kernel, indexed, batch), launches, state, scratch_bytes)
    return costs


def call_work(call: LibraryCall) -> tuple[int, int, int]:
    """Flops, bytes read and bytes written."""
    flops = routine_flops(call.results[0].routine.name, call.arguments[0].shape)
    return flops, sum(map(size_in_bytes, call.arguments)), sum(map(size_in_bytes, call.results))


def _indexed(step: Step, rows: RowCounts, batch: int) -> dict[Node, _Indexed]:
    _check_count("The batch size", batch)
    tables = {node: node.shape[0] for node in step.inputs if node.tensor.duplicates}
    tables |= {node: limit for node, (limit, _) in step.index_limits.items()}
    names = {node.name: node for node in tables}
    if not isinstance(rows, Mapping):
        rows = {} if rows is None else dict.fromkeys(names, _check_count("rows", rows))
    for name, count in rows.items():
        if name not in names:
            raise InputError(f"No input named {name!r} lists rows. {near_matches(name, names)}")
        tables[names[name]] = min(_check_count(f"The rows of {name!r}", count), tables[names[name]])
    indices = {n: tables[n] if n.tensor.duplicates else length_at(n.size, batch) for n in tables}
    return {node: _Indexed(count, min(count, tables[node])) for node, count in indices.items()}


def _check_count(label: str, count: object) -> int:
    if not isinstance(count, numbers.Integral) or int(count) < 0:
        raise InputError(f"{label} must be a whole number from 0, not {count!r}.")
    return int(count)


def _state_bytes(variables: Iterable[Node]) -> int:
    return sum(stored_bytes(node) for node in variables if node.tensor.role != "weight")


def _work(kernel: Kernel, indexed: dict[Node, _Indexed], batch: int) -> tuple[int, int, int]:
    """Flops, bytes read and bytes written. Passes of equal sizes are counted once."""
    alike: dict[object, list[Binding]] = {}
    for each in kernel.bindings:
        sizes = [(place.node.shape, indexed.get(place.node)) for place in each.places]
        key = (each.size, each.width, each.depth, each.factors, *sizes)
        alike.setdefault(key, []).append(each)
    arithmetic = _arithmetic(kernel.body)
    works = [
        [len(same) * count for count in _pass_work(kernel, same[0], arithmetic, indexed, batch)]
        for same in alike.values()
    ]
    flops, read, written = map(sum, zip(*works, strict=True))
    return flops, read, written


def _pass_work(
    kernel: Kernel,
    symbolic: Binding,
    arithmetic: dict[Level, int],
    indexed: dict[Node, _Indexed],
    batch: int,
) -> tuple[int, int, int]:
    """What a pass reads twice counts once: a cache has it."""
    body = kernel.body
    flops = read = written = 0
    binding = symbolic.at(batch)
    rows = binding.size
    if body.indexed:
        rows = min(rows, sum(indexed[binding.places[keys].node].rows for keys in body.indexed))
    visits = {Level.TENSOR: 1, Level.ROW: rows, Level.ELEMENT: rows * binding.width}
    flops += sum(count * visits[level] for level, count in arithmetic.items())
    if body.product is not None:
        per_term = 1 if body.product.attr.left is None else 2
        if body.product.attr.symmetric and kernel.target.on_cpu:
            per_term = 1
        flops += per_term * visits[Level.ELEMENT] * _depth(body.product, binding, batch)
    for each in (each for each in body.instructions if each.op == "gram"):
        flops += _depth(each, binding, batch) ** 2 * sum(binding.factors[:2])
    for number, elements in _elements_read(body, binding, visits, indexed, batch).items():
        read += elements * body.operands[number].storage.itemsize
        read += _scales(binding.places[number], binding, rows)
    read += sum(indexed[p.node].indices * _KEY_BYTES for p in binding.places if p.kind == "keys")
    for store in body.stores:
        elements = kernel.partials(symbolic) if store.reduction else visits[store.level]
        written += elements * body.operands[store.operand].storage.itemsize
        written += _scales(binding.places[store.operand], binding, rows)
    return flops, read, written


def _depth(product: Instruction, binding: Binding, batch: int) -> int:
    """An `Outer` is counted with as many tokens as the batch has examples."""
    return binding.depth if product.attr.tokens is None else batch


def _elements_read(
    body: Body,
    binding: Binding,
    visits: dict[Level, int],
    indexed: dict[Node, _Indexed],
    batch: int,
) -> dict[int, int]:
    """By operand."""
    counts = {}
    for each in body.instructions:
        for number in each.reads:
            whole = length_at(binding.places[number].node.size, batch)
            if each.op == "merge":
                counts[number] = indexed[binding.places[each.attr[0]].node].indices * binding.width
            elif isinstance(each.attr, Product) and each.attr.thin:
                width = binding.factors[number == each.attr.right]
                counts[number] = width * _depth(each, binding, batch)
            elif each.op == "window":
                counts[number] = min(visits[each.level], whole)
            elif each.op == "product":
                counts[number] = whole
            elif each.op == "lookup" or binding.places[number].kind == "partials":
                counts[number] = visits[Level.ELEMENT]
            else:
                counts[number] = min(visits[body.operands[number].level], whole)
    return counts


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
