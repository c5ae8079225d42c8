"""Steps as one call into C, which runs the host's arithmetic and then every kernel."""

import ctypes
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from symopt.codegen.passes.hoisting import HostBatch
from symopt.codegen.plan import WORD
from symopt.codegen.printers.arithmetic import MOD, batch_function, needs_python
from symopt.codegen.target import Target, as_target
from symopt.errors import DeviceError, InputError
from symopt.graph.node import FLOAT64, INT64, Node
from symopt.graph.step import Step
from symopt.graph.tensor import Array
from symopt.program import Program
from symopt.runtime.address_launcher import AddressLauncher
from symopt.runtime.addresses import address_of
from symopt.runtime.backend import Check, Device, Runner
from symopt.runtime.backends.host.index_lists import IndexLists
from symopt.runtime.backends.host.library import HEADER, Copies, PlanInC, launcher_library
from symopt.runtime.compiler import INSTALL_COMPILER, system_compiler
from symopt.runtime.launcher import Call
from symopt.runtime.memory import Block, HostMemory
from symopt.runtime.overlap import Spans
from symopt.runtime.process import available_cores
from symopt.runtime.store import Store

_MOST_WORK_ALONE = 512 << 10  # below this, other threads cost more than they save


class HostDevice(Device):
    def __init__(self, target: Target | str | None) -> None:
        fitted = as_target(target or "host")
        if fitted.kind != "host":
            raise DeviceError(f"The device 'host' runs C, and not the target {fitted.kind!r}.")
        try:
            self.compiler = system_compiler()
            self.library = launcher_library(self.compiler)
        except DeviceError as error:
            raise DeviceError(
                f"The device 'host' needs you to {INSTALL_COMPILER}: {error}"
            ) from None
        super().__init__(
            f"host ({self.compiler.name})", replace(fitted, cores=available_cores()), HostMemory()
        )

    @property
    def threads(self) -> int:
        if not self.library.may_use_threads:
            return 1
        return self.thread_limit or int(self.library.default_threads(self.library.most_threads))

    def build(self, step: Step, store: Store) -> Runner:
        program = Program(step, self.target)
        places = (place for kernel in program.kernels for place in kernel.bindings[0].places)
        has_keys = any(place.kind == "keys" for place in places)
        return (SortingLauncher if has_keys else HostLauncher)(self, program, store)


class HostLauncher(AddressLauncher):
    """A step that calls Python, for a schedule or an exchange, leaves only its kernels to C."""

    _device: HostDevice

    def __init__(self, device: HostDevice, program: Program, store: Store) -> None:
        self._library, self._in_c = (
            device.library,
            PlanInC(most_threads=device.library.most_threads),
        )
        self._pointer = ctypes.byref(self._in_c)
        arithmetic = _arithmetic_source(program)
        self._is_all_c = arithmetic is not None
        with device.compiler.building([program.source, *filter(None, [arithmetic])]) as libraries:
            super().__init__(device, program, store)
        self._alive: dict[object, Array] = {}  # what the plan in C points to
        self._counts: Array | None = None
        self._numbers: Array | None = None
        self._describe_feed()
        self._describe_launches(libraries[0])
        if arithmetic:
            self._describe_calculations(libraries[1])

    def _read_settings(self) -> None:
        super()._read_settings()
        self._in_c.flushes_subnormals = self._flushes_subnormals

    def _point_at(self, addresses: bytes) -> None:
        self._addresses[: len(addresses)] = addresses
        if self._library.point_tables(self._feed_pointer):
            self._is_settled = False

    def _step(self) -> None:
        if self._is_all_c and self._timings is None:
            scalars = self._store.scalars
            if scalars[INT64] is not self._counts or scalars[FLOAT64] is not self._numbers:
                self._describe_variables()
            threads = 1 if self._work <= _MOST_WORK_ALONE else self._threads()
            if not self._library.take_step(self._pointer, threads):
                return
        self._step_in_python()  # after a refusal, Python meets the same value and raises

    def _step_in_python(self) -> None:
        super()._step()

    def _calls(self, first: int, last: int) -> list[Call]:
        threads = 1 if self._work <= _MOST_WORK_ALONE else self._threads()
        return [partial(self._library.launch_kernels, self._pointer, first, last, threads)]

    def _threads(self) -> int:
        self._in_c.shares_threads = "torch" in sys.modules
        return (self._device.thread_limit or 0) if self._library.may_use_threads else 1

    def _array(self, key: object, rows: Any) -> int:
        self._alive[key] = array = np.ascontiguousarray(rows, np.int64)
        return address_of(array)

    def _copy_list(self, key: str, pairs: list[tuple[int, int]]) -> Copies:
        return Copies(len(pairs), self._array(key, pairs))

    def _describe_feed(self) -> None:
        self._addresses = memoryview(bytearray(WORD * (self._plan.fed_regions + 1)))
        pairs = np.transpose(self._fed_pointers)
        tables = map(address_of, (self._addresses, self._words, self._present))
        feed = [*tables, len(self._present), len(pairs), self._array("pointers", pairs)]
        self._feed_pointer = ctypes.c_void_p(self._array("feed", feed))

    def _describe_launches(self, kernels: ctypes.CDLL) -> None:
        plan, in_c = self._plan, self._in_c
        rows = [
            (
                _address(kernels[each.name]),
                *(each.tickets_at, each.tensors_at, each.scalars_at),
                *(each.rows, each.first_chunks[-1]),
            )
            for each in plan.launches
        ]
        in_c.image = address_of(self._image)
        in_c.launch_count, in_c.launches = len(rows), self._array("launches", rows)
        (source,) = self._memory.addresses([self._blocks[plan.readback_region]])
        pairs = [
            (in_c.image + at, source + WORD * k) for k, at in enumerate(plan.readbacks.values())
        ]
        in_c.readbacks = self._copy_list("readbacks", pairs)

    def _describe_calculations(self, functions: ctypes.CDLL) -> None:
        names = _function_names(self._program.host.batches)
        rows = [
            (
                _address(functions[names[k]]),
                each.batch.late,
                *each.leaves_at.shape,
                len(each.result_dtypes),
                self._array(("leaves", k), each.leaves_at),
                self._array(("results", k), each.results_at),
                self._array(("bytes", k), [dtype.itemsize for dtype in each.result_dtypes]),
            )
            for k, each in enumerate(self._plan.calculations)
        ]
        self._in_c.calculation_count = len(rows)
        self._in_c.calculations = self._array("calculations", rows)

    def _describe_variables(self) -> None:
        self._counts = None
        store, in_c = self._store, self._in_c
        starts = {dtype: address_of(values) for dtype, values in store.scalars.items()}

        def pairs(values_at: Mapping[Node, int]) -> list[tuple[int, int]]:
            return [
                (in_c.image + at, starts[node.dtype] + WORD * store.slots[node])
                for node, at in values_at.items()
            ]

        in_c.variables = self._copy_list("variables", pairs(self._plan.variables))
        in_c.assigned = self._copy_list("assigned", [(b, a) for a, b in pairs(self._plan.assigned)])
        self._numbers, self._counts = store.scalars[FLOAT64], store.scalars[INT64]


