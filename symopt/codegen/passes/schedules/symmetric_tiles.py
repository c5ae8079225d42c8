"""A symmetric product on a CPU: only the squares of a tile on or below the diagonal are computed.

The work that follows the product runs on those and on their transposes, so it may be any work.
"""

from collections.abc import Callable
from dataclasses import replace

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import (
    Code,
    For,
    If,
    Let,
    Store,
    Tile,
    map_values,
    replace_each,
    values_in,
)
from symopt.codegen.ir.values import LANE, LANE_COUNT, ZERO, Access, Buffer, Value
from symopt.codegen.passes.schedules import transposes
from symopt.codegen.passes.schedules.sweeps import ONE
from symopt.graph.node import INT32

LOWER_BEGIN = ir.variable("lower_begin")  # the first row that is computed

_TOP, _BEGIN, _END, _LEFT, _FIRST, _I, _J = (
    ir.variable(f"square_{name}") for name in ("top", "begin", "end", "left", "first", "i", "j")
)


def around_tile(code: Code, rule: Callable[[Code], Code]) -> Code:
    """`rule` takes the work that reads the tile, and gives what replaces both."""
    if Tile not in map(type, code):  # it lies in a loop over pieces

        def within(loop: For) -> Code:
            if Tile not in map(type, loop.body):
                return [loop]
            return [replace(loop, body=around_tile(loop.body, rule))]

        return replace_each(code, For, within)
    at = list(map(type, code)).index(Tile)
    readers = (k for k, each in enumerate(code) if any(x.op == "tile" for x in values_in([each])))
    after = max(readers) + 1  # what is left finishes the chunk's reductions
    return [*code[:at], *rule(code[at + 1 : after]), *code[after:]]


def mirrored(work: Code, tile: Tile, compute: Code, totals: Buffer) -> Code:
    """`compute` fills `totals` from `LOWER_BEGIN` on. It has room for one more square."""
    vectors = (ZERO + tile.columns) // LANE_COUNT
    is_mirror = tile.end > _TOP  # the last round is for the computed rows themselves

    def read(x: Value) -> Value:
        if x.op != "tile":
            return x
        return ir.load(totals, (_FIRST + x.args[0]) * vectors + x.args[1] // LANE_COUNT)

    moved: Code = [
        Let(_BEGIN, ir.where(is_mirror, tile.left, LOWER_BEGIN)),
        Let(_END, ir.where(is_mirror, ir.minimum(tile.left + tile.columns, tile.width), tile.end)),
        Let(_LEFT, ir.where(is_mirror, _TOP, tile.left)),
        Let(_FIRST, ir.where(is_mirror, tile.rows, ZERO)),
        *map_values(work, read, {tile.begin: _BEGIN, tile.end: _END, tile.left: _LEFT}),
    ]
    one_round: Code = [
        If(is_mirror, [_transposing(tile, totals, vectors)]),
        If(ir.equal(_TOP, tile.left), [_symmetrizing(tile, totals, vectors)], moved),
    ]
    rounds = For(_TOP, LOWER_BEGIN, tile.end + tile.columns, ZERO + tile.columns, one_round)
    begin = Let(LOWER_BEGIN, ir.maximum(tile.begin, tile.left))
    return [begin, *compute, If(tile.end > LOWER_BEGIN, [rounds])]


def _transposing(tile: Tile, totals: Buffer, vectors: Value) -> For:
    source = (_TOP - LOWER_BEGIN + _I * LANE_COUNT + transposes.ROW) * vectors + _J
    place = (_J * LANE_COUNT + transposes.ROW + tile.rows) * vectors + _I
    block = ir.load(totals, source)
    square = transposes.transposed(totals.dtype, lambda keep: [keep(block)], totals, place)
    return For(_I, ZERO, vectors, ONE, [For(_J, ZERO, vectors, ONE, square)])


def _symmetrizing(tile: Tile, totals: Buffer, vectors: Value) -> For:
    """If only some pairs of elements were equal, Newton-Schulz would be twenty times less exact."""
    place = _I * vectors + _J
    is_lower = (_I - _J * LANE_COUNT).astype(INT32) >= LANE
    block = ir.where(is_lower, ir.load(totals, place), ir.load(totals, vectors * tile.rows + place))
    columns = For(_J, ZERO, vectors, ONE, [Store(Access(totals), place, block)])
    return For(_I, ZERO, ZERO + tile.columns, ONE, [columns])
