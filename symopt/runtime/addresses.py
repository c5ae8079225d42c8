"""The addresses of NumPy arrays. Asking a thousand of them in Python takes longer than a step."""

import ctypes
import functools
import math
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from symopt.errors import DeviceError
from symopt.graph.node import INT32, INT64, DType, Node, Shape
from symopt.graph.sparse import SparseRows
from symopt.graph.tensor import Array
from symopt.runtime.compiler import system_compiler

_PYTHON_FUNCTIONS = (
    *("PyList_Size", "PyList_GetItem", "PyObject_Type", "PyObject_GetAttr"),
    *("PyObject_GetBuffer", "PyBuffer_Release", "Py_DecRef", "PyErr_Clear"),
    *("PyTuple_GetItem", "PyLong_AsLongLong"),
)
_DTYPE, _INDICES, _VALUES = map(sys.intern, ("dtype", "indices", "values"))
_layout_of = attrgetter("dtype", "flags.writeable", "shape", "strides")


def address_of(values: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(values))  # a third of the time
    except (TypeError, ValueError):  # it is empty, read-only, strided or bfloat16
        return int(values.ctypes.data)


def array_at(address: int, shape: Shape, dtype: DType) -> Array:
    memory: Any = (ctypes.c_uint8 * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memory)


class RowsAt(NamedTuple):
    """`SparseRows` in host memory that the caller has checked, but for the range of the indices.

    Both are contiguous: the indices are int64, and the values have the input's dtype.
    """

    indices: int
    values: int
    length: int

    def arrays(self, node: Node) -> SparseRows:
        values = array_at(self.values, (self.length, *node.shape[1:]), node.tensor.storage)
        return SparseRows(array_at(self.indices, (self.length,), INT64), values)


class ArrayLayouts:
    """The type of each object, and the dtype, shape, strides and writeability of each array.

    What is no array, or is at an `ignored` position, counts by its type alone and has address 0.
    """

    def __init__(self, objects: Sequence[Any], ignored: Iterable[int] = ()) -> None:
        skipped = set(ignored)
        self._types = list(map(type, objects))
        self._layouts = {
            position: _layout_of(each)
            for position, each in enumerate(objects)
            if isinstance(each, np.ndarray) and position not in skipped
        }
        self._addresses = array("q", bytes(8 * len(objects)))
        self._read: Callable[[list[Any]], int] | None = None
        self._is_first_use = True
        self.first_addresses = self._read_in_python(objects)

    def addresses(self, objects: Sequence[Any]) -> bytes | None:
        """An int64 for each. None unless each is laid out as the one that was given first."""
        if self._read is not None:
            same = self._read(objects if type(objects) is list else list(objects))
            if same:
                return self._addresses.tobytes()
        elif self._is_first_use:  # layouts that are never met again are not worth packing
            self._is_first_use, self._read = False, self._reader()
        same = list(map(type, objects)) == self._types and all(
            [_layout_of(objects[position]) == each for position, each in self._layouts.items()]
        )
        return self._read_in_python(objects) if same else None

    def _read_in_python(self, objects: Sequence[Any]) -> bytes:
        for position in self._layouts:
            self._addresses[position] = address_of(objects[position])
        return self._addresses.tobytes()

    def _reader(self) -> Callable[[list[Any]], int] | None:
        if (built := _built_reader()) is None:
            return None
        self._packed = array("q")
        for position, kind in enumerate(self._types):
            if position in self._layouts:
                dtype, writeable, shape, strides = self._layouts[position]
                axes = chain.from_iterable(zip(shape, strides, strict=True))
                self._packed.extend([id(kind), id(dtype), not writeable, len(shape), *axes])
            else:
                self._packed.extend([id(kind), 0])
        library, python = built
        function = _holding_the_gil(library, "symopt_read_addresses")
        pointers = [each.buffer_info()[0] for each in (python, self._packed, self._addresses)]
        self._job = array("q", [pointers[0], len(self._types), *pointers[1:]])
        return functools.partial(function, ctypes.c_void_p(self._job.buffer_info()[0]))


class RowsReader:
    """Reads a list with `SparseRows`, `RowsAt` or None for each of `nodes`. It needs a compiler.

    `read(objects, first)` starts a row of `lists` with where the indices are, their item size and
    their count. It puts where the values are in `starts` and, by position, in `addresses`. It
    returns the number of the first object that needs more checks, a copy or more capacity.
    """

    def __init__(
        self, nodes: list[Node], positions: list[int], lists: Array, addresses: "array[int]"
    ) -> None:
        if (built := _built_reader()) is None:
            raise DeviceError("The C compiler cannot build the reader of sparse rows.")
        library, python = built
        self.capacities, self.starts, self.sizes = np.zeros((3, len(nodes)), INT64)
        self._shapes = [np.array(n.shape[1:] if n.tensor.duplicates else (), INT64) for n in nodes]
        self._layouts = array("q")
        for node, position, shape in zip(nodes, positions, self._shapes, strict=True):
            dtype = node.tensor.storage
            row = (dtype.itemsize * math.prod(shape), len(shape), address_of(shape))
            self._layouts.extend([position, id(dtype) if node.tensor.duplicates else 0, *row])
        known = (_INDICES, _VALUES, None, SparseRows, RowsAt, np.ndarray, INT32, INT64)
        tables = (self._layouts, self.capacities, lists, addresses, self.starts, self.sizes)
        self._job = array("q", [address_of(python), *map(id, known), *map(address_of, tables)])
        function = _holding_the_gil(library, "symopt_read_rows", ctypes.c_int64)
        self.read: Callable[[list[Any], int], int] = functools.partial(
            function, ctypes.c_void_p(address_of(self._job))
        )


def _holding_the_gil(library: ctypes.CDLL, name: str, *further: Any) -> Any:
    kind = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object, *further)
    return kind((name, library))


@functools.cache
def _built_reader() -> tuple[ctypes.CDLL, "array[int]"] | None:
    """The C functions and the table that they need. None where there is no compiler."""
    try:
        library = system_compiler().load((files("symopt.runtime") / "addresses.c").read_text())
    except DeviceError:
        return None
    functions = (ctypes.cast(ctypes.pythonapi[n], ctypes.c_void_p) for n in _PYTHON_FUNCTIONS)
    python = array("q", [*(each.value or 0 for each in functions), id(_DTYPE)])
    return library, python
