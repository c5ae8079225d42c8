"""The statements of the kernel IR.

Lowering says what is done, with the statements on blocks in the second half of this file. A
schedule replaces those by the plain ones of the first half, which is all that a printer sees.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from symopt.codegen.ir.keys import Keys
from symopt.codegen.ir.values import TRUE, Access, Buffer, Value, parts_of, rewritten
from symopt.graph.node import DType


class Statement:
    """Its fields are values, lists of statements, and plain data."""


Code: TypeAlias = list[Statement]
Kind = TypeVar("Kind", bound=Statement)


@dataclass
class Let(Statement):
    variable: Value
    value: Value
    mutable: bool = False


@dataclass
class Assign(Statement):
    variable: Value
    value: Value


@dataclass
class Store(Statement):
    """With a `count`, it stores a block of neighbouring elements from `index` on."""

    access: Access
    index: Value
    value: Value
    predicate: Value = TRUE
    count: Value | None = None


@dataclass
class Do(Statement):
    """An operation that has an effect, and no result."""

    effect: Value


@dataclass
class Bind(Statement):
    """Points a buffer at the memory that a table entry names."""

    buffer: Buffer
    entry: Value


@dataclass
class Allocate(Statement):
    """An array of blocks. Its length is known when the kernel is built."""

    buffer: Buffer
    length: Value


@dataclass
class If(Statement):
    condition: Value
    body: Code
    otherwise: Code = field(default_factory=list)


@dataclass
class For(Statement):
    variable: Value
    begin: Value
    end: Value
    step: Value
    body: Code
    unroll: bool = False
    pipelined: bool = False  # it stores nothing, so later turns' loads may start early


@dataclass
class While(Statement):
    condition: Value
    body: Code


@dataclass
class Chunks(Statement):
    """For each `chunk` of each `tensor` in the table, in any order and on any core."""

    tensor: Value
    chunk: Value
    body: Code


class Run(NamedTuple):
    """The keys [first, last), which all name one row."""

    keys: Keys
    first: Value
    last: Value


@dataclass
class RowLoop(Statement):
    """For each row in [begin, end), or with a `run`, each row that the keys in that range name.

    `setup` may also run for no row, with `live` false. `work` and `finish` count only where
    `active`. What `finish` stores, nothing before it sees.
    """

    row: Value
    live: Value
    begin: Value
    end: Value
    width: Value
    setup: Code
    active: Value
    work: Code
    finish: Code
    run: Run | None = None
    sequential: bool = False  # each key is a run of its own, and sees what the last one stored


@dataclass
class Sweep(Statement):
    """For each block of the elements [begin, end): `count` of them, from `index` on."""

    index: Value
    count: Value
    begin: Value
    end: Value
    body: Code


@dataclass
class Reduce(Statement):
    """Defines `variable` from the lanes of a group of 16, of a row or of the whole chunk."""

    variable: Value
    op: str
    value: Value
    scope: Literal["group", "row", "chunk"]


@dataclass
class SumRun(Statement):
    """Defines `variable` as the sum of `term` for each `key` of a run, in order."""

    variable: Value
    run: Run
    key: Value
    term: Value


@dataclass
class Once(Statement):
    """Done once for a chunk, however many threads share it."""

    body: Code


@dataclass
class Tile(Statement):
    """Computes the rows [begin, end) and `columns` columns from `left` of a matrix product.

    `factors` are one element of each side, in terms of `row`, `step` and `column`.
    """

    row: Value
    step: Value
    column: Value
    count: Value
    factors: tuple[Value, Value]
    right_block: Value | None  # `count` elements of the right side, if they lie side by side
    left_transposed: bool
    begin: Value
    end: Value
    left: Value
    rows: int  # at most
    columns: int
    width: Value
    depth: Value
    right_run: Value | None = None  # `count` of its elements from `step` on, if those lie so
    symmetric: bool = False
    thin: bool = False

    @property
    def only_sums(self) -> bool:
        """Whether its left side is one row of ones."""
        return self.factors[0].op == "const"


@dataclass
class Function:
    """A kernel, or with a `result` a function that kernels call."""

    name: str
    body: Code
    # Elements in a block: a number, or as many as fill one of the processor's registers.
    lanes: int | Literal["register32", "register64"] = 1
    rows: int = 1  # in a block
    steps: int = 0  # of a product's depth, in a block of one of its factors
    grouped: bool = False  # a block's groups of 16 lanes are an axis of their own
    threads: int = 1  # that share a chunk
    columns: tuple[str, ...] = ()  # of its tensor table
    scalars: DType | None = None  # a row of its scalars table
    parameters: tuple[Buffer | Value, ...] = ()
    result: Value | None = None


def replace_each(code: Code, kind: type[Kind], rule: Callable[[Kind], Code]) -> Code:
    """Puts what `rule` gives in the place of each statement of a kind, innermost first."""
    result: Code = []
    for each in code:
        fields = vars(each)
        if list in map(type, fields.values()):
            inner = {k: replace_each(v, kind, rule) for k, v in fields.items() if type(v) is list}
            each = type(each)(**fields | inner)
        result += rule(each) if isinstance(each, kind) else [each]
    return result


def map_values(code: Code, rule: Callable[[Value], Value], done: dict[Value, Value]) -> Code:
    """`rewritten`, for every value in the code."""

    def mapped(item: Any) -> Any:
        if type(item) is Value:
            return rewritten(item, rule, done)
        return map_values(item, rule, done) if type(item) is list else item

    return [type(each)(*map(mapped, vars(each).values())) for each in code]


def substitute(code: Code, replacements: dict[Value, Value]) -> Code:
    return map_values(code, lambda value: value, dict(replacements))


def find(code: Code, kind: type[Kind]) -> Iterator[Kind]:
    for each in code:
        if isinstance(each, kind):
            yield each
        for inner in vars(each).values():
            if type(inner) is list:
                yield from find(inner, kind)


def values_in(code: Code) -> Iterator[Value]:
    fields = (item for each in find(code, Statement) for item in vars(each).values())
    return parts_of(*dict.fromkeys(item for item in fields if type(item) is Value))


def block_accesses(code: Code) -> dict[Buffer, Value]:
    """Each buffer that is read or written in blocks, with the index at which one begins."""
    loads = {v.access.buffer: v.args[0] for v in values_in(code) if v.op == "load_block"}
    return loads | {s.access.buffer: s.index for s in find(code, Store) if s.count is not None}
