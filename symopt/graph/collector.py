"""Pausing Python's cycle collector while a graph is built or lowered.

It would otherwise go through all nodes again and again, and find no garbage among them.
"""

import functools
import gc
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# After this many, a full collection is due. Taken at once, it spares them two younger ones.
_MANY_OBJECTS = 300_000

_pausing: set[int] = set()  # the threads that will switch it on again


def without_collection(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Only a call that finds the collector on touches it, so calls may nest and overlap."""

    @functools.wraps(function)
    def paused(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if not gc.isenabled():
            return function(*args, **keywords)
        thread = threading.get_ident()
        try:  # and not a context manager, whose exit Ctrl-C could cut short
            _pausing.add(thread)
            gc.disable()
            result = function(*args, **keywords)
            if gc.get_count()[0] > _MANY_OBJECTS:
                gc.collect()
            return result
        finally:
            try:
                gc.enable()
            finally:
                _pausing.discard(thread)

    return paused


def _resume_in_child() -> None:
    if _pausing:
        _pausing.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
