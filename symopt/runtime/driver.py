"""Starting OpenCL: once, late, and without leaving a trace in the environment."""

import ctypes
import functools
import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from symopt.errors import DeviceError

POCL = "Portable Computing Language"

# The one binary that PyPI offers, and where its devices keep a pointer to their processor's name.
_WHEEL = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_WHEEL_PROCESSOR_FIELD = 640

_SIGACTION_BYTES = 512  # room for any system's `struct sigaction`
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC

_start_lock = threading.Lock()
_started_in: list[int] = []  # the process that started the drivers


def available_cores() -> int:
    """Cores that this process may use: its affinity mask, capped by its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *map(math.ceil, cgroup_quotas())]))


def cgroup_quotas(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[float]:
    """The CPU quota, in cores, of this process's cgroup and of each one above it."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for folder in (root / controllers / each for each in (group, *group.parents)):
            if (folder / files[0]).exists():
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)


def driver_environment() -> dict[str, str]:
    """What drivers read as they start. The user's own settings win."""
    settings = {
        # "basic" runs on the calling thread, which makes a small step 30 times cheaper to launch.
        "POCL_DEVICES": "pthread basic",
        "POCL_MAX_PTHREAD_COUNT": os.environ.get("POCL_CPU_MAX_CU_COUNT", str(available_cores())),
        "POCL_SIGFPE_HANDLER": "0",
        "PYOPENCL_NO_CACHE": "1",  # it fails on a read-only home, and drivers have their own
    }
    # Containers often hold NVIDIA's driver without the file that announces it.
    announced = "OCL_ICD_VENDORS" in os.environ or any(Path("/etc/OpenCL/vendors").glob("nvidia*"))
    if Path("/dev/nvidiactl").exists() and not announced:
        settings["OCL_ICD_FILENAMES"] = "libnvidia-opencl.so.1"
    return {name: value for name, value in settings.items() if name not in os.environ}


@contextmanager
def _temporarily(settings: dict[str, str]) -> Iterator[None]:
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]


@contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """Drivers bring LLVM, which takes over signals as it starts or first builds.

    It would swallow the SIGUSR1 by which a cluster asks a job to save its work.
    """
    saved = {}
    for number in range(1, 32) if os.name == "posix" else ():
        action = ctypes.create_string_buffer(_SIGACTION_BYTES)
        ctypes.CDLL(None).sigaction(number, None, action)
        saved[number] = action, signal.getsignal(number)
    try:
        yield
    finally:
        for number, (action, handler) in saved.items():
            if signal.getsignal(number) is handler:  # or another thread has just set its own
                ctypes.CDLL(None).sigaction(number, action, None)


def platforms() -> dict[Any, list[Any]]:
    """Each installed platform, with its devices."""
    check_process()
    _started_in[:] = [os.getpid()]  # first, or a child forked by another thread would wait below
    with _start_lock:
        return _platforms()


@functools.cache
def _platforms() -> dict[Any, list[Any]]:
    with _temporarily(driver_environment()), keeping_signal_handlers():
        import pyopencl as cl

        try:
            found = cl.get_platforms()
        except cl.Error:  # how the loader says that there are none
            return {}
        devices = {platform: platform.get_devices() for platform in found}
    for device in (device for each in devices.values() for device in each):
        if device.platform.version == _WHEEL and device.version.endswith(
            "x86_64-unknown-linux-gnu-generic"
        ):
            _name_the_processor(device)
    return devices


def _name_the_processor(device: Any) -> None:
    """The wheel calls a newer processor (Zen 5) "generic", and then builds nothing for it.

    It has no option for this, so the name is replaced in place by that of an older model whose
    instructions the processor has. The probe then tries the result in a child process.
    """
    flags = set(Path("/proc/cpuinfo").read_text().split())
    name = ctypes.c_void_p.from_address(device.int_ptr + _WHEEL_PROCESSOR_FIELD).value or 0
    if {"avx2", "fma", "bmi2"} <= flags and ctypes.string_at(name) == b"generic":
        model = b"skx\0" if {"avx512bw", "avx512dq", "avx512vl"} <= flags else b"haswell\0"
        ctypes.memmove(name, model, len(model))


def check_process() -> None:
    if _started_in and _started_in[0] != os.getpid():
        raise forked_error()


def may_be_forked() -> bool:
    """Whether this process is a copy of its parent. Only Linux tells."""
    status = Path("/proc/self/stat")
    if not status.exists():
        return True
    flags = status.read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def forked_error() -> DeviceError:
    return DeviceError(
        "This process was forked after OpenCL had started, and drivers do not survive a fork. "
        "Start workers with multiprocessing's 'spawn' method, or fork before the first step."
    )
