"""torch's OpenMP threads spin after `backward`, on the cores that a step is about to need.

A step runs on them if the driver allows it, and otherwise a large one stops them first.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

# Below this much traffic for each thread, starting it again costs more than its spinning does.
_LEAST_BYTES = 16 << 20

_SOFT = 1


@functools.cache
def _function(name: str) -> Any:
    # A look-up through torch's own library finds the copy of OpenMP that it is linked to.
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


def parallel_region() -> Callable[..., None] | None:
    if parallel := _function("GOMP_parallel"):
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel  # type: ignore[no-any-return]


def pause_threads_for(traffic: int, threads: int) -> None:
    """They start again with torch's next parallel operation, as many as before."""
    is_large = threads > 1 and traffic >= _LEAST_BYTES * threads
    if is_large and (pause := _function("omp_pause_resource_all")):
        pause(_SOFT)
