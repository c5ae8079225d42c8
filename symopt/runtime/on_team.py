"""Steps that run on a host program's OpenMP threads, where the driver's would compete with them.

Those threads spin between parallel regions, so they take up work within a microsecond.
"""

import ctypes
import os
from typing import Any

import numpy as np

from symopt.codegen.opencl import JOB
from symopt.runtime.launch import Launch
from symopt.runtime.on_host import HostExecutable


class TeamExecutable(HostExecutable):
    """A launch is the arguments of `GOMP_parallel`: a function, its job, threads and flags."""

    _most_bytes_alone = 512 << 10

    def _new_launches(self, threads: int) -> tuple[Any, list[Launch]]:
        queue, layout = self.runtime.device.calling_thread, self._layout
        if not self._launches:
            self._find_entries(queue)
        launches: list[Any] = [
            (entry, self._base + start, threads if sum(map(k.chunks, k.bindings)) > 1 else 1, 0)
            for k, entry, start in zip(
                self.program.kernels, self._entries, layout.tickets, strict=True
            )
        ]
        return queue, launches

    def _find_entries(self, queue: Any) -> None:
        """Launching a kernel only has the driver load it, and tell where its function is."""
        self._entries: list[int] = []
        layout = self._layout
        for kernel in self.program.kernels:
            number, rows = kernel.number, range(len(kernel.bindings))
            job = np.ndarray((), JOB, self.tables.memory, layout.tickets[number])
            job["tensors_at"] = self._base + layout.tensors[number]
            job["scalars_at"] = self._base + layout.scalars[number]
            job["last"], job["workers"] = len(rows), self.runtime.device.threads
            self._enqueue(*self._launch_of(queue, kernel, self._base, rows, 1)).wait()
            self._entries.append(int(job["entry"]))
            _keep_loaded(self._entries[-1])
        self._tickets = self._words[: layout.tensors[0] // 8 : JOB.itemsize // 8]
        self._enqueue = self.runtime.team

    def _step(self, queue: Any, launches: list[Launch]) -> list[Any]:
        self._tickets.fill(0)  # OpenMP may grant fewer threads, so none knows that it drew last
        return super()._step(queue, launches)


def _keep_loaded(function: int) -> None:
    """The driver unloads kernels that it has not launched lately."""
    found = (ctypes.c_char_p * 4)()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(function), found)
    ctypes.CDLL(os.fsdecode(found[0] or b""), os.RTLD_NOLOAD)
