"""Fusion: split a step into passes, each one sweep over one shape."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from symopt.codegen.dataflow import (
    LOADED,
    STAGE_STRIDE,
    Dataflow,
    Rows,
    is_term,
    postorder,
    value_args,
)
from symopt.graph.node import Node, Shape, Tier, is_flag, unwrap
from symopt.graph.step import Step

# Merging passes avoids a copy of a variable, but source must not grow with the number of tensors.
_MOST_MERGED_RESULTS = 16


class Result(NamedTuple):
    """Something that a pass writes."""

    kind: Literal["variable", "output", "readback", "temporary", "snapshot", "partials", "term"]
    node: Node  # the variable, output or reduction that the result stands for
    value: Node
    conditions: tuple[Node, ...] = ()
    total: tuple[Node, int] | None = None  # for a term: its total, and its position there


@dataclass(eq=False)
class Pass:
    stage: int
    shape: Shape
    split: int | None = None  # set when the pass must see its shape as rows
    results: list[Result] = field(default_factory=list)
    snapshots: set[Node] = field(default_factory=set)  # variables read from an earlier copy
    nodes: list[Node] = field(default_factory=list)  # what it computes or loads, in order
    gate: tuple[Node, ...] = ()  # conditions that all of its results share


class Fusion:
    """Reductions run as early as they can, and every variable is stored in the last stage.

    Later passes recompute what they need from the old values, so no pass but the last writes
    anything the size of a tensor.
    """

    def __init__(self, step: Step, readbacks: Iterable[Node]) -> None:
        self.flow = Dataflow(step.nodes)
        self.folds: list[Node] = []  # reductions and totals whose value some pass reads
        self.term_of: dict[Node, tuple[Node, int]] = {}  # reductions that a total folds directly
        self._passes: dict[object, Pass] = {}
        self._temporaries: set[Node] = set()

        final = [_store(variable, new) for variable, new in step.assignments.items()]
        final = [result for result in final if result.node.tier is not Tier.HOST]
        outputs = dict.fromkeys(node for node in step.outputs if node.shape)
        final += [Result("output", node, node, _selecting(node)) for node in outputs]
        final += [Result("readback", node, node, _selecting(node)) for node in readbacks]
        anchors = [step.assignments[r.node] if r.kind == "variable" else r.node for r in final]
        last = max((self.flow.ready[anchor] for anchor in anchors), default=0)
        for result, anchor in zip(final, anchors, strict=True):
            if self.flow.is_cut(anchor, result.value) or any(
                self.flow.is_cut(anchor, node) for node in result.conditions
            ):
                result = result._replace(value=anchor, conditions=())
            self._add(result, last, anchor)
        self._add_what_is_read(step.nodes, anchors)

        self.passes = list(self._passes.values())
        for each in self.passes:
            self._trace(each)
        self._separate_reads_from_writes(last)
        self.passes.sort(key=lambda each: each.stage)

    def _add(self, result: Result, stage: int, anchor: Node) -> None:
        shape, split = self.flow.rows.get(anchor) or (anchor.shape, None)
        key: tuple[object, ...] = (stage, self.flow.family.get(anchor, anchor), shape)
        if result.kind == "term":
            key += (result.total,)
        found = self._passes.get(key)
        while found and (
            len(found.results) >= 4 * _MOST_MERGED_RESULTS
            and result.kind != "variable"
            or None not in (split, found.split)
            and split != found.split
        ):
            key += (split,)
            found = self._passes.get(key)
        if found is None:
            found = self._passes[key] = Pass(stage, shape)
        found.split = found.split or split
        found.results.append(result)

    def _add_what_is_read(self, nodes: list[Node], anchors: list[Node]) -> None:
        """Add the passes that produce the reductions and temporaries which later ones load."""
        needed, folded = set(anchors), set()
        for node in reversed(nodes):
            if node.tier is Tier.HOST or (node not in needed and node not in self.term_of):
                continue
            if node.op in ("reduce", "total") and node in needed:
                folded.add(node)
                self.folds.append(node)
            if node.op == "total":
                needed.update(self._add_terms(node))
                continue
            for arg in value_args(node):
                needed.add(arg)
                if self.flow.is_cut(node, arg) and arg not in self._temporaries:
                    self._temporaries.add(arg)
                    result = Result("temporary", arg, arg, _selecting(arg))
                    self._add(result, self.flow.ready[arg], arg)
        for node in nodes:
            if node.op == "reduce" and (node in folded or node in self.term_of):
                stage = self.flow.ready[node] - STAGE_STRIDE
                self._add(Result("partials", node, node.args[0], node.attr[1]), stage, node.args[0])
        self.folds.reverse()

    def _add_terms(self, total: Node) -> list[Node]:
        """Returns the terms that are not reductions which `total` alone folds."""
        copied = []
        for position, term in enumerate(total.args):
            if is_term(total, term) and term not in self.term_of:
                self.term_of[term] = (total, position)
            else:
                copied.append(term)
                result = Result("term", term, term, total=(total, position))
                self._add(result, self.flow.ready[total] - STAGE_STRIDE, term)
        return copied

    def _trace(self, each: Pass) -> None:
        flow = self.flow
        shared = [set(result.conditions) for result in each.results[1:]]
        each.gate = tuple(
            condition
            for condition in each.results[0].conditions
            if all(condition in others for others in shared) and condition not in flow.rows
        )
        gate = set(each.gate)

        def children(node: Node) -> tuple[Node, ...]:
            if node.tier is Tier.HOST or node.op in LOADED:
                return ()
            if node.op == "assign" and gate.issuperset(node.attr[1]):
                args = node.args[1:2]
            else:
                args = value_args(node)
            return tuple(a for a in args if not flow.is_cut(node, a)) if flow.rows else args

        roots = [node for result in each.results for node in (*result.conditions, result.value)]
        each.nodes = postorder(roots, children)

    def _separate_reads_from_writes(self, last: int) -> None:
        """No pass may read a variable that another one of its stage writes."""
        writers = {r.node: p for p in self.passes for r in p.results if r.kind == "variable"}
        pending = [each for each in reversed(self.passes) if each.stage == last]
        merged: set[Pass] = set()
        while pending:
            reader = pending.pop()
            others = (writers.get(node, reader) for node in reader.nodes if reader not in merged)
            pair = next(filter(None, (_merge_order(reader, other) for other in others)), None)
            if pair:
                kept, absorbed = pair
                kept.split = kept.split or absorbed.split or int(kept.shape != absorbed.shape) or None
                kept.results += absorbed.results
                writers.update({r.node: kept for r in absorbed.results if r.kind == "variable"})
                merged.add(absorbed)
                self._trace(kept)
                pending.append(kept)
        self.passes = [each for each in self.passes if each not in merged]

        copied: dict[Node, None] = {}
        for reader in (each for each in self.passes if each.stage == last):
            for node in reader.nodes:
                variable = unwrap(node.args[0]) if node.op == "reshape" else node
                if variable in writers and (writers[variable] is not reader or variable is not node):
                    reader.snapshots.add(variable)
                    copied[variable] = None
        for variable in copied:
            result = Result("snapshot", variable, variable)
            self.passes.append(Pass(-1, variable.shape, results=[result], nodes=[variable]))


def _store(variable: Node, assign: Node) -> Result:
    if unwrap(assign.args[2]) is variable:
        return Result("variable", variable, assign.args[1], assign.attr[1])
    return Result("variable", variable, assign)  # it follows another update of the same variable


def _selecting(node: Node) -> tuple[Node, ...]:
    """A value need not be computed when one of its inputs is absent."""
    return tuple(c for c in node.conditions if not is_flag(c) and not c.shape)


def _merge_order(one: Pass, other: Pass) -> tuple[Pass, Pass] | None:
    """The two passes as (kept, absorbed), if one sweep can do the work of both."""
    if one is other or len(one.results) + len(other.results) > _MOST_MERGED_RESULTS:
        return None
    if one.shape == other.shape:
        compatible = None in (one.split, other.split) or one.split == other.split
        return (one, other) if compatible else None
    for wide, narrow in ((one, other), (other, one)):
        rows = Rows(wide.shape, wide.split or 1)
        if wide.shape and narrow.split is None and narrow.shape == rows.row_shape:
            return wide, narrow
    return None
