"""`symopt doctor`: which devices there are, and whether each runs a kernel."""

import argparse
import importlib.util
import platform
from typing import Any

from symopt import __version__
from symopt.errors import DeviceError
from symopt.runtime.backend import Device
from symopt.runtime.backends.host.device import HostDevice
from symopt.runtime.backends.opencl import device as opencl
from symopt.runtime.backends.opencl.probe import probe
from symopt.runtime.devices import ENVIRONMENT_VARIABLE, NEAR_HOST_ARRAYS, open_device
from symopt.runtime.process import available_cores
from symopt.runtime.selfcheck import self_check


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="list the devices, and try a kernel on each",
        description="List the OpenCL devices, best first, and then the host's C compiler. Each "
        "runs a kernel; one that fails says what to do. The status is 0 if the default one works.",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    print(
        f"symopt {__version__}, Python {platform.python_version()}, {platform.system()} "
        f"{platform.machine()}, usable cores: {available_cores()}"
    )
    found = opencl.candidates()
    if not found:
        print(f"\n{opencl.missing_driver_advice()}")
    for device in found:
        print(f"\n{opencl.kind_of(device)}: {opencl.describe(device)}", flush=True)
        print(f"  {_traits(device)}\n  {_opencl_verdict(device)}")
    print(f"\n{_host_report()}")
    if all(map(importlib.util.find_spec, ("torch", "triton"))):
        print(f"\n{_triton_report()}")
    for_arrays = open_device(NEAR_HOST_ARRAYS, None, None)
    print(f"\ndefault of so.bind and symopt.torch: {for_arrays.name}")
    print(f"default of so.Runtime: {open_device(None, None, None).name}")
    print(f"To choose another, set {ENVIRONMENT_VARIABLE} to host, cpu, gpu or part of its name.")
    return 0


def _traits(device: Any) -> str:
    return (
        f"compute units: {device.max_compute_units}, "
        f"memory: {device.global_mem_size / 2**30:.1f} GiB, "
        f"float64: {'yes' if device.double_fp_config else 'no'}"
    )


def _opencl_verdict(device: Any) -> str:
    verdict = probe(device, fresh=True)
    if verdict.fault:
        return f"FAILS: {verdict.fault}"
    arrays = "used where they lie" if verdict.reaches_host else "copied to its buffers"
    if opencl.kind_of(device) == "cpu":
        return f"works; host arrays are {arrays}"
    opened = opencl.OpenCLDevice(opencl.new_queue(device), None)
    return _self_check_verdict(opened, f"host arrays are {arrays}")


def _host_report() -> str:
    try:
        device = HostDevice(None)
    except DeviceError as error:
        return f"host\n  FAILS: {error}"
    return f"{device.name}\n  {_self_check_verdict(device, f'threads: {device.threads}')}"


def _triton_report() -> str:
    try:
        device = open_device("triton", None, None)
    except DeviceError as error:
        return f"triton\n  not usable: {error}"
    if device.fingerprint is None:
        return f"{device.name}\n  runs kernels slowly on the CPU, as TRITON_INTERPRET is set"
    remark = "it steps torch's tensors"
    return f"{device.name}\n  {_self_check_verdict(device, remark)}"


def _self_check_verdict(device: Device, remark: str) -> str:
    try:
        fault = self_check(device)
    except DeviceError as error:
        fault = str(error)
    return f"FAILS: {fault}" if fault else f"works, and passes the self-check; {remark}"
