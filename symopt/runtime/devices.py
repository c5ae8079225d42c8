"""Choosing a back end and a device."""

import numbers
import os
from collections.abc import Callable
from typing import Any

from symopt.codegen.target import Target
from symopt.errors import DeviceError
from symopt.runtime.backend import Device
from symopt.runtime.backends.host.device import HostDevice
from symopt.runtime.backends.numpy import Evaluator
from symopt.runtime.backends.opencl.device import OpenCLDevice
from symopt.runtime.selfcheck import require_self_check

ENVIRONMENT_VARIABLE = "SYMOPT_DEVICE"
# The default for arrays in host memory: the CPU if it can be, so that none of them crosses a bus.
NEAR_HOST_ARRAYS = object()


def open_device(
    choice: Any, threads: int | None, target: Target | str | None, float64: bool = False
) -> Device:
    """With `float64`, the default passes over the devices that lack it."""
    thread_limit = checked_threads(threads)
    if choice is None or choice is NEAR_HOST_ARRAYS:
        choice = os.environ.get(ENVIRONMENT_VARIABLE, "").strip() or choice or ""
    if isinstance(choice, str):
        choice = choice.strip().lower()
    device: Device
    if choice == "numpy":
        device = Evaluator(target)
    elif choice == "host":
        device = HostDevice(target)
    elif isinstance(choice, str) and choice.partition(":")[0] == "triton":
        device = _triton_device(choice, target)
    elif choice == "":
        device = _first_that_works(
            lambda: OpenCLDevice("", target, float64), lambda: HostDevice(target)
        )
    elif choice is NEAR_HOST_ARRAYS:
        device = _first_that_works(
            lambda: HostDevice(target),
            lambda: OpenCLDevice("cpu", target),
            lambda: OpenCLDevice("", target, float64),
        )
    else:
        device = OpenCLDevice(choice, target)
    if device.fingerprint:
        require_self_check(device, device.fingerprint)
    device.thread_limit = thread_limit
    return device


def _triton_device(choice: str, target: Target | str | None) -> Device:
    try:
        from symopt.runtime.backends.triton.device import TritonDevice  # which imports torch
    except ImportError as error:
        raise DeviceError(f"The device 'triton' needs torch: {error}") from None
    return TritonDevice(choice, target)


def _first_that_works(*openers: Callable[[], Device]) -> Device:
    faults = []
    for opener in openers:
        try:
            return opener()
        except DeviceError as error:
            faults.append(str(error))
    raise DeviceError("\n".join(dict.fromkeys(faults)))


def checked_threads(threads: object) -> int | None:
    if threads is None:
        return None
    if not isinstance(threads, numbers.Integral) or int(threads) < 1:
        raise DeviceError(f"threads must be a whole number from 1, not {threads!r}.")
    return int(threads)
