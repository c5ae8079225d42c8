"""The host's scalar arithmetic as IR, for a device that takes its steps without the host.

One program does all of it, a block of members at a time, so that barriers can order the parts.
Each part reads a *list*: a table whose rows are members and whose entries are addresses.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import Bind, Code, Do, For, Function, If, Let, Store
from symopt.codegen.ir.values import LANE, LANE_COUNT, LANES, ZERO, Access, Buffer, Value
from symopt.codegen.passes.hoisting import HOST_LEAVES, HostBatch
from symopt.codegen.passes.naming import with_tidy_names
from symopt.codegen.passes.primitives import elementwise
from symopt.codegen.passes.schedules.programs import IS_TAKEN, REFUSAL, STATUS
from symopt.codegen.plan import Calculation
from symopt.codegen.printers.arithmetic import RangeCheck
from symopt.graph.node import BOOL, FLOAT64, INT64, DType
from symopt.graph.tensor import Array

# The first lists are pairs of words to copy: from variables, from readbacks, and to variables.
_FETCH, _READ_BACK, _COMMIT, _FIRST_BATCH = range(4)
_LANES = 256
_LISTS = Buffer("tensors", INT64, writable=False)
_FENCE = Do(Value("barrier", (), INT64, attr="global"))
_FIRST, _START, _MEMBERS = map(ir.variable, ("first_member", "start", "members"))
_EXISTS = ir.variable("exists", BOOL, LANES)


class Calculations(NamedTuple):
    early: Function
    late: Function | None
    checks: list[RangeCheck]  # the refusal k + 1 comes from checks[k]


def packed_lists(lists: Sequence[Array]) -> Array:
    """The start and the number of members of each, and then their entries, column by column."""
    starts = np.cumsum([2 * len(lists), *(each.size for each in lists)])
    header = [(start, len(each)) for start, each in zip(starts, lists, strict=False)]
    return np.concatenate([np.ravel(header), *(each.T.ravel() for each in lists)]).astype(np.int64)


def lower_calculations(calculations: Sequence[Calculation], commits_late: bool) -> Calculations:
    """The kernels that run before and after a step's own. A list follows for each batch."""
    checks: list[RangeCheck] = []
    early, late = [*_copy(_FETCH), _FENCE], [*_copy(_READ_BACK), _FENCE]
    for number, (batch, *_, dtypes) in enumerate(calculations):
        code = _batch(number, batch, dtypes, checks)
        (late if batch.late else early).extend(_for_members(_FIRST_BATCH + number, code))
    commit: Code = [_FENCE, If(IS_TAKEN, _copy(_COMMIT))]
    if commits_late:
        return Calculations(_kernel("early", early), _kernel("late", late + commit), checks)
    return Calculations(_kernel("early", early + commit), None, checks)


def _kernel(name: str, body: Code) -> Function:
    return with_tidy_names(Function(f"calculate_{name}", body, lanes=_LANES, threads=_LANES))


def _for_members(number: int, body: Code) -> Code:
    exists = Let(_EXISTS, _FIRST + LANE.astype(INT64) < _MEMBERS)
    return [
        Let(_START, ir.load(_LISTS, ZERO + 2 * number)),
        Let(_MEMBERS, ir.load(_LISTS, ZERO + 2 * number + 1)),
        For(_FIRST, ZERO, _MEMBERS, LANE_COUNT, [exists, *body]),
    ]


def _entry(name: str, column: int, dtype: DType) -> Bind:
    """Points each lane at what its member has in that column."""
    buffer = Buffer(name, np.dtype(np.uint8) if dtype == BOOL else dtype, axes=LANES)
    at = _START + _MEMBERS * column + _FIRST + LANE.astype(INT64)
    return Bind(buffer, ir.load(_LISTS, at, _EXISTS))


def _copy(number: int) -> Code:
    source, target = _entry("source", 0, INT64), _entry("target", 1, INT64)
    copy = Store(Access(target.buffer), ZERO, ir.load(source.buffer, ZERO, _EXISTS), _EXISTS)
    return _for_members(number, [source, target, copy])


def _batch(number: int, batch: HostBatch, dtypes: list[DType], checks: list[RangeCheck]) -> Code:
    code: Code = []
    values: list[Value] = []
    columns = iter(range(len(batch.leaves[0]) + len(dtypes)))

    def next_buffer(dtype: DType) -> Buffer:
        column = next(columns)
        code.append(bind := _entry(f"at_{number}_{column}", column, dtype))
        return bind.buffer

    for index, each in enumerate(batch.instructions):
        args = [values[arg] for arg in each.args]
        if each.op in HOST_LEAVES:
            value = ir.load(next_buffer(each.dtype), ZERO, _EXISTS)
        elif each.op in ("cast", "check"):
            value = args[0]
        else:
            value = elementwise(each.op, args)
        values.append(ir.variable(f"x_{number}_{index}", each.dtype, LANES))
        code.append(Let(values[-1], value.astype(each.dtype)))
        if isinstance(each.attr, RangeCheck):
            checks.append(each.attr)
            code += _check(values[-1], each.attr, len(checks))
    for index, dtype in zip(batch.results, dtypes, strict=True):
        code.append(Store(Access(next_buffer(dtype)), ZERO, values[index].astype(dtype), _EXISTS))
    return code


def _check(x: Value, check: RangeCheck, refusal: int) -> Code:
    """A refusal stays in the status, with the bits of its value, until the host has read it."""
    x, fails = x.astype(FLOAT64), ir.variable("fails", BOOL, LANES)
    least, most = (ir.const(end, FLOAT64) for end in (check.interval.least, check.interval.most))
    return [
        Let(fails, _EXISTS & ~((least <= x) & (x <= most))),
        Store(Access(STATUS), ZERO + REFUSAL + refusal, x.view(INT64), fails),
        Store(Access(STATUS), ZERO + REFUSAL, ZERO + refusal, fails),
    ]
