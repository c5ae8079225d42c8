"""The OpenCL GPU schedule: a work-group does a chunk, and some of its threads share each row."""

import functools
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
from symopt.codegen.ir.values import GROUPS, LANES, UINT32, ZERO, Access, Buffer, Value
from symopt.codegen.passes.schedules import searches, strips, sweeps, tiles
from symopt.codegen.passes.schedules.searches import FIRST, TASK, first_chunk
from symopt.codegen.passes.schedules.tiles import BARRIER, THREAD
from symopt.codegen.target import Target
from symopt.graph.codecs import GROUP
from symopt.graph.node import BOOL, INT32, INT64, DType

_SHARERS, _MEMBER = ir.variable("sharers", INT32), ir.variable("member", INT32)
_ALIGNED = ir.variable("aligned", BOOL)
_FENCE = Do(Value("barrier", (), INT64, attr="global"))
_BOTH_FENCES = Do(Value("barrier", (), INT64, attr="full"))


def for_work_groups(kernel: Function, target: Target) -> Function:
    (chunks,) = find(kernel.body, Chunks)
    code, size, lanes = chunks.body, target.group_size, target.lanes
    loop, tile = next(find(code, RowLoop), None), next(find(code, Tile), None)
    # Each sweep gives an element to the same thread, so that none reads what another writes.
    has_groups = any(map(strips.has_groups, find(code, Sweep)))
    shared = {r.variable.dtype: None for r in find(code, Reduce) if r.scope != "group"}
    arrays: Code = [Allocate(_shared(dtype), ZERO + size) for dtype in shared]
    peaks = {_peaks(r): None for r in find(code, Reduce) if r.scope == "group"}
    arrays += [Allocate(each, ZERO + size) for each in peaks]
    sharers = ir.const(size, INT32) if loop is None else ir.column("row_threads", chunks.tensor)
    if has_groups and loop is not None:  # the table counts a thread for each group of the row
        sharers = ir.minimum(sharers * (GROUP // lanes), size)
    start: Code = [
        Let(_SHARERS, sharers.astype(INT32)),
        Let(_MEMBER, THREAD & (_SHARERS - 1)),
        Let(_ALIGNED, is_aligned(code, chunks.tensor, loop is not None, lanes)),
    ]
    code = replace_each(code, RowLoop, lambda each: _rows(each, size))
    counter = UINT32 if loop is None else INT64  # a chunk is short, but a row may not be
    any_start = tile is None and not has_groups
    code = replace_each(code, Sweep, lambda each: _sweep(each, lanes, any_start, counter))
    code = replace_each(code, SumRun, sweeps.sum_in_order)
    code = replace_each(code, Reduce, lambda each: _reduce(each, size))
    code = replace_each(code, Once, lambda each: [If(ir.equal(THREAD, 0), each.body)])
    if tile is not None:
        array, code = tiles.in_local_memory(code, tile, target)
        arrays.append(array)
    chunks = replace(chunks, body=start + map_values(code, sweeps.with_scalar_groups, {}))
    # With no loop over chunks, the tables are read before any store, into scalar registers.
    body = [*arrays, Let(TASK, first_chunk(FIRST) + Value("worker", (), INT64))]
    body += searches.find_tensor(chunks, TASK) + searches.one_chunk(chunks, TASK)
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


def _sweep(sweep: Sweep, lanes: int, any_start: bool, counter: DType) -> Code:
    own, step = (_MEMBER * lanes).astype(INT64), (_SHARERS * lanes).astype(INT64)
    first = sweep.begin + own
    if strips.has_groups(sweep):
        return _in_step(sweep, own, step, GROUP // lanes)
    if not any_start:
        return sweeps.in_blocks(sweep, first, step, _ALIGNED)
    # What is left goes one element at a time, which takes a quarter of the code and registers.
    at, stop = (ir.variable(f"{sweep.index.attr}_{name}", counter) for name in ("at", "stop"))
    length, member, sharers = (
        x.astype(counter) for x in (sweep.end - sweep.begin, _MEMBER, _SHARERS)
    )
    body = [Let(sweep.index, sweep.begin + at.astype(INT64)), *sweep.body]
    rest = substitute(body, {sweep.count: ir.const(1, INT32)})
    return [
        Let(stop, ir.where(_ALIGNED, length // lanes * lanes, 0)),
        For(at, member * lanes, stop, sharers * lanes, sweeps.whole(body, sweep.count, True)),
        For(at, stop + member, length, sharers, rest),
    ]


def _in_step(sweep: Sweep, own: Value, step: Value, sharers: int) -> Code:
    """For 8-bit state. `sharers` threads hold a group, and find its largest in local memory."""
    maxima = [each for each in sweep.body if isinstance(each, Reduce)]
    split, find_largest, posted = sweep.body.index(maxima[0]), Code(), Code()
    for each in maxima:
        lanes = ir.variable(f"{each.variable.attr}_lanes", INT32, each.value.axes)
        peak, first = ir.variable(f"{each.variable.attr}_own", INT32), THREAD & -sharers
        posted += [Let(lanes, each.value, True), *sweeps.reduce_lanes(peak, each.op, lanes)]
        posted.append(Store(Access(_peaks(each)), THREAD, peak))
        peaks = (ir.load(_peaks(each), first + k) for k in range(sharers))
        find_largest.append(Let(each.variable, functools.reduce(ir.maximum, peaks)))

    def is_scale(index: Value) -> bool:
        return index.axes & LANES == GROUPS

    def store(each: Store) -> Code:
        is_first = ir.equal(THREAD & (sharers - 1), 0) & exists
        return [
            replace(each, predicate=each.predicate & is_first) if is_scale(each.index) else each
        ]

    def load(x: Value) -> Value:
        return ir.guarded(x, exists) if x.op == "load" and is_scale(x.args[0]) else x

    # The first barrier also puts every read of a scale before its write.
    at, exists = ir.variable(f"{sweep.index.attr}_all"), sweep.index < sweep.end
    body = [*sweep.body[:split], *posted, _BOTH_FENCES, *find_largest, BARRIER]
    body = map_values(
        replace_each(body + sweep.body[split + len(maxima) :], Store, store), load, {}
    )
    position = Let(sweep.index, at + own)
    full = [position, *sweeps.whole(substitute(body, {exists: ir.TRUE}), sweep.count, True)]
    rest = [position, *sweeps.partial(replace(sweep, body=body))]
    return sweeps.two_loops(at, (sweep.begin, sweep.end, step), step, _ALIGNED, full, rest)


def _peaks(each: Reduce) -> Buffer:
    return Buffer(f"{each.variable.attr}_shared", INT32, "local")


def _only_if(active: Value, sweep: Sweep) -> Code:
    """A sweep with barriers takes all its turns, and where not `active` touches no memory."""
    if not strips.has_groups(sweep):
        return [replace(sweep, end=ir.where(active, sweep.end, sweep.begin))]

    def load(x: Value) -> Value:
        if x.op not in ("load", "load_block"):
            return x
        return ir.with_args(x, (x.args[0], x.args[1] & active, *x.args[2:]))

    body = replace_each(sweep.body, Store, lambda s: [replace(s, predicate=s.predicate & active)])
    body = replace_each(
        body, Assign, lambda a: [Assign(a.variable, ir.where(active, a.value, a.variable))]
    )
    return [replace(sweep, body=map_values(body, load, {}))]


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
    work = replace_each(loop.work, Sweep, lambda each: _only_if(active, each))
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
