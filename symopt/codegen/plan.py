"""The launch plan: where everything that a program touches lies, as plain data.

Every back end and the export read it, and none of them works out a position for itself.
"""

import bisect
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from symopt.codegen.passes.body import Place
from symopt.codegen.passes.hoisting import HOST_LEAVES, HostBatch
from symopt.codegen.passes.kernel import Kernel
from symopt.codegen.passes.library_calls import LibraryCall
from symopt.codegen.passes.scratch import READBACKS, REDUCTIONS, Region, Scratch
from symopt.codegen.program import LoweredStep
from symopt.graph.evaluate import needed_inputs
from symopt.graph.node import INT32, DType, Node, Tier, constant_value
from symopt.graph.settings import Cell
from symopt.graph.tensor import Array

WORD = 8  # bytes in an entry of a tensor table, and in a host value
_CACHE_LINE = 64


class Launch(NamedTuple):
    """One kernel over its tables. Names that end in `_at` are byte offsets in the image."""

    name: str
    tickets_at: int  # a counter, from which threads draw chunks
    tensors_at: int
    scalars_at: int
    first_chunks: list[int]  # of each row of the tables, and then the number of chunks
    # These have a row for each tensor and a column for each operand. The word of the image
    # numbered `words[i, j]` must point `offsets[i, j]` bytes into the region `regions[i, j]`.
    words: Array
    regions: Array
    offsets: Array

    @property
    def rows(self) -> int:
        return len(self.regions)


class Calculation(NamedTuple):
    """A batch of the host's arithmetic, with a row of byte offsets for each of its members."""

    batch: HostBatch
    leaves_at: Array
    results_at: Array
    result_dtypes: list[DType]


class Exchange(NamedTuple):
    """One message between processes. Its offsets are in the region of reductions."""

    before: int  # the first launch that needs it
    nodes: list[Node]
    local_offsets: list[int]
    global_offsets: list[int]


class PlannedCall(NamedTuple):
    """A library call. Each of its arrays has a node, a region and a byte offset there."""

    before: int  # the first launch that may need it
    predicate_at: int
    arguments: list[tuple[Node, int, int]]
    results: list[tuple[Node, int, int]]


class Output(NamedTuple):
    node: Node
    needs: list[int]  # the inputs without which it has no value
    region: int | None  # for a tensor
    value_at: int | None  # for a scalar


