"""A kernel body: what a pass does, with its tensors, shapes and scalars left as parameters."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from symopt.codegen.passes.dataflow import is_addressable, keeps_blocks, value_args
from symopt.codegen.passes.fusion import Pass, Result
from symopt.errors import GraphError
from symopt.graph.coding import is_blocked, stream_of
from symopt.graph.graph import graph_of
from symopt.graph.indexing import row_lists
from symopt.graph.lengths import is_batched, length_at
from symopt.graph.node import (
    INT64,
    TRANSPARENT,
    DType,
    Node,
    Shape,
    Tier,
    broadcasts_to,
    length_node,
    row_shape,
)
from symopt.graph.outer import most_gram_tokens


class Level(IntEnum):
    """How often a value changes within a pass."""

    TENSOR = 0
    ROW = 1
    ELEMENT = 2


class Place(NamedTuple):
    """The memory behind an operand."""

    kind: Literal[
        "variable", "input", "keys", "output", "temporary", "snapshot", "readback", "partials",
        "reduced", "scales", "part", "left", "tokens",
    ]  # fmt: skip
    node: Node
    position: int | None = None  # among the partial results of a total, or the parts of a tensor


class Operand(NamedTuple):
    storage: DType
    level: Level
    strides: int = 0  # for a broadcast operand: how many runs of axes it has
    blocks: str | None = None  # the kind of 8-bit state, whose scales are the next operand
    columns: bool = False  # it is indexed by the position within a row; strides find that row
    first_part: int = 0  # for a tensor in several buffers: the first of their operands


class Product(NamedTuple):
    """The operands of a matrix product. No left one stands for a row of ones."""

    left: int | None
    right: int
    left_transposed: bool
    right_transposed: bool
    vectors: int  # of 16 columns in a tile: fewer for a narrow result
    thin: bool = False  # its depth is small, so that the work after it is bound by memory
    tokens: int | None = None  # the operand that holds its depth, if only the step knows that
    symmetric: bool = False
    squared: bool = False


class Instruction(NamedTuple):
    """An elementwise operation, or one of these, with its `attr`:

    - `scalar` (a field of the scalars table), `cast`, `row_reduce` (an operation),
      `narrowed` (a dtype)
    - `load` (an operand) and `product` (a `Product`), whose arguments say whether there is
      anything to read
    - `gram` (a `Product`) and `gram_diagonal`, with such arguments too
    - `position` of an element in a value, with the (inner, extent, stride) of any broadcast
    - `window` (an operand), with a position, its rows, their length, that of the operand's rows, a
      shift and then such arguments; `random` of a salt, a count and a position
    - `lookup` (a table operand), with a row's index and then such arguments; `one_hot` of an index
    - `indexed` (a keys operand), `merge` (a keys operand and a values operand)
    """

    op: str
    args: tuple[int, ...]
    attr: Any
    dtype: DType
    level: Level

    @property
    def reads(self) -> tuple[int, ...]:
        """The operands whose elements it reads."""
        if isinstance(self.attr, Product):
            return tuple(number for number in self.attr[:2] if number is not None)
        if self.op == "merge":
            return (self.attr[1],)
        return (self.attr,) if self.op in ("load", "lookup", "window") else ()


class Write(NamedTuple):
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
    stores: tuple[Write, ...]
    predicate: tuple[int, ...] = ()
    by_rows: bool = False
    indexed: tuple[int, ...] = ()  # the keys operands whose rows are the only ones visited
    sequential: bool = False  # a repeated row is visited once for each key
    dynamic: bool = False  # the size follows the batch, so a fixed number of chunks share the work
    product: Instruction | None = None

    @property
    def has_gram(self) -> bool:
        return any(each.op.startswith("gram") for each in self.instructions)


@dataclass(eq=False)
class Binding:
    """The parameters that make a body one tensor's pass. Lengths may be `Batched`."""

    stage: int
    size: int  # rows, for a pass that goes by rows
    width: int = 1
    depth: int = 0  # of its matrix product
    factors: tuple[int, ...] = ()  # of a thin one: their widths, and the most tokens for `gram`
    places: list[Place] = field(default_factory=list)
    strides: list[int] = field(
        default_factory=list
    )  # (inner, extent, stride) of runs; part lengths
    scalars: list[Node] = field(default_factory=list)
    nodes: dict[int, Node] = field(default_factory=dict)  # by instruction, for names
    count: Node | None = None  # the step number of the weight that it updates

    def at(self, batch: int) -> Binding:
        """With the lengths that this batch size gives."""
        lengths = [self.size, self.width, self.depth, *self.strides]
        if not is_batched(*lengths):
            return self
        size, width, depth, *strides = (length_at(length, batch) for length in lengths)
        return replace(self, size=size, width=width, depth=depth, strides=strides)


