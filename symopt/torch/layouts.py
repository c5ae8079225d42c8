"""Where tensors lie. Asking a thousand of them in Python takes longer than a step on them."""

import ctypes
import functools
from array import array
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import numpy as np
from torch import Tensor

from symopt.errors import DeviceError
from symopt.runtime.compiler import system_compiler

_NOWHERE = np.zeros(64, np.uint8)
SOMEWHERE: int = _NOWHERE.ctypes.data  # for an empty tensor, which has a step but no address


def layout_of(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class Layouts:
    """The shape, strides, dtype and device of each of some dense tensors, or that it is None."""

    def __init__(self, tensors: list[Any]) -> None:
        self._layouts = [None if each is None else layout_of(each) for each in tensors]
        self._first = self._read_in_python(tensors)
        self._read: Callable[[list[Any]], int] | None = None
        self._calls = 0

    def addresses(self, tensors: list[Any]) -> bytes | None:
        """An int64 for each, 0 for None. None unless each is laid out as the first ones were."""
        if self._read is not None and self._read(tensors):
            return self._addresses.tobytes()
        try:
            if [None if each is None else layout_of(each) for each in tensors] != self._layouts:
                return None
            addresses = self._read_in_python(tensors)
        except RuntimeError:  # from a tensor that is sparse, or only wraps others
            return None
        self._calls += 1
        if self._calls == 2:  # so that a first step waits for no compiler
            self._read = self._reader(tensors)
        return addresses

    def are_in_place(self, tensors: list[Any]) -> bool:
        return self._first is not None and self.addresses(tensors) == self._first

    def _read_in_python(self, tensors: list[Any]) -> bytes | None:
        found = [0 if t is None else t.data_ptr() if t.numel() else SOMEWHERE for t in tensors]
        is_freed = found.count(0) > self._layouts.count(None)
        return None if is_freed else array("q", found).tobytes()

    def _reader(self, tensors: list[Any]) -> Callable[[list[Any]], int] | None:
        if (built := _built_reader()) is None:
            return None
        function, constants = built
        words = sum(1 if each is None else 3 + 2 * each.ndim for each in tensors)
        self._packed, self._addresses = (array("q", bytes(8 * n)) for n in (words, len(tensors)))
        pointers = [each.buffer_info()[0] for each in (self._packed, self._addresses)]
        self._job = array("q", [*constants, len(tensors), *pointers, False])
        read = functools.partial(function, ctypes.c_void_p(self._job.buffer_info()[0]))
        return read if read(tensors) else None


@functools.cache
def _built_reader() -> tuple[Any, list[int]] | None:
    """The C function and the start of its job. None with no compiler, or an older torch."""
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    try:
        library = system_compiler().load((files("symopt.torch") / "layouts.c").read_text())
    except DeviceError:
        return None
    python, pointer = ctypes.pythonapi, ctypes.c_void_p
    opened = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)
    api = opened(("PyCapsule_GetPointer", python))(capsule, b"dlpack_exchange_api")
    names = ("PyList_Size", "PyList_GetItem", "PyErr_Clear")
    functions = [ctypes.cast(python[name], pointer).value or 0 for name in names]
    holding_the_gil = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, ctypes.py_object)
    return holding_the_gil(("symopt_read_layouts", library)), [*functions, api, id(None), SOMEWHERE]
