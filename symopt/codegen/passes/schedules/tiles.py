"""Matrix products: how each schedule computes a tile, which the loops over rows then read.

So whatever elementwise work follows a product is done while its tile is at hand.
"""

from collections.abc import Callable
from dataclasses import replace

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import (
    Allocate,
    Assign,
    Code,
    Do,
    For,
    If,
    Let,
    Store,
    Tile,
    map_values,
    replace_each,
)
from symopt.codegen.ir.values import LANE_COUNT, LANES, ZERO, Access, Buffer, Value
from symopt.codegen.passes.schedules import transposes
from symopt.codegen.passes.schedules.sweeps import ONE, whole_or_rest
from symopt.codegen.passes.schedules.symmetric_tiles import LOWER_BEGIN, around_tile, mirrored
from symopt.codegen.target import Target
from symopt.graph.node import INT32, INT64

THREAD = Value("thread", (), INT32)
BARRIER = Do(Value("barrier", (), INT64, attr="local"))
FREE_REGISTERS = Do(Value("free_registers", (), INT64))

_PANEL_STEPS = 128
_LINE = 64
_MOST_DOWN, _MOST_SUMS = 8, 24
_STAGED_STEPS = 16
_FIRST, _STEPS, _STEP = map(ir.variable, ("first_step", "steps", "step"))


def with_tile(code: Code, compute: Code, read: Callable[[Value, Value], Value]) -> Code:
    code = replace_each(code, Tile, lambda _: compute)
    return map_values(code, lambda x: read(*x.args) if x.op == "tile" else x, {})


def fma(a: Value, b: Value, c: Value) -> Value:
    return Value("fma", (a, b, c), c.dtype, c.axes)


