"""A kernel body: what a pass does, with its tensors, shapes and scalars left as parameters."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

from symopt.codegen.dataflow import reshaped_in_place
from symopt.codegen.passes import Pass, Result
from symopt.errors import GraphError
from symopt.graph.coding import BLOCK, is_blocked, stream_of
from symopt.graph.node import TRANSPARENT, DType, Node, Shape, Tier, broadcasts_to, row_shape


class Level(IntEnum):
    """How often a value changes within a pass."""

    TENSOR = 0
    ROW = 1
    ELEMENT = 2


class Place(NamedTuple):
    """The memory behind an operand."""

    kind: Literal[
        "variable", "input", "keys", "output", "temporary", "snapshot", "readback", "partials",
        "folded", "scales",
    ]  # fmt: skip
    node: Node
    position: int | None = None  # among the partial results of a total


class Operand(NamedTuple):
    storage: DType
    level: Level
    strides: int = 0  # for a broadcast operand: how many runs of axes it has
    blocks: str | None = None  # the kind of 8-bit state, whose scales are the next operand


class Instruction(NamedTuple):
    """An elementwise operation, or one of these, with its `attr`:

    - `scalar` (a field of the scalars table), `cast`, `row_reduce` (an operation),
      `narrowed` (a dtype)
    - `load` (an operand), whose argument, if any, says whether there is anything to read
    - `listed` (a keys operand), `merge` (a keys operand and a values operand)
    """

    op: str
    args: tuple[int, ...]
    attr: Hashable
    dtype: DType
    level: Level


class Store(NamedTuple):
    operand: int
    value: int
    conditions: tuple[int, ...]
    level: Level
    reduction: str | None = None  # if set, one partial result is stored for each chunk
    key: tuple[int, ...] = ()  # for stochastic rounding: the salt and the step
    stream: int = 0  # and which of the tensor's streams of noise it takes


class Body(NamedTuple):
    """Hashable: passes with equal bodies share a kernel."""

    operands: tuple[Operand, ...]
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    gate: tuple[int, ...] = ()
    by_rows: bool = False
    listed: int | None = None  # the keys operand whose rows are the only ones visited
    sequential: bool = False  # a repeated row is visited once for each key


@dataclass(eq=False)
class Binding:
    """The parameters that make a body one tensor's pass."""

    stage: int
    size: int  # rows, for a pass that goes by rows
    width: int = 1
    places: list[Place] = field(default_factory=list)
    strides: list[int] = field(default_factory=list)  # (inner, extent, stride) for each run
    scalars: list[Node] = field(default_factory=list)
    nodes: dict[int, Node] = field(default_factory=dict)  # by instruction, for names
    count: Node | None = None  # the step number of the weight that it updates


def extract(each: Pass, term_of: dict[Node, tuple[Node, int]]) -> tuple[Body, Binding]:
    extraction = _Extraction(each, term_of)
    return extraction.body, extraction.binding


def fold(node: Node, stage: int) -> tuple[Body, Binding]:
    """The pass that finishes a reduction. Its size is set once the chunks are counted."""
    operands = (Operand(node.dtype, Level.ELEMENT), Operand(node.dtype, Level.TENSOR))
    load = Instruction("load", (), 0, node.dtype, Level.ELEMENT)
    store = Store(1, 0, (), Level.ELEMENT, node.attr if node.op == "total" else node.attr[0])
    places = [Place("partials", node), Place("folded", node)]
    return Body(operands, (load,), (store,)), Binding(stage, 0, places=places)


