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
from symopt.codegen.ir.values import GROUPS, LANE, LANE_COUNT, LANES, ROWS, ZERO, Buffer, Value
from symopt.codegen.passes.schedules import searches, sweeps, tiles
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

_ROW_LANES, _ROW_THREADS = 128, 32
_ALIGNED = ir.variable("aligned", BOOL)
_FENCE = Do(Value("barrier", (), INT64, attr="global"))


def for_block_programs(kernel: Function, target: Target) -> Function:
    (chunks,) = find(kernel.body, Chunks)
    code = chunks.body
    loop, tile = next(find(code, RowLoop), None), next(find(code, Tile), None)
    code = replace_each(code, Sweep, _with_lane_groups)
    if tile is None:
        aligned = Let(_ALIGNED, is_aligned(code, chunks.tensor, loop is not None, 1))
        code = [aligned, *replace_each(code, RowLoop, _row_by_row)]
        code = replace_each(
            code, Sweep, lambda s: sweeps.in_blocks(s, s.begin, LANE_COUNT, _ALIGNED)
        )
        code = replace_each(code, SumRun, sweeps.sum_in_order)
        shape = (
            (1, target.lanes, target.group_size) if loop is None else (1, _ROW_LANES, _ROW_THREADS)
        )
    else:
        code = tiles.by_dot(replace_each(code, RowLoop, _all_rows_at_once), tile)
        shape = (target.tile_rows, tile.columns, target.group_size)
    code = replace_each(code, Reduce, _reduce)
    chunks = replace(chunks, body=replace_each(code, Once, lambda each: each.body))
    body = [
        Let(TASK, first_chunk(FIRST) + Value("worker", (), INT64)),
        *searches.find_tensor(chunks, TASK),
        If(IS_TAKEN, searches.one_chunk(chunks, TASK)),
    ]
    return replace(kernel, body=body, rows=shape[0], lanes=shape[1], threads=shape[2])


def _reduce(each: Reduce) -> Code:
    if each.scope == "group":
        return [Let(each.variable, Value("group_max", (each.value,), INT32, each.value.axes))]
    axes = LANES if each.scope == "row" else ROWS | LANES
    return [Let(each.variable, ir.across(each.op, each.value, axes))]


def _with_lane_groups(sweep: Sweep) -> Code:
    """Each lane reads the scale of its group, and the group's first lane writes it."""

    def is_scale(index: Value) -> bool:
        return index.axes & LANES == GROUPS

    def store(each: Store) -> Code:
        is_first = ir.inside(sweep.count) & ir.equal(LANE % GROUP, 0)
        return [
            replace(each, predicate=each.predicate & is_first) if is_scale(each.index) else each
        ]

    def load(x: Value) -> Value:
        return (
            ir.guarded(x, ir.inside(sweep.count)) if x.op == "load" and is_scale(x.args[0]) else x
        )

    def group(x: Value) -> Value:
        return (x.args[0] + LANE.astype(INT64)) // GROUP if x.op == "group" else x

    body = map_values(replace_each(sweep.body, Store, store), load, {})
    return [replace(sweep, body=map_values(body, group, {}))]


def _row_by_row(loop: RowLoop) -> Code:
    work = [*loop.work, *[_FENCE] * bool(loop.finish), *loop.finish, *[_FENCE] * loop.sequential]
    return searches.row_by_row(loop, [*loop.setup, If(loop.active, work)])


def _all_rows_at_once(loop: RowLoop) -> Code:
    """The rows of a tile are one block, so masks take the place of branches."""
    active, own = ir.variable("active", BOOL, ROWS), loop.begin + tiles.ROW_NUMBER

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
