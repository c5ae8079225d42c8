"""A program's tables, laid out in one block, and the host arithmetic that keeps them current."""

from collections.abc import Callable
from typing import Any

import numpy as np

from symopt.codegen.passes.scratch import Region
from symopt.codegen.program import Program
from symopt.graph.lengths import length_at
from symopt.graph.node import DType, Node
from symopt.graph.settings import Setting
from symopt.graph.tensor import Array
from symopt.runtime.scalars import BatchRunner, Sources, selection
from symopt.runtime.store import Store

_LINE = 64

# A write to host variables: their dtype, their slots, and their new values.
Commit = tuple[DType, Any, Any]


class Layout:
    """Byte offsets in the block: ticket counters, then tensor tables, then scalars tables."""

    def __init__(self, program: Program) -> None:
        kernels = program.kernels
        sizes = [_LINE] * len(kernels)
        sizes += [8 * len(kernel.columns) * (len(kernel.bindings) + 1) for kernel in kernels]
        sizes += [kernel.scalars_dtype.itemsize * len(kernel.bindings) for kernel in kernels]
        starts = [0, *np.cumsum([size + -size % _LINE for size in sizes]).tolist()]
        count = len(kernels)
        self.tickets, self.tensors = starts[:count], starts[count : 2 * count + 1]
        self.scalars = starts[2 * count :]
        self.size = starts[-1]


class Tables:
    def __init__(
        self,
        program: Program,
        layout: Layout,
        memory: Array,
        store: Store,
        readback: Callable[[Node], Any],
    ) -> None:
        inputs = program.step.inputs
        self.memory = memory
        self.present = np.zeros(len(inputs), bool)
        # Inputs come first, so that an input's position is also its region's number.
        self.regions = {Region("input", node): k for k, node in enumerate(inputs)}
        self.entries: list[Array] = []  # for each kernel, the address columns of its table
        self.entry_regions: list[Array] = []
        self.entry_offsets: list[Array] = []
        self._entry_words: list[Array] = []
        self.scalars: list[Array] = []
        self._batch_size = np.zeros((), np.int64)
        self._batched: list[tuple[Array, int, int]] = []
        for kernel in program.kernels:
            table, rows = kernel.table(), len(kernel.bindings)
            live = np.ndarray(table.shape, np.int64, memory, layout.tensors[kernel.number])
            live[...] = table
            self._batched += [(live[row], k, length) for row, k, length in kernel.batched_entries]
            self.entries.append(live[:rows, : len(kernel.body.operands)])
            words = layout.tensors[kernel.number] // 8 + np.arange(table.size).reshape(table.shape)
            self._entry_words.append(words[:rows, : len(kernel.body.operands)])
            located = [program.scratch.locate(p) for b in kernel.bindings for p in b.places]
            numbers = [self.regions.setdefault(region, len(self.regions)) for region, _ in located]
            self.entry_regions.append(np.reshape(numbers, (rows, -1)))
            self.entry_offsets.append(np.reshape([offset for _, offset in located], (rows, -1)))
            start = layout.scalars[kernel.number]
            self.scalars.append(np.ndarray(rows, kernel.scalars_dtype, memory, start))

        positions = {node.tensor: k for k, node in enumerate(inputs)}
        sources = Sources(store, self.present, positions, self._batch_size, readback)
        self._runners = [BatchRunner(batch, sources) for batch in program.host.batches]
        self._early = [runner.move for runner in self._runners if not runner.batch.late]
        self._late = [runner for runner in self._runners if runner.batch.late]
        # (view or column, rows, values, index): column[rows] = values[index]
        self._settled_columns: list[tuple[Array, Any, list[Any], int]] = []
        self._moving_columns: list[tuple[Array, Any, list[Any], int]] = []
        self._commits: list[tuple[DType, Any, list[Any], int]] = []
        self._outputs: list[BatchRunner] = []
        for runner in self._runners:
            self._connect(runner, program, store)
        self._settled_at: int | None = None

    def _connect(self, runner: BatchRunner, program: Program, store: Store) -> None:
        batch = runner.batch
        members: list[Any] = batch.members
        if batch.kernel is not None:
            rows, fields = selection(members), program.kernels[batch.kernel].fields.values()
            for field, index in zip(fields, batch.results, strict=True):
                columns = self._moving_columns if runner.moves[index] else self._settled_columns
                columns.append((self.scalars[batch.kernel][field.name], rows, runner.values, index))
        elif batch.destination == "variables":
            slots = selection([store.slots[variable] for variable in members])
            self._commits.append((members[0].dtype, slots, runner.values, batch.results[0]))
        else:
            self._outputs.append(runner)

    def pointers(self, chosen: Array) -> tuple[Array, Array, Array]:
        """For each entry that points into a chosen region: its word of memory, region, offset."""
        words, regions, offsets = (
            np.concatenate([np.zeros(0, int), *(each.ravel() for each in arrays)])
            for arrays in (self._entry_words, self.entry_regions, self.entry_offsets)
        )
        return words[chosen[regions]], regions[chosen[regions]], offsets[chosen[regions]]

    def set_present(self, present: bytes) -> None:
        """One boolean for each input."""
        if self.present.tobytes() != present:
            self._settled_at = None
            self.present[:] = np.frombuffer(present, bool)

    def set_batch_size(self, batch_size: int) -> None:
        self._settled_at = None
        self._batch_size[...] = batch_size
        for row, column, length in self._batched:
            row[column] = length_at(length, batch_size)

    @np.errstate(all="ignore")
    def prepare(self) -> bool:
        """Compute this step's scalars, and return whether any may have changed."""
        revision = Setting.revision
        unsettled = self._settled_at != revision
        if unsettled:
            self._settled_at = None
            for runner in self._runners:
                runner.settle()
            for column, rows, values, index in self._settled_columns:
                column[rows] = values[index]
            self._settled_at = revision
        for move in self._early:
            move()
        for column, rows, values, index in self._moving_columns:
            column[rows] = values[index]
        return unsettled or bool(self._moving_columns)

    def conclude(self) -> list[Commit]:
        """After the kernels: the new values of host variables. It writes none of them."""
        if self._late:
            with np.errstate(all="ignore"):
                for runner in self._late:
                    runner.move()
        return [(dtype, slots, values[index]) for dtype, slots, values, index in self._commits]

    def scalar_outputs(self) -> dict[int, Array]:
        outputs: dict[Any, Array] = {}
        for runner in self._outputs:
            index, members = runner.batch.results[0], runner.batch.members
            values = runner.values[index]
            each = values if isinstance(values, np.ndarray) else [values] * len(members)
            outputs.update(zip(members, map(np.array, each), strict=True))
        return outputs
