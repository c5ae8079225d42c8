"""The CPU schedule: one thread does a chunk, a vector at a time."""

from dataclasses import replace

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import (
    Allocate,
    Assign,
    Bind,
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
    Run,
    Store,
    SumRun,
    Sweep,
    Tile,
    While,
    block_accesses,
    find,
    map_values,
    replace_each,
    values_in,
)
from symopt.codegen.ir.values import LANE_COUNT, LANES, ZERO, Access, Buffer, Value
from symopt.codegen.passes.schedules import (
    column_sums,
    induction,
    searches,
    strips,
    sweeps,
    thin_tiles,
    tiles,
)
from symopt.codegen.passes.schedules.searches import FIRST, LAST, first_chunk
from symopt.codegen.passes.schedules.sweeps import ONE
from symopt.codegen.target import Target
from symopt.graph.codecs import GROUP
from symopt.graph.node import BOOL, FLOAT64, INT64

_LINE = 64
_BYTES_AHEAD = 1024
_MOST_OF_A_ROW = 512  # bytes to prefetch; by then the processor has seen the stream
_MOST_SUMMED = 4096  # elements in a row
_SUMMED_IN_ALL = 32768  # they lie on the stack
_SEGMENT = 1024  # elements, and a whole number of strips
_FIRST_KEY = ir.variable("first_key")
# The elements that the last access of a row may span. C's is a masked vector, which waits for the
# lines of all its lanes, and can triple a row's time if one of them was not prefetched.
_REACH = ir.variable("reach")


def for_cores(kernel: Function, target: Target) -> Function:
    (chunks,) = find(kernel.body, Chunks)
    code, loop, tile = chunks.body, *(next(find(chunks.body, k), None) for k in (RowLoop, Tile))
    buffers = [each.buffer for each in code if isinstance(each, Bind)]
    is_thin = isinstance(tile, Tile) and tile.thin
    if tile is None and not (isinstance(loop, RowLoop) and loop.run):
        code = replace_each(code, Sweep, _prefetching_streams)
    code = replace_each(code, RowLoop, lambda each: _rows(each, buffers))
    sums = {each.value for each in find(code, Reduce) if each.op == "add"}
    code = replace_each(code, Sweep, lambda each: _summing_in_segments(each, sums))
    code = replace_each(code, Sweep, induction.with_running_values)
    groups = LANE_COUNT if loop is None or is_thin else ONE
    code = replace_each(code, Sweep, lambda each: _sweep(each, groups))
    code = replace_each(code, SumRun, sweeps.sum_in_order)
    code = replace_each(code, Reduce, lambda r: sweeps.reduce_lanes(r.variable, r.op, r.value))
    code = replace_each(code, Once, lambda each: each.body)
    if isinstance(tile, Tile) and is_thin:
        code = thin_tiles.streamed(code, tile, lambda *span: _prefetch_span(buffers, *span))
    elif isinstance(tile, Tile) and tile.only_sums:
        code = column_sums.row_by_row(code, tile)
    elif isinstance(tile, Tile):
        code = tiles.in_registers(code, tile)
    reach = {_REACH: LANE_COUNT if target.kind == "host" else ONE}
    chunks = replace(chunks, body=map_values(code, sweeps.with_scalar_groups, reach))
    if target.kind == "cpu":
        return replace(kernel, body=_by_tickets(chunks), lanes=target.lanes)
    is_wide = any(x.has_lanes and x.dtype.itemsize == 8 for x in values_in(kernel.body))
    body = searches.run_of_chunks(chunks, ir.variable("first_chunk"), ir.variable("last_chunk"))
    if is_wide:
        body = map_values(body, _divided_as_floats, {})
    return replace(kernel, body=body, lanes="register64" if is_wide else "register32")


def _divided_as_floats(x: Value) -> Value:
    """No processor divides a vector of integers. Positions are below 2**52, so this is exact."""
    if x.op not in ("quotient", "remainder") or x.dtype != INT64 or not x.has_lanes:
        return x
    position, divisor = x.args
    if divisor.op == "const":  # the C compiler does better
        return x
    quotient = ir.apply("div", position.astype(FLOAT64), divisor.astype(FLOAT64)).astype(INT64)
    return quotient if x.op == "quotient" else position - quotient * divisor


