"""What the system says about this process: its cores, its cache folder, its signals and forks."""

import ctypes
import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def available_cores() -> int:
    """Cores that this process may use: its affinity mask, capped by its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Under OMP_PROC_BIND, OpenMP narrows this thread's mask, and remembers what it was.
    if os.name == "posix" and hasattr(loaded := ctypes.CDLL(None), "omp_get_num_procs"):
        cores = max(cores or 1, loaded.omp_get_num_procs())
    return min(cores or 1, core_quota() or cores or 1)


def core_quota() -> int | None:
    return min(map(math.ceil, cgroup_quotas()), default=None)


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


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "symopt")


def is_forked() -> bool | None:
    """Whether this process is a copy of its parent. Only Linux tells."""
    status = Path("/proc/self/stat")
    if not status.exists():
        return None
    flags = status.read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """For launches between which Python runs, where Ctrl-C would leave half a step."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            signal.raise_signal(signal.SIGINT)
