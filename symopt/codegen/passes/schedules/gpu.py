"""The OpenCL GPU schedule: a work-group does a chunk, and some of its threads share each row."""

from dataclasses import replace

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import (
    Allocate,
    Assign,
    Chunks,
    Code,
    Do,
    For,
    Function,
    If,
    Let,
    Once,
    Reduce,
    RowLoop,
    Store,
    SumRun,
    Sweep,
    Tile,
    While,
    block_accesses,
    find,
    map_values,
    replace_each,
    substitute,
)
from symopt.codegen.ir.values import ZERO, Access, Buffer, Value
from symopt.codegen.passes.schedules import searches, strips, sweeps, tiles
from symopt.codegen.passes.schedules.searches import FIRST, LAST, TASK, first_chunk
from symopt.codegen.passes.schedules.sweeps import ONE
from symopt.codegen.passes.schedules.tiles import BARRIER, THREAD
from symopt.codegen.target import Target
from symopt.graph.codecs import GROUP
from symopt.graph.node import BOOL, INT32, INT64, DType

_SHARERS, _MEMBER = ir.variable("sharers", INT32), ir.variable("member", INT32)
_ALIGNED = ir.variable("aligned", BOOL)
_FENCE = Do(Value("barrier", (), INT64, attr="global"))


def for_work_groups(kernel: Function, target: Target) -> Function:
    (chunks,) = find(kernel.body, Chunks)
    code, size, lanes = chunks.body, target.group_size, target.lanes
    loop, tile = next(find(code, RowLoop), None), next(find(code, Tile), None)
    # Each sweep gives an element to the same thread, so that none reads what another writes.
    in_strips = any(map(strips.has_groups, find(code, Sweep)))
    shared = {r.variable.dtype: None for r in find(code, Reduce) if r.scope != "group"}
    arrays: Code = [Allocate(_shared(dtype), ZERO + size) for dtype in shared]
    sharers = ir.const(size, INT32) if loop is None else ir.column("row_threads", chunks.tensor)
    start: Code = [
        Let(_SHARERS, sharers.astype(INT32)),
        Let(_MEMBER, THREAD & (_SHARERS - 1)),
        Let(_ALIGNED, is_aligned(code, chunks.tensor, loop is not None, lanes)),
    ]
    code = replace_each(code, RowLoop, lambda each: _rows(each, size))
    code = replace_each(code, Sweep, lambda each: _sweep(each, lanes, in_strips, tile is None))
    code = replace_each(code, SumRun, sweeps.sum_in_order)
    code = replace_each(code, Reduce, lambda each: _reduce(each, size))
    code = replace_each(code, Once, lambda each: [If(ir.equal(THREAD, 0), each.body)])
    if tile is not None:
        array, code = tiles.in_local_memory(code, tile, target)
        arrays.append(array)
    chunks = replace(chunks, body=start + map_values(code, sweeps.with_scalar_groups, {}))
    worker, workers = Value("worker", (), INT64), Value("workers", (), INT64)
    one = searches.find_tensor(chunks, TASK) + searches.one_chunk(chunks, TASK)
    body = [*arrays, For(TASK, first_chunk(FIRST) + worker, first_chunk(LAST), workers, one)]
    return replace(kernel, body=body, lanes=lanes, threads=size)


