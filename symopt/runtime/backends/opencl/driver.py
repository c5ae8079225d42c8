"""Starting OpenCL: once, late, and leaving the process's signal handlers as they were."""

import ctypes
import functools
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from symopt.errors import DeviceError
from symopt.runtime.process import available_cores, cache_folder

POCL = "Portable Computing Language"

_SIGACTION_BYTES = 512  # room for any system's `struct sigaction`
_GPU_FILES = ("/dev/nvidiactl", "/dev/dri", "/dev/kfd")

_start_lock = threading.Lock()
_started_in: list[int] = []  # the process that started the drivers


def driver_environment() -> dict[str, str]:
    """Settings that drivers take from nowhere else. They stay set, and the user's own win."""
    settings = {}
    # "basic" runs on the calling thread, which makes a small step 30 times cheaper to launch.
    # Naming any of PoCL's devices hides the others, so it is only done where there is no GPU.
    if not any(map(os.path.exists, _GPU_FILES)):
        settings["POCL_DEVICES"] = "pthread basic"
    cores = available_cores()
    if cores < (os.cpu_count() or 1) and "POCL_CPU_MAX_CU_COUNT" not in os.environ:
        settings["POCL_MAX_PTHREAD_COUNT"] = str(cores)  # PoCL reads no quota and no mask
    nearest = next(folder for folder in cache_folder().absolute().parents if os.path.exists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        settings["PYOPENCL_NO_CACHE"] = "1"  # or making a kernel fails
    # Containers often hold NVIDIA's driver without the file that announces it.
    announced = "OCL_ICD_VENDORS" in os.environ or any(Path("/etc/OpenCL/vendors").glob("nvidia*"))
    if os.path.exists("/dev/nvidiactl") and not announced:
        settings["OCL_ICD_FILENAMES"] = "libnvidia-opencl.so.1"
    return {name: value for name, value in settings.items() if name not in os.environ}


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
    os.environ.update(driver_environment())
    with keeping_signal_handlers():
        import pyopencl as cl

        try:
            found = cl.get_platforms()
        except cl.Error:  # how the loader says that there are none
            return {}
        return {platform: platform.get_devices() for platform in found}


def check_process() -> None:
    if _started_in and _started_in[0] != os.getpid():
        raise forked_error()


def forked_error() -> DeviceError:
    return DeviceError(
        "This process was forked after OpenCL had started, and drivers do not survive a fork. "
        "Start workers with multiprocessing's 'spawn' method, or fork before the first step."
    )
