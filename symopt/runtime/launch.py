"""What the OpenCL executables share: building kernels, and a step that is whole or not at all."""

from __future__ import annotations

import functools
import threading
import warnings
from abc import abstractmethod
from bisect import bisect_left
from itertools import starmap
from typing import TYPE_CHECKING, Any

import numpy as np

from symopt.codegen.kernel import Kernel
from symopt.codegen.passes.body import Place
from symopt.codegen.passes.scratch import READBACKS, Region
from symopt.codegen.target import BUILD_OPTIONS, GROUPS_PER_UNIT
from symopt.errors import DeviceError
from symopt.graph.evaluate import needed_inputs
from symopt.graph.lengths import is_batched, length_at, shape_at
from symopt.graph.node import Node
from symopt.graph.ranks import exchange
from symopt.graph.step import Step
from symopt.graph.tensor import Array
from symopt.runtime.driver import keeping_signal_handlers
from symopt.runtime.executable import Executable
from symopt.runtime.memory import Block
from symopt.runtime.tables import Commit, Layout, Tables

if TYPE_CHECKING:
    from symopt.runtime.runtime import Runtime

# The arguments of pyopencl's enqueue: queue, kernel, global size, local size.
Launch = tuple[Any, Any, tuple[int], tuple[int]]

_build_lock = threading.Lock()


@functools.lru_cache(maxsize=64)
def build(context: Any, device: Any, source: str) -> Any:
    import pyopencl as cl

    options = BUILD_OPTIONS.split()
    rounds_exactly = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    if rounds_exactly and not device.type & cl.device_type.CPU:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")  # or 21 / 7 may fall short of 3
    with _build_lock, keeping_signal_handlers(), warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        try:
            return cl.Program(context, source).build(options, [device], cache_dir=False)
        except cl.Error as error:
            raise DeviceError(f"{device.name} could not build the kernels: {error}") from None


