"""OpenCL's devices: which there are, which is best, and what a runtime needs to know of one."""

import functools
import re
import sys
import time
from dataclasses import replace
from typing import Any

from symopt.codegen.passes.parts import part_length
from symopt.codegen.target import Target, as_target
from symopt.errors import DeviceError, near_matches
from symopt.graph.step import Step
from symopt.graph.tensor import Array
from symopt.program import Program
from symopt.runtime.backend import Device, Runner
from symopt.runtime.backends.opencl import driver
from symopt.runtime.backends.opencl.buffers import BufferLauncher
from symopt.runtime.backends.opencl.kernels import HostAddressLauncher
from symopt.runtime.backends.opencl.memory import BufferMemory
from symopt.runtime.backends.opencl.probe import INSTALL_POCL, Verdict, fingerprint, probe
from symopt.runtime.memory import HostMemory
from symopt.runtime.process import available_cores, is_forked
from symopt.runtime.store import Store

_SECONDS_TO_ANSWER = 5


class OpenCLDevice(Device):
    """`choice` is a queue, "cpu", "gpu", or part of a name; "" is part of every one."""

    def __init__(self, choice: Any, target: Target | str | None, float64: bool = False) -> None:
        if target is not None and (kind := as_target(target).kind) not in ("cpu", "gpu"):
            raise DeviceError(f"An OpenCL device cannot run the target {kind!r}.")
        if isinstance(choice, str):
            device = _choose(choice, float64)
            self.queue, sibling = new_queue(device), _calling_thread_sibling(device)
        else:
            self.queue, sibling = _checked_queue(choice), None
            device = choice.device
            if fault := _verdict(device).fault:
                raise DeviceError(f"{describe(device)} does not work: {fault}")
        _check_answers(device)
        fitted = _target(device, _verdict(device), target)
        memory = HostMemory() if fitted.addressing == "host" else BufferMemory(self.queue)
        super().__init__(describe(device), fitted, memory)
        # It runs small steps without waking other threads.
        self._small_queue = new_queue(sibling) if memory.is_host and sibling else self.queue
        self.fingerprint = fingerprint(device) if kind_of(device) == "gpu" else None
        self._cores, self._units = available_cores(), int(device.max_compute_units)

    @property
    def threads(self) -> int:
        return min(self.thread_limit or self._cores, self._units)

    def build(self, step: Step, store: Store) -> Runner:
        driver.check_process()
        target, memory = self.target, self.memory
        if not isinstance(memory, BufferMemory):
            return HostAddressLauncher(self, Program(step, target), store, self._small_queue)
        if any(part_length(each, memory.largest_buffer) for each in step.variables + step.inputs):
            target = replace(target, largest_buffer=memory.largest_buffer)
        return BufferLauncher(self, Program(step, target), store)

    def wait(self) -> None:
        driver.check_process()
        self.queue.finish()
        if isinstance(self.memory, BufferMemory):
            self.memory.finish_uploads()

    def resident(self, array: Array) -> Any:
        import pyopencl.array

        return array if self.memory.is_host else pyopencl.array.to_device(self.queue, array)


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


def _choose(choice: str, float64: bool) -> Any:
    devices = candidates()
    if not devices:
        raise DeviceError(missing_driver_advice())
    if choice in ("cpu", "gpu"):
        wanted = [device for device in devices if kind_of(device) == choice]
    else:
        wanted = [device for device in devices if choice in describe(device).lower()]
    if not wanted:
        known = ["host", "numpy", *map(kind_of, devices), *map(describe, devices)]
        advice = f" {missing_driver_advice()}" if choice == "cpu" else ""
        raise DeviceError(f"There is no device {choice!r}. {near_matches(choice, known)}{advice}")
    for device in wanted:
        if _verdict(device).fault is None and (not float64 or device.double_fp_config):
            return device
    faults = (f"{describe(device)}: {_verdict(device).fault or 'no float64'}" for device in wanted)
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


def new_queue(device: Any) -> Any:
    import pyopencl as cl

    return cl.CommandQueue(_context(device))


@functools.cache
def _check_answers(device: Any) -> None:
    """If other code started PoCL and then forked, its threads are gone and a wait never ends."""
    import pyopencl as cl

    if not _pocl_version(device) or is_forked() is False:
        return
    marker, deadline = cl.enqueue_marker(new_queue(device)), time.monotonic() + _SECONDS_TO_ANSWER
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
        raise DeviceError(f"{describe(device)} cannot use host addresses.")
    if isinstance(wanted, str) and kind_of(device) == "gpu" and device.platform.name != "Apple":
        target = replace(target, buffer_slots=min(device.max_parameter_size // 8 - 8, 120))
    group_size = min(target.group_size, 1 << (device.max_work_group_size.bit_length() - 1))
    return replace(
        target,
        fp64=target.fp64 and bool(device.double_fp_config),
        group_size=group_size,
        cores=int(device.max_compute_units),
    )
