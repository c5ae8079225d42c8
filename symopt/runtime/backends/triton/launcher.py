"""Steps that the host only starts: counts, corrections and skips are all the device's work."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symopt.codegen.calculations import lower_calculations, packed_lists
from symopt.codegen.plan import WORD, Exchange, Output, PlannedCall
from symopt.codegen.printers.arithmetic import needs_python
from symopt.codegen.printers.triton import triton_source
from symopt.errors import DeviceError, InputError
from symopt.graph.node import FLOAT64, INT64, Node
from symopt.graph.settings import Setting
from symopt.graph.tensor import Array
from symopt.program import Program
from symopt.runtime.address_launcher import AddressLauncher
from symopt.runtime.backend import Device
from symopt.runtime.backends.triton import kernels
from symopt.runtime.backends.triton.arrays import TensorArray
from symopt.runtime.backends.triton.exchanges import DeviceExchange, TensorGather
from symopt.runtime.backends.triton.library import ROUTINES
from symopt.runtime.backends.triton.memory import TorchMemory, is_capturing, tensor_at
from symopt.runtime.backends.triton.status import Raiser, Status
from symopt.runtime.keys import HEADER
from symopt.runtime.launcher import Call
from symopt.runtime.process import interrupt_deferred
from symopt.runtime.store import Store

_CAPTURES_IN_A_ROW = 4


class TritonLauncher(AddressLauncher):
    """The device has the image, and the host's copy holds only what the host decides.

    A schedule that is a Python function needs its count, so such a step waits for the device and
    calculates on the host. A step with library calls waits to learn which are due.
    """

    _memory: TorchMemory

    def __init__(self, device: Device, program: Program, store: Store) -> None:
        super().__init__(device, program, store)
        plan, memory = self._plan, self._memory
        self.steps_started = 0
        self.defers_outputs = False  # then `run` returns none, and `outputs` reads them
        # For the coming step: settings whose values lie on the device, and a flag that skips it.
        self.device_settings: Mapping[Setting, Tensor] = {}
        self.skip_flag: Tensor | None = None
        instructions = (each for batch in program.host.batches for each in batch.instructions)
        self._needs_python = any(map(needs_python, instructions))
        self._on_device = [] if self._needs_python else plan.calculations
        self._calculations = lower_calculations(
            self._on_device,
            commits_late=bool(self._needs_python or plan.readbacks or plan.exchanges or plan.calls),
        )
        raisers: list[Raiser] = [partial(_raise_check, each) for each in self._calculations.checks]
        self._refusals: dict[Node, int] = {}
        for node in program.step.inputs:
            if node.tensor.duplicates:
                raisers.append(partial(_raise_index, node))
                self._refusals[node] = len(raisers)
        self._status = Status(memory, raisers)
        self._values = tensor_at(self._tables, (plan.image.size // WORD,), FLOAT64)
        self._lists = memory.new_array(self._address_lists().shape, INT64)
        self._exchanges: dict[int, DeviceExchange] = {}
        self._spare: list[Tensor] = []
        self._captured: list[Tensor] = []  # from which graphs upload their tables at each replay
        self._followed: set[Setting] = set()
        with self._current_device():
            self._early, self._launches, self._late = self._prepare_launches()

    def run(self, addresses: bytes, others: Mapping[int, Any]) -> list[Any]:
        with self._current_device():
            if is_capturing(self._memory.device):
                self._require_capturable()
            outputs = super().run(addresses, others)
            self._status.poll() if self.defers_outputs else self._status.check()
        return outputs

    def outputs(self) -> list[Array | None]:
        """Those of the last step, for which it waits. It raises if the device refused a step."""
        self._status.check()
        return list(map(self._read_output, self._plan.outputs))

    def check(self) -> None:
        self._status.check()

    def relocate(self) -> None:
        super().relocate()
        self._lists.set(self._address_lists())

    def _current_device(self) -> Any:
        return torch.accelerator.device_index(self._memory.device.index)

    def _prepare_launches(self) -> tuple[Call, list[Call], Call | None]:
        early, late, _ = self._calculations
        own = kernels.load(triton_source([early, *filter(None, [late])], self._program.target))
        module, status = kernels.load(self._program.source), self._status.words
        words, raw = self._values.view(torch.int64), self._values.view(torch.uint8)
        launches = [
            kernels.prepare(
                getattr(module, each.name),
                each.first_chunks[-1],
                *(words[each.tensors_at // WORD :], raw[each.scalars_at :], each.rows, status),
            )
            for each in self._plan.launches
        ]
        arguments = (self._lists.tensor, raw, 0, status)
        return (
            kernels.prepare(getattr(own, early.name), 1, *arguments),
            launches,
            kernels.prepare(getattr(own, late.name), 1, *arguments) if late else None,
        )

    def _address_lists(self) -> Array:
        plan, addresses = self._plan, self._memory.addresses
        image, readbacks = addresses([self._tables, self._blocks[plan.readback_region]])

        def with_variables(values_at: Mapping[Node, int]) -> Array:
            variables = addresses([self._store.blocks[node] for node in values_at])
            return np.array([variables, [image + at for at in values_at.values()]], np.int64).T

        copies = [
            (readbacks + WORD * k, image + at) for k, at in enumerate(plan.readbacks.values())
        ]
        return packed_lists(
            [
                with_variables(plan.variables),
                np.array(copies, np.int64).reshape(-1, 2),
                with_variables(plan.assigned)[:, ::-1],
                *(image + np.hstack([each.leaves_at, each.results_at]) for each in self._on_device),
            ]
        )

    def _sorted_keys(self, node: Node, indices: Any) -> Any:
        if not isinstance(indices, TensorArray) or node not in self._refusals:
            return super()._sorted_keys(node, indices)
        rows, count = indices.tensor.reshape(-1).long(), indices.size
        keys = self._memory.zeros((HEADER + count,), INT64)
        keys[0].fill_(count)
        keys[1].fill_(shift := count.bit_length())
        if count:
            self._status.refuse_outside(self._refusals[node], rows, node.shape[0])
            positions = torch.arange(count, device=keys.device)
            keys[HEADER:] = torch.sort(rows << shift | positions).values
        return TensorArray(keys)

    def _step(self) -> None:
        with interrupt_deferred():  # Python runs between the launches
            super()._step()
            self.steps_started += 1

    def _calls(self, first: int, last: int) -> list[Call]:
        return self._launches[first:last]

    def _wait(self) -> None:
        if self._timings is not None:
            super()._wait()

    def _prepare_tables(self) -> None:
        plan = self._plan
        if self._followed != self.device_settings.keys():
            self._followed = set(self.device_settings)
            self._read_settings()
        if not self._is_settled:
            self._stale_from = min(self._stale_from, plan.values_at)
        self._upload_image()
        self._status.skip_if(self.skip_flag)
        for (setting, position), at in plan.hypers.items() if self._followed else ():
            if position is None and (value := self.device_settings.get(setting)) is not None:
                self._values[at // WORD].copy_(value.reshape(()), non_blocking=True)
        self._early()
        if self._needs_python:
            self._calculate_on_host(plan.values_at, self._calculator.settle, self._calculator.early)
        if plan.calls:
            self._read_predicates()
        self._is_settled = True

    def _read_predicates(self) -> None:
        """Only the device's counts tell which library calls are due."""
        first, last = (self._plan.calls[k].predicate_at for k in (0, -1))
        predicates = self._image[first : last + WORD]
        self._memory.download(self._tables.part(first), predicates)
        if self._status.stops_kernels():
            predicates[:] = 0

    def _call_library(self, planned: PlannedCall) -> None:
        routine = planned.results[0][0].routine
        if routine.name not in ROUTINES:
            return super()._call_library(planned)

        def tensor(node: Node, region: int, offset: int) -> Tensor:
            return tensor_at(self._blocks[region].part(offset), node.shape, node.dtype)

        arguments = [tensor(*each) for each in planned.arguments]
        results = ROUTINES[routine.name](*arguments, *routine.options)
        for each in planned.results:
            tensor(*each).copy_(results[each[0].routine.result])

    def _upload_image(self) -> None:
        through, capturing = None, is_capturing(self._memory.device)
        if capturing or self._captured:  # a replay leaves its own tables on the device
            self._stale_from = self._plan.tensors_at
        if capturing:
            self._captured.append(through := self._spare.pop())
        while not capturing and len(self._spare) < _CAPTURES_IN_A_ROW:  # none can be made later
            self._spare.append(self._memory.pinned(self._image.size))
        if self._stale_from < self._image.size:
            stale = self._image[self._stale_from :]
            self._memory.start_upload(self._tables.part(self._stale_from), stale, through)
            self._stale_from = self._image.size

    def _require_capturable(self) -> None:
        if self._needs_python:
            raise DeviceError(
                "A graph cannot capture a step whose schedule is a Python function. Use one of "
                "symopt's schedules, or a tensor as the learning rate."
            )
        if self._plan.calls:
            raise DeviceError("A graph cannot capture a step that calls eigh, qr or sort_by.")
        if not self._spare:
            raise DeviceError(
                f"Take an ordinary step before capturing one, and after {_CAPTURES_IN_A_ROW} "
                "captures in a row."
            )

    def _calculate_on_host(self, first: int, *phases: Call) -> None:
        """`first` is the first byte of the image that they need from the device."""
        self._memory.download(self._tables.part(first), self._image[first:])
        for phase in phases:
            phase()
        at = self._plan.scalars_at
        self._memory.start_upload(self._tables.part(at), self._image[at:])

    def _conclude(self, results: list[Any]) -> None:
        plan = self._plan
        if self._needs_python and plan.readbacks:
            copy = self._image[plan.readbacks_at : plan.readbacks_at + WORD * len(plan.readbacks)]
            self._memory.download(self._blocks[plan.readback_region], copy)
            self._calculate_on_host(self._image.size, self._calculator.late)
        if self._late is not None:
            self._late()

    def _exchange(self, message: Exchange) -> None:
        gather = message.nodes[0].reduction.gather
        if not isinstance(gather, TensorGather):
            return super()._exchange(message)
        if id(message) not in self._exchanges:
            block = self._blocks[self._plan.reduction_region]
            self._exchanges[id(message)] = DeviceExchange(self._memory, block, message, gather)
        self._exchanges[id(message)]()

    def _output(self, output: Output) -> Array | None:
        return None if self.defers_outputs else self._read_output(output)

    def _read_output(self, output: Output) -> Array | None:
        if (at := output.value_at) is not None:
            self._memory.download(self._tables.part(at), self._image[at : at + WORD])
        return super()._output(output)


def _raise_check(check: Any, bits: np.int64) -> None:
    check(float(bits.view(FLOAT64)))


def _raise_index(node: Node, index: np.int64) -> None:
    raise InputError(f"Index {index} is outside the {node.shape[0]} rows of {node.name!r}.")
