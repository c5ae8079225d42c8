"""Steps on a device that reaches memory only through buffer arguments."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from operator import is_
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from symopt.codegen.kernel import Kernel
from symopt.codegen.passes.parts import part_length
from symopt.codegen.passes.scratch import Region
from symopt.codegen.program import Program
from symopt.codegen.target import SLOT_SHIFT
from symopt.errors import DeviceError
from symopt.graph.node import Node
from symopt.graph.sparse import SparseRows
from symopt.graph.step import Step
from symopt.graph.tensor import Array, has_fixed_size
from symopt.runtime.buffers import BufferMemory, part_of
from symopt.runtime.feeds import indices_on_host, is_device_array, on_host
from symopt.runtime.keys import NO_KEYS, DeviceSorter, sorted_keys
from symopt.runtime.launch import Launch, OpenCLExecutable, build
from symopt.runtime.memory import Block

if TYPE_CHECKING:
    from symopt.runtime.runtime import Runtime

_FIRST_BUFFER_ARGUMENT = 5


@dataclass
class _Batch:
    """The rows of a kernel's table whose buffers fit in the arguments of one launch."""

    launch: Launch
    stage: int
    numbers: list[int]  # which buffer each slot takes
    bound: list[Any]


class BufferExecutable(OpenCLExecutable):
    def __init__(self, runtime: Runtime, step: Step) -> None:
        super().__init__(runtime, step)
        self._buffers = cast(BufferMemory, self._memory)
        self._queue = runtime.queue
        if self.program.kernels:
            build(self._queue.context, self._queue.device, self.program.source)
        self._blocks: list[Block] = []  # by region
        regions = self.tables.regions
        parted = {region._replace(part=0) for region in regions if region.part}
        self._parts = [
            (number, regions[region._replace(part=0)], region.part)
            for region, number in regions.items()
            if parted and region._replace(part=0) in parted
        ]
        self._staging: dict[Region, Block] = {}
        self._pattern: object = None
        self._batches: list[_Batch] = []
        self._launches: list[Launch] = []
        self._borrowed: list[Any] | None = None  # the last feeds, if none of them was copied
        self._attached_queues: set[Any] = set()
        self._foreign_queues: set[Any] = set()  # other queues, which may be writing our operands
        self._tensors_changed = True

    @cached_property
    def program(self) -> Program:
        target, largest = self.runtime.target, cast(BufferMemory, self._memory).largest_buffer
        if any(part_length(tensor, largest) for tensor in self.step.variables + self.step.inputs):
            target = replace(target, largest_buffer=largest)
        return Program(self.step, target)

    def _table_memory(self) -> Array:
        return np.zeros(self._layout.size, np.uint8)

    def _follow_store(self) -> None:
        super()._follow_store()
        self._blocks = list(map(self._fixed_block, self.tables.regions))
        self._borrowed = None
        self._attached_queues = self._queues_of(list(self._store.attached.values()))

    def _resize(self, batch_size: int) -> None:
        self._borrowed, self._tensors_changed = None, True
        super()._resize(batch_size)

    def _run(self, values: list[Any]) -> list[Any]:
        copies: list[Any] = []
        if self._borrowed is None or not all(map(is_, values, self._borrowed)):
            self._feed(values, copies)
        for queue in self._foreign_queues:
            queue.finish()
        layout = self._layout
        # If this is interrupted, the next step sends all of the tables.
        tensors_changed, self._tensors_changed = self._tensors_changed, True
        if self.tables.prepare() or tensors_changed:
            start = layout.tensors[0] if tensors_changed else layout.scalars[0]
            block = self._block._replace(offset=self._block.offset + start)
            copies.append(self._buffers.start_upload(block, self.tables.memory[start:]))
        self._tensors_changed = False
        return self._step(self._queue, self._launches)

    def _stages(self) -> list[int]:
        return [batch.stage for batch in self._batches]

    def _feed(self, values: list[Any], copies: list[Any]) -> None:
        self._borrowed = None
        inputs = self.step.inputs
        checked = [self._checked(*pair) for pair in zip(inputs, values, strict=True)]
        arrays = [value.values if isinstance(value, SparseRows) else value for value in checked]
        for node, value, array in zip(inputs, checked, arrays, strict=True):
            if Region("keys", node) in self.tables.regions:
                self._place(Region("keys", node), self._keys(node, value), copies)
            if array is not None:
                self._place(Region("input", node), array, copies)
        self.tables.set_present(bytes([value is not None for value in checked]))
        self._foreign_queues = self._attached_queues | self._queues_of(arrays)
        self._link()
        if all(value is None or is_device_array(value) for value in values) and not copies:
            self._borrowed = list(values)

    def _keys(self, node: Node, fed: Any) -> Any:
        if not isinstance(fed, SparseRows):
            return NO_KEYS if fed is None else sorted_keys(fed.reshape(-1))
        if fed.indices.size and self._buffers.borrow(fed.indices) is not None:
            for queue in self._queues_of([fed.indices]):
                queue.finish()
            if (keys := self._sorter.keys(fed.indices, node.shape[0])) is not None:
                return keys
        return sorted_keys(indices_on_host(node, fed.indices))

    @cached_property
    def _sorter(self) -> DeviceSorter:
        return DeviceSorter(self._queue)

    def _queues_of(self, arrays: list[Any]) -> set[Any]:
        return {array.queue for array in arrays if is_device_array(array)} - {None, self._queue}

    def _place(self, region: Region, array: Any, copies: list[Any]) -> None:
        block = self._buffers.borrow(array)
        if block is None:
            block = self._staging.get(region)
            if block is None or block.size < array.nbytes:
                block = self._stage(region, array.nbytes)
            copies.append(self._buffers.start_upload(block, on_host(array)))
        self._blocks[self.tables.regions[region]] = block

    def _stage(self, region: Region, size: int) -> Block:
        """Room for a fed host array. Dense inputs get theirs together, to share few buffers."""
        node = cast(Node, region.node)
        if not has_fixed_size(node):
            try:
                (self._staging[region],) = self._buffers.allocate([size + size // 2])
            except MemoryError as error:
                raise DeviceError(f"Cannot allocate {size:,} bytes for {node!r}: {error}") from None
        else:
            dense = [each for each in self.step.inputs if has_fixed_size(each)]
            regions = (Region("input", each) for each in dense)
            self._staging.update(zip(regions, self._store.allocate(dense), strict=True))
        return self._staging[region]

    def _link(self) -> None:
        """Point the tables and the kernels' arguments at the current blocks."""
        blocks = list(self._blocks)
        for number, whole, part in self._parts:
            blocks[number] = part_of(self._blocks[whole], part)
        buffers = {id(block.buffer): block.buffer for block in (self._block, *blocks)}
        number_of = {key: number for number, key in enumerate(buffers)}
        numbers = [number_of[id(block.buffer)] for block in blocks]
        offsets = [block.offset for block in blocks]
        if self._pattern != (numbers, offsets):
            self._pattern, self._tensors_changed = None, True
            self._batches = [
                batch
                for kernel in self.program.kernels
                for batch in self._plan(kernel, np.array(numbers), np.array(offsets))
            ]
            self._launches = [batch.launch for batch in self._batches]
            self._pattern = (numbers, offsets)
        by_number = list(buffers.values())
        for batch in self._batches:
            for slot, number in enumerate(batch.numbers):
                if batch.bound[slot] is not by_number[number]:
                    batch.launch[1].set_arg(_FIRST_BUFFER_ARGUMENT + slot, by_number[number])
                    batch.bound[slot] = by_number[number]

    def _plan(self, kernel: Kernel, numbers: Array, offsets: Array) -> list[_Batch]:
        regions, most = self.tables.entry_regions[kernel.number], kernel.target.buffer_slots
        batches: list[_Batch] = []
        slots, first, entry_slots = {0: 0}, 0, []
        for row, needed in enumerate(numbers[regions].tolist()):
            if len(slots) + len(set(needed) - slots.keys()) > most:
                if len({0, *needed}) > most:
                    raise DeviceError(
                        f"The work on {kernel.bindings[row].places[0].node!r} needs more than "
                        f"the {most} buffers that one kernel can take here."
                    )
                batches.append(self._batch(kernel, range(first, row), slots))
                slots, first = {0: 0}, row
            entry_slots.append([slots.setdefault(number, len(slots)) for number in needed])
        batches.append(self._batch(kernel, range(first, len(regions)), slots))
        within = offsets[regions] + self.tables.entry_offsets[kernel.number]
        self.tables.entries[kernel.number][...] = (np.array(entry_slots) << SLOT_SHIFT) + within
        return batches

    def _batch(self, kernel: Kernel, rows: range, slots: dict[int, int]) -> _Batch:
        threads = self.runtime.device.threads
        launch = self._launch_of(self._queue, kernel, self._block.offset, rows, threads)
        for slot in range(len(slots), kernel.target.buffer_slots):
            launch[1].set_arg(_FIRST_BUFFER_ARGUMENT + slot, None)
        return _Batch(launch, kernel.stage, list(slots), [None] * len(slots))
