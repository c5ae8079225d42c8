"""Sums of columns on a CPU: a product with no left factor, which is bound by memory."""

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import Allocate, Code, Do, For, Let, Store, Tile
from symopt.codegen.ir.values import LANE_COUNT, LANES, ZERO, Access, Buffer, Value
from symopt.codegen.passes.schedules.sweeps import ONE, whole_or_rest
from symopt.codegen.passes.schedules.tiles import with_tile
from symopt.graph.node import INT64

_RUN = 128  # rows that are added up before they join the total, which keeps errors small
_ROWS_AHEAD = 4
_FIRST, _PLACE, _USED = map(ir.variable, ("first_step", "place", "used"))


def row_by_row(code: Code, tile: Tile) -> Code:
    assert tile.right_block is not None
    dtype, vectors = tile.right_block.dtype, (ZERO + tile.columns) // LANE_COUNT
    totals, sums = (Buffer(name, dtype, "private", axes=LANES) for name in ("tile", "sums"))

    def each_vector(buffer: Buffer, value: Value) -> For:
        return For(_PLACE, ZERO, vectors, ONE, [Store(Access(buffer), _PLACE, value)])

    add: Code = [Store(Access(sums), _PLACE, ir.load(sums, _PLACE) + tile.right_block)]
    (load,) = (x for x in ir.parts_of(tile.right_block) if x.op == "load_block")
    later = load.args[0] + tile.width * _ROWS_AHEAD
    left = tile.width - tile.column
    one_vector: Code = [
        Let(tile.column, tile.left + _PLACE * LANE_COUNT),
        Do(Value("prefetch", (later, ZERO), INT64, attr=load.access)),
        whole_or_rest(add, tile.count, left),
    ]
    one_row = For(_PLACE, ZERO, _USED, ONE, one_vector)
    one_run: Code = [
        each_vector(sums, ir.const(0, dtype)),
        For(tile.step, _FIRST, ir.minimum(_FIRST + _RUN, tile.depth), ONE, [one_row]),
        each_vector(totals, ir.load(totals, _PLACE) + ir.load(sums, _PLACE)),
    ]
    compute: Code = [
        Allocate(totals, vectors),
        Allocate(sums, vectors),
        Let(_USED, ir.minimum(ir.ceiling(tile.width - tile.left, LANE_COUNT), vectors)),
        each_vector(totals, ir.const(0, dtype)),
        For(_FIRST, ZERO, tile.depth, ZERO + _RUN, one_run),
    ]
    return with_tile(code, compute, lambda _, column: ir.load(totals, column // LANE_COUNT))
