"""The two searches that every schedule needs: for a chunk's tensor, and for a row's keys."""

from dataclasses import replace

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.keys import SEARCH, Keys
from symopt.codegen.ir.statements import (
    Assign,
    Chunks,
    Code,
    For,
    Function,
    Let,
    RowLoop,
    While,
    map_values,
    substitute,
    values_in,
)
from symopt.codegen.ir.values import ROWS, ZERO, Buffer, Value
from symopt.graph.node import BOOL, INT32, INT64

# Every printer's kernel has these: a launch does the tensors in the rows [first, last) of a table.
FIRST, LAST = ir.variable("first", INT32), ir.variable("last", INT32)
TASK = ir.variable("task")  # a chunk, counted through the whole table


def first_chunk(row: Value) -> Value:
    return ir.column("first_chunk", row)


def find_tensor(chunks: Chunks, task: Value) -> Code:
    tensor, (above, middle) = chunks.tensor, (ir.variable(n, INT32) for n in ("above", "middle"))
    is_later = ir.variable("is_later", BOOL)
    halve: Code = [
        Let(middle, tensor + (above - tensor) // 2),
        Let(is_later, first_chunk(middle) <= task),
        Assign(tensor, ir.where(is_later, middle, tensor)),
        Assign(above, ir.where(is_later, above, middle)),
    ]
    return [Let(tensor, FIRST, True), Let(above, LAST, True), While(above - tensor > 1, halve)]


def one_chunk(chunks: Chunks, task: Value) -> Code:
    return [Let(chunks.chunk, task - first_chunk(chunks.tensor)), *chunks.body]


def run_of_chunks(chunks: Chunks, begin: Value, end: Value) -> Code:
    """One search serves them all, since every tensor has at least one chunk."""
    tensor = chunks.tensor
    advance = Assign(tensor, tensor + ir.equal(TASK, first_chunk(tensor + 1)).astype(INT32))
    loop = For(TASK, begin, end, ZERO + 1, [advance, *one_chunk(chunks, TASK)])
    return [*find_tensor(chunks, begin), loop]


def row_by_row(loop: RowLoop, inner: Code) -> Code:
    """Runs `inner` for one row after another."""
    inner = substitute(inner, {loop.live: ir.TRUE})
    if loop.run is None:
        return [For(loop.row, loop.begin, loop.end, ZERO + 1, inner)]
    keys, first, last = loop.run
    found: Code = [
        Let(loop.row, keys.row(first)),
        Let(last, first + 1 if loop.sequential else keys.first_from(first + 1, loop.row + 1)),
    ]
    return [
        Let(first, loop.begin, mutable=True),
        While(first < loop.end, [*found, *inner, Assign(first, last)]),
    ]


def with_searches(kernels: list[Function]) -> list[Function]:
    """Kernels whose blocks have several rows search for all of them at once."""
    searches: dict[str, Function] = {}
    linked = []
    for kernel in kernels:
        if any(value.op == "call" for value in values_in(kernel.body)):
            name = SEARCH if kernel.rows == 1 else f"{SEARCH}_{kernel.rows}"
            searches[name] = _search(name, kernel.rows)
            kernel = _calling(kernel, name) if name != SEARCH else kernel
        linked.append(kernel)
    return [*searches.values(), *linked]


def _calling(kernel: Function, name: str) -> Function:
    def rule(value: Value) -> Value:
        if value.op == "call" and isinstance(value.attr, tuple):
            return replace(value, attr=(name, value.attr[1]))
        return value

    return replace(kernel, body=map_values(kernel.body, rule, {}))


def _search(name: str, rows: int) -> Function:
    """Doubles its step and then halves it, so that a near key costs little."""
    keys = Keys.of(Buffer("keys", INT64, writable=False))
    start, row, low, step = (ir.variable(n, INT64, ROWS) for n in ("start", "row", "low", "step"))
    probe, before = low + step - 1, ir.variable("before", BOOL, ROWS)
    exists = probe < keys.length
    is_before = exists & (keys.row(probe, exists) < row)
    advance = Assign(low, ir.where(before, low + step, low))
    body: Code = [
        Let(low, start, mutable=True),
        Let(step, ZERO + 1, mutable=True),
        Let(before, is_before, mutable=True),
        While(
            ir.across("maximum", before.astype(INT32), ROWS) > 0,
            [advance, Assign(step, ir.where(before, step * 2, step)), Assign(before, is_before)],
        ),
        While(
            ir.across("maximum", step, ROWS) > 1,
            [Assign(step, ir.maximum(step // 2, 1)), Assign(before, is_before), advance],
        ),
    ]
    parameters = (keys.buffer, keys.length, keys.shift, start, row)
    return Function(name, body, rows=rows, parameters=parameters, result=low)
