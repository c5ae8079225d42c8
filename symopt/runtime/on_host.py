"""Steps on a CPU device whose kernels follow host addresses, so that nothing is copied."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from symopt.codegen.passes.scratch import Region
from symopt.graph.lengths import shape_at
from symopt.graph.node import INT64
from symopt.graph.sparse import SparseRows
from symopt.graph.step import Step
from symopt.graph.tensor import Array
from symopt.runtime.addresses import PlainArrays, addresses_of
from symopt.runtime.feeds import feed_on_host, indices_fit
from symopt.runtime.keys import NO_KEYS, sorted_keys
from symopt.runtime.launch import Launch, OpenCLExecutable
from symopt.runtime.memory import Block, view

if TYPE_CHECKING:
    from symopt.runtime.runtime import Runtime

_FLOPS_PER_BYTE = 4
_MISS_BYTES = 512  # streamed in the time that a row at a random place takes to arrive

# Allocators hand out the same few addresses again and again.
_MOST_REMEMBERED_WORDS = 1 << 14

(_NO_KEYS_ADDRESS,) = addresses_of([NO_KEYS])


class HostExecutable(OpenCLExecutable):
    _most_bytes_alone = 8 << 20  # below this, waking the driver's threads costs more than it saves

    def __init__(self, runtime: Runtime, step: Step) -> None:
        super().__init__(runtime, step)
        tables, inputs = self.tables, step.inputs
        self._keys = {
            position: tables.regions[Region("keys", node)]
            for position, node in enumerate(inputs)
            if Region("keys", node) in tables.regions
        }
        (self._base,) = _addresses_of_blocks([self._block])
        self._words = tables.memory.view(np.int64)
        self._addresses = np.zeros(len(tables.regions), np.int64)  # by region
        self._is_fed = np.array([r.kind in ("input", "keys") for r in tables.regions], bool)
        self._fed_pointers = tables.pointers(self._is_fed)
        self._fed: list[int] | None = None
        self._remembered: dict[tuple[int, ...], tuple[bytes, bytes]] = {}
        self._tensor_tables = tables.memory[self._layout.tensors[0] : self._layout.scalars[0]].data
        self._limits = [
            (position, step.index_limits[node][0])
            for position, node in enumerate(inputs)
            if node in step.index_limits
        ]
        self._sizes = np.zeros(len(inputs), int)
        self._launches: dict[int, tuple[Any, list[Launch]]] = {}  # by the number of threads
        self._works: dict[int, int] = {}  # by the number of bits in the batch size
        self._resize(0)
        listed = sum(node.tensor.duplicates is not None for node in inputs)
        self._row_work = listed and (self._work_for(1, 0) - self._work) // listed + _MISS_BYTES
        self._launches_for(0)

    def run_at(self, addresses: list[int], others: Mapping[int, Any]) -> list[Any]:
        """`run` for a caller that has checked its own arrays, and keeps them alive.

        Each address is that of a contiguous tensor of its input's shape and dtype, or 0 to skip
        the input. `others` holds, by position, values that are to be checked and used instead.
        """
        self.runtime.device.check_process()
        with self.runtime.lock:
            self._check_ready()
            return self._run_at(addresses, others)

    def _run(self, values: list[Any]) -> list[Any]:
        addresses = self._plain.addresses(values)
        if addresses is not None and all([indices_fit(values[k], n) for k, n in self._limits]):
            return self._run_at(addresses, {})
        others = {
            position: value
            for position, value in enumerate(values)
            if not self._plain.fits(position, value) or value.dtype == INT64
        }
        arrays = [NO_KEYS if k in others else value for k, value in enumerate(values)]
        return self._run_at(addresses_of(arrays), others)

    def _run_at(self, addresses: list[int], others: Mapping[int, Any]) -> list[Any]:
        alive: list[Array] = []
        listed = 0
        if others or self._keys:
            addresses = list(addresses)
            listed = self._add_others(addresses, others, alive)
        if addresses != self._fed:
            self._point_at(addresses)
        self.tables.prepare()
        return self._step(*self._launches_for(listed))

    def _add_others(
        self, addresses: list[int], others: Mapping[int, Any], alive: list[Array]
    ) -> int:
        """Checks them and fills in their addresses. Returns how many rows they list."""
        listed = 0
        for region in self._keys.values():
            self._addresses[region], self._fed = _NO_KEYS_ADDRESS, None
        for position, value in others.items():
            if value is None:
                addresses[position] = 0
                continue
            node = self.step.inputs[position]
            indices = value = feed_on_host(node, self._checked(node, value))
            if isinstance(value, SparseRows):
                indices, value = value.indices, value.values
                listed += len(indices)
            alive.append(np.ascontiguousarray(value))
            (addresses[position],) = addresses_of(alive[-1:])
            if position in self._keys:
                alive.append(sorted_keys(indices.reshape(-1)))
                (self._addresses[self._keys[position]],) = addresses_of(alive[-1:])
        return listed

    def _point_at(self, addresses: list[int]) -> None:
        self._fed, key = None, tuple(addresses)
        if key not in self._remembered:
            self._link(addresses)
            words = (len(self._remembered) + 1) * len(self._words)
            if not self._keys and words <= _MOST_REMEMBERED_WORDS:
                self._remembered[key] = (bytes(self._tensor_tables), self.tables.present.tobytes())
            else:
                self._remembered.clear()
        else:
            self._tensor_tables[:], present = self._remembered[key]
            self.tables.set_present(present)
        self._fed = list(addresses)

    def _link(self, addresses: list[int]) -> None:
        fed = self._addresses[: len(addresses)]
        fed[:] = addresses
        if self._written and self._written.may_overlap(fed, self._sizes):
            for node, address, size in zip(self.step.inputs, addresses, self._sizes, strict=True):
                memory = (ctypes.c_uint8 * size).from_address(address)
                self._written.refuse_overlap(node, np.asarray(memory) if address and size else None)
        self.tables.set_present(fed.astype(bool).tobytes())
        words, regions, _ = self._fed_pointers
        self._words[words] = self._addresses[regions]

    def _resize(self, batch_size: int) -> None:
        super()._resize(batch_size)
        self._batch_size, self._fed, self._remembered = -1, None, {}
        wanted = [
            None
            if node.tensor.duplicates or position in self._keys
            else (shape_at(node.shape, batch_size), node.tensor.storage)
            for position, node in enumerate(self.step.inputs)
        ]
        self._plain = PlainArrays(wanted)
        self._sizes[:] = [math.prod(each[0]) * each[1].itemsize if each else 0 for each in wanted]
        bits = batch_size.bit_length()
        if bits not in self._works:
            self._works[bits] = self._work_for(0, batch_size)
        self._work, self._batch_size = self._works[bits], batch_size

    def _work_for(self, rows: int, batch_size: int) -> int:
        """In bytes of traffic that take as long."""
        cost = self.program.cost_for(rows, max(batch_size, 1))
        return max(cost.bytes_moved, cost.flops // _FLOPS_PER_BYTE)

    def _follow_store(self) -> None:
        super()._follow_store()
        self._fed, self._remembered = None, {}
        self._addresses[:] = _addresses_of_blocks(list(map(self._fixed_block, self.tables.regions)))
        words, regions, offsets = self.tables.pointers(~self._is_fed)
        self._words[words] = self._addresses[regions] + offsets

    def _table_memory(self) -> Array:
        return view(self._block, (self._block.size,), np.dtype(np.uint8))

    def _launches_for(self, listed: int) -> tuple[Any, list[Launch]]:
        """The queue too."""
        is_small = self._work + listed * self._row_work <= self._most_bytes_alone
        threads = 1 if is_small else self.runtime.device.threads
        if threads not in self._launches:
            self._launches[threads] = self._new_launches(threads)
        return self._launches[threads]

    def _new_launches(self, threads: int) -> tuple[Any, list[Launch]]:
        device = self.runtime.device
        queue = (threads == 1 and device.calling_thread) or device.queue
        return queue, [
            self._launch_of(queue, kernel, self._base, range(len(kernel.bindings)), threads)
            for kernel in self.program.kernels
        ]


def _addresses_of_blocks(blocks: list[Block]) -> list[int]:
    bases = addresses_of(block.buffer for block in blocks)
    return [base + block.offset for base, block in zip(bases, blocks, strict=True)]
