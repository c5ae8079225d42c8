"""Choosing a back end and a device."""

import numbers
import os
from typing import Any

from symopt.codegen.target import Target
from symopt.errors import DeviceError
from symopt.runtime.backend import Device
from symopt.runtime.backends.numpy import Evaluator
from symopt.runtime.backends.opencl.device import OpenCLDevice

ENVIRONMENT_VARIABLE = "SYMOPT_DEVICE"


def open_device(
    choice: Any, threads: int | None, target: Target | str | None, float64: bool = False
) -> Device:
    """With `float64`, the default passes over the devices that lack it."""
    thread_limit = checked_threads(threads)
    if choice is None:
        choice = os.environ.get(ENVIRONMENT_VARIABLE, "")
    if isinstance(choice, str):
        choice = choice.strip().lower()
    device: Device
    if choice == "numpy":
        device = Evaluator(target)
    else:
        device = OpenCLDevice(choice, target, float64 and choice == "")
    device.thread_limit = thread_limit
    return device


def checked_threads(threads: object) -> int | None:
    if threads is None:
        return None
    if not isinstance(threads, numbers.Integral) or int(threads) < 1:
        raise DeviceError(f"threads must be a whole number from 1, not {threads!r}.")
    return int(threads)
