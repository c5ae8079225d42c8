"""The schedule for Triton: a program does a chunk in large blocks, and Triton deals out threads."""

from dataclasses import replace

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import (
    Assign,
    Chunks,
    Code,
    Do,
    For,
    Function,
    If,
    Let,
    Once,
    Reduce,
    RowLoop,
    Store,
    SumRun,
    Sweep,
    Tile,
    find,
    map_values,
    replace_each,
)
from symopt.codegen.ir.values import GROUPS, LANE_COUNT, LANES, ROWS, ZERO, Buffer, Value
from symopt.codegen.passes.schedules import dots, searches, strips, sweeps
from symopt.codegen.passes.schedules.gpu import is_aligned
from symopt.codegen.passes.schedules.searches import FIRST, TASK, first_chunk
from symopt.codegen.target import Target
from symopt.graph.codecs import GROUP
from symopt.graph.node import BOOL, INT32, INT64

# While either of its first two words is set, kernels do nothing: the caller's flag to skip a step,
# and the number of a refusal. Each refusal has a word after them, for the value that caused it.
STATUS = Buffer("status", INT64)
SKIP, REFUSAL = 0, 1
IS_TAKEN = ir.equal(ir.load(STATUS, ZERO + SKIP) | ir.load(STATUS, ZERO + REFUSAL), 0)

_ROW_BLOCK = 128, 32  # lanes and threads
_DOT_THREADS = 128
_KEYS_AHEAD = 16
_ALIGNED = ir.variable("aligned", BOOL)
_FENCE = Do(Value("barrier", (), INT64, attr="global"))


def for_block_programs(kernel: Function, target: Target) -> Function:
    (chunks,) = find(kernel.body, Chunks)
    code = chunks.body
    loop, tile = next(find(code, RowLoop), None), next(find(code, Tile), None)
    has_groups = any(map(strips.has_groups, find(code, Sweep)))
    code = replace_each(replace_each(code, Sweep, _reading_first), Sweep, _with_lane_groups)
    if tile is None:
        aligned = Let(_ALIGNED, is_aligned(code, chunks.tensor, loop is not None, 1))
        code = [aligned, *replace_each(code, RowLoop, _row_by_row)]
        code = replace_each(
            code, Sweep, lambda s: sweeps.in_blocks(s, s.begin, LANE_COUNT, _ALIGNED)
        )
        code = replace_each(code, SumRun, lambda each: sweeps.sum_ahead(each, _KEYS_AHEAD))
        lanes, threads = (target.lanes, target.group_size) if loop is None else _ROW_BLOCK
        kernel = replace(kernel, lanes=lanes, threads=threads, grouped=has_groups)
    else:
        code = replace_each(dots.by_dot(code, tile, target), RowLoop, _all_rows_at_once)
        threads = target.group_size if tile.thin or tile.only_sums else _DOT_THREADS
        steps = dots.steps_at_once(tile)
        kernel = replace(kernel, rows=tile.rows, lanes=tile.columns, threads=threads, steps=steps)
    code = replace_each(code, Reduce, _reduce)
    chunks = replace(chunks, body=replace_each(code, Once, lambda each: each.body))
    body = [
        Let(TASK, first_chunk(FIRST) + Value("worker", (), INT64)),
        *searches.find_tensor(chunks, TASK),
        If(IS_TAKEN, searches.one_chunk(chunks, TASK)),
    ]
    return replace(kernel, body=body)


def _reduce(each: Reduce) -> Code:
    if each.scope == "group":
        return [Let(each.variable, Value("group_max", (each.value,), INT32, ROWS | GROUPS))]
    axes = LANES if each.scope == "row" else ROWS | LANES
    return [Let(each.variable, ir.across(each.op, each.value, axes))]


def _reading_first(sweep: Sweep) -> Code:
    """Triton may have one thread load an element and another store it.

    A store whose value comes from that load waits for it. Any other needs a barrier.
    """
    sources: dict[object, set[Buffer]] = {}
    read: set[Buffer] = set()
    body: Code = []

    def buffers_behind(value: Value) -> set[Buffer]:
        parts = list(ir.parts_of(value))
        named = (sources.get(x.attr, ()) for x in parts if x.op == "variable")
        return {x.access.buffer for x in parts if x.op in ("load", "load_block")}.union(*named)

    for each in sweep.body:
        if isinstance(each, Let | Reduce):
            sources[each.variable.attr] = buffers_behind(each.value)
            read |= sources[each.variable.attr]
        elif isinstance(each, Store) and each.access.buffer in read - buffers_behind(each.value):
            body.append(_FENCE)
            read = set()
        body.append(each)
    return [replace(sweep, body=body)]


def _with_lane_groups(sweep: Sweep) -> Code:
    """Only groups that have an element read and write a scale."""
    exists = ir.inside(sweep.count, ir.GROUP_START)

    def is_scale(index: Value) -> bool:
        return index.axes & LANES == GROUPS

    def store(each: Store) -> Code:
        return [replace(each, predicate=each.predicate & exists) if is_scale(each.index) else each]

    def load(x: Value) -> Value:
        return ir.guarded(x, exists) if x.op == "load" and is_scale(x.args[0]) else x

    def group(x: Value) -> Value:
        own = (ir.GROUP_START // GROUP).astype(INT64)
        return sweeps.with_scalar_groups(x) + own if x.op == "group" else x

    body = map_values(replace_each(sweep.body, Store, store), load, {})
    return [replace(sweep, body=map_values(body, group, {}))]


def _row_by_row(loop: RowLoop) -> Code:
    work = [*loop.work, *[_FENCE] * bool(loop.finish), *loop.finish, *[_FENCE] * loop.sequential]
    return searches.row_by_row(loop, [*loop.setup, If(loop.active, work)])


def _all_rows_at_once(loop: RowLoop) -> Code:
    """The rows of a tile are one block, so masks take the place of branches."""
    active, own = ir.variable("active", BOOL, ROWS), loop.begin + dots.ROW_NUMBER

    def sweep(each: Sweep) -> Code:
        count = ir.where(active, each.end - each.begin, 0).astype(INT32)
        return [Let(each.index, each.begin), Let(each.count, count), *each.body]

    def sum_run(each: SumRun) -> Code:
        (_, first, last), turn = each.run, ir.variable("turn")
        add = Assign(each.variable, each.variable + ir.guarded(each.term, each.key < last))
        turns = ir.across("maximum", last - first, ROWS)
        start, _ = sweeps.sum_in_order(each)
        return [start, For(turn, ZERO, turns, sweeps.ONE, [Let(each.key, first + turn), add])]

    finish = replace_each(
        loop.finish, Store, lambda s: [replace(s, predicate=s.predicate & active)]
    )
    finish = replace_each(
        finish, Assign, lambda a: [Assign(a.variable, ir.where(active, a.value, a.variable))]
    )
    return [
        Let(loop.live, own < loop.end),
        Let(loop.row, ir.where(loop.live, own, 0)),
        *loop.setup,
        Let(active, loop.active),
        *replace_each(replace_each(loop.work, Sweep, sweep), SumRun, sum_run),
        *[_FENCE] * bool(finish),
        *finish,
    ]
