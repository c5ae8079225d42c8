"""Sweeps that write 8-bit state, which can be encoded only once each group's largest is known.

They go in strips: a first loop computes and holds the new values, and a second encodes them.
A strip is one group of 16, or as many groups as a block has lanes. In a long strip, all that is
done once for a group is done for all of them at once, with a group in each lane.
"""

from collections.abc import Callable
from dataclasses import replace

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import (
    Allocate,
    Assign,
    Code,
    For,
    Let,
    Reduce,
    Store,
    SumRun,
    Sweep,
    substitute,
    values_in,
)
from symopt.codegen.ir.values import GROUPS, LANE_COUNT, LANES, ZERO, Access, Buffer, Value
from symopt.codegen.passes.schedules.sweeps import (
    HALVINGS,
    ONE,
    joined_pairs,
    partial,
    reduce_lanes,
    two_loops,
    whole,
)
from symopt.graph.codecs import GROUP
from symopt.graph.node import INT32

_GROUP, _BLOCK = ir.variable("group"), ir.variable("block")
_BLOCKS = (ZERO + GROUP) // LANE_COUNT  # in a group


def has_groups(sweep: Sweep) -> bool:
    return any(isinstance(each, Reduce) for each in sweep.body)


def in_strips(sweep: Sweep, first: Value, step: Value, groups: Value) -> Code:
    """`groups` is ONE or LANE_COUNT."""
    strip = ir.variable(f"{sweep.index.attr}_strip")

    def full(code: Code) -> Code:
        return whole(code, sweep.count)

    def rest(code: Code) -> Code:
        return partial(replace(sweep, body=code))

    if groups is ONE:
        bodies = [_Strip(sweep, strip, counted).short() for counted in (full, rest)]
    else:
        begun = ir.ceiling(sweep.end - strip, GROUP)
        bodies = [
            _Strip(sweep, strip, full).long(LANE_COUNT),
            _Strip(sweep, strip, rest).long(begun),
        ]
    return two_loops(strip, (first, sweep.end, step), groups * GROUP, ir.TRUE, *bodies)


def _array(name: str, like: Value) -> Buffer:
    return Buffer(name, like.dtype, "private", axes=LANES)


