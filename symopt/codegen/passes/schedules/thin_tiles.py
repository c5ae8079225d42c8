"""A CPU's tiles of a thin product, where the update that follows costs more than the product.

A tile is a few rows high. The right factor is small enough to be read where it lies, and the
weights and state of the next tile are fetched while this one's sums keep the processor busy.
"""

from collections.abc import Callable

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import Allocate, Code, For, If, Let, Store, Tile
from symopt.codegen.ir.values import LANE_COUNT, LANES, ZERO, Access, Buffer, Value
from symopt.codegen.passes.schedules.sweeps import ONE, whole
from symopt.codegen.passes.schedules.tiles import fma, with_tile
from symopt.graph.node import INT32, INT64

_PANEL_STEPS = 128
_ALONG = 2  # vectors of sums for each row

Prefetch = Callable[[Value, Value], Code]  # from an element, so many of them


def streamed(code: Code, tile: Tile, prefetch: Prefetch) -> Code:
    assert tile.right_block is not None
    dtype = tile.right_block.dtype
    totals, sums, lefts = (
        Buffer(x, dtype, "private", axes=LANES) for x in ("tile", "sums", "lefts")
    )
    names = ("first_step", "steps", "step", "top", "part", "r", "v", "down", "upcoming")
    first, steps, step, top, part, r, v, down, upcoming = map(ir.variable, names)
    vectors, span = (ZERO + tile.columns) // LANE_COUNT, LANE_COUNT * _ALONG
    registers = Value("register_bytes", (), INT64) // (LANE_COUNT * dtype.itemsize)

    def unrolled(variable: Value, count: Value, body: Code) -> For:
        return For(variable, ZERO, count, ONE, body, unroll=True)

    def each_sum(body: Code) -> For:
        return unrolled(v, ZERO + _ALONG, [unrolled(r, down, body)])

    own, right = ir.load(sums, r * _ALONG + v), ir.variable("right", dtype, LANES)
    left = ir.load(lefts.elements, step * tile.rows + top + r)
    count = ir.maximum(ir.minimum(tile.width - tile.column, LANE_COUNT), 0).astype(INT32)
    add_vector: Code = [
        Let(tile.column, tile.left + part + v * LANE_COUNT),
        Let(tile.count, count),
        Let(right, tile.right_block),
        unrolled(r, down, [Store(Access(sums), r * _ALONG + v, fma(left, right, own))]),
    ]
    one_step = [Let(tile.step, first + step), unrolled(v, ZERO + _ALONG, add_vector)]
    add: Code = [For(step, ZERO, steps, ONE, one_step)]
    place = (top + r) * vectors + part // LANE_COUNT + v
    start = ir.where(first > 0, ir.load(totals, place), 0)
    block: Code = [
        unrolled(r, down, prefetch(upcoming + (top + r) * tile.width + part, span)),
        Allocate(sums, ZERO + tile.rows * _ALONG),
        each_sum([Store(Access(sums), r * _ALONG + v, start)]),
        If(tile.left + part + span <= tile.width, whole(add, tile.count), add),
        each_sum([Store(Access(totals), place, own)]),
    ]
    copy_left: Code = [
        Let(tile.row, ir.minimum(tile.begin + r, tile.end - 1)),
        Store(Access(lefts.elements), step * tile.rows + r, tile.factors[0]),
    ]
    columns = ir.minimum(tile.width - tile.left, tile.columns)
    one_panel: Code = [
        Let(steps, ir.minimum(tile.depth - first, _PANEL_STEPS)),
        Allocate(lefts, (ZERO + _PANEL_STEPS * tile.rows) // LANE_COUNT),
        For(step, ZERO, steps, ONE, [one_step[0], unrolled(r, ZERO + tile.rows, copy_left)]),
        For(part, ZERO, columns, span, [For(top, ZERO, tile.end - tile.begin, down, block)]),
    ]
    beside = tile.left + tile.columns
    compute: Code = [
        Allocate(totals, vectors * tile.rows),
        Let(down, ir.minimum(registers // (2 * _ALONG), tile.rows)),
        Let(
            upcoming,
            ir.where(beside < tile.width, tile.begin * tile.width + beside, tile.end * tile.width),
        ),
        If(
            tile.begin < tile.end,
            [For(first, ZERO, ir.maximum(tile.depth, 1), ZERO + _PANEL_STEPS, one_panel)],
        ),
    ]
    return with_tile(code, compute, lambda i, j: ir.load(totals, i * vectors + j // LANE_COUNT))
