"""Carries out a launch plan. A step is whole or not taken, whenever Ctrl-C comes."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from operator import call
from typing import Any

import numpy as np

from symopt.codegen.plan import WORD, Exchange, LaunchPlan, Output, PlannedCall
from symopt.errors import DeviceError
from symopt.graph.lengths import is_batched, length_at, shape_at
from symopt.graph.library import run_routine
from symopt.graph.node import FLOAT64, INT64, DType, Node
from symopt.graph.outer import Outer
from symopt.graph.ranks import exchange
from symopt.graph.settings import Setting
from symopt.graph.sparse import SparseRows
from symopt.graph.tensor import Array, has_fixed_size
from symopt.program import Program
from symopt.runtime.backend import Device, Runner, Timings
from symopt.runtime.feeds import indices_on_host, on_host
from symopt.runtime.keys import HEADER, sorted_keys
from symopt.runtime.memory import Block, view
from symopt.runtime.process import interrupt_deferred
from symopt.runtime.scalars import Calculator, selection
from symopt.runtime.store import Store

Call = Callable[[], Any]


class Launcher(Runner):
    """A back end supplies `_feed`, which points the tables at the inputs, and `_calls`."""

    def __init__(self, device: Device, program: Program, store: Store) -> None:
        self._device, self._program, self._store = device, program, store
        self._memory = device.memory
        self._plan = plan = LaunchPlan(program)
        self.sorted_inputs = plan.keys
        sizes = [length_at(size, 0) for size in plan.scratch.values()]
        self._tables, self._no_keys, *scratch = self._allocate(
            [plan.image.size, HEADER * WORD, *sizes]
        )
        # By region. The tables stand in for what has no memory yet, or is not fed.
        self._blocks = [self._tables] * len(plan.regions)
        for region, block in zip(plan.scratch, scratch, strict=True):
            self._blocks[region] = block
        self._image = plan.image
        if self._memory.is_host:
            self._image = view(self._tables, plan.image.shape, plan.image.dtype)
            self._image[:] = plan.image
        self._words = self._image.view(np.int64)
        self._present = self._words[plan.present_at // WORD : plan.readbacks_at // WORD]
        self._stale_from = plan.tensors_at  # the first byte that the device's tables lack
        self._fed: bytes | None = None  # the addresses at which the tables point
        self._staging: dict[int, Block] = {}  # room for inputs that must be copied, by region
        self._staged: list[Node] = []
        self._batch_size = self._capacity = 0
        self._timings: Timings | None = None
        self._read_settings()

    @abstractmethod
    def _feed(self, addresses: bytes, others: Mapping[int, Any]) -> object:
        """Returns what must stay alive during the step."""

    @abstractmethod
    def _calls(self, first: int, last: int) -> list[Call]:
        """What starts these launches. No Python may run in the calls, or Ctrl-C could part them."""

    def _wait(self) -> None:
        self._device.wait()

    def _launched(self, results: list[Any]) -> None:
        """Takes what the calls returned. It must wait if the kernels use memory of the caller's."""
        self._wait()

    @property
    def program(self) -> Program:
        return self._program

    def run(self, addresses: bytes, others: Mapping[int, Any]) -> list[Any]:
        if others or addresses != self._fed:
            _alive = self._feed(addresses, others)
        if self._settings_revision != Setting.revision:
            self._read_settings()
        if self._staged:
            self._step_with_staging()
        else:
            self._step()
        return list(map(self._output, self._plan.outputs)) if self._plan.outputs else []

    def relocate(self) -> None:
        self._fed, store = None, self._store
        for (kind, node, _), region in self._plan.regions.items():
            if kind == "variable" and node is not None:
                self._blocks[region] = store.blocks[node]
        self._staged = [node for node in self._program.step.variables if node in store.staged]

    def resize(self, batch_size: int) -> None:
        plan = self._plan
        if batch_size > self._capacity:
            capacity = max(batch_size, self._capacity * 3 // 2)
            sizes = {r: length_at(n, capacity) for r, n in plan.scratch.items() if is_batched(n)}
            for region, block in zip(sizes, self._allocate(list(sizes.values())), strict=True):
                self._blocks[region] = block
            self.relocate()
            self._capacity = capacity
        self._fed, self._is_settled, self._stale_from = None, False, plan.tensors_at
        self._words[plan.batch_size_at // WORD] = self._batch_size = batch_size
        for word, length in plan.batched_words:
            self._words[word] = length_at(length, batch_size)

    @contextmanager
    def timed(self) -> Iterator[Timings]:
        self._timings = {launch.name: [] for launch in self._plan.launches}
        try:
            yield self._timings
        finally:
            self._timings = None

    def _allocate(self, sizes: list[int]) -> list[Block]:
        try:
            return self._memory.allocate(sizes)
        except MemoryError as error:
            raise DeviceError(f"Cannot allocate {sum(sizes):,} bytes of scratch: {error}") from None

    def _read_settings(self) -> None:
        revision, numbers = Setting.revision, self._image.view(FLOAT64)
        self._is_settled = False
        for (setting, position), at in self._plan.hypers.items():
            numbers[at // WORD] = setting.value if position is None else setting.value[position]
        self._flushes_subnormals = self._program.step.may_flush_subnormals()
        self._settings_revision = revision

    def _set_present(self, present: bytes) -> None:
        """An int64 for each input."""
        if self._present.tobytes() != present:
            self._is_settled = False
            self._present[:] = np.frombuffer(present, np.int64)

    def _place(self, others: Mapping[int, Any]) -> dict[int, Block]:
        """Where kernels find these inputs, and the keys of all inputs, by region."""
        keys, inputs = self._plan.keys, self._program.step.inputs
        factors = self._plan.factors
        counts = [*keys.values(), *(tokens for _, tokens in factors.values())]
        blocks = dict.fromkeys(counts, self._no_keys)
        for position, value in others.items():
            if value is None:
                continue
            indices = value
            if isinstance(value, SparseRows):
                indices, value = value.indices, value.values
            elif isinstance(value, Outer):
                rest = (value.left, np.array(value.left.shape[:1], np.int64))
                for region, array in zip(factors.get(position, ()), rest, strict=False):
                    blocks[region] = self._block_for(region, array)
                value = value.right
            if position in keys:
                found = self._sorted_keys(inputs[position], indices)
                blocks[keys[position]] = self._block_for(keys[position], found)
            blocks[position] = self._block_for(position, value)
        return blocks

    def _sorted_keys(self, node: Node, indices: Any) -> Any:
        return sorted_keys(indices_on_host(node, indices).reshape(-1))

    def _block_for(self, region: int, array: Any) -> Block:
        memory = self._memory
        block = memory.borrow(np.ascontiguousarray(on_host(array)) if memory.is_host else array)
        if block is None:
            block = self._staging.get(region)
            if block is None or block.size < array.nbytes:
                block = self._make_room(region, array.nbytes)
            memory.start_upload(block, on_host(array))
        return block

    def _make_room(self, region: int, size: int) -> Block:
        """Dense inputs get theirs together, to share few buffers."""
        inputs = self._program.step.inputs
        if region < len(inputs) and has_fixed_size(inputs[region]):
            dense = {k: node for k, node in enumerate(inputs) if has_fixed_size(node)}
            blocks = self._store.allocate(list(dense.values()))
            self._staging.update(zip(dense, blocks, strict=True))
        else:
            (self._staging[region],) = self._allocate([size + size // 2])
        return self._staging[region]

    def _step_with_staging(self) -> None:
        for variable in self._staged:
            self._store.stage_in(variable)
        try:
            self._step()
            self._stage_out()
        except BaseException:
            self._stage_out()  # if the step was not taken, this writes what is already there
            raise

    def _stage_out(self) -> None:
        for variable in self._staged:
            if variable in self._program.step.assignments:
                self._store.stage_out(variable)

    def _step(self) -> None:
        self._prepare_tables()
        if not self._plan.calls:
            self._launch_all(self._plan.exchanges)  # no variable is written before the last one
            return
        due = [each for each in self._plan.calls if self._image[each.predicate_at]]
        pauses: list[Exchange | PlannedCall] = [*self._plan.exchanges, *due]
        with interrupt_deferred():  # some tensors are stored before the calls of others
            self._launch_all(sorted(pauses, key=lambda pause: pause.before))

    def _launch_all(self, pauses: Sequence[Exchange | PlannedCall]) -> None:
        done = 0
        for pause in pauses:
            try:
                list(map(call, self._calls_or_timed(done, pause.before)))
            finally:
                self._wait()
            if isinstance(pause, Exchange):
                self._exchange(pause)
            else:
                self._call_library(pause)
            done = pause.before
        calls = self._calls_or_timed(done, len(self._plan.launches))
        results: list[Any] = []
        try:
            results.extend(map(call, calls))
            self._conclude(results)
        except BaseException:
            if len(results) == len(calls):
                self._conclude(results)
            else:
                self._wait()
            raise

    def _prepare_tables(self) -> None:
        plan, calculator, scalars = self._plan, self._calculator, self._store.scalars
        for dtype, slots, values, words in self._variable_copies:
            values[words] = scalars[dtype][slots]
        if not self._is_settled or calculator.changes_every_step:
            self._stale_from = min(self._stale_from, plan.scalars_at)
        if not self._is_settled:
            calculator.settle()
            self._is_settled = True
        calculator.early()
        if not self._memory.is_host and self._stale_from < plan.values_at:
            stale = self._image[self._stale_from : plan.values_at].copy()
            self._memory.start_upload(self._tables.part(self._stale_from), stale)
            self._stale_from = plan.values_at

    def _conclude(self, results: list[Any]) -> None:
        """Safe to call again after an interrupt."""
        plan, scalars = self._plan, self._store.scalars
        self._launched(results)
        if plan.readbacks:
            copy = self._image[plan.readbacks_at : plan.readbacks_at + WORD * len(plan.readbacks)]
            self._memory.download(self._blocks[plan.readback_region], copy)
            self._calculator.late()
        for dtype, slots, values, words in self._assigned_copies:
            scalars[dtype][slots] = values[words]

    def _exchange(self, message: Exchange) -> None:
        block = self._blocks[self._plan.reduction_region]
        local = [np.empty((), node.dtype) for node in message.nodes]
        for offset, value in zip(message.local_offsets, local, strict=True):
            self._memory.download(block.part(offset), value)
        combined = exchange(message.nodes, local)
        for offset, value in zip(message.global_offsets, combined, strict=True):
            self._memory.upload(block.part(offset), np.array(value))

    def _call_library(self, planned: PlannedCall) -> None:
        arrays = []
        for node, region, offset in planned.arguments:
            block = self._blocks[region].part(offset)
            if self._memory.is_host:
                arrays.append(view(block, node.shape, node.dtype))
            else:
                arrays.append(np.empty(node.shape, node.dtype))
                self._memory.download(block, arrays[-1])
        results = run_routine(planned.results[0][0].routine, arrays)
        for node, region, offset in planned.results:
            self._memory.upload(self._blocks[region].part(offset), results[node.routine.result])

    def _output(self, output: Output) -> Array | None:
        node = output.node
        if output.needs and not all(map(self._present.item, output.needs)):
            return None
        if output.region is None:
            return np.ndarray((), node.dtype, self._image, output.value_at or 0).copy()
        array = np.empty(shape_at(node.shape, self._batch_size), node.dtype)
        self._memory.download(self._blocks[output.region], array)
        return array

    def _calls_or_timed(self, first: int, last: int) -> list[Call]:
        if self._timings is None:
            return self._calls(first, last)
        return [
            partial(self._time, each, self._timings[self._plan.launches[k].name])
            for k in range(first, last)
            for each in self._calls(k, k + 1)
        ]

    def _time(self, launch: Call, seconds: list[float]) -> Any:
        self._wait()
        start = time.perf_counter()
        result = launch()
        self._wait()
        seconds.append(time.perf_counter() - start)
        return result

    @cached_property
    def _calculator(self) -> Calculator:
        return Calculator(self._plan.calculations, self._image)

    @cached_property
    def _variable_copies(self) -> list[tuple[DType, Any, Array, Any]]:
        return list(self._copies(self._plan.variables))

    @cached_property
    def _assigned_copies(self) -> list[tuple[DType, Any, Array, Any]]:
        return list(self._copies(self._plan.assigned))

    def _copies(self, values_at: Mapping[Node, int]) -> Iterator[tuple[DType, Any, Array, Any]]:
        """For each dtype: where these variables lie in the store, and where in the image."""
        for dtype in (INT64, FLOAT64):
            if nodes := [node for node in values_at if node.dtype == dtype]:
                slots = selection([self._store.slots[node] for node in nodes])
                words = selection([values_at[node] // WORD for node in nodes])
                yield dtype, slots, self._image.view(dtype), words
