"""The inputs whose indices the launcher checks and sorts, and the memory for their keys."""

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from symopt.codegen.ir.keys import HEADER
from symopt.codegen.plan import LaunchPlan
from symopt.errors import InputError
from symopt.graph.node import INT64
from symopt.graph.sparse import SparseRows
from symopt.graph.step import Step
from symopt.graph.tensor import Array
from symopt.runtime.addresses import RowsReader, address_of
from symopt.runtime.backend import Check
from symopt.runtime.feeds import indices_on_host, on_host
from symopt.runtime.overlap import Spans

_ROOM = 3  # words for each index: see `symopt_index_list` in launcher.h
_INDICES, _INDEX_BYTES, _COUNT, _ROWS, _KEYS = range(5)


class IndexLists:
    """`table` has a `symopt_index_list` for each. Usual inputs cost no Python of their own."""

    def __init__(self, step: Step, plan: LaunchPlan) -> None:
        self._positions, self._keys_regions = list(plan.keys), list(plan.keys.values())
        self._position_set = set(plan.keys)
        self._nodes = nodes = [step.inputs[position] for position in plan.keys]
        self.table = np.zeros((len(nodes), 5), INT64)
        self.table[:, _ROWS] = [
            node.shape[0] if node.tensor.duplicates else step.index_limits[node][0]
            for node in nodes
        ]
        self._counts = self.table.reshape(-1).data[_COUNT::5]
        self._fed = array("q", bytes(8 * plan.fed_regions))  # the address of each fed region
        self._fed_bytes = memoryview(self._fed).cast("B")
        self._reader = RowsReader(nodes, self._positions, self.table, self._fed)
        self._keys: dict[int, Array] = {}
        self._alive: list[Any] = []
        for number in range(len(nodes)):
            self._make_room(number, 0)

    @property
    def count(self) -> int:
        return sum(self._counts)

    def take(
        self, addresses: bytes, others: Mapping[int, Any], check: Check, written: Spans
    ) -> tuple[bytes, dict[int, Any]]:
        """Returns the address of every fed region that is known so far, and the inputs left."""
        reader, values = self._reader, list(map(others.get, self._positions))
        self._fed_bytes[: len(addresses)] = addresses
        number = reader.read(values, 0)
        while number < len(values):
            self._take_unusual(number, check(self._positions[number], values[number]))
            number = reader.read(values, number + 1)
        if written and written.may_overlap(reader.starts, reader.sizes):
            for position, value in zip(self._positions, values, strict=True):
                check(position, value)
        left = others.keys() - self._position_set
        return self._fed.tobytes(), {k: check(k, others[k]) for k in sorted(left)} if left else {}

    def release(self) -> None:
        self._alive.clear()

    def _take_unusual(self, number: int, checked: Any) -> None:
        """Rows that must be copied or need more room, or the indices of a lookup."""
        if checked is None:  # an interrupt took its room
            self._make_room(number, 0)
            return
        is_sparse = isinstance(checked, SparseRows)
        indices = indices_on_host(self._nodes[number], checked.indices if is_sparse else checked)
        indices = np.ascontiguousarray(indices, INT64)
        values = np.ascontiguousarray(on_host(checked.values)) if is_sparse else indices
        if indices.size > self._reader.capacities[number]:
            self._make_room(number, indices.size)
        self._alive += indices, values
        self.table[number, :_ROWS] = address_of(indices), INT64.itemsize, indices.size
        self._fed[self._positions[number]] = address_of(values)

    def _make_room(self, number: int, count: int) -> None:
        most = (1 << 63 - int(self.table[number, _ROWS]).bit_length()) - 1  # a key has both
        if count > most:
            name = self._nodes[number].name
            raise InputError(f"{name!r} takes at most {most:,} indices, but was given {count:,}.")
        capacity = min(count + count // 2, most)
        self._reader.capacities[number] = -1  # so that it is done again, if Ctrl-C comes now
        self._keys[number] = keys = np.empty(HEADER + _ROOM * capacity, INT64)
        self.table[number, _KEYS] = self._fed[self._keys_regions[number]] = address_of(keys)
        self._reader.capacities[number] = capacity
