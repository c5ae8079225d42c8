"""Tries a device in a child process, where a driver that aborts or hangs can do no harm."""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from symopt.runtime.backends.opencl.driver import POCL
from symopt.runtime.process import cache_folder

_SECONDS = 120
_SYSTEM_SVM = 4

# The random number makes the kernel new to the driver, whose cache could hide a missing linker.
_SCRIPT = """
import random, sys, types
folder, version, name, try_host = sys.argv[1:]
sys.modules["symopt"] = package = types.ModuleType("symopt")  # its own start would import sympy
package.__path__ = [folder]
from symopt.runtime.backends.opencl.driver import platforms
devices = (each for found in platforms().values() for each in found)
device = next(each for each in devices if (each.platform.version, each.name) == (version, name))
import numpy as np, pyopencl as cl
number = random.randrange(1 << 30)
context = cl.Context([device])  # held, since Intel's queues do not keep theirs alive
queue = cl.CommandQueue(context)
kernel = cl.Program(context, '''
__kernel void probe(__global int *out, ulong host) {
  out[0] = %d;
  if (host) *(__global int *)host += out[0];
}''' % number).build().probe
out, host = np.zeros(1, np.int32), np.ones(1, np.int32)
buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
cl.enqueue_fill_buffer(queue, buffer, np.int32(number + 1), 0, 4)
cl.enqueue_copy(queue, out, buffer)
if out[0] != number + 1:
    sys.exit("filling a buffer gave a wrong value")
for address in [0, host.ctypes.data][: 1 + int(try_host)]:
    kernel(queue, (1,), (1,), buffer, np.uint64(address))
    cl.enqueue_copy(queue, out, buffer)
    if out[0] != number:
        sys.exit("a test kernel gave a wrong value")
    print("reaches-host" if host[0] == number + 1 else "works", flush=True)
"""

INSTALL_POCL = (
    "install your distribution's PoCL (Debian, Ubuntu: `sudo apt-get install pocl-opencl-icd`; "
    "Fedora: `sudo dnf install pocl`; elsewhere, conda-forge's `pocl`)"
)


class Verdict(NamedTuple):
    fault: str | None  # what is wrong, and what to do about it
    reaches_host: bool = False  # kernels can follow plain host addresses


def probe(device: Any, fresh: bool = False) -> Verdict:
    """A good verdict is remembered until the driver or the system's toolchain changes."""
    record = cache_folder() / fingerprint(device)
    if not fresh and os.access(record, os.R_OK) and (said := record.read_text().split()):
        return Verdict(None, "reaches-host" in said)
    package, try_host = str(Path(__file__).parents[3]), str(int(_may_reach_host(device)))
    arguments = [package, device.platform.version, device.name, try_host]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", _SCRIPT, *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Verdict(f"a test kernel did not finish in {_SECONDS} s: reinstall its driver")
    if "works" not in child.stdout.split():
        return Verdict(diagnose(device.platform.name, child.stderr))
    with suppress(OSError):  # without a cache, the next process asks again
        record.parent.mkdir(0o700, parents=True, exist_ok=True)
        record.write_text(child.stdout)
    return Verdict(None, "reaches-host" in child.stdout.split())


def diagnose(platform: str, log: str) -> str:
    said = " ".join(log.strip().splitlines()[-3:])[-400:]
    if "unknown target CPU" in log:
        return f"this build of PoCL is older than the processor: {INSTALL_POCL}"
    if platform == POCL and "failed to map segment" in log:
        return "PoCL's cache folder is on a noexec mount: set POCL_CACHE_DIR to another one"
    if platform == POCL and (shutil.which("ld") is None or "link" in log.lower()):
        return (
            "PoCL needs the linker `ld` on PATH and the C library's development files "
            f"(Debian, Ubuntu: `sudo apt-get install gcc libc6-dev`). It said: {said}"
        )
    return f"a test kernel failed: reinstall the driver, or {INSTALL_POCL}. It said: {said}"


def _may_reach_host(device: Any) -> bool:
    import pyopencl as cl

    if device.type & (cl.device_type.GPU | cl.device_type.ACCELERATOR):
        return False
    if device.platform.name == POCL:
        return True
    return not device.version.startswith("OpenCL 1.") and bool(
        device.svm_capabilities & _SYSTEM_SVM
    )


def fingerprint(device: Any) -> str:
    libraries = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
    toolchain = [shutil.which("ld") or "", "/usr/lib/gcc", "/usr/lib64", libraries]
    facts = [
        *(device.platform.version, device.name, device.driver_version, sys.prefix),
        *((path, os.path.getmtime(path)) for path in toolchain if os.path.exists(path)),
        *sorted(item for item in os.environ.items() if item[0].startswith("POCL_")),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
