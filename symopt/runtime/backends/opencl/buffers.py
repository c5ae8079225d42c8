"""Steps on a device that reaches memory only through buffer arguments."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from symopt.codegen.target import SLOT_SHIFT
from symopt.errors import DeviceError
from symopt.graph.node import Node
from symopt.graph.tensor import Array
from symopt.program import Program
from symopt.runtime.backend import Device
from symopt.runtime.backends.opencl.driver import check_process
from symopt.runtime.backends.opencl.kernels import Enqueuer
from symopt.runtime.backends.opencl.memory import part_of
from symopt.runtime.backends.opencl.sort import DeviceSorter
from symopt.runtime.feeds import float_arrays, is_device_array
from symopt.runtime.launcher import Call, Launcher
from symopt.runtime.store import Store

_FIRST_BUFFER_ARGUMENT = 5
_COMPLETE = 0  # the status of an event


class _Share(NamedTuple):
    """The rows of a launch's tables whose buffers fit in the arguments of one kernel."""

    kernel: Any
    call: Call
    numbers: list[int]  # which buffer each argument takes
    bound: list[Any]


class BufferLauncher(Launcher):
    """A step on nothing but pyopencl arrays of the device's queue does not wait for its end."""

    def __init__(self, device: Device, program: Program, store: Store) -> None:
        super().__init__(device, program, store)
        self._queue = device.queue
        regions = self._plan.regions
        parted = {region._replace(part=0) for region in regions if region.part}
        self._parts = [
            (number, regions[region._replace(part=0)], region.part)
            for region, number in regions.items()
            if parted and region._replace(part=0) in parted
        ]
        self._shares: list[list[_Share]] = []  # by launch
        self._borrowed: object = None  # the last inputs, if none of them was copied
        self._event: Any = None  # the end of the last step
        self._prepare_enqueuer()

    def relocate(self) -> None:
        super().relocate()
        store = self._store
        attached = (store.attached.get(node) for node in self._program.step.variables)
        self._attached: list[Any] = [array for array in attached if self._memory.borrow(array)]

    def _prepare_enqueuer(self) -> None:
        settings = (self._device.threads, self._flushes_subnormals)
        self._enqueuer = Enqueuer(self._queue, self._program, self._tables.offset, *settings)
        self._pattern: object = None
        self._enqueuer_settings = settings

    def _feed(self, addresses: bytes, others: Mapping[int, Any]) -> None:
        check_process()
        if others is self._borrowed and self._fed is not None:
            return
        self._fed = self._borrowed = None
        blocks = self._place(others)
        for region, block in blocks.items():
            self._blocks[region] = block
        present = [value is not None for value in others.values()]
        self._set_present(np.array(present, np.int64).tobytes())
        self._link()
        copied = {region for region, block in self._staging.items() if blocks.get(region) is block}
        self._arrays = self._attached + [
            array
            for position, value in others.items()
            if position not in copied
            for array in filter(is_device_array, float_arrays(value))
        ]
        self._other_queues = {array.queue for array in self._arrays} - {None, self._queue}
        self._must_wait = bool(copied or self._other_queues or not self._arrays)
        self._fed, self._borrowed = addresses, None if copied or self._plan.keys else others

    def _sorted_keys(self, node: Node, indices: Any) -> Any:
        if is_device_array(indices) and indices.size and self._memory.borrow(indices):
            if indices.queue not in (None, self._queue):
                indices.queue.finish()
            indices.finish()
            if (keys := self._sorter.keys(indices, node.shape[0])) is not None:
                return keys
        return super()._sorted_keys(node, indices)

    @cached_property
    def _sorter(self) -> DeviceSorter:
        return DeviceSorter(self._queue)

    def _step(self) -> None:
        import pyopencl as cl

        check_process()
        if self._enqueuer_settings != (self._device.threads, self._flushes_subnormals):
            self._prepare_enqueuer()
        if self._pattern is None:
            self._link()
        for queue in self._other_queues:  # a kernel of the caller's own leaves no event
            queue.finish()
        left = [each for array in self._arrays for each in array.events if each is not self._event]
        if unfinished := [each for each in left if each.command_execution_status != _COMPLETE]:
            cl.enqueue_barrier(self._queue, wait_for=unfinished)
        super()._step()

    def _calls(self, first: int, last: int) -> list[Call]:
        return [share.call for shares in self._shares[first:last] for share in shares]

    def _launched(self, results: list[Any]) -> None:
        if self._must_wait or not results:
            self._wait()
            return
        self._event = results[-1]
        self._queue.flush()
        for array in self._arrays:
            array.events[:] = results[-1:]  # which comes after all that were there

    def _link(self) -> None:
        """Point the tables and the kernels' arguments at the current blocks."""
        blocks = list(self._blocks)
        for number, whole, part in self._parts:
            blocks[number] = part_of(self._blocks[whole], part)
        buffers = {id(block.buffer): block.buffer for block in (self._tables, *blocks)}
        number_of = {key: number for number, key in enumerate(buffers)}
        numbers = [number_of[id(block.buffer)] for block in blocks]
        offsets = [block.offset for block in blocks]
        if self._pattern != (numbers, offsets):
            self._pattern, self._stale_from = None, self._plan.tensors_at
            self._shares = [
                list(self._divide(launch, np.array(numbers), np.array(offsets)))
                for launch in range(len(self._plan.launches))
            ]
        self._pattern, by_number = None, list(buffers.values())
        for kernel, _, wanted, bound in (share for each in self._shares for share in each):
            for slot, number in enumerate(wanted):
                if bound[slot] is not by_number[number]:
                    bound[slot] = None
                    kernel.set_arg(_FIRST_BUFFER_ARGUMENT + slot, by_number[number])
                    bound[slot] = by_number[number]
        self._pattern = (numbers, offsets)

    def _divide(self, number: int, numbers: Array, offsets: Array) -> Iterator[_Share]:
        launch, most = self._plan.launches[number], self._program.target.buffer_slots

        def share(rows: range, slots: dict[int, int]) -> _Share:
            kernel, call = self._enqueuer.prepare(launch, rows)
            for slot in range(len(slots), most):
                kernel.set_arg(_FIRST_BUFFER_ARGUMENT + slot, None)
            return _Share(kernel, call, list(slots), [None] * len(slots))

        slots, first, entry_slots = {0: 0}, 0, []
        for row, needed in enumerate(numbers[launch.regions].tolist()):
            if len(slots) + len(set(needed) - slots.keys()) > most:
                if len({0, *needed}) > most:
                    node = self._program.kernels[number].bindings[row].places[0].node
                    raise DeviceError(
                        f"The work on {node!r} needs more than the {most} buffers that one kernel "
                        "can take here."
                    )
                yield share(range(first, row), slots)
                slots, first = {0: 0}, row
            entry_slots.append([slots.setdefault(each, len(slots)) for each in needed])
        yield share(range(first, launch.rows), slots)
        within = offsets[launch.regions] + launch.offsets
        self._words[launch.words] = (np.array(entry_slots) << SLOT_SHIFT) + within