def extract(each: Pass, term_of: dict[Node, tuple[Node, int]]) -> tuple[Body, Binding]:
    extraction = _Extraction(each, term_of)
    return extraction.body, extraction.binding


def combine(node: Node, stage: int) -> tuple[Body, Binding]:
    """The pass that finishes a reduction. Its size is set once the chunks are counted."""
    operands = (Operand(node.dtype, Level.ELEMENT), Operand(node.dtype, Level.TENSOR))
    load = Instruction("load", (), 0, node.dtype, Level.ELEMENT)
    store = Write(1, 0, (), Level.ELEMENT, node.reduction.op)
    places = [Place("partials", node), Place("reduced", node)]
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
        masks = (x for x in each.predicate if each.product is None or x.op == "indexed_rows")
        indexed = next(filter(row_lists, masks), None)
        lists = [] if indexed is None else row_lists(indexed)
        self.body = Body(
            tuple(self._operands),
            tuple(self._instructions),
            stores,
            tuple(self._index[node] for node in each.predicate if node is not indexed),
            each.split is not None,
            tuple(map(self._keys, lists)),
            self._is_sequential(lists),
            is_batched(rows, width),
            None if each.product is None else self._instructions[self._index[each.product]],
        )

    def _is_sequential(self, lists: list[Node]) -> bool:
        only_updates = all(result.kind == "variable" for result in self._pass.results)
        for kind, node, _ in self.binding.places:
            if kind == "keys" and node.tensor.duplicates == "sequential":
                if not (only_updates and len(lists) == 1 and lists[0].tensor is node.tensor):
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
            case "reduce" | "total" | "exchange":
                return self._load(Place("reduced", node), node)
            case "library":
                return self._load(Place("temporary", node), node)
            case "window":
                return self._window(node, args)
            case "random":
                position = self._position(node)
                level = self._instructions[position].level
                return self._emit("random", (*args, position), None, node, level)
            case "indexed_rows":
                return self._emit("indexed_rows", (), self._keys(node), node, Level.ROW)
            case "input" if node.tensor.is_outer:
                return self._emit("product", args, self._product(node), node, Level.ELEMENT)
            case "gram":
                op = "gram_diagonal" if node.attr else "gram"
                return self._emit(op, args, self._product(node.args[0]), node, Level.ROW)
            case "input" if node.tensor.duplicates:
                operand = self._operand(Place("input", node), node.shape)
                return self._emit("merge", (), (self._keys(node), operand), node, Level.ELEMENT)
            case "variable" | "input" | "reshape" | "transpose":
                source = value_args(node)[0] if node.args else node
                predicated = (
                    all(flag in each.predicate for flag in operands) and node.shape == each.shape
                )
                return self._load(self._place(source, node), node, () if predicated else args)
            case "scatter":
                values, indices = value_args(node)
                operand = self._operand(self._place(values), node.shape)
                return self._emit("merge", (), (self._keys(indices), operand), node, Level.ELEMENT)
            case "lookup" | "one_hot":
                return self._indexed(node, args)
            case "product":
                return self._emit("product", args, self._product(node), node, Level.ELEMENT)
            case "row_reduce":
                return self._emit("row_reduce", args, node.reduction.op, node, Level.ROW)
            case op if op in TRANSPARENT or (op == "assign" and len(args) == 1):
                return args[0]
        level = max([self._instructions[arg].level for arg in args])
        attr = node.rounded_to if node.op == "narrowed" else None
        return self._emit("where" if node.op == "assign" else node.op, args, attr, node, level)

    def _length(self, like: Node, length: int) -> int:
        self.binding.scalars.append(node := length_node(like.graph, length))
        return self._emit("scalar", (), len(self.binding.scalars) - 1, node, Level.TENSOR)

    def _position(self, node: Node) -> int:
        """Where each element that the pass visits lies within `node`."""
        level, target = Level.ELEMENT, self._pass.shape
        if node.size == 1:
            return self._length(node, 0)
        if node.shape != target and self._row_shape and broadcasts_to(node.shape, self._row_shape):
            level, target = Level.ROW, self._row_shape
        runs = [] if node.shape == target else _runs(node.shape, _packed(node.shape), target)
        args = tuple([self._length(node, number) for run in runs for number in run])
        self._instructions.append(Instruction("position", args, None, INT64, level))
        return len(self._instructions) - 1

    def _window(self, node: Node, guards: tuple[int, ...]) -> int:
        (axis, start), position = node.window, self._position(node)
        inner = math.prod(node.shape[axis + 1 :])
        rows, widths = math.prod(node.shape[:axis]), (node.shape[axis], node.args[0].shape[axis])
        lengths = [self._length(node, n) for n in (rows, *(k * inner for k in (*widths, start)))]
        operand = self._operand(self._place(value_args(node)[0]))
        level = self._instructions[position].level
        return self._emit("window", (position, *lengths, *guards), operand, node, level)

    def _place(self, source: Node, reader: Node | None = None) -> Place:
        if source is not reader and not is_addressable(source):
            return Place("temporary", source)
        if source.op == "input":
            return Place("input", source)
        return Place("snapshot" if source in self._pass.snapshots else "variable", source)

    def _keys(self, node: Node) -> int:
        return self._operand(Place("keys", graph_of(node).inputs[node.tensor.name]))

    def _indexed(self, node: Node, guards: tuple[int, ...]) -> int:
        *table, indices = value_args(node)
        assert self._row_shape is not None
        operand = self._operand(Place("input", indices), "rows")
        index = self._emit("load", guards, operand, indices, Level.ROW)
        if not table:
            return self._emit("one_hot", (index,), None, node, Level.ELEMENT)
        operand = self._operand(self._place(table[0]), "columns", (index,))
        return self._emit("lookup", (index, *guards), operand, node, Level.ELEMENT)

    def _product(self, node: Node) -> Product:
        if node.op == "input":
            kinds: tuple[Any, ...] = ("left", "input", "tokens")
            first, second, tokens = (self._operand(Place(kind, node)) for kind in kinds)
            return self._thin(node, Product(first, second, True, False, 4, True, tokens))
        *left, right = (self._operand(self._place(source)) for source in value_args(node))
        how = node.contraction
        self.binding.depth, transposed = how.depth, (how.left_transposed, how.right_transposed)
        vectors = next((v for v in (1, 2) if length_at(self.binding.width, 64) <= 16 * v), 4)
        product = Product(left[0] if left else None, right, *transposed, vectors, how.thin)
        if how.thin:
            return self._thin(node, product)
        return product._replace(symmetric=self._pass.symmetric, squared=how.squared)

    def _thin(self, node: Node, product: Product) -> Product:
        """Gram matrices are not in the shape of their product, so the table must say that."""
        self.binding.factors = (*node.shape, most_gram_tokens(*node.shape))
        return product

    def _load(self, place: Place, node: Node, guard: tuple[int, ...] = ()) -> int:
        transposed = node.op == "transpose" and place.node is not node
        operand = self._operand(place, node.shape, _strides(node) if transposed else None)
        return self._emit("load", guard, operand, node, self._operands[operand].level)

    def _operand(
        self, place: Place, view: Shape | str | None = None, strides: Shape | None = None
    ) -> int:
        """`view` is the shape that the memory is read in, "rows" or "columns", or else nothing."""
        if place.kind in ("reduced", "partials"):
            view = None
        key = (place, view, strides)
        if key not in self._operand_of:
            self._operand_of[key] = len(self._operands)
            self.binding.places.append(place)
            self._operands.append(self._access(view, strides, _storage(place)))
            if place.kind == "variable" and is_blocked(place.node):
                self._add_scales(place.node, None if strides else view)
        return self._operand_of[key]

    def _add_scales(self, variable: Node, view: object) -> None:
        whole, split = variable.shape == view == self._pass.shape, self._pass.split
        if not (whole and (split is None or keeps_blocks(variable.shape, split))):
            raise GraphError(
                f"{variable!r} is 8-bit state, which is read and written in whole blocks. To "
                "reshape, broadcast or reduce it over fewer axes, declare it with kind='exact'."
            )
        self._operands[-1] = self._operands[-1]._replace(blocks=variable.tensor.kind)
        self._operands.append(Operand(variable.tensor.storage, Level.TENSOR))
        self.binding.places.append(Place("scales", variable))

    def _access(self, view: Shape | str | None, strides: Shape | None, storage: DType) -> Operand:
        level, target, split = Level.ELEMENT, self._pass.shape, self._pass.split
        if not isinstance(view, tuple):
            level = {None: Level.TENSOR, "rows": Level.ROW, "columns": Level.ELEMENT}[view]
            return Operand(storage, level, columns=view == "columns")
        if strides is None:
            if view == target:
                return Operand(storage, Level.ELEMENT)
            if view == self._row_shape:
                return Operand(storage, Level.ROW)
            if math.prod(view) == 1:
                return Operand(storage, Level.TENSOR)
            if split is not None and (runs := _runs_of_rows(view, target, split)) is not None:
                self.binding.strides += [number for run in runs for number in run]
                return Operand(storage, Level.ELEMENT, len(runs), columns=True)
        if self._row_shape is not None and broadcasts_to(view, self._row_shape):
            level, target = Level.ROW, self._row_shape
        in_order = strides is None and math.prod(view) == math.prod(target)
        runs = [] if in_order else _runs(view, strides or _packed(view), target)
        self.binding.strides += [number for run in runs for number in run]
        return Operand(storage, level, len(runs))

    def _store(self, result: Result) -> Write:
        level = Level.ELEMENT if result.shape == self._pass.shape else Level.ROW
        value = self._index[result.value]
        conditions = [self._index[c] for c in result.conditions if c not in self._pass.predicate]
        if result.kind in ("partials", "term"):
            total = result.total or self._term_of.get(result.node) or (result.node, None)
            operand = self._operand(Place("partials", *total))
            reduction = total[0].reduction.op
            return Write(operand, value, tuple(conditions), level, reduction)
        place = Place(result.kind, result.node)
        for condition in tuple(conditions):
            if self._instructions[condition].level is Level.ELEMENT:
                conditions.remove(condition)
                args = (condition, value, self._load(place, result.node))
                value = self._emit("where", args, None, result.node, Level.ELEMENT)
        operand = self._operand(place, result.shape)
        key = tuple(self._index[node] for node in result.key)
        stream = stream_of(result.node) if key else 0
        return Write(operand, value, tuple(conditions), level, None, key, stream)


