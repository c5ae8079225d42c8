"""Transposing on a CPU, one square of blocks at a time."""

from collections.abc import Callable

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import Allocate, Assign, Code, For, Let, Store, While
from symopt.codegen.ir.values import LANE_COUNT, LANES, ZERO, Access, Buffer, Value
from symopt.codegen.passes.schedules.sweeps import ONE
from symopt.graph.node import DType

_MOST_ROUNDS = 4  # for 16 lanes

ROW = ir.variable("square_row")


def transposed(
    dtype: DType, fill: Callable[[Callable[[Value], Store]], Code], to: Buffer, place: Value
) -> Code:
    """Stores row `ROW` of a square's transpose at `place`.

    `fill` makes the code for row `ROW` of the square, given a function that keeps a block. Each
    round moves one bit of the lane's number to the row's, and one the other way.
    """
    square = Buffer("square", dtype, "private", axes=LANES)
    at, span, half = ir.variable("round_at"), ir.variable("round_span"), LANE_COUNT >> 1
    pair = (ir.load(square, at + ROW * 2), ir.load(square, at + ROW * 2 + 1))
    shuffle: Code = [
        Store(Access(square), at + LANE_COUNT + first + ROW, Value(side, pair, dtype, LANES))
        for side, first in (("evens", ZERO), ("odds", half))
    ]
    one_round = [
        For(ROW, ZERO, half, ONE, shuffle, unroll=True),
        Assign(at, at + LANE_COUNT),
        Assign(span, span >> 1),
    ]
    return [
        Allocate(square, LANE_COUNT * (_MOST_ROUNDS + 1)),
        For(ROW, ZERO, LANE_COUNT, ONE, fill(lambda block: Store(Access(square), ROW, block))),
        Let(at, ZERO, mutable=True),
        Let(span, LANE_COUNT, mutable=True),
        While(span > 1, one_round),
        For(ROW, ZERO, LANE_COUNT, ONE, [Store(Access(to), place, ir.load(square, at + ROW))]),
    ]