class _IndexOutsideError(InputError):
    """The sort does not say which one."""


class SortingLauncher(HostLauncher):
    """For a step on listed rows. C checks and sorts the indices of all inputs together."""

    def __init__(self, device: HostDevice, program: Program, store: Store) -> None:
        super().__init__(device, program, store)
        self._lists = IndexLists(program.step, self._plan)
        self._keys_regions = set(self._plan.keys.values())
        self._in_c.index_list_count = len(self._lists.table)
        self._in_c.index_lists = address_of(self._lists.table)

    def check_and_run(
        self, addresses: bytes, others: Mapping[int, Any], check: Check, written: Spans
    ) -> list[Any]:
        try:
            return self.run(*self._lists.take(addresses, others, check, written))
        except _IndexOutsideError as error:
            fault = error.with_traceback(None)
        finally:
            self._lists.release()
        for position, value in others.items():
            check(position, value)
        raise fault

    def _place(self, others: Mapping[int, Any]) -> dict[int, Block]:
        blocks = super()._place(others) if others or self._plan.factors else {}
        return {region: blocks[region] for region in blocks.keys() - self._keys_regions}

    def _step(self) -> None:
        self._work = self._dense_work + self._lists.count * self._row_work
        super()._step()

    def _step_in_python(self) -> None:
        threads = 1 if self._work <= _MOST_WORK_ALONE else self._threads()
        if self._library.sort_indices(self._pointer, threads):
            raise _IndexOutsideError("The indices changed while the step read them.")
        super()._step_in_python()


def _arithmetic_source(program: Program) -> str | None:
    """None if it needs Python. It is built apart, so that a new schedule builds no kernels."""
    batches = program.host.batches
    if (
        program.exchanges
        or program.calls
        or any(
            needs_python(each) or (batch.late and each.op == "check")
            for batch in batches
            for each in batch.instructions
        )
    ):
        return None
    named = dict(zip(_function_names(batches), batches, strict=True))
    functions = [batch_function(name, batch) for name, batch in named.items()]
    return "\n\n".join(["#include <math.h>", HEADER, MOD, *functions]) if functions else ""


def _function_names(batches: list[HostBatch]) -> list[str]:
    """Equal arithmetic, as in the launches of one kernel, shares a function."""
    numbers: dict[object, int] = {}
    keys = ((batch.instructions, batch.results) for batch in batches)
    return [f"host_{numbers.setdefault(key, len(numbers))}" for key in keys]


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value
