"""Names each value that a statement uses twice, and drops the names that nothing uses."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import (
    Assign,
    Code,
    Function,
    If,
    Let,
    Statement,
    Store,
    replace_each,
)
from symopt.codegen.ir.values import Value


def with_tidy_names(function: Function) -> Function:
    numbers = itertools.count()
    body = replace_each(function.body, Statement, lambda each: _naming_shared(each, numbers))
    used = set() if function.result is None else {function.result.attr}
    return replace(function, body=_without_unused(body, used))


def _values_of(statement: Statement) -> list[Value]:
    return [item for item in vars(statement).values() if type(item) is Value]


def _naming_shared(statement: Statement, numbers: Iterator[int]) -> Code:
    if isinstance(statement, If) and statement.condition is ir.TRUE:
        return statement.body
    if not isinstance(statement, Let | Assign | Store):
        return [statement]
    parts = ir.parts_of(*_values_of(statement))
    uses = Counter(arg for part in parts for arg in part.args if arg.args)
    lets: Code = []
    named: dict[Value, Value] = {}

    def name(part: Value) -> Value:
        if part.args and part not in named:
            named[part] = ir.with_args(part, tuple(map(name, part.args)))
            if uses[part] > 1 and not (part.op == "bitcast" and not named[part].args[0].args):
                variable = ir.variable(f"x{next(numbers)}", part.dtype, part.axes)
                lets.append(Let(variable, named[part]))
                named[part] = variable
        return named.get(part, part)

    if max(uses.values(), default=0) < 2:
        return [statement]
    kind: Any = type(statement)
    fields = [name(item) if type(item) is Value else item for item in vars(statement).values()]
    return [*lets, kind(*fields)]


def _without_unused(code: Code, used: set[Hashable]) -> Code:
    """Goes backward. `used` holds the names that later code needs, and gains those of this."""
    kept: Code = []
    for each in reversed(code):
        values = _values_of(each)
        if isinstance(each, Let):
            if each.variable.attr not in used:
                continue
            used.remove(each.variable.attr)
            values = [each.value]
        inner = {}
        for field, body in vars(each).items():
            if type(body) is list:
                own: set[Hashable] = set()
                inner[field] = _without_unused(body, own)
                used |= own
        used.update(part.attr for part in ir.parts_of(*values) if part.op == "variable")
        kept.append(type(each)(**vars(each) | inner) if inner else each)
    return kept[::-1]
