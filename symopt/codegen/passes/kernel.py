"""Batching: passes with one body become one kernel, and what differs between them its tables."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from symopt.codegen.passes.body import Binding, Body, Place
from symopt.codegen.passes.dataflow import is_between_passes
from symopt.codegen.target import Target
from symopt.graph.codecs import GROUP
from symopt.graph.lengths import is_batched, length_at, shape_at
from symopt.graph.node import BOOL, INT32, DType, Node, constant_value
from symopt.graph.tensor import Array

# What may name something in source. Tensors' names never do.
_PLAIN = re.compile(r"[a-z][a-z0-9_]{0,39}")
_THIN_TILE = (96, 256)
_USUAL_BATCH = 64  # for choices that affect speed alone


@dataclass(frozen=True)
class Field:
    """A column of the scalars table."""

    name: str
    dtype: DType
    nodes: list[Node]  # one for each tensor


@dataclass(eq=False)
class Kernel:
    """Its tensor table has one row of 64-bit `columns` for each binding, then one of totals."""

    number: int
    body: Body
    bindings: list[Binding]
    target: Target
    # If equal bodies run at several stages, they share the function of one kernel over them all.
    shared: Kernel | None = None

    @property
    def function(self) -> Kernel:
        return self.shared or self

    @property
    def stage(self) -> int:
        return self.bindings[0].stage

    @cached_property
    def _has_gram(self) -> bool:
        return self.body.has_gram

    @cached_property
    def lanes(self) -> int:
        return GROUP if any(each.blocks for each in self.body.operands) else self.target.lanes

    @cached_property
    def name(self) -> str:
        if self.shared:
            return self.shared.name
        places = self.bindings[0].places
        kinds = {places[store.operand].kind for store in self.body.stores}
        verb = next(verb for kind, verb in _VERBS.items() if kind in kinds)
        return f"{verb}_{self.number}"

    @cached_property
    def operand_names(self) -> list[str]:
        return [f"{name}_at" for name in distinct(map(_role, self.bindings[0].places))]

    @cached_property
    def columns(self) -> list[str]:
        geometry = ["first_chunk", "size", "chunk"]
        if self.body.by_rows:
            geometry += ["width", "row_threads"] if self.target.kind == "gpu" else ["width"]
        geometry += ["depth"] * (self.body.product is not None or self.body.has_gram)
        geometry += ["left_width", "right_width", "most_tokens"] * self.body.has_gram
        strides = [
            f"{name[:-3]}_{part}{run}"
            for name, operand in zip(self.operand_names, self.body.operands, strict=True)
            for run in range(operand.strides)
            for part in ("inner", "extent", "stride")
        ]
        operands = zip(self.operand_names, self.body.operands, strict=True)
        part_lengths = [f"{name[:-3]}_part" for name, operand in operands if operand.first_part]
        return [*self.operand_names, *geometry, *strides, *part_lengths]

    @cached_property
    def literals(self) -> dict[int, float]:
        """The scalars that are one constant for every tensor, and so may stand in the source."""
        if self.shared:
            return self.shared.literals
        return {
            position: constant_value(nodes[0])
            for position, nodes in enumerate(self._scalars)
            if nodes[0].op == "const"
            and all(node is nodes[0] for node in nodes)
            and label_of(nodes[0]) != "salt"
        }

    @cached_property
    def fields(self) -> dict[int, Field]:
        """The other scalars, by position; then the step count that they come from."""
        scalars = {k: nodes for k, nodes in enumerate(self._scalars) if k not in self.literals}
        counts = [binding.count for binding in self.bindings if binding.count is not None]
        if len(counts) == len(self.bindings):
            scalars[len(self._scalars)] = counts
        if self.shared:
            return {k: replace(each, nodes=scalars[k]) for k, each in self.shared.fields.items()}
        names = distinct(f"h_{label_of(nodes[0]) or 'value'}" for nodes in scalars.values())
        return {
            position: Field(name, INT32 if nodes[0].dtype == BOOL else nodes[0].dtype, nodes)
            for (position, nodes), name in zip(scalars.items(), names, strict=True)
        }

    @cached_property
    def scalars_dtype(self) -> DType:
        """A row of the scalars table. Wide fields come first, so that C adds no padding."""
        ordered = sorted(self.fields.values(), key=lambda field: -field.dtype.itemsize)
        return np.dtype([(field.name, field.dtype) for field in ordered], align=True)

    def chunk_length(self, binding: Binding) -> int:
        """Elements, rows or the least number of keys in one of this tensor's chunks."""
        if self.combines:
            return max(binding.size, 1)
        if self.body.indexed and self.target.kind == "gpu":
            return self.target.group_size // self._row_threads(binding.width)
        if self.body.indexed and self.target.kind == "triton":
            return 1
        if self.body.product is not None:
            return self.tile_rows
        if self._has_gram:
            return 1
        width = (
            max(length_at(binding.width, _USUAL_BATCH), min(self.lanes, 128))
            if self.body.by_rows
            else 1
        )
        return max(self.target.chunk // width, 1)

    def chunks(self, binding: Binding) -> int:
        if self.body.indexed:
            return self.target.key_chunks * len(self.body.indexed)
        if self.body.dynamic:
            return self.target.dynamic_chunks
        across = -(-binding.width // self.tile_columns) if self.body.product is not None else 1
        return max(-(-binding.size // self.chunk_length(binding)) * across, 1)

    def partials(self, binding: Binding) -> int:
        """How many partial results each of its reductions has for this tensor."""
        return self.target.key_pieces * len(self.body.indexed) or self.chunks(binding)

    @cached_property
    def streams_tiles(self) -> bool:
        """A thin product's tiles are low and wide on a CPU, so that memory is met in long runs."""
        return self.target.on_cpu and self.body.product is not None and self.body.product.attr.thin

    @property
    def tile_rows(self) -> int:
        if self.target.kind == "triton":
            return self._dot_tile[0]
        return _THIN_TILE[0] if self.streams_tiles else self.target.tile_rows

    @cached_property
    def tile_columns(self) -> int:
        assert self.body.product is not None
        if self.target.kind == "triton":
            return self._dot_tile[1]
        if self.streams_tiles or (self.target.on_cpu and self.body.product.attr.left is None):
            return _THIN_TILE[1]
        return 16 * int(self.body.product.attr.vectors if self.target.on_cpu else 4)

    @property
    def _dot_tile(self) -> tuple[int, int]:
        """Sums of columns have one row, so only narrow tiles give them enough programs."""
        assert self.body.product is not None
        product = self.body.product
        if product.attr.left is None:
            return 1, 16
        side = 64 if product.attr.thin or product.dtype.itemsize > 4 else self.target.tile_rows
        return side, side

    @property
    def combines(self) -> bool:
        return is_between_passes(self.stage)

    def table(self, batch: int = 0) -> Array:
        """The tensor table, with zeros for the addresses."""
        table = np.zeros((len(self.bindings) + 1, len(self.columns)), np.int64)
        table[:, len(self.body.operands) :] = [shape_at(row, batch) for row in self._geometry]
        return table

    @cached_property
    def batched_entries(self) -> list[tuple[int, int, int]]:
        """The row, column and `Batched` length of each entry that follows the batch size."""
        return [
            (row, column, length)
            for row, lengths in enumerate(self._geometry)
            if is_batched(*lengths)
            for column, length in enumerate(lengths, len(self.body.operands))
            if is_batched(length)
        ]

    @cached_property
    def _geometry(self) -> list[tuple[int, ...]]:
        rows, first_chunk = [], 0
        has_product, has_gram = self.body.product is not None, self.body.has_gram
        for binding in self.bindings:
            geometry = [first_chunk, binding.size, self.chunk_length(binding)]
            if self.body.by_rows:
                geometry.append(binding.width)
                if self.target.kind == "gpu":
                    geometry.append(
                        self._row_threads(self.tile_columns if has_product else binding.width)
                    )
            geometry += [binding.depth] * (has_product or has_gram) + [*binding.factors] * has_gram
            rows.append((*geometry, *binding.strides))
            first_chunk += self.chunks(binding)
        return [*rows, (first_chunk, *[0] * (len(rows[0]) - 1))]

    def _row_threads(self, width: int) -> int:
        """Threads that share a row: a power of two."""
        if self.body.sequential or self.body.has_gram:
            return self.target.group_size
        vectors = max(-(-length_at(width, _USUAL_BATCH) // self.lanes), 1)
        return min(1 << (vectors - 1).bit_length(), self.target.group_size)

    @cached_property
    def _scalars(self) -> list[list[Node]]:
        return [list(nodes) for nodes in zip(*(b.scalars for b in self.bindings), strict=True)]


_VERBS = {
    "variable": "update",
    "partials": "reduce",
    "reduced": "combine",
    "snapshot": "copy",
    "temporary": "compute",
    "output": "compute",
    "readback": "report",
}


def label_of(node: Node) -> str | None:
    """A name for `node` that is safe in source."""
    while node.op == "cast" and node not in node.graph.labels:
        node = node.args[0]
    label = node.graph.labels.get(node)
    if label is None and node.op == "hyper":
        setting, position = node.cell
        label = setting.name + ("" if position is None else str(position + 1))
    elif label is None and node.op in ("variable", "input"):
        label = node.tensor.role
    elif label is None and node.op in ("present", "indexed_rows"):
        label = node.op
    return label if label and _PLAIN.fullmatch(label) else None


def _role(place: Place) -> str:
    if place.kind in ("variable", "input"):
        return label_of(place.node) or place.kind
    return f"{label_of(place.node) or 'block'}_scales" if place.kind == "scales" else place.kind


def distinct(names: Iterable[str], separator: str = "") -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        candidate, number = name, 1
        while candidate in taken:
            number += 1
            candidate = f"{name}{separator}{number}"
        taken[candidate] = None
    return list(taken)
