"""The fixed launcher in C: building it, and the structures of launcher.h."""

import ctypes
import functools
import os
import shutil
import sys
from contextlib import suppress
from ctypes import Structure, c_int, c_int64, c_void_p
from importlib.resources import files

from symopt.errors import DeviceError
from symopt.runtime.compiler import Compiler
from symopt.runtime.process import core_quota, is_forked

HEADER, _LAUNCHER, _SORT, _POINTERS = (
    (files("symopt.runtime.backends.host") / name).read_text()
    for name in ("launcher.h", "launcher.c", "sort.c", "pointers.c")
)
_SOURCE = _LAUNCHER.replace('#include "launcher.h"', HEADER).replace('#include "sort.c"', _SORT)
_ANY_NUMBER = 1 << 20


def _fields(**types: type) -> list[tuple[str, type]]:
    return list(types.items())


class Copies(Structure):
    _fields_ = _fields(count=c_int64, each=c_void_p)


class PlanInC(Structure):
    _fields_ = _fields(
        image=c_void_p,
        launch_count=c_int64,
        calculation_count=c_int64,
        launches=c_void_p,
        calculations=c_void_p,
        variables=Copies,
        readbacks=Copies,
        assigned=Copies,
        flushes_subnormals=c_int64,
        most_threads=c_int64,
        shares_threads=c_int64,
        refusal=c_int64 * 3,
        index_list_count=c_int64,
        has_bad_index=c_int64,
        index_lists=c_void_p,
    )


class LauncherLibrary:
    def __init__(self, compiler: Compiler) -> None:
        # GNU OpenMP's threads are lost in a fork, and the child would wait for them for ever.
        self.may_use_threads = not (is_forked() and _is_loaded("libgomp"))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)
        self.most_threads = core_quota() or _ANY_NUMBER
        library = _build(compiler, _SOURCE + _POINTERS)
        self.take_step, self.launch_kernels = (
            library.symopt_take_step,
            library.symopt_launch_kernels,
        )
        self.sort_indices = library.symopt_sort_indices
        self.point_tables = library.symopt_point_tables
        self.default_threads = library.symopt_default_threads
        self.launch_kernels.restype, self.default_threads.argtypes = None, [c_int]

    def _after_fork(self) -> None:
        self.may_use_threads = False


launcher_library = functools.cache(LauncherLibrary)


def _build(compiler: Compiler, source: str) -> ctypes.CDLL:
    """It is loaded globally, as torch's OpenMP is, so whichever comes second uses the first's."""
    # On Linux torch has GNU OpenMP, which lacks the functions that clang's code would call.
    commands = [["gcc"]] if sys.platform == "linux" and shutil.which("gcc") else []
    for command in (*commands, compiler.command):
        with suppress(DeviceError):
            return Compiler(command, ["-fopenmp"]).load(source, ctypes.RTLD_GLOBAL)
    return compiler.load(source)


def _is_loaded(name: str) -> bool:
    with open("/proc/self/maps", "rb") as maps:
        return f"/{name}".encode() in maps.read()
