"""Launches for kernels whose tables hold plain addresses, so that nothing need be copied."""

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from symopt.graph.sparse import SparseRows
from symopt.program import Program
from symopt.runtime.backend import Device
from symopt.runtime.launcher import Launcher
from symopt.runtime.store import Store

_FLOPS_PER_BYTE = 4
_MISS_BYTES = 512  # streamed in the time that a row at a random place takes to arrive


class AddressLauncher(Launcher):
    """`_work` is the size of the present step, in bytes of traffic that take as long."""

    takes_addresses = True

    def __init__(self, device: Device, program: Program, store: Store) -> None:
        super().__init__(device, program, store)
        plan, none = self._plan, np.zeros(0, int)
        words = np.concatenate([none, *(each.words.ravel() for each in plan.launches)])
        regions = np.concatenate([none, *(each.regions.ravel() for each in plan.launches)])
        fed = regions < plan.fed_regions
        self._fed_pointers = words[fed], regions[fed]
        self._other_pointers = words[~fed], regions[~fed], self._words[words[~fed]]
        self._work = self._dense_work = self._work_for(0, 0)
        self._dense_works = {0: self._work}  # by the number of bits in the batch size
        sparse = sum(node.tensor.duplicates is not None for node in program.step.inputs)
        self._row_work = sparse and (self._work_for(1, 0) - self._work) // sparse + _MISS_BYTES

    def relocate(self) -> None:
        super().relocate()
        self._stale_from = self._plan.tensors_at
        addresses = np.array(self._memory.addresses(self._blocks), np.int64)
        words, regions, offsets = self._other_pointers
        self._words[words] = addresses[regions] + offsets

    def resize(self, batch_size: int) -> None:
        super().resize(batch_size)
        bits = batch_size.bit_length()
        if bits not in self._dense_works:
            self._dense_works[bits] = self._work_for(0, batch_size)
        self._work = self._dense_work = self._dense_works[bits]

    def _work_for(self, rows: int, batch_size: int) -> int:
        cost = self._program.cost_for(rows, max(batch_size, 1))
        return max(cost.bytes_moved, cost.flops // _FLOPS_PER_BYTE)

    def _feed(self, addresses: bytes, others: Mapping[int, Any]) -> object:
        """`addresses` may go on past the inputs, with those of their further parts."""
        blocks = None
        if others or self._plan.fed_regions > len(self._present):
            blocks, fed = self._place(others), array("q", addresses)
            fed.extend([0] * (self._plan.fed_regions - len(fed)))
            for region, at in zip(blocks, self._memory.addresses(blocks.values()), strict=True):
                fed[region] = at
            addresses = fed.tobytes()
            rows = sum([v.indices.size for v in others.values() if isinstance(v, SparseRows)])
            self._work = self._dense_work + rows * self._row_work
        self._fed, self._stale_from = None, self._plan.tensors_at
        self._point_at(addresses)
        self._fed = addresses
        return blocks

    def _point_at(self, addresses: bytes) -> None:
        fed = np.frombuffer(addresses, np.int64)
        words, regions = self._fed_pointers
        self._words[words] = fed[regions]
        self._set_present(fed[: len(self._present)].astype(bool).astype(np.int64).tobytes())
