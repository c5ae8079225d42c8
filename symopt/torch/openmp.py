"""torch's OpenMP threads spin after `backward`, on the cores that a step is about to need."""

import ctypes
import functools
from collections.abc import Callable

import torch

# Below this much traffic for each thread, starting it again costs more than its spinning does.
_LEAST_BYTES = 16 << 20

_SOFT = 1


@functools.cache
def _pause() -> Callable[[int], int] | None:
    # A look-up through torch's own library finds the copy of OpenMP that it is linked to.
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def pause_threads_for(traffic: int, threads: int) -> None:
    """They start again with torch's next parallel operation, as many as before."""
    if threads > 1 and traffic >= _LEAST_BYTES * threads and (pause := _pause()):
        pause(_SOFT)
