"""Fusion: split a step into passes, each one sweep over one shape."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple

from symopt.codegen.passes.dataflow import (
    ADDRESSING,
    LOADED,
    STAGE_STRIDE,
    Dataflow,
    RowView,
    is_addressable,
    is_resident,
    postorder,
    value_args,
)
from symopt.codegen.passes.demand import demand_of
from symopt.codegen.passes.symmetry import symmetric_products
from symopt.errors import GraphError
from symopt.graph.codecs import GROUP
from symopt.graph.coding import block_rows, is_blocked
from symopt.graph.indexing import row_lists
from symopt.graph.limits import MOST_KERNELS, MOST_OPERATIONS
from symopt.graph.node import Node, Shape, Tier, is_flag, row_shape, unwrap
from symopt.graph.outer import is_thin
from symopt.graph.step import Step

# Source must not grow with the number of tensors, even when all of them hang on one weight.
_MOST_RESULTS = 32


class Result(NamedTuple):
    """Something that a pass writes."""

    kind: Literal["variable", "output", "readback", "temporary", "snapshot", "partials", "term"]
    node: Node  # the variable, output or reduction that the result stands for
    value: Node
    conditions: tuple[Node, ...] = ()
    total: tuple[Node, int] | None = None  # for a term: its total, and its position there
    key: tuple[Node, ...] = ()  # for stochastic rounding: the salt and the step

    @property
    def shape(self) -> Shape:
        return self.value.shape if self.kind == "partials" else self.node.shape


@dataclass(eq=False)
class Pass:
    stage: int
    shape: Shape
    split: int | None = None  # set when the pass must see its shape as rows
    product: Node | None = None
    symmetric: bool = False  # whether that product is
    results: list[Result] = field(default_factory=list)
    snapshots: set[Node] = field(default_factory=set)  # variables read from an earlier copy
    temporaries: set[Node] = field(default_factory=set)  # values that an earlier pass stored
    nodes: list[Node] = field(default_factory=list)  # what it computes or loads, in order
    predicate: tuple[Node, ...] = ()  # flags and row masks that all of its results share

    def operands_of(self, node: Node) -> tuple[Node, ...]:
        """What the pass computes `node` from: nothing, if it reads it from memory."""
        if node.tier is Tier.HOST or node in self.temporaries:
            return ()
        if node.op in LOADED:
            # An absent input must not be read.
            return tuple(c for source in _resident_sources(node) for c in source.conditions)
        if node.op == "assign" and all(c in self.predicate for c in node.assignment.conditions):
            return node.args[1:2]
        return value_args(node)

    def variables_read(self) -> Iterable[tuple[Node, Node]]:
        """Each node that loads a variable, with that variable."""
        for node in self.nodes:
            if node.op in LOADED and node not in self.temporaries:
                yield from ((node, v) for v in _resident_sources(node) if v.op == "variable")


def _resident_sources(node: Node) -> list[Node]:
    if node.op in ADDRESSING:
        return list(filter(is_addressable, value_args(node)))
    return [node] if is_resident(node) else []


class Fusion:
    """Reductions run as early as they can, and every variable is stored in the last stage.

    Later passes recompute what they need from the old values, so no pass but the last writes
    anything the size of a tensor.
    """

    def __init__(self, step: Step, readbacks: Iterable[Node]) -> None:
        self.demand = demand_of(step)
        self.flow = Dataflow(step.nodes, self.demand)
        if self.flow.rows and (repeated := self.flow.repeated_products(step.nodes)):
            self.flow = Dataflow(step.nodes, self.demand, repeated)
        if (stages := max(self.flow.ready.values(), default=0) // STAGE_STRIDE) > MOST_KERNELS:
            raise too_many_kernels(stages)
        self.combined: list[Node] = []  # reductions and totals whose value some pass reads
        self.exchanges: list[Node] = []  # reductions that the host continues over other processes
        self.term_of: dict[Node, tuple[Node, int]] = {}  # reductions that a total combines directly
        self.temporaries: set[Node] = set()
        self.library: list[Node] = []  # results of library calls that something reads
        self.passes: list[Pass] = []
        self._symmetric = symmetric_products(step.nodes) if self.flow.rows else set()
        self._open: dict[object, Pass] = {}

        final = {
            new: self._store(variable, new)
            for variable, new in step.assignments.items()
            if variable.tier is not Tier.HOST and new.args[1:] != (variable, variable)
        }
        wanted = [Result("output", node, node, _given(node)) for node in step.outputs if node.shape]
        wanted += [Result("readback", node, node, _given(node)) for node in readbacks]
        anchored = [*final.items(), *((result.node, result) for result in dict.fromkeys(wanted))]
        last = max((self.flow.ready[anchor] for anchor, _ in anchored), default=0)
        for anchor, result in anchored:
            early = result.kind != "variable" and anchor in self.flow.rows
            self._add(result, self.flow.ready[anchor] if early else last, anchor)
        self._add_what_is_read(step.nodes, {anchor for anchor, _ in anchored})

        for each in self.passes:
            self._trace(each)
        self._merge_readers_with_writers(last)
        self._snapshot_what_is_still_shared(last)
        self.passes.sort(key=lambda each: each.stage)

    def _store(self, variable: Node, assign: Node) -> Result:
        key = assign.args[1].args[1:] if assign.args[1].op == "keyed" else ()
        if unwrap(assign.args[2]) is variable:
            conditions = self._conditions(assign, assign.args[0], assign.assignment.conditions)
            value = assign.args[1]
            if (
                value.op == "where"
                and value.args[0].tier is Tier.HOST
                and value.args[2] is variable
            ):
                conditions += (value.args[0],)  # at other steps it keeps its value
            return Result("variable", variable, value, conditions, key=key)
        # It follows another update of the same variable, so it stores wherever either one does.
        conditions, earlier = assign.assignment.conditions, assign
        while (earlier := unwrap(earlier.args[2])) is not variable:
            conditions = tuple(c for c in conditions if c in earlier.assignment.conditions)
        shared = tuple(c for c in conditions if c not in self.flow.rows)
        return Result("variable", variable, assign, shared, key=key)

    def _conditions(self, user: Node, predicate: Node, parts: tuple[Node, ...]) -> tuple[Node, ...]:
        """The parts of a predicate, unless only the whole of it is within reach of `user`."""
        return (predicate,) if any(self.flow.is_cut(user, part) for part in parts) else parts

    def _add(self, result: Result, stage: int, anchor: Node) -> None:
        rows = self.flow.sweep.get(anchor) if result.kind == "partials" else None
        shape, split, product = rows or self.flow.rows.get(anchor) or (result.shape, None, None)
        family = self.flow.family.get(anchor, anchor) if product is None else product
        flags = self.demand.get(anchor, ()) if result.kind in ("temporary", "partials") else ()
        result = result._replace(conditions=result.conditions + flags) if flags else result
        key: tuple[object, ...] = (stage, family, shape, result.total, flags * (product is None))
        found = self._open.get(key)
        if found and split is not None and found.split not in (None, split):
            key += (split,)
            found = self._open.get(key)
        if found is None or len(found.results) >= _MOST_RESULTS:
            found = self._open[key] = Pass(stage, shape, None, product, product in self._symmetric)
            self.passes.append(found)
        found.split = found.split if split is None else split
        found.results.append(result)

    def _add_what_is_read(self, nodes: list[Node], needed: set[Node]) -> None:
        """Add the passes that produce the reductions and temporaries which later ones load."""
        temporaries, reductions = self.temporaries, []
        for node in reversed(nodes):
            if node.tier is Tier.HOST or (node not in needed and node not in self.term_of):
                continue
            if node.op in ("reduce", "total") and node in needed:
                self.combined.append(node)
            if node.op == "total":
                needed.update(self._add_terms(node))
                continue
            if node.op == "reduce":
                reductions.append(node)
            elif node.op == "exchange":
                self.exchanges.append(node)
            elif node.op == "library":
                self.library.append(node)
            for arg in value_args(node):
                needed.add(arg)
                if self.flow.is_cut(node, arg) and arg not in temporaries and arg.op != "library":
                    temporaries.add(arg)
                    self._add(Result("temporary", arg, arg, _given(arg)), self.flow.ready[arg], arg)
        for node in reversed(reductions):
            conditions = self._conditions(node, node.args[1], node.reduction.conditions)
            result = Result("partials", node, node.args[0], conditions)
            self._add(result, self.flow.ready[node] - STAGE_STRIDE, node)
        self.combined.reverse()
        self.exchanges.reverse()

    def _add_terms(self, total: Node) -> list[Node]:
        """Returns the terms that are not reductions which `total` alone combines."""
        copied = []
        for position, term in enumerate(total.args):
            if self.flow.first_total.get(term) == (total, position):
                self.term_of[term] = (total, position)
            else:
                copied.append(term)
                result = Result("term", term, term, total=(total, position))
                self._add(result, self.flow.ready[term], term)
        return copied

    def _trace(self, each: Pass) -> None:
        rows = self.flow.rows
        by_first_axis = each.split in (None, 1)
        each.predicate = tuple(
            condition
            for condition in each.results[0].conditions
            if all(condition in result.conditions for result in each.results)
            and condition not in rows
            and (
                (not condition.shape and (each.shape or condition.tier is not Tier.DATA))
                or (each.product is None and row_lists(condition))
                or (by_first_axis and condition.shape == row_shape(each.shape) != each.shape)
            )
        )
        own = None if each.split is None else RowView(each.shape, each.split, each.product)

        # It may as well load its factors, and what would keep a library's results in memory.
        factors = () if each.product is None else value_args(each.product)

        def children(node: Node) -> tuple[Node, ...]:
            is_stored = node in self.temporaries and self.flow.ready[node] < each.stage
            is_at_hand = is_stored and (node in factors or node in self.flow.from_library)
            if rows.get(node, own) != own or (is_at_hand and not is_resident(node)):
                each.temporaries.add(node)
            return each.operands_of(node)

        roots = [node for r in each.results for node in (*r.conditions, r.value, *r.key)]
        each.nodes = postorder(roots, children if rows or self.library else each.operands_of)
        if len(each.nodes) > MOST_OPERATIONS:
            raise GraphError(
                f"Each element of {each.results[0].node!r} takes {len(each.nodes):,} operations; "
                f"the limit is {MOST_OPERATIONS:,}. Split the work over several steps."
            )
        each.split = _split(each)

    def _merge_readers_with_writers(self, last: int) -> None:
        writers = self._writers()
        pending = [each for each in reversed(self.passes) if each.stage == last]
        merged: set[Pass] = set()
        while pending:
            reader = pending.pop()
            others = (writers.get(node, reader) for node in reader.nodes if reader not in merged)
            pair = next(filter(None, (_merge_order(reader, other) for other in others)), None)
            if pair:
                kept, absorbed = pair
                same_shape = kept.shape == absorbed.shape
                kept.split = kept.split or (absorbed.split if same_shape else 1)
                kept.results += absorbed.results
                kept.temporaries = set()
                writers.update({r.node: kept for r in absorbed.results if r.kind == "variable"})
                merged.add(absorbed)
                self._trace(kept)
                pending.append(kept)
        self.passes = [each for each in self.passes if each not in merged]

    def _snapshot_what_is_still_shared(self, last: int) -> None:
        """No pass may read a variable that another one of its stage writes."""
        writers = self._writers()
        copied: dict[Node, None] = {}
        for reader in (each for each in self.passes if each.stage == last):
            for node, variable in reader.variables_read():
                if variable in writers and (
                    writers[variable] is not reader or variable is not node
                ):
                    reader.snapshots.add(variable)
                    copied[variable] = None
        for variable in copied:
            result = Result("snapshot", variable, variable)
            self.passes.append(Pass(-1, variable.shape, results=[result]))
            self._trace(self.passes[-1])

    def _writers(self) -> dict[Node, Pass]:
        return {r.node: each for each in self.passes for r in each.results if r.kind == "variable"}


def too_many_kernels(count: int) -> GraphError:
    return GraphError(
        f"This step needs at least {count:,} kernels; the limit is {MOST_KERNELS:,}. Each product "
        "or reduction that waits for another takes one, and so does each different rule."
    )


def _given(node: Node) -> tuple[Node, ...]:
    """A value need not be computed when one of its inputs is absent.

    A single number is, since the host may read it back as a flag.
    """
    if node.size == 1:
        return ()
    return tuple(c for c in node.conditions if not is_flag(c) and not c.shape)


def _split(each: Pass) -> int | None:
    """A pass goes by rows if it reduces or lists them, or reads a value per row or column."""
    masked = any(condition.shape for condition in each.predicate)
    split = 1 if each.split is None and masked else each.split
    for node in each.nodes:
        if node.op == "indexed_rows" or (node.op == "input" and node.tensor.duplicates):
            fits = each.shape if node.op == "input" else row_shape(each.shape)
            if split not in (None, 1) or node.shape != fits:
                raise GraphError(
                    f"The sparse input {node.tensor.name!r} can be used in its own shape, and "
                    "reduced over whole rows or all of it, but not broadcast or reduced over "
                    "fewer axes."
                )
            split = 1
    blocked = [n for n in (*each.nodes, *(r.node for r in each.results)) if is_blocked(n)]
    if split is None and len(each.shape) > 1 and blocked and block_rows(each.shape)[1] % GROUP:
        split = 1
    if split is None and len(each.shape) > 1 and not blocked:
        narrow = {node.shape for node in each.nodes if node.op in LOADED} - {each.shape}
        splits = range(1, len(each.shape))
        by_row = (k for k in splits if row_shape(each.shape, k) in narrow)
        by_column = (k for k in splits if any(_is_one_row(s, each.shape, k) for s in narrow))
        return next(chain(by_row, by_column), None)
    return split


def _is_one_row(shape: Shape, target: Shape, split: int) -> bool:
    """Whether `shape` broadcasts to `target` by being repeated for every row."""
    padded = (1,) * (len(target) - len(shape)) + shape
    return padded == (1,) * split + target[split:] and math.prod(shape) != 1


def _merge_order(one: Pass, other: Pass) -> tuple[Pass, Pass] | None:
    """The two passes as (kept, absorbed), if one sweep can do the work of both."""
    if one is other or len(one.results) + len(other.results) > _MOST_RESULTS // 2:
        return None
    if one.product is not None or other.product is not None:
        kept, absorbed = (one, other) if other.product is None else (other, one)
        is_plain = absorbed.split is None and absorbed.shape == kept.shape
        return (
            (kept, absorbed)
            if is_plain and kept.product is not None and is_thin(kept.product)
            else None
        )
    if one.shape == other.shape:
        compatible = None in (one.split, other.split) or one.split == other.split
        return (one, other) if compatible else None
    for wide, narrow in ((one, other), (other, one)):
        fits = wide.shape and narrow.shape == row_shape(wide.shape, wide.split or 1)
        reduces = any(node.op in ("row_reduce", "lookup", "scatter") for node in narrow.nodes)
        if fits and not reduces and narrow.split in (None, wide.split or 1):
            return wide, narrow
    return None