def _storage(place: Place) -> DType:
    if place.kind == "tokens":
        return INT64
    stored: DType = (
        place.node.tensor.storage
        if place.kind in ("variable", "input", "left")
        else place.node.dtype
    )
    return stored


def _packed(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _strides(transpose: Node) -> Shape:
    packed = _packed(transpose.args[0].shape)
    return tuple(packed[axis] for axis in transpose.axes)


def _runs_of_rows(shape: Shape, target: Shape, split: int) -> list[tuple[int, int, int]] | None:
    """Where each row of `target` begins in `shape`, if broadcasting repeats only whole rows."""
    padded = (1,) * (len(target) - len(shape)) + shape
    if padded[split:] != target[split:] or math.prod(target[split:]) == 1:
        return None
    return _runs(padded[:split], _packed(padded)[:split], target[:split])


def _runs(shape: Shape, strides: Shape, target: Shape) -> list[tuple[int, int, int]]:
    """Position p of `target` is element sum(p // inner % extent * stride) of `shape`."""
    runs: list[tuple[int, int, int]] = []
    inner = 1
    for have, stride, want in zip(*map(reversed, (shape, strides, target)), strict=False):
        if have != 1:
            first, extent, step = runs[-1] if runs else (0, 0, 0)
            if runs and (first * extent, step * extent) == (inner, stride):
                runs[-1] = (first, extent * have, step)
            else:
                runs.append((inner, have, stride))
        inner *= want
    return runs