class OpenCLExecutable(Executable):
    def __init__(self, runtime: Runtime, step: Step) -> None:
        import pyopencl as cl

        super().__init__(runtime, step)
        self._enqueue: Any = cl.enqueue_nd_range_kernel
        self._memory = runtime.device.memory
        self._layout = Layout(self.program)
        sizes = self.program.scratch.sizes_at(0)
        self._block, *scratch = self._allocate([self._layout.size, *sizes.values()])
        self._scratch: dict[Region, Block] = dict(zip(sizes, scratch, strict=True))
        self._capacity = 0  # the largest batch that the scratch memory has room for
        self._readbacks = np.zeros(sizes[READBACKS], np.uint8)
        readback = functools.partial(_readback, self._readbacks, self.program.scratch.readbacks)
        self.tables = Tables(
            self.program, self._layout, self._table_memory(), self._store, readback
        )
        self._staged: list[Node] = []
        positions = {node.tensor: k for k, node in enumerate(step.inputs)}
        self._output_needs = [[positions[t] for t in needed_inputs(node)] for node in step.outputs]

    @abstractmethod
    def _table_memory(self) -> Array:
        """The bytes in which the host keeps the tables."""

    def _allocate(self, sizes: list[int]) -> list[Block]:
        try:
            return self._memory.allocate(sizes)
        except MemoryError as error:
            raise DeviceError(f"Cannot allocate {sum(sizes):,} bytes of scratch: {error}") from None

    def _resize(self, batch_size: int) -> None:
        self._batch_size = -1  # until all of this is done
        if batch_size > self._capacity:
            scratch, capacity = self.program.scratch, max(batch_size, self._capacity * 3 // 2)
            sizes = {r: length_at(n, capacity) for r, n in scratch.sizes.items() if is_batched(n)}
            self._store_revision = -1
            self._scratch.update(zip(sizes, self._allocate(list(sizes.values())), strict=True))
            self._capacity = capacity
            self._check_ready()
        self.tables.set_batch_size(batch_size)
        self._batch_size = batch_size

    def _follow_store(self) -> None:
        super()._follow_store()
        self._staged = [node for node in self.step.variables if node in self._store.staged]

    def _fixed_block(self, region: Region) -> Block:
        """The memory of a region that is not fed; the tables stand in for one that is."""
        if region.kind == "variable" and region.node is not None:
            return self._store.blocks[region.node]
        return self._scratch.get(region, self._block)

    def _launch_of(
        self, queue: Any, kernel: Kernel, base: int, rows: range, threads: int
    ) -> Launch:
        """A launch over `rows` of the table, when the tables' block has the entry `base`."""
        import pyopencl as cl

        built = cl.Kernel(build(queue.context, queue.device, self.program.source), kernel.name)
        layout, number = self._layout, kernel.number
        offsets = (layout.tensors[number], layout.scalars[number], layout.tickets[number])
        arguments = [
            *(np.uint64(base + at) for at in offsets),
            *map(np.int32, (rows.start, rows.stop)),
        ]
        for position, argument in enumerate(arguments):
            built.set_arg(position, argument)
        chunks = sum(kernel.chunks(kernel.bindings[row]) for row in rows)
        if kernel.target.kind == "cpu":
            return queue, built, (min(chunks, threads),), (1,)
        groups = min(chunks, GROUPS_PER_UNIT * queue.device.max_compute_units)
        return queue, built, (groups * kernel.target.group_size,), (kernel.target.group_size,)

    def _step(self, queue: Any, launches: list[Launch]) -> list[Any]:
        for variable in self._staged:
            self._store.stage_in(variable)
        if self.program.exchanges:
            launches = self._run_to_last_exchange(queue, launches)
        events: list[Any] = []
        commits: list[list[Commit]] = []
        try:
            # No Python runs between these launches, so Ctrl-C finds all of them queued or none.
            events.extend(starmap(self._enqueue, launches))
            self._finish(queue, commits)
        except BaseException:
            if len(events) == len(launches):
                self._finish(queue, commits)
            else:
                queue.finish()
            raise
        return self._outputs() if self._output_needs else []

    def _run_to_last_exchange(self, queue: Any, launches: list[Launch]) -> list[Launch]:
        """Returns the launches that are left. The ones that it runs write no variable."""
        stages, done = self._stages(), 0
        for stage, nodes in sorted(self.program.exchanges.items()):
            due, done = launches[done : bisect_left(stages, stage)], bisect_left(stages, stage)
            try:
                list(starmap(self._enqueue, due))
            finally:
                queue.finish()
            for gather in dict.fromkeys(node.reduction.gather for node in nodes):
                message = [node for node in nodes if node.reduction.gather == gather]
                local = [np.empty((), node.dtype) for node in message]
                for node, value in zip(message, local, strict=True):
                    self._memory.download(self._folded(node.args[0]), value)
                for node, value in zip(message, exchange(message, local), strict=True):
                    self._memory.upload(self._folded(node), np.array(value))
        return launches[done:]

    def _stages(self) -> list[int]:
        """Of each launch."""
        return [kernel.stage for kernel in self.program.kernels]

    def _folded(self, node: Node) -> Block:
        region, offset = self.program.scratch.locate(Place("reduced", node))
        block = self._scratch[region]
        return Block(block.buffer, block.offset + offset, node.dtype.itemsize)

    def _finish(self, queue: Any, commits: list[list[Commit]]) -> None:
        """Safe to call again after an interrupt."""
        queue.finish()
        if not commits:
            if self._readbacks.size:
                self._memory.download(self._scratch[READBACKS], self._readbacks)
            commits.append(self.tables.conclude())
        scalars = self._store.scalars
        for dtype, slots, values in commits[0]:
            scalars[dtype][slots] = values
        for variable in self._staged:
            if variable in self.step.assignments:
                self._store.stage_out(variable)

    def _outputs(self) -> list[Any]:
        scalars, outputs = self.tables.scalar_outputs(), []
        present = self.tables.present.tobytes()
        for position, node in enumerate(self.step.outputs):
            value = scalars.get(position)
            if not all([present[k] for k in self._output_needs[position]]):
                value = None
            elif value is None:
                value = np.empty(shape_at(node.shape, self._batch_size), node.dtype)
                self._memory.download(self._scratch[Region("output", node)], value)
            outputs.append(value)
        return outputs


def _readback(memory: Array, offsets: dict[Node, int], node: Node) -> Any:
    return np.ndarray((), node.dtype, memory, offsets[node])[()]
