"""`symopt doctor`: which devices there are, and whether each runs a kernel."""

import argparse
import platform
from typing import Any

from symopt import __version__
from symopt.errors import DeviceError
from symopt.runtime import devices
from symopt.runtime.backends.opencl import device as opencl
from symopt.runtime.backends.opencl.probe import Verdict, probe
from symopt.runtime.process import available_cores


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="list the OpenCL devices, and try a kernel on each",
        description="List the OpenCL devices, best first. Each builds and runs a new kernel in a "
        "child process; one that fails says what to do. The status is 0 if the default one works.",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    print(
        f"symopt {__version__}, Python {platform.python_version()}, {platform.system()} "
        f"{platform.machine()}, usable cores: {available_cores()}"
    )
    verdicts = []
    for device in opencl.candidates():
        print(f"\n{opencl.kind_of(device)}: {opencl.describe(device)}", flush=True)
        verdicts.append(probe(device, fresh=True))
        print(f"  {_traits(device)}\n  {_judgement(verdicts[-1])}")
    if verdicts and all(verdict.fault for verdict in verdicts):
        raise DeviceError("No OpenCL device works.")
    print(f"\ndefault: {devices.open_device(None, None, None).name}")
    print(f"To choose another, set {devices.ENVIRONMENT_VARIABLE} to cpu, gpu or part of its name.")
    return 0


def _traits(device: Any) -> str:
    return (
        f"compute units: {device.max_compute_units}, "
        f"memory: {device.global_mem_size / 2**30:.1f} GiB, "
        f"float64: {'yes' if device.double_fp_config else 'no'}"
    )


def _judgement(verdict: Verdict) -> str:
    if verdict.fault:
        return f"FAILS: {verdict.fault}"
    arrays = "used where they lie" if verdict.reaches_host else "copied to its buffers"
    return f"works; host arrays are {arrays}"