def _by_tickets(chunks: Chunks) -> Code:
    """Workers draw runs of chunks until none is left, so a slow or late core holds nobody up."""
    ticket, tickets, grain, start = map(ir.variable, ("ticket", "tickets", "grain", "start"))
    workers, draw = Value("workers", (), INT64), Value("take_ticket", (), INT64)
    count = first_chunk(LAST) - first_chunk(FIRST)
    run = searches.run_of_chunks(chunks, start, ir.minimum(start + grain, first_chunk(LAST)))
    return [
        Let(grain, ir.minimum(count // (workers * 32) + 1, 32)),
        Let(tickets, ir.ceiling(count, grain)),
        Let(ticket, draw, mutable=True),
        While(
            ticket < tickets,
            [Let(start, first_chunk(FIRST) + ticket * grain), *run, Assign(ticket, draw)],
        ),
        If(ir.equal(ticket, tickets + workers - 1), [Do(Value("reset_tickets", (), INT64))]),
    ]


def _summing_in_segments(sweep: Sweep, sums: set[Value]) -> Code:
    """Thousands of additions to one float32 would cost a norm its last two digits."""
    own = [x.variable for x in sweep.body if isinstance(x, Assign) and x.variable in sums]
    if not own:
        return [sweep]
    begin, end = (ir.variable(f"{sweep.index.attr}_{name}") for name in ("from", "to"))
    earlier = {x: replace(x, attr=f"{x.attr}_before") for x in own}
    segment: Code = [
        Let(end, ir.minimum(begin + _SEGMENT, sweep.end)),
        *(Let(before, x) for x, before in earlier.items()),
        *(Assign(x, ir.const(0, x.dtype)) for x in own),
        replace(sweep, begin=begin, end=end),
        *(Assign(x, before + x) for x, before in earlier.items()),
    ]
    return [For(begin, sweep.begin, sweep.end, ZERO + _SEGMENT, segment)]


def _sweep(sweep: Sweep, groups: Value) -> Code:
    if strips.has_groups(sweep):
        return strips.in_strips(sweep, sweep.begin, groups * GROUP, groups)
    return sweeps.in_blocks(sweep, sweep.begin, LANE_COUNT)


def _prefetch(buffer: Buffer, index: Value, further_bytes: Value = ZERO) -> Do:
    return Do(Value("prefetch", (index, further_bytes), INT64, attr=Access(buffer)))


def _prefetching_streams(sweep: Sweep) -> Code:
    streams = (pair for pair in block_accesses(sweep.body).items() if pair[0].walk == "elements")
    ahead = [_prefetch(buffer, index, ZERO + _BYTES_AHEAD) for buffer, index in streams]
    return [replace(sweep, body=[*ahead, *sweep.body])]


def _prefetch_span(buffers: list[Buffer], first: Value, count: Value) -> Code:
    line = ir.variable("line")
    return [
        For(line, ZERO, count * x.dtype.itemsize, ZERO + _LINE, [_prefetch(x, first, line)], True)
        for x in buffers
        if x.walk == "elements"
    ]


def _prefetch_rows(rows: dict[Buffer, Value], width: Value) -> Code:
    """A row may start anywhere in a line, so its last byte may be in one more."""
    line, code = ir.variable("line"), Code()
    for itemsize in sorted({buffer.dtype.itemsize for buffer in rows}):
        size = ir.minimum(ir.ceiling(width, _REACH) * _REACH * itemsize, _MOST_OF_A_ROW)
        starts = [(x, row * width) for x, row in rows.items() if x.dtype.itemsize == itemsize]
        code.append(For(line, ZERO, size, ZERO + _LINE, [_prefetch(*x, line) for x in starts]))
        code += [_prefetch(*x, size - 1) for x in starts]
    return code


def _keys_ahead(width: Value) -> Value:
    return ir.where(width <= 32, ZERO + 16, 8)


def _rows(loop: RowLoop, buffers: list[Buffer]) -> Code:
    inner = [*loop.setup, If(loop.active, [*_summing_repeats(loop), *loop.finish])]
    if loop.run is None:
        return searches.row_by_row(loop, inner)
    keys, _, last = loop.run
    ahead, later, position = map(ir.variable, ("ahead", "later", "position"))
    fetch: Code = [Let(later, keys.row(ahead))]
    if any(buffer.walk == "keys" for buffer in buffers):
        fetch.append(Let(position, keys.position(ahead)))
    fetch += [_prefetch(buffer, later) for buffer in buffers if buffer.walk == "rows"]
    rows = {"keys": position, "elements": later}
    fetch += _prefetch_rows({x: rows[x.walk] for x in buffers if x.walk in rows}, loop.width)
    limit = ir.minimum(last + _keys_ahead(loop.width), loop.end)
    prefetch = [
        Assign(ahead, ir.maximum(ahead, last)),
        While(ahead < limit, [*fetch, Assign(ahead, ahead + 1)]),
    ]
    return [Let(ahead, loop.begin, mutable=True), *searches.row_by_row(loop, [*prefetch, *inner])]


def _summing_repeats(loop: RowLoop) -> Code:
    """Adds up a repeated row once, key by key, where each sweep would do it block by block."""
    found = {
        s.variable.attr: (sweep, s)
        for sweep in find(loop.work, Sweep)
        for s in find(sweep.body, SumRun)
    }
    room = min(_MOST_SUMMED, max(_SUMMED_IN_ALL // max(len(found), 1) // 16, 1) * 16)

    def parts(each: SumRun, sweep: Sweep) -> tuple[Buffer, Value, Value]:
        name = each.variable.attr
        sums = Buffer(f"{name}_sums", each.variable.dtype, "private", axes=LANES)
        return (
            sums,
            (sweep.index - sweep.begin) // LANE_COUNT,
            ir.variable(f"{name}_is_summed", BOOL),
        )

    def reading_sums(sweep: Sweep) -> Code:
        def read(each: SumRun) -> Code:
            sums, place, is_summed = parts(each, sweep)
            from_sums: Code = [Assign(each.variable, ir.load(sums, place))]
            if each.run is not loop.run:
                start, add = sweeps.sum_in_order(each)
                return [start, If(is_summed, from_sums, [add])]
            # The row has a first key, and seldom another.
            keys, first, last = each.run
            term = ir.rewritten(each.term, lambda x: _FIRST_KEY if keys.is_read(x) else x, {})
            _, add = sweeps.sum_in_order(replace(each, run=Run(keys, first + 1, last)))
            return [
                Let(each.variable, term + 0.0, mutable=True),
                If(last - first > 1, [If(is_summed, from_sums, [add])]),
            ]

        return [replace(sweep, body=replace_each(sweep.body, SumRun, read))]

    code: Code = []
    if loop.run is not None and any(each.run is loop.run for _, each in found.values()):
        code.append(Let(_FIRST_KEY, loop.run.keys.packed(loop.run.first)))
    for sweep, each in found.values():
        (sums, place, is_summed), (_, first, last) = parts(each, sweep), each.run
        earlier = ir.where(ir.equal(each.key, first), 0, ir.load(sums, place))
        add = replace(sweep, body=[Store(Access(sums), place, earlier + each.term)])
        by_key = For(each.key, first, last, ONE, [_prefetch_later_key(each, loop.width), add])
        code += [
            Allocate(sums, (ZERO + room) // LANE_COUNT),
            Let(is_summed, (last - first > 1) & (sweep.end - sweep.begin <= room)),
            If(is_summed, [by_key]),
        ]
    return code + replace_each(loop.work, Sweep, reading_sums)


def _prefetch_later_key(each: SumRun, width: Value) -> If:
    run: Run = each.run
    later = each.key + _keys_ahead(width)
    values = next(x.access.buffer for x in ir.parts_of(each.term) if x.op == "load_block")
    return If(later < run.last, _prefetch_rows({values: run.keys.position(later)}, width))
