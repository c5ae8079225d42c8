"""Where the time of a real step goes."""

from typing import Any

from symopt.graph.tensor import Array
from symopt.runtime.devices import Device


def resident(device: Device, array: Array) -> Any:
    """`array` where the device's kernels read it without a copy, so that a timing holds none."""
    if device.queue is None or device.target.addressing == "host":
        return array
    import pyopencl.array

    return pyopencl.array.to_device(device.queue, array)
