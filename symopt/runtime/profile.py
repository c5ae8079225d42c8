"""Where the time of a real step goes."""

import signal
import statistics
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from symopt.codegen.cost import Cost
from symopt.errors import DeviceError, InputError
from symopt.graph.sparse import SparseRows
from symopt.graph.tensor import Array
from symopt.runtime.bandwidth import measure_bandwidth
from symopt.runtime.devices import Device
from symopt.runtime.executable import Executable
from symopt.runtime.feeds import checked_feed, in_order, on_host
from symopt.runtime.launch import OpenCLExecutable

_bandwidths: WeakKeyDictionary[object, float] = WeakKeyDictionary()  # by runtime


class Timing(NamedTuple):
    seconds: float  # the median over the steps
    bytes_moved: int
    launches: int
    share: float  # of the measured bandwidth; above 1 when the data stays in a cache


@dataclass(frozen=True, repr=False)
class Profile:
    device: str
    bandwidth: float  # bytes in a second
    kernels: dict[str, Timing]
    step: Timing  # all of `execute`, with the host's work and any copies

    def __repr__(self) -> str:
        lines = [
            f"{self.device}: measured bandwidth {self.bandwidth / 1e9:.1f} GB/s",
            f"{'kernel':<14}{'launches':>9}{'ms':>11}{'GB/s':>9}{'share':>8}",
        ]
        for name, each in (*self.kernels.items(), ("whole step", self.step)):
            rate = each.share * self.bandwidth / 1e9
            lines.append(
                f"{name:<14}{each.launches:>9}{each.seconds * 1e3:>11.3f}{rate:>9.1f}"
                f"{each.share:>8.0%}"
            )
        return "\n".join(lines)


def profile(executable: Executable, feeds: Mapping[Any, Any], steps: int) -> Profile:
    if not isinstance(executable, OpenCLExecutable):
        raise DeviceError("The NumPy evaluator runs no kernels: profile on an OpenCL device.")
    if not isinstance(steps, int) or steps < 1:
        raise InputError(f"steps must be a whole number from 1, not {steps!r}.")
    runtime, program, step = executable.runtime, executable.program, executable.step
    values = in_order(step, feeds)
    batch = step.batch_size(values)
    rows = {
        node.name: _different_rows(checked_feed(node, value, batch))
        for node, value in zip(step.inputs, values, strict=True)
        if node.tensor.duplicates or node in step.index_limits
    }
    if runtime not in _bandwidths:
        _bandwidths[runtime] = measure_bandwidth(runtime.device)
    bandwidth, wholes, parts = _bandwidths[runtime], [], []
    for _ in range(steps):
        with runtime.lock, _interrupt_deferred(), _timed_launches(executable) as launches:
            start = time.perf_counter()
            executable.run(values)
            wholes.append(time.perf_counter() - start)
        parts.append(launches)

    def timing(cost: Cost, seconds: list[float], launches: int) -> Timing:
        median = statistics.median(seconds)
        share = cost.bytes_moved / median / bandwidth if median else 0.0
        return Timing(median, cost.bytes_moved, launches, share)

    kernels = {
        name: timing(cost, [sum(each[name]) for each in parts], len(parts[-1][name]))
        for name, cost in program.kernel_costs(rows, batch).items()
    }
    whole = timing(program.cost_for(rows, batch), wholes, sum(map(len, parts[-1].values())))
    return Profile(runtime.device.name, bandwidth, kernels, whole)


def _different_rows(fed: Any) -> int:
    indices = fed.indices if isinstance(fed, SparseRows) else fed
    return 0 if indices is None else len(np.unique(on_host(indices)))


@contextmanager
def _timed_launches(executable: OpenCLExecutable) -> Iterator[dict[str, list[float]]]:
    """Waits after each launch, since a caller's queue may not have been made for profiling."""
    seconds: dict[str, list[float]] = {kernel.name: [] for kernel in executable.program.kernels}
    enqueue = executable._enqueue

    def timed(queue: Any, kernel: Any, *grid: Any) -> Any:
        queue.finish()
        start = time.perf_counter()
        event = enqueue(queue, kernel, *grid)
        queue.finish()
        seconds[kernel.function_name].append(time.perf_counter() - start)
        return event

    executable._enqueue = timed
    try:
        yield seconds
    finally:
        executable._enqueue = enqueue


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Python runs between timed launches, where Ctrl-C would leave half a step."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            signal.raise_signal(signal.SIGINT)


def resident(device: Device, array: Array) -> Any:
    """`array` where the device's kernels read it without a copy, so that a timing holds none."""
    if device.queue is None or device.target.addressing == "host":
        return array
    import pyopencl.array

    return pyopencl.array.to_device(device.queue, array)