def in_registers(code: Code, tile: Tile) -> Code:
    """For a CPU. Each sum runs through the depth in order, whatever the registers hold."""
    dtype, whole_tile = tile.factors[1].dtype, tile
    if tile.symmetric:
        tile = replace(tile, begin=LOWER_BEGIN)
    totals, panel, sums = (
        Buffer(n, dtype, "private", axes=LANES) for n in ("tile", "panel", "sums")
    )
    top, part, r, v, down, along = map(ir.variable, ("top", "part", "r", "v", "down", "along"))
    vectors = (ZERO + tile.columns) // LANE_COUNT
    registers = Value("register_bytes", (), INT64) // (LANE_COUNT * dtype.itemsize)

    def each_sum(before: Code, inner: Code) -> For:
        return For(r, ZERO, down, ONE, [*before, For(v, ZERO, along, ONE, inner, True)], True)

    own, factor = r * along + v, ir.variable("factor", dtype)
    place = (top - tile.begin + r) * vectors + part + v
    left = Let(factor, ir.substituted(tile.factors[0], {tile.step: _FIRST + _STEP}))
    read_left: Code = [Let(tile.row, ir.minimum(top + r, tile.end - 1)), left]
    right = ir.load(panel, part * _PANEL_STEPS + _STEP * along + v)
    add = Store(Access(sums), own, fma(factor, right, ir.load(sums, own)))
    total = ir.where(_FIRST > 0, ir.load(totals, place) + ir.load(sums, own), ir.load(sums, own))
    block: Code = [
        FREE_REGISTERS,
        Allocate(sums, ZERO + _MOST_SUMS),
        each_sum([], [Store(Access(sums), own, ir.const(0, dtype))]),
        For(_STEP, ZERO, _STEPS, ONE, [each_sum(read_left, [add])]),
        each_sum([], [Store(Access(totals), place, total)]),
    ]
    done = part * tile.rows + (top - tile.begin) * along
    ahead = _prefetches(tile, (done, done + down * along), vectors * tile.rows)
    one_panel: Code = [
        Let(_STEPS, ir.minimum(tile.depth - _FIRST, _PANEL_STEPS)),
        Allocate(panel, vectors * _PANEL_STEPS),
        _pack(tile, panel, vectors, along),
        For(part, ZERO, vectors, along, [For(top, tile.begin, tile.end, down, ahead + block)]),
    ]
    panels = For(_FIRST, ZERO, ir.maximum(tile.depth, 1), ZERO + _PANEL_STEPS, one_panel)
    compute: Code = [
        Allocate(totals, vectors * (tile.rows + max(tile.columns * tile.symmetric, _MOST_DOWN))),
        Let(along, ir.maximum(ir.minimum(vectors, registers // 8), 1)),
        Let(down, ir.maximum(ir.minimum(registers * 3 // 4 // along, _MOST_DOWN), 1)),
        If((tile.left < tile.width) & (tile.begin < tile.end), [panels]),
    ]
    if tile.symmetric:
        return around_tile(code, lambda work: mirrored(work, whole_tile, compute, totals))
    return with_tile(code, compute, lambda i, j: ir.load(totals, i * vectors + j // LANE_COUNT))


def _prefetches(tile: Tile, share: tuple[Value, Value], of: Value) -> Code:
    """Factors are read in pieces too short for the processor to see a stream in them.

    So each block of sums asks for its `share` of the next panel's elements.
    """
    code: Code = []
    sides = (
        (tile.row, tile.begin, tile.rows, not tile.left_transposed),
        (tile.column, tile.left, tile.columns, tile.right_run is not None),
    )
    for factor, (own, first, count, along_depth) in zip(tile.factors, sides, strict=True):
        for load in (part for part in ir.parts_of(factor) if part.op == "load"):
            run, line = ir.variable("run"), ir.variable("line")
            runs, length = (count, _PANEL_STEPS) if along_depth else (_PANEL_STEPS, count)
            place, step = (run, ZERO) if along_depth else (ZERO, run)
            at = {own: first + place, tile.step: _FIRST + step + _PANEL_STEPS}
            index = ir.substituted(load.args[0], at)
            fetch = Do(Value("prefetch", (index, line), INT64, attr=load.access))
            size = ZERO + length * load.access.buffer.dtype.itemsize
            begin, end = (each * runs // of for each in share)
            lines = For(line, ZERO, size, ZERO + _LINE, [fetch], unroll=True)
            code.append(For(run, begin, end, ONE, [lines]))
    return [If(tile.depth > _FIRST + _PANEL_STEPS, code)]


def _pack(tile: Tile, panel: Buffer, vectors: Value, along: Value) -> For:
    """Copies the right factor's share of a tile to where it is read in order.

    The part that one block of sums reads stays in the first cache while all rows pass by.
    """
    step, place = Let(tile.step, _FIRST + _STEP), ir.variable("place")

    def in_panel(row: Value) -> Value:
        return place // along * along * _PANEL_STEPS + row * along + place % along

    if (run := tile.right_run) is not None:
        column = ir.minimum(tile.left + place * LANE_COUNT + transposes.ROW, tile.width - 1)
        flip = transposes.transposed(
            panel.dtype,
            lambda keep: [
                Let(tile.column, column),
                whole_or_rest([keep(run)], tile.count, _STEPS - _STEP),
            ],
            panel,
            in_panel(_STEP + transposes.ROW),
        )
        return For(place, ZERO, vectors, ONE, [For(_STEP, ZERO, _STEPS, LANE_COUNT, [step, *flip])])
    assert tile.right_block is not None
    copy: Code = [Store(Access(panel), in_panel(_STEP), tile.right_block)]
    block: Code = [
        Let(tile.column, tile.left + place * LANE_COUNT),
        whole_or_rest(copy, tile.count, ir.maximum(tile.width - tile.column, 0)),
    ]
    return For(_STEP, ZERO, _STEPS, ONE, [step, For(place, ZERO, vectors, ONE, block)])


def in_local_memory(code: Code, tile: Tile, target: Target) -> tuple[Allocate, Code]:
    """For a work-group. Both factors pass through local memory, and then the tile lies there."""
    dtype, size, rows = tile.factors[1].dtype, target.group_size, tile.rows
    memory, across = Buffer("tile", dtype, "local", axes=LANES), tile.columns // target.lanes
    lefts = _STAGED_STEPS * tile.columns  # the left factor's place; odd strides avoid conflicts
    length = max(rows * tile.columns, lefts + _STAGED_STEPS * (rows + 1))
    item, step, place = (ir.variable(name, INT32) for name in ("item", "step", "place"))

    def stage(side: int, places: int, along_depth: bool, to: Value) -> For:
        """Neighbouring threads read neighbouring elements."""
        own, start, end = [(tile.row, tile.begin, tile.end), (tile.column, tile.left, tile.width)][
            side
        ]
        fast, slow, count = (step, place, _STAGED_STEPS) if along_depth else (place, step, places)
        exists = (tile.step < tile.depth) & (own < end)
        inner: Code = [
            Let(fast, item % count),
            Let(slow, item // count),
            Let(tile.step, _FIRST + step.astype(INT64)),
            Let(own, start + place.astype(INT64)),
            Store(Access(memory.elements), to, ir.guarded(tile.factors[side], exists)),
        ]
        return For(
            item, THREAD, ir.const(_STAGED_STEPS * places, INT32), ir.const(size, INT32), inner
        )

    sums = {ir.variable(f"sum{k}", dtype, LANES): k * size for k in range(rows * across // size)}
    add: Code = []
    for total, offset in sums.items():
        left = ir.load(memory.elements, step * (rows + 1) + (THREAD + offset) // across + lefts)
        right = ir.load(memory, step * across + (THREAD + offset % across) % across)
        add.append(Assign(total, fma(left, right, total)))
    zero = ir.const(0, INT32)
    steps = For(step, zero, zero + _STAGED_STEPS, zero + 1, add, unroll=True)
    staged: Code = [
        stage(0, rows, not tile.left_transposed, step * (rows + 1) + place + lefts),
        stage(1, tile.columns, tile.right_block is None, step * tile.columns + place),
    ]
    compute: Code = [
        *(Let(total, ir.const(0, dtype), mutable=True) for total in sums),
        BARRIER,
        For(_FIRST, ZERO, tile.depth, ZERO + _STAGED_STEPS, [*staged, BARRIER, steps, BARRIER]),
        *(Store(Access(memory), THREAD + offset, total) for total, offset in sums.items()),
        BARRIER,
    ]
    code = with_tile(code, compute, lambda i, j: ir.load(memory, i * across + j // target.lanes))
    return Allocate(memory, ZERO + -(-length // target.lanes)), code
