"""A compiled step: it checks what it is fed, and has the device run it."""

import math
import struct
from collections.abc import Mapping
from operator import is_
from typing import Any

import numpy as np

from symopt.errors import InputError, StructureError
from symopt.graph.lengths import shape_at
from symopt.graph.node import Node
from symopt.graph.settings import Setting
from symopt.graph.step import Step
from symopt.program import Program
from symopt.runtime.addresses import ArrayLayouts, RowsAt, array_at
from symopt.runtime.backend import Runner
from symopt.runtime.feeds import check_indices, checked_feed, in_order, indices_fit, is_device_array
from symopt.runtime.overlap import Spans
from symopt.runtime.profile import Profile, profile
from symopt.runtime.store import Store

_MOST_REMEMBERED_BYTES = 32 << 10


class Executable:
    """A compiled step, which runs on the variables of its `runtime`. See `Runtime.compile`."""

    def __init__(self, runtime: Any, step: Step) -> None:
        self.runtime = runtime
        self.step = step
        self._store: Store = runtime.store
        self._runner: Runner = runtime.device.build(step, self._store)
        self._structure_revision = Setting.structure_revision
        self._store_revision = -1
        self._written = Spans({})
        self._pack = struct.Struct(f"{len(step.inputs)}q").pack
        self._packed: tuple[list[int] | None, bytes] = (None, b"")
        self._index_limits = [
            (position, step.index_limits[node][0])
            for position, node in enumerate(step.inputs)
            if node in step.index_limits
        ]
        self._batch_size: int
        self._set_batch_size(0)

    @property
    def runner(self) -> Runner:
        return self._runner

    @property
    def program(self) -> Program:
        """The kernels, their source and their cost."""
        return self._runner.program

    def execute(self, feeds: Mapping[Any, Any] | None = None) -> list[Any]:
        """Run the step, and return the outputs. If it raises, nothing has changed.

        `feeds` maps each input, or its name, to an array, or to None to skip what needs it.
        """
        feeds = {} if feeds is None else feeds
        if type(feeds) is dict and list(feeds) == self.step.inputs:
            return self.run(list(feeds.values()))
        return self.run(in_order(self.step, feeds))

    def run(self, values: list[Any]) -> list[Any]:
        """`execute`, with one value for each of `step.inputs`, in that order."""
        step = self.step
        if len(values) != len(step.inputs):
            raise InputError(
                f"This step has {len(step.inputs)} inputs, but was given {len(values)}."
            )
        with self.runtime.lock:
            self._check_ready()
            if step.batch_axes and (size := step.batch_size(values)) != self._batch_size:
                self._batch_size = -1  # until the runner has followed
                self._runner.resize(size)
                self._set_batch_size(size)
            if not (self._runner.takes_addresses and self._store.memory.is_host):
                return self._runner.run(bytes(8 * len(values)), self._all_checked(values))
            addresses = None if self._layouts is None else self._layouts.addresses(values)
            if addresses is None:
                addresses = self._learn_layouts(values)
            for position, limit in self._index_limits:
                if position in self._plain and not indices_fit(values[position], limit):
                    self._checked(position, values[position])
            if addresses not in self._apart:
                self._refuse_overlap(addresses)
            others = {k: values[k] for k in self._others} if self._others else {}
            return self._runner.check_and_run(addresses, others, self._checked, self._written)

    def run_at(self, addresses: list[int] | bytes, others: Mapping[int, Any]) -> list[Any]:
        """`run` for a caller that has checked its own arrays, and keeps them alive.

        Each address is that of a contiguous tensor of its input's shape and dtype, or 0 to skip
        the input; they may be packed as int64. `others` holds, by position, values that are to be
        checked and used instead. The address of each of those is 0.
        """
        with self.runtime.lock:
            if isinstance(addresses, bytes):
                packed = addresses
            else:
                if addresses != self._packed[0]:
                    self._packed = list(addresses), self._pack(*addresses)
                packed = self._packed[1]
            if not self._runner.takes_addresses:
                return self.run([others.get(k, a) for k, a in enumerate(self._arrays_at(packed))])
            self._check_ready()
            if packed not in self._apart:
                self._refuse_overlap(packed)
            return self._runner.check_and_run(packed, others, self._checked, self._written)

    def profile(self, feeds: Mapping[Any, Any] | None = None, *, steps: int = 5) -> Profile:
        """Take `steps` real steps, and give each kernel's time and share of measured bandwidth."""
        values = in_order(self.step, {} if feeds is None else feeds)
        with self.runtime.lock:
            return profile(self.runtime.device, self._runner, self.run, values, steps)

    def _check_ready(self) -> None:
        if self._structure_revision != Setting.structure_revision:
            revision = Setting.structure_revision
            self.step.graph.check_assumptions()
            self._structure_revision = revision
        if self.runtime.originals and self.step.assignments:
            raise StructureError(
                "The weights are swapped for their averages: restore them before the next step."
            )
        if self._store_revision != self._store.revision:
            self._relocate()
            self._store_revision = self._store.revision

    def _relocate(self) -> None:
        attached = self._store.attached
        used = {node: attached[node] for node in self.step.variables if node in attached}
        written = {node: array for node, array in used.items() if node in self.step.assignments}
        for node, array in written.items():
            if not getattr(array.flags, "writeable", True):
                raise InputError(f"{node!r} is read-only, so it cannot be updated in place.")
        self._written = Spans(written)
        for node, array in used.items():
            self._written.refuse_overlap(node, array)
        self._forget_feeds()
        self._runner.relocate()

    def _set_batch_size(self, size: int) -> None:
        self._forget_feeds()
        inputs = self.step.inputs
        self._shapes = [shape_at(node.shape, size) for node in inputs]
        pairs = zip(inputs, self._shapes, strict=True)
        self._sizes = np.array([math.prod(s) * n.tensor.storage.itemsize for n, s in pairs], int)
        self._batch_size = size

    def _forget_feeds(self) -> None:
        self._layouts: ArrayLayouts | None = None  # of the last values
        self._apart: set[bytes] = set()  # addresses that overlap nothing written
        self._on_device: dict[int, Any] | None = None  # the last values, if all passed as they were
        self._device_traits: list[object] = []

    def _checked(self, position: int, value: Any) -> Any:
        node = self.step.inputs[position]
        value = value.arrays(node) if isinstance(value, RowsAt) else value
        checked = checked_feed(node, value, self._batch_size)
        if checked is not None and node in self.step.index_limits:
            limit, counted = self.step.index_limits[node]
            check_indices(checked, limit, f"{counted}, in {node.name!r}")
        if self._written:
            self._written.refuse_overlap(node, checked)
        return checked

    def _all_checked(self, values: list[Any]) -> dict[int, Any]:
        last = self._on_device
        if last is not None and all(map(is_, values, last.values())):
            return last
        if last is not None and _traits(values) == self._device_traits:
            for node, value in zip(self.step.inputs, values if self._written else (), strict=False):
                self._written.refuse_overlap(node, value)
            self._on_device = dict(enumerate(values))
            return self._on_device
        self._on_device = None
        checked = {k: self._checked(k, value) for k, value in enumerate(values)}
        if all(
            [v is None or (v is checked[k] and is_device_array(v)) for k, v in enumerate(values)]
        ):
            self._device_traits, self._on_device = _traits(values), checked
        return checked

    def _learn_layouts(self, values: list[Any]) -> bytes:
        """Finds the plain values: the arrays for which an address is all that a step needs."""
        self._layouts = None
        self._plain = {
            position
            for position, (node, value) in enumerate(zip(self.step.inputs, values, strict=True))
            if type(value) is np.ndarray
            and (value.shape, value.dtype) == (self._shapes[position], node.tensor.storage)
            and value.flags.c_contiguous
            and not (
                node.tensor.duplicates
                or node.tensor.is_outer
                or position in self._runner.sorted_inputs
            )
        }
        self._others = [k for k, v in enumerate(values) if v is not None and k not in self._plain]
        self._layouts = layouts = ArrayLayouts(values, ignored=self._others)
        return layouts.first_addresses

    def _refuse_overlap(self, addresses: bytes) -> None:
        if self._written.may_overlap(memoryview(addresses).cast("q"), self._sizes):
            for node, array in zip(self.step.inputs, self._arrays_at(addresses), strict=True):
                self._written.refuse_overlap(node, array)
        if len(self._apart) * len(addresses) > _MOST_REMEMBERED_BYTES or len(self._apart) > 256:
            self._apart.clear()
        self._apart.add(addresses)

    def _arrays_at(self, addresses: bytes) -> list[Any]:
        def array(node: Node, address: int, shape: tuple[int, ...]) -> Any:
            return array_at(address, shape, node.tensor.storage) if address else None

        starts = memoryview(addresses).cast("q")
        return list(map(array, self.step.inputs, starts, self._shapes))


def _traits(values: list[Any]) -> list[object]:
    """All that the checks read of device arrays."""
    return [(v.shape, v.dtype, v.strides) if is_device_array(v) else v is None for v in values]
