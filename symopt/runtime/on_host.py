"""Steps on a CPU device whose kernels follow host addresses, so that nothing is copied."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from symopt.codegen.scratch import Region
from symopt.graph.lengths import shape_at
from symopt.graph.node import INT64
from symopt.graph.sparse import SparseRows
from symopt.graph.step import Step
from symopt.graph.tensor import Array
from symopt.runtime.feeds import feed_on_host, indices_fit
from symopt.runtime.keys import NO_KEYS, sorted_keys
from symopt.runtime.launch import Launch, OpenCLExecutable
from symopt.runtime.memory import Block, view

if TYPE_CHECKING:
    from symopt.runtime.runtime import Runtime

# Below this much traffic, waking the driver's threads takes longer than they save.
_MOST_BYTES_ON_CALLING_THREAD = 4 << 20
_FLOPS_PER_BYTE = 4
_MISS_BYTES = 512  # streamed in the time that a row at a random place takes to arrive

_traits = attrgetter("__class__", "shape", "dtype", "flags.c_contiguous")
_word_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__


def addresses_of(arrays: Iterable[Array]) -> list[int]:
    """Reads the field that NumPy's C API calls `data`: ten times faster than `ctypes.data`."""
    return [_word_at(id(array) + _DATA_FIELD).value for array in arrays]


def _address_of(array: Array) -> int:
    return _word_at(id(array) + _DATA_FIELD).value


_NO_KEYS_ADDRESS = _address_of(NO_KEYS)


class HostExecutable(OpenCLExecutable):
    def __init__(self, runtime: Runtime, step: Step) -> None:
        super().__init__(runtime, step)
        tables, inputs = self.tables, step.inputs
        self._keys = {
            position: tables.regions[Region("keys", node)]
            for position, node in enumerate(inputs)
            if Region("keys", node) in tables.regions
        }
        self._words = tables.memory.view(np.int64)
        self._addresses = np.zeros(len(tables.regions), np.int64)  # by region
        self._is_fed = np.array([r.kind in ("input", "keys") for r in tables.regions], bool)
        self._fed_pointers = tables.pointers(self._is_fed)
        self._fed: list[int] | None = None
        self._plain: list[Any] = []  # the traits of an array that is used as it is, for each input
        self._limits = [
            (position, step.index_limits[node][0])
            for position, node in enumerate(inputs)
            if node in step.index_limits
        ]
        self._sizes = np.zeros(len(inputs), int)
        self._launches: dict[bool, list[Launch]] = {}
        self._works: dict[int, int] = {}  # by the number of bits in the batch size
        self._resize(0)
        listed = sum(node.attr.duplicates is not None for node in inputs)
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
        try:
            plain = list(map(_traits, values)) == self._plain
        except AttributeError:
            plain = False
        if plain and all([indices_fit(values[k], limit) for k, limit in self._limits]):
            return self._run_at(addresses_of(values), {})
        others = {
            position: value
            for position, (value, traits) in enumerate(zip(values, self._plain, strict=True))
            if type(value) is not np.ndarray or _traits(value) != traits or value.dtype == INT64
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
        launches = self._launches_for(listed)
        return self._step(launches[0][0] if launches else self.runtime.queue, launches)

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
            addresses[position] = _address_of(alive[-1])
            if position in self._keys:
                alive.append(sorted_keys(indices.reshape(-1)))
                self._addresses[self._keys[position]] = _address_of(alive[-1])
        return listed

    def _point_at(self, addresses: list[int]) -> None:
        self._fed = None
        fed = self._addresses[: len(addresses)]
        fed[:] = addresses
        if self._written and self._written.may_overlap(fed, self._sizes):
            for node, address, size in zip(self.step.inputs, addresses, self._sizes, strict=True):
                memory = (ctypes.c_uint8 * size).from_address(address)
                self._written.refuse_overlap(node, np.asarray(memory) if address and size else None)
        self.tables.set_present(fed.astype(bool))
        words, regions, _ = self._fed_pointers
        self._words[words] = self._addresses[regions]
        self._fed = list(addresses)

    def _resize(self, batch_size: int) -> None:
        super()._resize(batch_size)
        self._batch_size, self._fed, self._plain = -1, None, []
        for position, node in enumerate(self.step.inputs):
            plain = not node.attr.duplicates and position not in self._keys
            shape, storage = shape_at(node.shape, batch_size), node.attr.storage
            self._plain.append((np.ndarray, shape, storage, True) if plain else None)
            self._sizes[position] = plain * math.prod(shape) * storage.itemsize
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
        self._fed = None
        self._addresses[:] = _addresses_of_blocks(list(map(self._fixed_block, self.tables.regions)))
        words, regions, offsets = self.tables.pointers(~self._is_fed)
        self._words[words] = self._addresses[regions] + offsets

    def _table_memory(self) -> Array:
        return view(self._block, (self._block.size,), np.dtype(np.uint8))

    def _launches_for(self, listed: int) -> list[Launch]:
        small = self._work + listed * self._row_work <= _MOST_BYTES_ON_CALLING_THREAD
        if small not in self._launches:
            device = self.runtime.device
            queue = (small and device.calling_thread) or device.queue
            (base,) = _addresses_of_blocks([self._block])
            self._launches[small] = [
                self._launch_of(
                    queue, kernel, base, range(len(kernel.bindings)), 1 if small else device.threads
                )
                for kernel in self.program.kernels
            ]
        return self._launches[small]


def _addresses_of_blocks(blocks: list[Block]) -> list[int]:
    bases = addresses_of(block.buffer for block in blocks)
    return [base + block.offset for base, block in zip(bases, blocks, strict=True)]
