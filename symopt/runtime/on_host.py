"""Steps on a CPU device whose kernels follow host addresses, so that nothing is copied."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from symopt.codegen.scratch import Region
from symopt.graph.sparse import SparseRows
from symopt.graph.step import Step
from symopt.graph.tensor import Array
from symopt.runtime.feeds import feed_on_host
from symopt.runtime.keys import NO_KEYS, sorted_keys
from symopt.runtime.launch import Launch, OpenCLExecutable
from symopt.runtime.memory import Block, view
from symopt.runtime.store import stored_bytes

if TYPE_CHECKING:
    from symopt.runtime.runtime import Runtime

# Below this much traffic, waking the driver's threads takes longer than they save.
_MOST_BYTES_ON_CALLING_THREAD = 4 << 20

_traits = attrgetter("__class__", "shape", "dtype", "flags.c_contiguous")
_word_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__


def addresses_of(arrays: Iterable[Array]) -> list[int]:
    """Reads the field that NumPy's C API calls `data`: ten times faster than `ctypes.data`."""
    return [_word_at(id(array) + _DATA_FIELD).value for array in arrays]


class HostExecutable(OpenCLExecutable):
    def __init__(self, runtime: Runtime, step: Step) -> None:
        super().__init__(runtime, step)
        tables, inputs = self.tables, step.inputs
        self._plain = [
            None if node.attr.duplicates else (np.ndarray, node.shape, node.attr.storage, True)
            for node in inputs
        ]
        self._sizes = np.array([0 if n.attr.duplicates else stored_bytes(n) for n in inputs], int)
        self._keys = {
            position: tables.regions[Region("keys", node)]
            for position, node in enumerate(inputs)
            if Region("keys", node) in tables.regions
        }
        self._addresses = np.zeros(len(tables.regions), np.int64)
        self._fed: list[int] | None = None
        self._launches: dict[bool, list[Launch]] = {}
        self._fixed_bytes = self._bytes_for(0) if self._keys else self._bytes_for(None)
        self._key_bytes = (
            (self._bytes_for(1) - self._fixed_bytes) // len(self._keys) if self._keys else 0
        )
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
        if plain:
            return self._run_at(addresses_of(values), {})
        others = {
            position: value
            for position, (value, traits) in enumerate(zip(values, self._plain, strict=True))
            if type(value) is not np.ndarray or _traits(value) != traits
        }
        arrays = [NO_KEYS if k in others else value for k, value in enumerate(values)]
        return self._run_at(addresses_of(arrays), others)

    def _run_at(self, addresses: list[int], others: Mapping[int, Any]) -> list[Any]:
        alive: list[Array] = []
        listed = 0
        if others or self._keys:
            addresses, self._fed = list(addresses), None if self._keys else self._fed
            self._addresses[list(self._keys.values())] = addresses_of([NO_KEYS])
        for position, value in others.items():
            node = self.step.inputs[position]
            value = None if value is None else feed_on_host(node, self._checked(node, value))
            if isinstance(value, SparseRows):
                if position in self._keys:
                    alive.append(sorted_keys(value.indices))
                    self._addresses[self._keys[position]] = addresses_of(alive[-1:])[0]
                listed += len(value.indices)
                value = value.values
            if value is not None:
                alive.append(np.ascontiguousarray(value))
            addresses[position] = 0 if value is None else addresses_of(alive[-1:])[0]
        if addresses != self._fed:
            self._point_at(addresses)
        self.tables.prepare()
        launches = self._launches_for(listed)
        return self._step(launches[0][0] if launches else self.runtime.queue, launches)

    def _point_at(self, addresses: list[int]) -> None:
        tables, self._fed = self.tables, None
        fed = self._addresses[: len(addresses)]
        fed[:] = addresses
        if self._written and self._written.may_overlap(fed, self._sizes):
            for node, address, size in zip(self.step.inputs, addresses, self._sizes, strict=True):
                memory = (ctypes.c_uint8 * size).from_address(address)
                self._written.refuse_overlap(node, np.asarray(memory) if address and size else None)
        tables.set_present(fed != 0)
        for entries, regions, offsets in zip(
            tables.entries, tables.entry_regions, tables.entry_offsets, strict=True
        ):
            np.add(self._addresses[regions], offsets, out=entries)
        self._fed = list(addresses)

    def _follow_store(self) -> None:
        super()._follow_store()
        self._fed = None
        self._addresses[:] = _addresses_of_blocks(list(map(self._fixed_block, self.tables.regions)))

    def _table_memory(self) -> Array:
        return view(self._block, (self._block.size,), np.dtype(np.uint8))

    def _bytes_for(self, rows: int | None) -> int:
        cost = self.program.cost if rows is None else self.program.cost_for(rows)
        return cost.bytes_read + cost.bytes_written

    def _launches_for(self, listed: int) -> list[Launch]:
        small = self._fixed_bytes + listed * self._key_bytes <= _MOST_BYTES_ON_CALLING_THREAD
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
