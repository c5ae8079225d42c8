"""Matrix products for Triton, whose blocks are whole tiles."""

from collections.abc import Callable
from dataclasses import replace

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import Assign, Code, For, If, Let, Tile, map_values
from symopt.codegen.ir.values import LANE, LANES, ROWS, STEPS_ACROSS, STEPS_DOWN, ZERO, Value
from symopt.codegen.passes.instructions import TENSOR
from symopt.codegen.passes.schedules.sweeps import ONE
from symopt.codegen.passes.schedules.symmetric_tiles import around_tile
from symopt.codegen.passes.schedules.tiles import with_tile
from symopt.codegen.target import Target
from symopt.graph.node import FLOAT32, INT64

ROW_NUMBER = Value("row_number", (), INT64, ROWS)

_STEPS, _STEPS_OF_SUMS = 32, 512
_PRECISION = "tf32x3"  # three products of 11-bit halves have nearly all of float32's digits
_COLUMN_NUMBER = LANE.astype(INT64)
_FIRST, _ROUND = ir.variable("first_step"), ir.variable("round")
_BEGIN, _END, _LEFT = (ir.variable(f"square_{name}") for name in ("begin", "end", "left"))


def steps_at_once(tile: Tile) -> int:
    return _STEPS_OF_SUMS if tile.only_sums else _STEPS


def by_dot(code: Code, tile: Tile, target: Target) -> Code:
    total = ir.variable("tile", tile.factors[1].dtype, ROWS | LANES)
    if tile.only_sums:
        return with_tile(code, _column_sums(tile, total), lambda *_: total)
    precision = _PRECISION if target.tensor_cores and total.dtype == FLOAT32 else "ieee"

    def add(left: Value, right: Value) -> Value:
        return Value("dot", (left, right, total), total.dtype, total.axes, precision)

    compute = _through_depth(tile, total, add)
    if tile.symmetric:
        code = around_tile(code, lambda work: _mirrored(tile, total, compute, work))
    return with_tile(code, compute, lambda *_: total)


def _column_sums(tile: Tile, total: Value) -> Code:
    parts = ir.variable("parts", total.dtype, STEPS_DOWN | LANES)
    compute = _through_depth(tile, parts, lambda _, right: parts + right)
    return [*compute, Let(total, ir.across("add", parts, STEPS_DOWN))]


def _through_depth(tile: Tile, total: Value, add: Callable[[Value, Value], Value]) -> Code:
    """Where all that lies side by side comes in multiples of 16 bytes, it is loaded so."""
    loads = [[x for x in ir.parts_of(factor) if x.op == "load"] for factor in tile.factors]
    buffers = {load.access.buffer: None for side in loads for load in side}
    unit = 16 // min(buffer.dtype.itemsize for buffer in buffers)
    ends = [tile.end if tile.left_transposed else tile.depth] * bool(loads[0])
    ends.append(tile.width if tile.right_run is None else tile.depth)
    bits = ZERO
    for length in [*ends, *[ir.column("size", TENSOR)] * tile.left_transposed]:
        bits = bits | length & (unit - 1)
    for buffer in buffers:
        bits = bits | ir.column(buffer.name, TENSOR) & 15

    def loop(is_aligned: bool) -> Code:
        def known(x: Value) -> Value:
            return x // unit * unit if is_aligned else x

        def aligned(x: Value) -> Value:
            return replace(x, attr=x.access._replace(aligned=is_aligned)) if x.op == "load" else x

        def factor(side: int, own: Value, at: Value, end: Value, axes: int) -> Value:
            step = Value("step_number", (), INT64, axes) + _FIRST
            end, depth = (known(x) if x in ends else x for x in (end, tile.depth))
            moved = ir.rewritten(tile.factors[side], aligned, {own: at, tile.step: step})
            return ir.guarded(moved, (at < end) & (step < depth))

        left = factor(0, tile.row, known(tile.begin) + ROW_NUMBER, tile.end, STEPS_ACROSS)
        right = factor(1, tile.column, tile.left + _COLUMN_NUMBER, tile.width, STEPS_DOWN)
        body: Code = [Assign(total, add(left, right))]
        return [For(_FIRST, ZERO, tile.depth, ZERO + steps_at_once(tile), body, pipelined=True)]

    start = Let(total, ir.const(0, total.dtype), mutable=True)
    return [start, If(ir.equal(bits, 0), loop(True), loop(False))]


def _mirrored(tile: Tile, total: Value, compute: Code, work: Code) -> Code:
    """A tile above the diagonal does nothing, and one below also does the work of its mirror.

    If only some pairs of elements were equal, Newton-Schulz would be twenty times less exact.
    """
    flipped, is_mirror = Value("transpose", (total,), total.dtype, total.axes), _ROUND > 0
    is_kept = (tile.begin + ROW_NUMBER >= tile.left + _COLUMN_NUMBER) & ~is_mirror
    moved = {tile.begin: _BEGIN, tile.end: _END, tile.left: _LEFT}
    one_round: Code = [
        Assign(total, ir.where(is_kept, total, flipped)),
        Let(_BEGIN, ir.where(is_mirror, tile.left, tile.begin)),
        Let(_END, ir.where(is_mirror, tile.left + tile.columns, tile.end)),
        Let(_LEFT, ir.where(is_mirror, tile.begin, tile.left)),
        *map_values(work, lambda x: total if x.op == "tile" else x, moved),
    ]
    rounds = For(_ROUND, ZERO, ir.where(tile.left < tile.begin, ZERO + 2, 1), ONE, one_round)
    return [If((tile.left <= tile.begin) & (tile.begin < tile.end), [*compute, rounds])]
