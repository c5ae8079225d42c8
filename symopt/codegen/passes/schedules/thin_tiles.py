"""A CPU's tiles of a thin product, where the update that follows costs as much as the product.

A tile is done in bands of a few rows, which share one packed copy of the right factor. The weights
and state of the next band are fetched while this one's sums keep the processor busy.
"""

from collections.abc import Callable

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import Allocate, Code, For, If, Let, Store, Tile, map_values
from symopt.codegen.ir.values import LANE_COUNT, LANES, ZERO, Access, Buffer, Value
from symopt.codegen.passes.schedules.sweeps import ONE, whole_or_rest
from symopt.codegen.passes.schedules.symmetric_tiles import around_tile
from symopt.codegen.passes.schedules.tiles import FREE_REGISTERS, fma
from symopt.graph.node import INT64

_PANEL_DEPTH = 1024  # in bytes: 256 tokens, beyond which factors seldom pay
_BAND = 12  # rows
_ALONG = 2  # vectors of sums for each row
_SPAN = LANE_COUNT * _ALONG
_FIRST, _STEPS, _STEP = map(ir.variable, ("first_step", "steps", "step"))
_TOP, _PART, _R, _V, _DOWN = map(ir.variable, ("top", "part", "r", "v", "down"))
_BEGIN, _END, _UPCOMING = map(ir.variable, ("band", "band_end", "upcoming"))

Prefetch = Callable[[Value, Value], Code]  # from an element, so many of them


def streamed(code: Code, tile: Tile, prefetch: Prefetch) -> Code:
    dtype, vectors = tile.factors[1].dtype, (ZERO + tile.columns) // LANE_COUNT
    totals, panel, lefts = (
        Buffer(x, dtype, "private", axes=LANES) for x in ("tile", "panel", "lefts")
    )
    most_steps = _PANEL_DEPTH // dtype.itemsize
    registers = Value("register_bytes", (), INT64) // (LANE_COUNT * dtype.itemsize)
    columns, beside = ir.minimum(tile.width - tile.left, tile.columns), tile.left + tile.columns
    at_step = Let(tile.step, _FIRST + _STEP)
    is_deep = tile.depth > most_steps  # then each band must pack for itself
    block = [
        _unrolled(_R, _DOWN, prefetch(_UPCOMING + (_TOP + _R) * tile.width + _PART, _SPAN)),
        *_block(tile, totals, panel, lefts),
    ]
    packing = (
        _pack_right(tile, panel, columns),
        _pack_left(tile, lefts, ir.where(is_deep, _END, tile.end)),
    )
    pack = For(_STEP, ZERO, _STEPS, ONE, [at_step, *packing])
    one_panel: Code = [
        Let(_STEPS, ir.minimum(tile.depth - _FIRST, most_steps)),
        If(ir.equal(_BEGIN, tile.begin) | is_deep, [pack]),
        For(_PART, ZERO, columns, _SPAN, [For(_TOP, ZERO, _END - _BEGIN, _DOWN, block)]),
    ]
    next_tile = ir.where(
        beside < tile.width, tile.begin * tile.width + beside, tile.end * tile.width
    )

    def read(x: Value) -> Value:
        if x.op != "tile":
            return x
        return ir.load(totals, x.args[0] * vectors + x.args[1] // LANE_COUNT)

    def in_bands(work: Code) -> Code:
        band: Code = [
            Let(_END, ir.minimum(_BEGIN + _BAND, tile.end)),
            Let(_UPCOMING, ir.where(tile.end > _END, _END * tile.width + tile.left, next_tile)),
            For(_FIRST, ZERO, ir.maximum(tile.depth, 1), ZERO + most_steps, one_panel),
            *map_values(work, read, {tile.begin: _BEGIN, tile.end: _END}),
        ]
        return [
            Allocate(totals, vectors * _BAND),
            Allocate(panel, vectors * most_steps),
            Allocate(lefts, (ZERO + most_steps * tile.rows) // LANE_COUNT),
            Let(_DOWN, ir.maximum(ir.minimum(registers * 3 // (4 * _ALONG), _BAND), 1)),
            For(_BEGIN, tile.begin, tile.end, ZERO + _BAND, band),
        ]

    return around_tile(code, in_bands)


def _unrolled(variable: Value, count: Value, body: Code) -> For:
    return For(variable, ZERO, count, ONE, body, unroll=True)


def _in_panel() -> Value:
    """A block reads its share of the panel in order."""
    return _PART // LANE_COUNT * _STEPS + _STEP * _ALONG + _V


def _pack_left(tile: Tile, lefts: Buffer, end: Value) -> For:
    band = ir.variable("packed_band")
    place = (band - tile.begin) * _STEPS + _STEP * _BAND + _R
    copy: Code = [
        Let(tile.row, ir.minimum(band + _R, tile.end - 1)),
        Store(Access(lefts.elements), place, tile.factors[0]),
    ]
    return For(band, _BEGIN, end, ZERO + _BAND, [_unrolled(_R, ZERO + _BAND, copy)])


def _pack_right(tile: Tile, panel: Buffer, columns: Value) -> For:
    assert tile.right_block is not None
    copy: Code = [Store(Access(panel), _in_panel(), tile.right_block)]
    left = ir.maximum(tile.width - tile.column, 0)
    vector: Code = [
        Let(tile.column, tile.left + _PART + _V * LANE_COUNT),
        whole_or_rest(copy, tile.count, left),
    ]
    return For(_PART, ZERO, columns, _SPAN, [_unrolled(_V, ZERO + _ALONG, vector)])


def _block(tile: Tile, totals: Buffer, panel: Buffer, lefts: Buffer) -> Code:
    """The sums that fit the registers, through one panel."""
    sums, place = totals._replace(name="sums"), _R * _ALONG + _V
    own, in_totals = ir.load(sums, place), ((_TOP + _R) * tile.columns + _PART) // LANE_COUNT + _V

    def each_sum(store: Store) -> For:
        return _unrolled(_R, _DOWN, [_unrolled(_V, ZERO + _ALONG, [store])])

    left = ir.load(lefts.elements, (_BEGIN - tile.begin) * _STEPS + _STEP * _BAND + _TOP + _R)
    add = Store(Access(sums), place, fma(left, ir.load(panel, _in_panel()), own))
    return [
        FREE_REGISTERS,
        Allocate(sums, ZERO + _BAND * _ALONG),
        each_sum(Store(Access(sums), place, ir.where(_FIRST > 0, ir.load(totals, in_totals), 0))),
        For(_STEP, ZERO, _STEPS, ONE, [each_sum(add)]),
        each_sum(Store(Access(totals), in_totals, own)),
    ]
