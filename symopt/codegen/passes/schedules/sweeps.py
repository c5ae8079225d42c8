"""From a sweep to loops over whole blocks, and then over what is left."""

from collections.abc import Callable
from dataclasses import replace

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import (
    Allocate,
    Assign,
    Code,
    For,
    If,
    Let,
    Reduce,
    Store,
    SumRun,
    Sweep,
    While,
    map_values,
    replace_each,
    substitute,
    values_in,
)
from symopt.codegen.ir.values import LANE_COUNT, LANES, ZERO, Access, Buffer, Value
from symopt.graph.codecs import GROUP
from symopt.graph.node import INT32

ONE = ZERO + 1
_HALVINGS = 4  # of at most 16 lanes


def whole(code: Code, count: Value, aligned: bool = False) -> Code:
    """The code for a block that has all of its lanes."""

    def load(value: Value) -> Value:
        if value.op == "load_block":
            return replace(value, attr=value.access._replace(aligned=aligned))
        return value

    def store(each: Store) -> Code:
        return [replace(each, access=each.access._replace(aligned=aligned))]

    return replace_each(map_values(code, load, {count: ir.WHOLE}), Store, store)


def partial(sweep: Sweep) -> Code:
    left = ir.maximum(ir.minimum(sweep.end - sweep.index, LANE_COUNT), 0)
    return [Let(sweep.count, left.astype(INT32)), *sweep.body]


def two_loops(
    at: Value, span: tuple[Value, Value, Value], length: Value, aligned: Value, *bodies: Code
) -> Code:
    """The first body runs while `length` elements are left, and the second for the others."""
    begin, end, step = span
    advance, (full, rest) = Assign(at, at + step), bodies
    return [
        Let(at, begin, mutable=True),
        While(aligned & (at + length <= end), [*full, advance]),
        If(at < end, rest) if aligned is ir.TRUE else While(at < end, [*rest, advance]),
    ]


def in_blocks(sweep: Sweep, first: Value, step: Value, aligned: Value = ir.TRUE) -> Code:
    """Whole blocks are moved as aligned if there is a test for that."""
    full = whole(sweep.body, sweep.count, aligned is not ir.TRUE)
    return two_loops(
        sweep.index, (first, sweep.end, step), LANE_COUNT, aligned, full, partial(sweep)
    )


def has_groups(sweep: Sweep) -> bool:
    return any(isinstance(each, Reduce) for each in sweep.body)


def in_strips(
    sweep: Sweep, first: Value, step: Value, groups: Value, aligned: Value = ir.TRUE
) -> Code:
    """For 8-bit state, which can be encoded only once the largest of each group is known.

    A strip is one group, or as many as a block has lanes, whose maxima are found all at once.
    """
    strip, length = ir.variable(f"{sweep.index.attr}_strip"), groups * GROUP

    def full(code: Code) -> Code:
        return whole(code, sweep.count, aligned is not ir.TRUE)

    begun = ONE if groups is ONE else ir.ceiling(sweep.end - strip, GROUP)
    bodies = (
        _strip(sweep, strip, groups, groups, full),
        _strip(sweep, strip, groups, begun, lambda code: partial(replace(sweep, body=code))),
    )
    return two_loops(strip, (first, sweep.end, step), length, aligned, *bodies)


def _strip(
    sweep: Sweep, strip: Value, room: Value, groups: Value, counted: Callable[[Code], Code]
) -> Code:
    maxima = [each for each in sweep.body if isinstance(each, Reduce)]
    split = next((k for k, each in enumerate(sweep.body) if isinstance(each, Reduce)), None)
    before, after = sweep.body[:split], sweep.body[split:][len(maxima) :] if maxima else []
    group, block, blocks = ir.variable("group"), ir.variable("block"), (ZERO + GROUP) // LANE_COUNT
    needed, place = set(values_in(after)), group * blocks + block
    defined = (each.variable for each in before if isinstance(each, Let | SumRun))
    held = {x: _array(f"{x.attr}_held", x) for x in defined if x in needed}
    peaks = {m.variable: ir.variable(f"{m.variable.attr}_lanes", INT32, LANES) for m in maxima}
    arrays = {largest: _array(f"{largest.attr}_of", peak) for largest, peak in peaks.items()}

    def each_block(code: Code) -> For:
        position = Let(sweep.index, strip + group * GROUP + block * LANE_COUNT)
        return For(block, ZERO, blocks, ONE, [position, *counted(code)], unroll=True)

    before += [Store(Access(array), place, x) for x, array in held.items()]
    before += [Assign(peaks[m.variable], ir.maximum(peaks[m.variable], m.value)) for m in maxima]
    compute: Code = [Let(peak, ir.const(0, INT32), mutable=True) for peak in peaks.values()]
    compute.append(each_block(before))
    encode = each_block([*(Let(x, ir.load(array, place)) for x, array in held.items()), *after])
    code: Code = [Allocate(array, room * blocks) for array in held.values()]
    if room is ONE:
        for largest, peak in peaks.items():
            compute += reduce_lanes(largest, "maximum", peak)
        return substitute(code + compute + [encode] * bool(maxima), {group: ZERO})
    compute += [Store(Access(arrays[largest]), group, peak) for largest, peak in peaks.items()]
    code += [Allocate(array, room) for array in arrays.values()]
    code.append(For(group, ZERO, groups, ONE, compute))
    if groups is not room:
        unused: Code = [Store(Access(a), group, ir.const(0, INT32)) for a in arrays.values()]
        code.append(For(group, groups, room, ONE, unused))
    for halving in range(_HALVINGS):
        pairs: Code = [
            Store(
                Access(a),
                group,
                _pairs("maximum", ir.load(a, group * 2), ir.load(a, group * 2 + 1)),
            )
            for a in arrays.values()
        ]
        code.append(For(group, ZERO, LANE_COUNT >> (halving + 1), ONE, pairs, unroll=True))
    found = [Let(largest, ir.load(array.elements, group)) for largest, array in arrays.items()]
    return [*code, For(group, ZERO, groups, ONE, [*found, encode])]


def _array(name: str, like: Value) -> Buffer:
    return Buffer(name, like.dtype, "private", axes=LANES)


def _pairs(op: str, a: Value, b: Value) -> Value:
    """Neighbouring lanes joined: those of `a` in the first half, and those of `b` in the second."""
    return ir.COMBINE[op](*(Value(side, (a, b), a.dtype, a.axes) for side in ("evens", "odds")))


def reduce_lanes(result: Value, op: str, block: Value) -> Code:
    """Defines `result`, and uses up the variable `block`."""
    if not block.has_lanes:
        return [Let(result, block)]
    halving = ir.variable("halving")
    halve = If((LANE_COUNT >> halving) > 1, [Assign(block, _pairs(op, block, block))])
    return [
        For(halving, ZERO, ZERO + _HALVINGS, ONE, [halve], unroll=True),
        Let(result, Value("first_lane", (block,), block.dtype, result.axes)),
    ]


def sum_in_order(each: SumRun) -> Code:
    add = Assign(each.variable, each.variable + each.term)
    return [
        Let(each.variable, ir.const(0, each.variable.dtype), mutable=True),
        For(each.key, each.run.first, each.run.last, ONE, [add]),
    ]


def with_scalar_groups(value: Value) -> Value:
    """Where a block lies within one group."""
    return value.args[0] >> GROUP.bit_length() - 1 if value.op == "group" else value
