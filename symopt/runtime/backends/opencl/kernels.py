"""Building and enqueueing kernels, and steps on a CPU driver that uses host addresses."""

import functools
import threading
import warnings
from typing import Any

import numpy as np

from symopt.codegen.plan import Launch
from symopt.codegen.target import BUILD_OPTIONS
from symopt.errors import DeviceError
from symopt.program import Program
from symopt.runtime.address_launcher import AddressLauncher
from symopt.runtime.backend import Device
from symopt.runtime.backends.opencl.driver import check_process, keeping_signal_handlers
from symopt.runtime.launcher import Call
from symopt.runtime.store import Store

_FLUSH = "-cl-denorms-are-zero"
_MOST_WORK_ALONE = 8 << 20  # below this, waking the driver's threads costs more than it saves

_build_lock = threading.Lock()


@functools.lru_cache(maxsize=64)
def build(context: Any, device: Any, source: str, flushes_subnormals: bool) -> Any:
    import pyopencl as cl

    options = [each for each in BUILD_OPTIONS.split() if flushes_subnormals or each != _FLUSH]
    rounds_exactly = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    if rounds_exactly and not device.type & cl.device_type.CPU:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")  # or 21 / 7 may fall short of 3
    with _build_lock, keeping_signal_handlers(), warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        try:
            return cl.Program(context, source).build(options, [device], cache_dir=False)
        except cl.Error as error:
            raise DeviceError(f"{device.name} could not build the kernels: {error}") from None


class Enqueuer:
    """Makes the calls that enqueue a program's kernels. `base` is the tables' own table entry."""

    def __init__(
        self, queue: Any, program: Program, base: int, threads: int, flushes_subnormals: bool
    ) -> None:
        self.queue, self._target, self._base, self._threads = queue, program.target, base, threads
        if program.kernels:
            self._built = build(queue.context, queue.device, program.source, flushes_subnormals)

    def prepare(self, launch: Launch, rows: range) -> tuple[Any, Call]:
        """A kernel over `rows` of its tables, and the call that enqueues it."""
        import pyopencl as cl

        kernel = cl.Kernel(self._built, launch.name)
        tables = (launch.tensors_at, launch.scalars_at, launch.tickets_at)
        entries = (np.uint64(self._base + at) for at in tables)
        for position, argument in enumerate([*entries, np.int32(rows.start), np.int32(rows.stop)]):
            kernel.set_arg(position, argument)
        chunks = launch.first_chunks[rows.stop] - launch.first_chunks[rows.start]
        groups, size = min(chunks, self._threads), 1
        if self._target.kind == "gpu":
            groups, size = chunks, self._target.group_size
        grid = (groups * size,), (size,)
        return kernel, functools.partial(cl.enqueue_nd_range_kernel, self.queue, kernel, *grid)


class HostAddressLauncher(AddressLauncher):
    def __init__(self, device: Device, program: Program, store: Store, small_queue: Any) -> None:
        super().__init__(device, program, store)
        self._small_queue = small_queue
        self._prepared: dict[tuple[int, bool], tuple[Any, list[Call]]] = {}
        self._calls(0, 0)

    def _calls(self, first: int, last: int) -> list[Call]:
        check_process()
        threads = 1 if self._work <= _MOST_WORK_ALONE else self._device.threads
        key = (threads, self._flushes_subnormals)
        if key not in self._prepared:
            queue = self._small_queue if threads == 1 else self._device.queue
            (base,) = self._memory.addresses([self._tables])
            enqueuer = Enqueuer(queue, self._program, base, *key)
            calls = [enqueuer.prepare(each, range(each.rows))[1] for each in self._plan.launches]
            self._prepared[key] = queue, calls
        self._queue, calls = self._prepared[key]
        return calls[first:last]

    def _wait(self) -> None:
        self._queue.finish()