class LaunchPlan:
    """A program's regions, its launches, and the first state of the image that drives them.

    A region is memory with one address. Inputs are numbered first, then their further parts: these
    `fed_regions` change from step to step. The image is one block of bytes, in four parts:
    ticket counters, tensor tables, scalars tables, and host values, which kernels never read.

    A step sets the host values that come from outside, points the tensor tables at the regions,
    runs the early calculations, the launches and then the late calculations, and at last copies
    the `assigned` values to their variables.
    """

    def __init__(self, program: LoweredStep) -> None:
        step, kernels, scratch = program.step, program.kernels, program.scratch
        self._size = 0
        self._initial: list[tuple[int, Array]] = []
        located = [[scratch.locate(p) for b in k.bindings for p in b.places] for k in kernels]
        used = {region for each in located for region, _ in each}
        self.regions = {Region("input", node): k for k, node in enumerate(step.inputs)}
        self.keys = {
            k: self._region(Region("keys", node))
            for k, node in enumerate(step.inputs)
            if Region("keys", node) in used
        }
        # An `Outer` has its right factor in the input's region, and these for the rest.
        self.factors = {
            k: (self._region(Region("left", node)), self._region(Region("tokens", node)))
            for k, node in enumerate(step.inputs)
            if Region("left", node) in used
        }
        self.fed_regions = len(self.regions)

        tickets = [self._table(_CACHE_LINE) for _ in kernels]
        self.tensors_at = self._size
        tensors = [self._table(WORD * len(k.columns) * (len(k.bindings) + 1)) for k in kernels]
        self.scalars_at = self._size
        scalars = [self._table(k.scalars_dtype.itemsize * len(k.bindings)) for k in kernels]
        self.values_at = self._size
        # The word of each table entry that depends on the batch size, and its `Batched` length.
        self.batched_words: list[tuple[int, int]] = []
        self.launches = list(map(self._launch, kernels, tickets, tensors, scalars, located))

        self.batch_size_at = self._value()
        self.present_at = self._size  # a value for each input: 1 if it is fed
        self._leaves: dict[Hashable, int] = {node.tensor: self._value() for node in step.inputs}
        self.readbacks_at = self._size  # a copy of the region of readbacks
        self.readbacks = {node: self._value() for node in scratch.readbacks}
        on_host = [node for node in step.variables if node.tier is Tier.HOST]
        self.variables = {node: self._value() for node in on_host}
        self.assigned = {node: self._value() for node in on_host if node in step.assignments}
        self.hypers: dict[Cell, int] = {}
        positions = {node.tensor: k for k, node in enumerate(step.inputs)}
        self.outputs = [
            Output(
                node,
                sorted(positions[tensor] for tensor in needed_inputs(node)),
                self._region(Region("output", node)) if node.shape else None,
                None if node.shape else self._value(),
            )
            for node in step.outputs
        ]
        stages = [kernel.stage for kernel in kernels]
        self.calls = [self._call(call, stages, scratch) for call in program.calls]
        self.calculations = [self._calculation(batch, kernels) for batch in program.host.batches]
        self.exchanges = list(_exchanges(program))
        self.readback_region, self.reduction_region = map(self._region, (READBACKS, REDUCTIONS))
        # The size of each region that is neither fed nor a variable. It may be `Batched`.
        self.scratch = {self._region(region): size for region, size in scratch.sizes.items()}

        self.image = np.zeros(self._size, np.uint8)
        for at, array in self._initial:
            np.ndarray(array.shape, array.dtype, self.image, at)[...] = array

    def _region(self, region: Region) -> int:
        return self.regions.setdefault(region, len(self.regions))

    def _table(self, size: int) -> int:
        at, self._size = self._size, self._size + size + -size % _CACHE_LINE
        return at

    def _value(self) -> int:
        at, self._size = self._size, self._size + WORD
        return at

    def _launch(
        self,
        kernel: Kernel,
        tickets_at: int,
        tensors_at: int,
        scalars_at: int,
        located: list[tuple[Region, int]],
    ) -> Launch:
        table, rows = kernel.table(), len(kernel.bindings)
        regions = np.reshape([self._region(region) for region, _ in located], (rows, -1))
        offsets = np.reshape([offset for _, offset in located], (rows, -1))
        operands = regions.shape[1]
        table[:rows, :operands] = offsets
        self._initial.append((tensors_at, table))
        words = tensors_at // WORD + np.arange(table.size).reshape(table.shape)
        self.batched_words += [(int(words[r, c]), n) for r, c, n in kernel.batched_entries]
        tables = (tickets_at, tensors_at, scalars_at)
        first_chunks = table[:, operands].tolist()
        return Launch(kernel.name, *tables, first_chunks, words[:rows, :operands], regions, offsets)

    def _call(self, call: LibraryCall, stages: list[int], scratch: Scratch) -> PlannedCall:
        def arrays(nodes: Iterable[Node], places: list[Place]) -> list[tuple[Node, int, int]]:
            located = zip(nodes, map(scratch.locate, places), strict=True)
            return [(node, self._region(region), offset) for node, (region, offset) in located]

        before = bisect.bisect(stages, call.stage)
        reads, writes = arrays(call.arguments, call.reads), arrays(call.results, call.writes)
        return PlannedCall(before, self._value(), reads, writes)

    def _calculation(self, batch: HostBatch, kernels: list[Kernel]) -> Calculation:
        members: list[Any] = batch.members
        ops = [each.op for each in batch.instructions if each.op in HOST_LEAVES]
        leaves_at = np.empty((len(members), len(ops)), np.int64)
        for column, nodes in enumerate(zip(*batch.leaves, strict=True)):
            found = {node: self._leaf(ops[column], node) for node in dict.fromkeys(nodes)}
            leaves_at[:, column] = list(map(found.__getitem__, nodes))
        if batch.destination == "predicates":
            flags_at = np.array([[self.calls[member].predicate_at] for member in members])
            return Calculation(batch, leaves_at, flags_at, [INT32])
        if batch.kernel is None:
            to_variables = batch.destination == "variables"
            ends = [self.assigned[m] if to_variables else self.outputs[m].value_at for m in members]
            dtype = (members[0] if to_variables else self.outputs[members[0]].node).dtype
            return Calculation(batch, leaves_at, np.array(ends, np.int64)[:, None], [dtype])
        kernel = kernels[batch.kernel]
        row: Any = kernel.scalars_dtype
        dtypes, offsets = zip(*(row.fields[f.name] for f in kernel.fields.values()), strict=True)
        rows_at = self.launches[batch.kernel].scalars_at + row.itemsize * np.array(members)
        return Calculation(batch, leaves_at, rows_at[:, None] + offsets, list(dtypes))

    def _leaf(self, op: str, node: Node) -> int:
        match op:
            case "batch":
                return self.batch_size_at
            case "present":
                return self._leaves[node.tensor]
            case "readback":
                return self.readbacks[node]
            case "variable":
                return self.variables[node]
            case "hyper":
                if node.cell not in self.hypers:
                    self.hypers[node.cell] = self._value()
                return self.hypers[node.cell]
        if node not in self._leaves:
            self._leaves[node] = self._value()
            with np.errstate(over="ignore"):
                constant = np.array(constant_value(node), node.dtype)
            self._initial.append((self._leaves[node], constant))
        return self._leaves[node]


def _exchanges(program: LoweredStep) -> Iterable[Exchange]:
    def offsets(nodes: Iterable[Node]) -> list[int]:
        return [program.scratch.locate(Place("reduced", node))[1] for node in nodes]

    for stage, nodes in sorted(program.exchanges.items()):
        before = sum(kernel.stage < stage for kernel in program.kernels)
        for gather in dict.fromkeys(node.reduction.gather for node in nodes):
            sent = [node for node in nodes if node.reduction.gather == gather]
            yield Exchange(before, sent, offsets(node.args[0] for node in sent), offsets(sent))