class _Extraction:
    def __init__(self, each: Pass, term_of: dict[Node, tuple[Node, int]]) -> None:
        self._pass = each
        self._term_of = term_of
        self._row_shape = None if each.split is None else row_shape(each.shape, each.split)
        split = len(each.shape) if each.split is None else each.split
        rows, width = math.prod(each.shape[:split]), math.prod(each.shape[split:])
        self.binding = Binding(each.stage, rows, width)
        self._operands: list[Operand] = []
        self._operand_of: dict[Hashable, int] = {}
        self._instructions: list[Instruction] = []
        self._index: dict[Node, int] = {}

        for node in each.nodes:
            self._index[node] = self._translate(node)
        stores = tuple(map(self._store, each.results))
        listed = next((node for node in each.gate if node.op == "listed"), None)
        self.body = Body(
            tuple(self._operands),
            tuple(self._instructions),
            stores,
            tuple(self._index[node] for node in each.gate if node is not listed),
            each.split is not None,
            None if listed is None else self._keys(listed),
            self._is_sequential(listed),
        )

    def _is_sequential(self, listed: Node | None) -> bool:
        only_updates = all(result.kind == "variable" for result in self._pass.results)
        for kind, node, _ in self.binding.places:
            if kind == "keys" and node.attr.duplicates == "sequential":
                if not (only_updates and listed is not None and listed.attr is node.attr):
                    raise GraphError(
                        f"{node!r} applies repeated rows one after another, so there is no single "
                        "gradient for a norm, an average or an output to use. Sum them instead."
                    )
                return True
        return False

    def _emit(
        self, op: str, args: tuple[int, ...], attr: Hashable, node: Node, level: Level
    ) -> int:
        self.binding.nodes[len(self._instructions)] = node
        self._instructions.append(Instruction(op, args, attr, node.dtype, level))
        return len(self._instructions) - 1

    def _translate(self, node: Node) -> int:
        each = self._pass
        if node.tier is Tier.HOST:
            self.binding.scalars.append(node)
            return self._emit("scalar", (), len(self.binding.scalars) - 1, node, Level.TENSOR)
        if node in each.temporaries:
            return self._load(Place("temporary", node), node)
        operands = each.operands_of(node)
        args = tuple([self._index[arg] for arg in operands])
        match node.op:
            case "reduce" | "total":
                return self._load(Place("folded", node), node)
            case "listed":
                return self._emit("listed", (), self._keys(node), node, Level.ROW)
            case "input" if node.attr.duplicates:
                operand = self._operand(Place("input", node), node.shape, node.attr.storage)
                return self._emit("merge", (), (self._keys(node), operand), node, Level.ELEMENT)
            case "variable" | "input" | "reshape":
                source = reshaped_in_place(node) if node.op == "reshape" else node
                if source is None:
                    return self._load(Place("temporary", node.args[0]), node)
                if source.op == "input":
                    gated = operands[0] in each.gate and node.shape == each.shape
                    return self._load(Place("input", source), node, () if gated else args)
                return self._load(self._variable(source), node)
            case "row_reduce":
                return self._emit("row_reduce", args, node.attr[0], node, Level.ROW)
            case op if op in TRANSPARENT or (op == "assign" and len(args) == 1):
                return args[0]
        level = max([self._instructions[arg].level for arg in args])
        attr = node.attr if node.op == "narrowed" else None
        return self._emit("where" if node.op == "assign" else node.op, args, attr, node, level)

    def _variable(self, variable: Node) -> Place:
        return Place("snapshot" if variable in self._pass.snapshots else "variable", variable)

    def _keys(self, node: Node) -> int:
        source = node.graph.inputs[node.attr.name]
        return self._operand(Place("keys", source), (), source.dtype)

    def _load(self, place: Place, node: Node, guard: tuple[int, ...] = ()) -> int:
        operand = self._operand(place, node.shape, _storage(place))
        return self._emit("load", guard, operand, node, self._operands[operand].level)

    def _operand(self, place: Place, shape: Shape, storage: DType) -> int:
        key = (place, shape)
        if key not in self._operand_of:
            self._operand_of[key] = len(self._operands)
            self.binding.places.append(place)
            uniform = place.kind in ("folded", "partials", "keys")
            self._operands.append(
                Operand(storage, Level.TENSOR) if uniform else self._access(shape, storage)
            )
            if place.kind == "variable" and is_blocked(place.node):
                self._add_scales(place.node, shape)
        return self._operand_of[key]

    def _add_scales(self, variable: Node, shape: Shape) -> None:
        split = self._pass.split
        whole_blocks = split is None or self.binding.width % BLOCK == 0 or split == 1 < len(shape)
        if not (whole_blocks and variable.shape == shape == self._pass.shape):
            raise GraphError(
                f"{variable!r} is 8-bit state, which is read and written in whole blocks. To "
                "reshape, broadcast or reduce it over fewer axes, declare it with kind='exact'."
            )
        self._operands[-1] = self._operands[-1]._replace(blocks=variable.attr.kind)
        self._operands.append(Operand(variable.attr.storage, Level.TENSOR))
        self.binding.places.append(Place("scales", variable))

    def _access(self, shape: Shape, storage: DType) -> Operand:
        if shape == self._pass.shape:
            return Operand(storage, Level.ELEMENT)
        if shape == self._row_shape:
            return Operand(storage, Level.ROW)
        if math.prod(shape) == 1:
            return Operand(storage, Level.TENSOR)
        level, target = Level.ELEMENT, self._pass.shape
        if self._row_shape is not None and broadcasts_to(shape, self._row_shape):
            level, target = Level.ROW, self._row_shape
        runs = [] if math.prod(shape) == math.prod(target) else _runs(shape, target)
        self.binding.strides += [number for run in runs for number in run]
        return Operand(storage, level, len(runs))

    def _store(self, result: Result) -> Store:
        level = Level.ELEMENT if result.shape == self._pass.shape else Level.ROW
        value = self._index[result.value]
        conditions = [self._index[c] for c in result.conditions if c not in self._pass.gate]
        if result.kind in ("partials", "term"):
            total = result.total or self._term_of.get(result.node) or (result.node, None)
            operand = self._operand(Place("partials", *total), (), result.node.dtype)
            reduction = total[0].attr if total[0].op == "total" else total[0].attr[0]
            return Store(operand, value, tuple(conditions), level, reduction)
        place = Place(result.kind, result.node)
        for condition in tuple(conditions):
            if self._instructions[condition].level is Level.ELEMENT:
                conditions.remove(condition)
                args = (condition, value, self._load(place, result.node))
                value = self._emit("where", args, None, result.node, Level.ELEMENT)
        operand = self._operand(place, result.shape, _storage(place))
        key = tuple(self._index[node] for node in result.key)
        stream = stream_of(result.node.attr.role) if key else 0
        return Store(operand, value, tuple(conditions), level, None, key, stream)


def _storage(place: Place) -> DType:
    stored: DType = (
        place.node.attr.storage if place.kind in ("variable", "input") else place.node.dtype
    )
    return stored


def _runs(shape: Shape, target: Shape) -> list[tuple[int, int, int]]:
    """Position p of `target` is element sum(p // inner % extent * stride) of `shape`."""
    runs: list[tuple[int, int, int]] = []
    inner = stride = 1
    for have, want in zip(reversed(shape), reversed(target), strict=False):
        if have > 1 and runs and runs[-1][0] * runs[-1][1] == inner:
            runs[-1] = (runs[-1][0], runs[-1][1] * have, runs[-1][2])
        elif have > 1:
            runs.append((inner, have, stride))
        inner, stride = inner * want, stride * have
    return runs
