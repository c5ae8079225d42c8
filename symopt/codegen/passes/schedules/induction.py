"""Strength reduction: a block that grows in step with a sweep's index is advanced, not recomputed.

The noise of stochastic rounding is such a block.
"""

from dataclasses import replace

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import Assign, Code, Let, Sweep, substitute, values_in
from symopt.codegen.ir.values import LANE_COUNT, UINT32, Value


def with_running_values(sweep: Sweep) -> Code:
    """For a schedule that visits the blocks in order."""
    defined = {getattr(each, "variable", None) for each in sweep.body} | {sweep.count}
    starts: Code = []
    body: Code = []
    for each in sweep.body:
        for value in values_in([each]):
            is_candidate = value.op == "add" and value.has_lanes and value.dtype == UINT32
            slope = _slope(value, sweep.index, defined) if is_candidate else None
            if slope is not None and not ir.is_const(slope, 0):
                running = ir.variable(f"{sweep.index.attr}_noise{len(starts)}", UINT32, value.axes)
                starts.append(Let(running, ir.substituted(value, {sweep.index: sweep.begin}), True))
                body += substitute([each], {value: running})
                body.append(Assign(running, running + slope * LANE_COUNT.astype(UINT32)))
                break
        else:
            body.append(each)
    return [*starts, replace(sweep, body=body)]


def _slope(value: Value, index: Value, defined: set[Value | None]) -> Value | None:
    """How much it grows, modulo 2**32, when the index grows by one. None if that varies."""
    if value is index:
        return ir.const(1, UINT32)
    if value.op in ("const", "lane", "variable"):
        return None if value in defined else ir.const(0, UINT32)
    if value.op not in ("add", "mul", "cast", "bitcast") or value.dtype.kind == "f":
        return None
    slopes = [_slope(arg, index, defined) for arg in value.args]
    first, last = slopes[0], slopes[-1]
    if first is None or last is None:
        return None
    if value.op == "add":
        return last if ir.is_const(first, 0) else first if ir.is_const(last, 0) else first + last
    if value.op == "mul" and not ir.is_const(first, 0):
        is_plain = ir.is_const(first, 1) and ir.is_const(last, 0) and not value.args[1].has_lanes
        return value.args[1].astype(UINT32) if is_plain else None
    return first if value.op != "mul" or ir.is_const(last, 0) else None
