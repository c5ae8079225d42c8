"""Choosing a device, and what a runtime needs to know about it."""

import functools
import numbers
import os
import platform
import re
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

from symopt.codegen.target import Target, as_target
from symopt.errors import DeviceError, near_matches
from symopt.runtime import driver
from symopt.runtime.buffers import BufferMemory
from symopt.runtime.memory import HostMemory, Memory
from symopt.runtime.probe import INSTALL_POCL, Verdict, probe

ENVIRONMENT_VARIABLE = "SYMOPT_DEVICE"
_SECONDS_TO_ANSWER = 5
_POCL_THAT_LENDS = ((3, 0), (3, 1), (7, 1))


@dataclass(frozen=True)
class Device:
    name: str
    target: Target
    memory: Memory
    queue: Any = None  # None for the NumPy evaluator
    threads: int = 1
    calling_thread: Any = None  # a queue that runs small steps without waking other threads

    @property
    def lends_kernels(self) -> bool:
        """Whether other threads can call its kernels. A driver that cannot link them aborts."""
        on_x86 = sys.platform == "linux" and platform.machine() == "x86_64"
        has_queue = self.calling_thread is not None
        return on_x86 and has_queue and _pocl_version(self.queue.device) in _POCL_THAT_LENDS

    def check_process(self) -> None:
        if self.queue is not None:
            driver.check_process()


def open_device(choice: Any, threads: int | None, target: Target | str | None) -> Device:
    if threads is not None and (not isinstance(threads, numbers.Integral) or threads < 1):
        raise DeviceError(f"threads must be a whole number from 1, not {threads!r}.")
    if choice is None:
        choice = os.environ.get(ENVIRONMENT_VARIABLE, "")
    if isinstance(choice, str):
        choice = choice.strip().lower()
        if choice == "numpy":
            return Device("NumPy evaluator", as_target(target or "cpu"), HostMemory())
        device, verdict = _choose(choice)
        queue, sibling = _queue(device), _calling_thread_sibling(device)
    else:
        queue, sibling = _checked_queue(choice), None
        device, verdict = queue.device, _verdict(queue.device)
        if verdict.fault:
            raise DeviceError(f"{describe(device)} does not work: {verdict.fault}")
    _check_answers(device)
    fitted = _target(device, verdict, target)
    on_host = fitted.addressing == "host"
    return Device(
        describe(device),
        fitted,
        HostMemory() if on_host else BufferMemory(queue),
        queue,
        min(int(threads or driver.available_cores()), device.max_compute_units),
        _queue(sibling) if on_host and sibling is not None else None,
    )


def candidates() -> list[Any]:
    """The installed devices, best first."""
    devices = []
    for found in driver.platforms().values():
        devices += [device for device in found if not _is_calling_thread(device)] or found
    return sorted(devices, key=_rank, reverse=True)


def describe(device: Any) -> str:
    pocl = _pocl_version(device)
    driver_name = f"PoCL {pocl[0]}.{pocl[1]}" if pocl else device.platform.name.strip()
    return f"{device.name.strip()} ({driver_name})"


def kind_of(device: Any) -> str:
    import pyopencl as cl

    return "gpu" if device.type & (cl.device_type.GPU | cl.device_type.ACCELERATOR) else "cpu"


def missing_driver_advice() -> str:
    if any(p.name == driver.POCL and not found for p, found in driver.platforms().items()):
        return (
            "PoCL offers no device when it cannot write its cache folder: set POCL_CACHE_DIR "
            "or XDG_CACHE_HOME to a folder that you can write."
        )
    return f"No OpenCL driver offers a device: install your GPU's driver, or {INSTALL_POCL}."


def _choose(choice: str) -> tuple[Any, Verdict]:
    devices = candidates()
    if not devices:
        raise DeviceError(missing_driver_advice())
    if choice in ("cpu", "gpu"):
        wanted = [device for device in devices if kind_of(device) == choice]
    else:
        wanted = [device for device in devices if choice in describe(device).lower()]
    if not wanted:
        known = ["numpy", *map(kind_of, devices), *map(describe, devices)]
        advice = f" {missing_driver_advice()}" if choice == "cpu" else ""
        raise DeviceError(f"There is no device {choice!r}. {near_matches(choice, known)}{advice}")
    for device in wanted:
        if _verdict(device).fault is None:
            return device, _verdict(device)
    faults = (f"{describe(device)}: {_verdict(device).fault}" for device in wanted)
    raise DeviceError("\n".join(["No OpenCL device works.", *faults]))


_verdict = functools.cache(probe)


def _rank(device: Any) -> tuple[Any, ...]:
    if kind_of(device) == "gpu":
        return (1, not device.host_unified_memory, device.global_mem_size)
    # PoCL before 4 does not know recent processors, and writes slower code for them.
    return (0, _pocl_version(device) or (4, 0))


def _pocl_version(device: Any) -> tuple[int, ...] | None:
    match = re.search(r"pocl (\d+)\.(\d+)", device.platform.version, re.IGNORECASE)
    return tuple(map(int, match.groups())) if match else None


def _is_calling_thread(device: Any) -> bool:
    return bool(_pocl_version(device) and device.name.startswith(("basic", "cpu-minimal")))


def _calling_thread_sibling(device: Any) -> Any:
    return next(filter(_is_calling_thread, driver.platforms()[device.platform]), None)


@functools.cache
def _context(device: Any) -> Any:
    import pyopencl as cl

    with driver.keeping_signal_handlers():
        return cl.Context([device])


def _queue(device: Any) -> Any:
    import pyopencl as cl

    return cl.CommandQueue(_context(device))


@functools.cache
def _check_answers(device: Any) -> None:
    """If other code started PoCL and then forked, its threads are gone and a wait never ends."""
    import pyopencl as cl

    if not _pocl_version(device) or not driver.may_be_forked():
        return
    marker, deadline = cl.enqueue_marker(_queue(device)), time.monotonic() + _SECONDS_TO_ANSWER
    while marker.command_execution_status > cl.command_execution_status.COMPLETE:
        if time.monotonic() > deadline:
            raise driver.forked_error()
        time.sleep(1e-4)


def _checked_queue(queue: Any) -> Any:
    cl = sys.modules.get("pyopencl")
    if cl is None or not isinstance(queue, cl.CommandQueue):
        raise DeviceError(f"device must be a name or a pyopencl queue, not {queue!r}.")
    if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise DeviceError("The kernels of a step must run in order: pass an in-order queue.")
    driver.platforms()
    return queue


def _target(device: Any, verdict: Verdict, wanted: Target | str | None) -> Target:
    if wanted is None:
        wanted = Target("cpu", "host") if verdict.reaches_host else kind_of(device)
    target = as_target(wanted)
    if target.addressing == "host" and not verdict.reaches_host:
        raise DeviceError(f"{describe(device)} cannot follow host addresses.")
    if isinstance(wanted, str) and kind_of(device) == "gpu" and device.platform.name != "Apple":
        target = replace(target, buffer_slots=min(device.max_parameter_size // 8 - 8, 120))
    group_size = min(target.group_size, 1 << (device.max_work_group_size.bit_length() - 1))
    return replace(
        target, fp64=target.fp64 and bool(device.double_fp_config), group_size=group_size
    )