class _Strip:
    def __init__(self, sweep: Sweep, start: Value, counted: Callable[[Code], Code]) -> None:
        self._sweep, self._start, self._counted = sweep, start, counted
        self._maxima = maxima = [each for each in sweep.body if isinstance(each, Reduce)]
        split = next(
            (k for k, x in enumerate(sweep.body) if isinstance(x, Reduce)), len(sweep.body)
        )
        self._before, self._after = sweep.body[:split], sweep.body[split + len(maxima) :]
        needed = set(values_in(self._after))
        defined = (each.variable for each in self._before if isinstance(each, Let | SumRun))
        self._held = {x: _array(f"{x.attr}_held", x) for x in defined if x in needed}
        self._peaks = [ir.variable(f"{m.variable.attr}_lanes", INT32, LANES) for m in maxima]
        self._by_group: dict[Value, Buffer] = {}

    def short(self) -> Code:
        code: Code = [Allocate(array, _BLOCKS) for array in self._held.values()]
        code += self._compute(self._before)
        for maximum, peak in zip(self._maxima, self._peaks, strict=True):
            code += reduce_lanes(maximum.variable, "maximum", peak)
        return substitute(code + self._encode(self._after), {_GROUP: ZERO})

    def long(self, groups: Value) -> Code:
        arrays = [_array(f"{m.variable.attr}_of", m.variable) for m in self._maxima]
        code: Code = [Allocate(array, LANE_COUNT * _BLOCKS) for array in self._held.values()]
        code += [Allocate(array, LANE_COUNT) for array in arrays]
        count = ir.WHOLE if groups is LANE_COUNT else groups.astype(INT32)
        compute = self._compute(self._groups_at_once(self._before, code, count, {}))
        compute += [Store(Access(a), _GROUP, x) for a, x in zip(arrays, self._peaks, strict=True)]
        code.append(For(_GROUP, ZERO, groups, ONE, compute))
        if groups is not LANE_COUNT:
            unused: Code = [Store(Access(a), _GROUP, ir.const(0, INT32)) for a in arrays]
            code.append(For(_GROUP, groups, LANE_COUNT, ONE, unused))
        for halving in range(HALVINGS):
            pairs = [(a, ir.load(a, _GROUP * 2), ir.load(a, _GROUP * 2 + 1)) for a in arrays]
            join: Code = [Store(Access(a), _GROUP, joined_pairs("maximum", *x)) for a, *x in pairs]
            code.append(For(_GROUP, ZERO, LANE_COUNT >> (halving + 1), ONE, join, unroll=True))
        largest = {m.variable: ir.load(a, ZERO) for m, a in zip(self._maxima, arrays, strict=True)}
        encode = self._encode(self._groups_at_once(self._after, code, count, largest))
        return [*code, For(_GROUP, ZERO, groups, ONE, encode)]

    def _groups_at_once(
        self, body: Code, first: Code, count: Value, known: dict[Value, Value]
    ) -> Code:
        """`body`, with its work on groups moved to the end of `first`."""

        def at_once(value: Value) -> Value:
            if value.op == "group":
                return self._start // GROUP
            if value.op == "load" and value.axes & GROUPS and not value.has_lanes:
                return ir.load_block(value.access.buffer, value.args[0], count, value.args[1])
            return value

        def looked_up(value: Value) -> Value:
            if value not in self._by_group:
                array = self._by_group[value] = _array(f"by_group{len(self._by_group)}", value)
                first.append(Allocate(array, ONE))
                first.append(Store(Access(array), ZERO, ir.rewritten(value, at_once, known)))
            return ir.load(self._by_group[value].elements, _GROUP)

        kept: Code = []
        for each in body:
            if isinstance(each, Let) and each.variable.axes & LANES == GROUPS:
                name = known[each.variable] = ir.variable(
                    f"{each.variable.attr}s", each.value.dtype, LANES
                )
                first.append(Let(name, ir.rewritten(each.value, at_once, known)))
            elif isinstance(each, Store) and each.index.axes & LANES == GROUPS:
                index, value = (ir.rewritten(x, at_once, known) for x in (each.index, each.value))
                first.append(replace(each, index=index, value=value, count=count))
            elif isinstance(each, Let | Store):
                parts = (x for x in ir.parts_of(each.value) if x.has_lanes)
                found = {
                    arg: looked_up(arg)
                    for x in parts
                    for arg in x.args
                    if arg.axes & LANES == GROUPS
                }
                kept += substitute([each], found)
            else:
                kept.append(each)
        return kept

    def _each_block(self, code: Code) -> For:
        position = Let(self._sweep.index, self._start + _GROUP * GROUP + _BLOCK * LANE_COUNT)
        return For(_BLOCK, ZERO, _BLOCKS, ONE, [position, *self._counted(code)], unroll=True)

    def _compute(self, body: Code) -> Code:
        place = _GROUP * _BLOCKS + _BLOCK
        body = [*body, *(Store(Access(array), place, x) for x, array in self._held.items())]
        for maximum, peak in zip(self._maxima, self._peaks, strict=True):
            size = maximum.value
            body.append(Assign(peak, ir.where(_BLOCK > 0, ir.maximum(peak, size), size)))
        return [*(Let(x, ir.const(0, INT32), True) for x in self._peaks), self._each_block(body)]

    def _encode(self, body: Code) -> Code:
        place = _GROUP * _BLOCKS + _BLOCK
        held = [Let(x, ir.load(array, place)) for x, array in self._held.items()]
        return [self._each_block([*held, *body])] if body else []
