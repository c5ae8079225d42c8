"""From a sweep to loops over whole blocks, and then over what is left."""

from dataclasses import replace

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import (
    Assign,
    Code,
    For,
    If,
    Let,
    Store,
    SumRun,
    Sweep,
    While,
    map_values,
    replace_each,
)
from symopt.codegen.ir.values import LANE_COUNT, ZERO, Value
from symopt.graph.codecs import GROUP
from symopt.graph.node import INT32, INT64

ONE = ZERO + 1
HALVINGS = 4  # of at most 16 lanes


def whole(code: Code, count: Value, aligned: bool = False) -> Code:
    """The code for a block that has all of its lanes."""

    def load(value: Value) -> Value:
        if value.op == "load_block":
            return replace(value, attr=value.access._replace(aligned=aligned))
        return value

    def store(each: Store) -> Code:
        return [replace(each, access=each.access._replace(aligned=aligned))]

    return replace_each(map_values(code, load, {count: ir.WHOLE}), Store, store)


def whole_or_rest(code: Code, count: Value, left: Value) -> If:
    """The code for one block, where `left` elements remain."""
    return If(left >= LANE_COUNT, whole(code, count), [Let(count, left.astype(INT32)), *code])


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


def joined_pairs(op: str, a: Value, b: Value) -> Value:
    """Neighbouring lanes joined: those of `a` in the first half, and those of `b` in the second."""
    return ir.COMBINE[op](*(Value(side, (a, b), a.dtype, a.axes) for side in ("evens", "odds")))


def reduce_lanes(result: Value, op: str, block: Value) -> Code:
    """Defines `result`, and uses up the variable `block`."""
    if not block.has_lanes:
        return [Let(result, block)]
    halving = ir.variable("halving")
    halve = If((LANE_COUNT >> halving) > 1, [Assign(block, joined_pairs(op, block, block))])
    return [
        For(halving, ZERO, ZERO + HALVINGS, ONE, [halve], unroll=True),
        Let(result, Value("first_lane", (block,), block.dtype, result.axes)),
    ]


def sum_in_order(each: SumRun) -> Code:
    add = Assign(each.variable, each.variable + each.term)
    return [
        Let(each.variable, ir.const(0, each.variable.dtype), mutable=True),
        For(each.key, each.run.first, each.run.last, ONE, [add]),
    ]


def sum_ahead(each: SumRun, keys: int) -> Code:
    """`sum_in_order` for a GPU, which would wait for each load of a long run by itself."""
    (_, first, last), at = each.run, ir.variable(f"{each.variable.attr}_key", INT64, ir.ROWS)
    terms = [replace(each.variable, attr=f"{each.variable.attr}_{k}") for k in range(keys)]
    ahead: Code = [
        *(Let(x, ir.substituted(each.term, {each.key: at + k})) for k, x in enumerate(terms)),
        *(Assign(each.variable, each.variable + term) for term in terms),
        Assign(at, at + keys),
    ]
    start, rest = sum_in_order(replace(each, run=each.run._replace(first=at)))
    return [start, Let(at, first, mutable=True), While(at + keys <= last, ahead), rest]


def with_scalar_groups(value: Value) -> Value:
    """Where a block lies within one group."""
    return value.args[0] >> GROUP.bit_length() - 1 if value.op == "group" else value