def is_aligned(code: Code, tensor: Value, by_rows: bool, wide: int) -> Value:
    """Whether every block starts at a multiple of 16 bytes, or of `wide` elements if that is more.

    With one element, rows must be multiples of 16 bytes too; otherwise of `wide` elements.
    """
    buffers = block_accesses(code)
    least = min((buffer.dtype.itemsize for buffer in buffers), default=16)
    bits = (
        ir.column("width", tensor) & ((wide if wide > 1 else 16 // least) - 1) if by_rows else ZERO
    )
    for buffer in buffers:
        bits = bits | ir.column(buffer.name, tensor) & (max(wide * buffer.dtype.itemsize, 16) - 1)
    return ir.equal(bits, 0)


def _sweep(sweep: Sweep, lanes: int, in_strips: bool, any_start: bool) -> Code:
    unit = GROUP if in_strips else lanes
    first, step = sweep.begin + (_MEMBER * unit).astype(INT64), (_SHARERS * unit).astype(INT64)
    if in_strips:
        return strips.in_strips(sweep, first, step, ONE, _ALIGNED)
    if not any_start:
        return sweeps.in_blocks(sweep, first, step, _ALIGNED)
    # What is left goes one element at a time, which takes a quarter of the code and registers.
    stop, length = ir.variable(f"{sweep.index.attr}_stop"), sweep.end - sweep.begin
    rest = substitute(sweep.body, {sweep.count: ir.const(1, INT32)})
    return [
        Let(stop, sweep.begin + ir.where(_ALIGNED, length & -lanes, 0)),
        For(sweep.index, first, stop, step, sweeps.whole(sweep.body, sweep.count, aligned=True)),
        For(sweep.index, stop + _MEMBER.astype(INT64), sweep.end, _SHARERS.astype(INT64), rest),
    ]


def _rows(loop: RowLoop, size: int) -> Code:
    """Every thread takes every turn, with or without a row, so that all meet each barrier."""
    at, own, live = ir.variable("at"), ir.variable("own"), loop.live
    active = ir.variable("active", BOOL)
    found: Code = [Let(own, at + (THREAD // _SHARERS).astype(INT64))]
    in_range = own < loop.end
    if loop.run is None:
        found += [Let(live, in_range), Let(loop.row, ir.where(live, own, 0))]
    else:
        keys, first, last = loop.run
        following = own + 1 if loop.sequential else keys.first_from(own + 1, loop.row + 1)
        follows = in_range & (own > loop.begin)
        repeats = follows & ir.equal(keys.row(own - 1, follows), loop.row)
        found += [
            Let(loop.row, keys.row(own, in_range)),
            Let(live, in_range if loop.sequential else in_range & ~repeats),
            Let(first, own),
            Let(last, ir.where(live, following, own)),
        ]
    work = replace_each(
        loop.work, Sweep, lambda s: [replace(s, end=ir.where(active, s.end, s.begin))]
    )
    inner = [*found, *loop.setup, Let(active, loop.active), *work]
    if loop.finish:
        inner += [_FENCE, If(active & ir.equal(_MEMBER, 0), loop.finish)]
    step = (ir.const(size, INT32) // _SHARERS).astype(INT64)
    return [For(at, loop.begin, loop.end, step, inner + [_FENCE] * loop.sequential)]


def _shared(dtype: DType) -> Buffer:
    return Buffer(f"shared_{dtype.name}", dtype, "local")


def _reduce(each: Reduce, size: int) -> Code:
    """A tree in local memory. Each thread gets the result of those that it shares with."""
    name, shared = each.variable.attr, _shared(each.variable.dtype)
    own = ir.variable(f"{name}_own", each.variable.dtype)
    distance = ir.variable(f"{name}_distance", INT32)
    sharers, member = (
        (_SHARERS, _MEMBER) if each.scope == "row" else (ir.const(size, INT32), THREAD)
    )
    joined = ir.COMBINE[each.op](ir.load(shared, THREAD), ir.load(shared, THREAD + distance))
    halve: Code = [
        BARRIER,
        If(member < distance, [Store(Access(shared), THREAD, joined)]),
        Assign(distance, distance // 2),
    ]
    return [
        *sweeps.reduce_lanes(own, each.op, each.value),
        Store(Access(shared), THREAD, own),
        Let(distance, sharers // 2, mutable=True),
        While(distance > 0, halve),
        BARRIER,
        Let(each.variable, ir.load(shared, THREAD - member)),
        BARRIER,
    ]
